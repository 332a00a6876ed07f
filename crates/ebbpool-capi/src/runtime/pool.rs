//! What a C pool is: the core's pool, its log, and the tables that turn C's pointers and numbers into the core's types.

use std::ffi::{CStr, c_void};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, OnceLock, RwLock};

use ebbpool::{Backend, Block, Device, FreeError, Pool, Size, Stream};
use ebbpool_settings::Settings;

use crate::runtime::clients::ClientTable;
use crate::runtime::graphs::GraphTable;
use crate::runtime::hooks::HookTable;
use crate::runtime::log::PoolLog;
use crate::runtime::pointers::PointerTable;
use crate::runtime::records::{EBBPOOL_NONE, ebbpool_pool_info};
use crate::runtime::status::{Failure, Result};
use crate::runtime::streams::{StreamTable, ebbpool_stream};
use crate::runtime::tags::TagTable;

pub type Freed = std::result::Result<(), FreeError>;

static ON_CREATION: OnceLock<fn()> = OnceLock::new();

/// Has `listener` called whenever a pool is made. Only the first call has an effect.
pub fn on_creation(listener: fn()) {
    ON_CREATION.get_or_init(|| listener);
}

/// A memory pool on one device. Any thread may use it. It is reference-counted, and each buffer holds a reference.
pub struct ebbpool_pool {
    core: Pool,
    /// That of `core`, kept here as every free asks it whether this is the child of a fork.
    device: Device,
    pointers: PointerTable,
    log: Option<Arc<PoolLog>>,
    streams: &'static StreamTable,
    buffer_lock: RwLock<()>,
    hooks: HookTable,
    graphs: GraphTable,
    tags: TagTable,
    clients: ClientTable,
    backing_is_chosen: bool,
    /// Its `limit_bytes` is the one that the pool was made with.
    info: ebbpool_pool_info,
    is_default: AtomicBool,
}

impl ebbpool_pool {
    pub(crate) fn new(settings: &Settings, (device, ordinal): (Device, u32)) -> Result<Arc<Self>> {
        let on_gpu = device.backend() == Backend::Cuda;
        let info = ebbpool_pool_info {
            on_gpu: on_gpu.into(),
            device: if on_gpu { ordinal.into() } else { 0 },
            tracking: settings.tracking()?.into(),
            limit_bytes: settings.limit()?.map_or(EBBPOOL_NONE, |limit| limit.bytes_on(&device)),
            device_total_bytes: Size::Share(1.0).bytes_on(&device),
        };
        let (core, streams) = (settings.build(&device)?, StreamTable::of(&device)?);
        let log =
            settings.open_log(|path| PoolLog::named(path, info.device), || PoolLog::unnamed().map(Some))?.flatten();
        ON_CREATION.get().inspect(|listener| listener());
        Ok(Arc::new(Self {
            core,
            device,
            pointers: PointerTable::new(),
            log,
            streams,
            buffer_lock: RwLock::default(),
            hooks: HookTable::default(),
            graphs: GraphTable::default(),
            tags: TagTable::default(),
            clients: ClientTable::new(),
            backing_is_chosen: settings.names_backing(),
            info,
            is_default: AtomicBool::new(false),
        }))
    }

    #[inline(always)]
    pub(crate) fn core(&self) -> &Pool {
        &self.core
    }

    #[inline(always)]
    pub(crate) fn log(&self) -> Option<&PoolLog> {
        self.log.as_deref()
    }

    #[inline(always)]
    pub(crate) fn streams(&self) -> &StreamTable {
        self.streams
    }

    #[inline(always)]
    pub(crate) fn clients(&self) -> &ClientTable {
        &self.clients
    }

    pub(crate) fn hooks(&self) -> &HookTable {
        &self.hooks
    }

    pub(crate) fn graphs(&self) -> &GraphTable {
        &self.graphs
    }

    pub(crate) fn tags(&self) -> &TagTable {
        &self.tags
    }

    /// Each use of a buffer holds it for reading, and a compaction, a suspend or a resume for writing.
    pub(crate) fn buffer_lock(&self) -> &RwLock<()> {
        &self.buffer_lock
    }

    /// The number of its GPU, or 0 on the host backend.
    pub(crate) fn ordinal(&self) -> u32 {
        self.info.device as u32
    }

    pub(crate) fn gpu(&self) -> Option<u32> {
        (self.info.on_gpu == 1).then_some(self.ordinal())
    }

    pub(crate) fn is_tracking(&self) -> bool {
        self.info.tracking == 1
    }

    /// Whether its settings say if it has pages or chunks.
    pub(crate) fn backing_is_chosen(&self) -> bool {
        self.backing_is_chosen
    }

    pub(crate) fn is_default(&self) -> bool {
        self.is_default.load(Relaxed)
    }

    /// Only under the lock of the default pools.
    pub(crate) fn set_is_default(&self, is_default: bool) {
        self.is_default.store(is_default, Relaxed);
    }

    /// Whether this process has it from its parent, through a fork.
    #[inline(always)]
    pub(crate) fn is_inherited(&self) -> bool {
        self.device.is_inherited()
    }

    pub(crate) fn describe(&self) -> ebbpool_pool_info {
        let mut info = self.info;
        if !self.is_inherited() {
            info.limit_bytes = self.core.limit_bytes().unwrap_or(EBBPOOL_NONE);
        }
        info
    }

    /// Another reference to it.
    pub(crate) fn share(&self) -> Arc<Self> {
        // SAFETY: every pool is in an `Arc`, and the caller holds a reference.
        unsafe {
            Arc::increment_strong_count(self);
            Arc::from_raw(self)
        }
    }

    /// Logs the `outcome` of a request, if there is a log and it was for any bytes.
    #[inline]
    pub(crate) fn log_allocation(
        &self,
        outcome: &ebbpool::Result<Block>,
        size: u64,
        stream: &Stream,
        client: Option<&CStr>,
    ) {
        if let Some(log) = self.log().filter(|_| size > 0) {
            log.allocated(outcome, size, stream.as_raw(), client);
        }
    }

    /// Puts a block that is not empty in the pointer table, where `free_with` finds it. `stream` is the one that
    /// allocated it, and is given if and only if there is a log.
    #[inline(always)]
    pub(crate) fn register(&self, block: Block, stream: Option<usize>) {
        self.pointers.insert(block, stream);
    }

    /// Logs the `outcome` of a request for `size` bytes, registers its block, and gives its pointer.
    #[inline(always)]
    pub(crate) fn finish_allocation(
        &self,
        size: usize,
        stream: &Stream,
        outcome: ebbpool::Result<Block>,
        client: Option<&CStr>,
    ) -> Result<*mut c_void> {
        // A client rounds sizes up, and the row must have the same size as that of the free.
        self.log_allocation(&outcome, outcome.as_ref().map_or(size as u64, Block::size), stream, client);
        let block = outcome?;
        let address = block.address();
        if size > 0 {
            self.register(block, self.log().map(|_| stream.as_raw()));
        }
        Ok(address as *mut c_void)
    }

    /// Takes the block at `pointer` out of the table, and only then runs `free`, after which another thread may get its
    /// address. The log has the free on the stream `on`, or else on the one that allocated the block.
    #[inline(always)]
    pub(crate) fn free_with(
        &self,
        pointer: *mut c_void,
        on: Option<ebbpool_stream>,
        free: impl Fn(Block) -> Freed,
    ) -> Result<()> {
        if !self.is_inherited()
            && self.log.is_none()
            && let Some((block, _)) = self.pointers.remove_own(pointer as u64)
        {
            return free(block).map_err(|failed| self.reinsert(failed, None));
        }
        self.free_slow(pointer, on, &free)
    }

    #[inline(never)]
    fn free_slow(&self, pointer: *mut c_void, on: Option<ebbpool_stream>, free: &dyn Fn(Block) -> Freed) -> Result<()> {
        if pointer.is_null() || self.is_inherited() {
            return Ok(());
        }
        // Without a log, the fast path has looked in this thread's table already.
        let own = self.log().and_then(|_| self.pointers.remove_own(pointer as u64));
        let (block, stream) =
            own.or_else(|| self.pointers.remove_from_others(pointer as u64)).ok_or_else(|| not_live(pointer))?;
        let freed = match self.log().zip(stream) {
            Some((log, stream)) => log.free(block, on.map_or(stream, |on| on as usize), free),
            None => free(block),
        };
        freed.map_err(|failed| self.reinsert(failed, stream))
    }

    /// A free that fails leaves its block live.
    #[cold]
    pub(crate) fn reinsert(&self, failed: FreeError, stream: Option<usize>) -> Failure {
        let failure = failed.error().clone().into();
        self.register(failed.into_block(), stream);
        failure
    }
}

impl Drop for ebbpool_pool {
    /// Another thread may hold the last reference to the core's pool, and drop it under a lock of ours. So the hooks, whose
    /// destructors are foreign code, go here.
    fn drop(&mut self) {
        self.hooks.take_all().for_each(|id| _ = self.core.remove_hook(id));
    }
}

#[cold]
fn not_live(pointer: *mut c_void) -> Failure {
    Failure::invalid(format!(
        "{pointer:p} is not a live pointer of this pool: it was freed already, came from elsewhere, points inside an \
         allocation, or belongs to a buffer"
    ))
}
