//! A primary context, and the pool that serves it.

use std::sync::OnceLock;
use std::sync::atomic::AtomicU64;

use ebbpool_capi::*;

use crate::contexts;
use crate::driver::{Opaque, Ordinal, Status, UNKNOWN};
use crate::pool::{self, Pool};

pub struct Gpu {
    device: Ordinal,
    context: Opaque,
    context_id: contexts::Id,
    pool: Pool,
    has_pages: bool,
    idle: OnceLock<Opaque>,
    relay: OnceLock<Opaque>,
    spare_byte: AtomicU64,
}

impl Gpu {
    /// There is none if the default pool cannot be made, which the user is told, or if it is on the host backend.
    pub fn open(device: Ordinal) -> Option<Self> {
        let explain = |_: &_| pool::explain(&format!("the driver serves the allocations on GPU {device} itself"));
        let pool = Pool::open(device).inspect_err(explain).ok().filter(|pool| pool.info().on_gpu == 1)?;
        let (context, has_pages, (idle, relay, spare_byte)) =
            (contexts::primary(device)?, pool.stats().chunked == 0, Default::default());
        // SAFETY: it is primary.
        let context_id = unsafe { contexts::id_of(context) }.ok()?;
        Some(Self { device, context, context_id, pool, has_pages, idle, relay, spare_byte })
    }

    #[inline(always)]
    pub fn device(&self) -> Ordinal {
        self.device
    }

    #[inline(always)]
    pub fn context(&self) -> Opaque {
        self.context
    }

    #[inline(always)]
    pub fn context_id(&self) -> contexts::Id {
        self.context_id
    }

    #[inline(always)]
    pub fn pool(&self) -> &Pool {
        &self.pool
    }

    pub fn has_pages(&self) -> bool {
        self.has_pages
    }

    pub fn was_reset(&self) -> bool {
        // SAFETY: it is primary.
        unsafe { contexts::was_reset(self.context, self.context_id) }
    }

    /// A byte from the driver's `cuMemAlloc`, or 0.
    pub fn spare_byte(&self) -> &AtomicU64 {
        &self.spare_byte
    }

    /// A stream of ours with no work, for memory that is used on any stream.
    pub fn idle_stream(&self) -> Result<Opaque, Status> {
        self.own_stream(&self.idle)
    }

    /// One that waits for streams of other contexts, so that the pool need not know them.
    pub fn relay_stream(&self) -> Result<Opaque, Status> {
        self.own_stream(&self.relay)
    }

    fn own_stream(&self, known: &OnceLock<Opaque>) -> Result<Opaque, Status> {
        if let Some(&stream) = known.get() {
            return Ok(stream);
        }
        // SAFETY: it takes only the pool and its result.
        let new = pool::result(|out| unsafe { ebbpool_stream_create(self.pool.get(), 0, out) }).map_err(|_| UNKNOWN)?;
        let stream = *known.get_or_init(|| new as Opaque);
        if stream != new as Opaque {
            self.release_stream(new as Opaque);
        }
        Ok(stream)
    }

    /// Undoes an attach or a create, and says whether it could.
    pub fn release_stream(&self, stream: Opaque) -> bool {
        // SAFETY: the stream is only looked up, unless it is attached, and so alive or ended by a reset.
        unsafe { ebbpool_stream_release(self.pool.get(), stream as _) == EBBPOOL_OK }
    }
}

impl Drop for Gpu {
    fn drop(&mut self) {
        [&self.idle, &self.relay].into_iter().filter_map(OnceLock::get).for_each(|&own| _ = self.release_stream(own));
    }
}
