//! Making pools, counting them, and asking about them.

use std::ffi::{CStr, c_char};
use std::mem::MaybeUninit;
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Mutex, RwLock};

use ebbpool::{Backend, Block, Device, HookId, Pool, Size, Stream};

use crate::clients::Clients;
use crate::entry::{given, report, strings};
use crate::globals::{globals, locked};
use crate::graphs::Graphs;
use crate::log::PoolLog;
use crate::pointers::Pointers;
use crate::reports::*;
use crate::settings::Settings;
use crate::status::{Failure, Result, ebbpool_status};
use crate::streams::Streams;

/// A memory pool on one device. Any thread may use it. It is counted, and each buffer holds a count.
pub struct ebbpool_pool {
    pub(crate) pool: Pool,
    pub(crate) pointers: Pointers,
    pub(crate) log: Option<Arc<PoolLog>>,
    pub(crate) streams: &'static Streams,
    /// Shared by each use of a buffer, and taken whole to compact.
    pub(crate) uses: RwLock<()>,
    /// How many hooks there have been, and those that are left.
    pub(crate) hooks: Mutex<(u64, Vec<(u64, HookId)>)>,
    pub(crate) graphs: Mutex<Graphs>,
    pub(crate) clients: Clients,
    /// Whether its settings say if it has pages or chunks.
    pub(crate) backing_is_chosen: bool,
    pub(crate) info: ebbpool_pool_info,
    /// Changes only under the lock of the default pools.
    pub(crate) is_default: AtomicBool,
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
        let (pool, streams) = (settings.pool(&device)?, globals().streams_of(&device)?);
        Ok(Arc::new(Self {
            pool,
            pointers: Pointers::new(),
            log: settings.log(info.device)?,
            streams,
            uses: RwLock::default(),
            hooks: Mutex::default(),
            graphs: Mutex::default(),
            clients: Clients::new(),
            backing_is_chosen: settings.choose_backing(),
            info,
            is_default: AtomicBool::new(false),
        }))
    }

    /// The argument, unless it is null or inherited.
    #[inline(always)]
    pub(crate) fn usable(pool: Option<&Self>) -> Result<&Self> {
        Some(given(pool, "pool")?).filter(|pool| !pool.is_inherited()).ok_or_else(Failure::inherited)
    }

    #[inline(always)]
    pub(crate) fn is_inherited(&self) -> bool {
        self.streams.device().is_inherited()
    }

    /// Logs the `outcome` of a request, if there is a log and it was for any bytes.
    #[inline]
    pub(crate) fn log_allocation(&self, outcome: &ebbpool::Result<Block>, size: u64, stream: &Stream) {
        if let Some(log) = self.log.as_ref().filter(|_| size > 0) {
            log.rows.allocated(outcome, size, stream.as_raw());
        }
    }

    /// Another count.
    pub(crate) fn share(&self) -> Arc<Self> {
        // SAFETY: every pool is in an `Arc`, and the caller holds a count.
        unsafe {
            Arc::increment_strong_count(self);
            Arc::from_raw(self)
        }
    }
}

impl Drop for ebbpool_pool {
    /// Another thread may keep the core's pool for a moment, under a lock of ours. It must find no foreign code to run.
    fn drop(&mut self) {
        let hooks = std::mem::take(&mut locked(&self.hooks).1);
        hooks.into_iter().for_each(|(_, id)| _ = self.pool.remove_hook(id));
    }
}

/// Makes a pool, with one count.
///
/// `settings` is NULL, or strings such as "limit=4GiB" followed by NULL. The names are backend, device, limit,
/// soft_limit, slack, initial_size, headroom, release, pressure, upstream, legacy_ipc, shareable, track, log and
/// history. One that is not given is read from its variable, such as EBBPOOL_LIMIT.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ebbpool_pool_create(
    settings: *const *const c_char,
    out: Option<&mut MaybeUninit<*mut ebbpool_pool>>,
) -> ebbpool_status {
    entry!(ebbpool_pool_create(settings, out) {
        // SAFETY: the caller's promise.
        let (out, settings) = (given(out, "out")?, Settings::new(&unsafe { strings(settings) })?);
        out.write(Arc::into_raw(ebbpool_pool::new(&settings, settings.device(None)?)?).cast_mut());
        Ok(())
    })
}

/// Adds a count.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ebbpool_pool_retain(pool: Option<&ebbpool_pool>) -> ebbpool_status {
    entry!(ebbpool_pool_retain(pool) {
        given(pool, "pool").map(|pool| std::mem::forget(pool.share()))
    })
}

/// Gives up a count, and ignores NULL. The last one removes the hooks, waits for the work that may still use the pool's
/// memory, and gives it all back, pointers that were never freed too.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ebbpool_pool_release(pool: *mut ebbpool_pool) -> ebbpool_status {
    entry!(ebbpool_pool_release(pool) {
        // SAFETY: the caller gives up its count of a pool that is in an `Arc`.
        unsafe {
            if pool.as_ref().is_some_and(|pool| !pool.is_inherited()) {
                Arc::decrement_strong_count(pool);
            }
        }
        Ok(())
    })
}

/// Says what the pool is.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ebbpool_pool_describe(
    pool: Option<&ebbpool_pool>,
    out: *mut ebbpool_pool_info,
    size: usize,
) -> ebbpool_status {
    entry!(ebbpool_pool_describe(pool, out, size) {
        let pool = given(pool, "pool")?;
        let mut info = pool.info;
        if !pool.is_inherited() {
            info.limit_bytes = pool.pool.limit_bytes().unwrap_or(EBBPOOL_NONE);
        }
        // SAFETY: the caller's promise.
        unsafe { report(out, size, info) };
        Ok(())
    })
}

/// The bytes that `text` means on the pool's device: "512MiB", "1.5 GB" or "80%".
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ebbpool_parse_size(
    pool: Option<&ebbpool_pool>,
    text: *const c_char,
    out: Option<&mut MaybeUninit<u64>>,
) -> ebbpool_status {
    entry!(ebbpool_parse_size(pool, text, out) {
        // SAFETY: the caller's promise.
        let text = given((!text.is_null()).then(|| unsafe { CStr::from_ptr(text) }), "text")?;
        given(out, "out")?.write(text.to_string_lossy().parse::<Size>()?.bytes_on(given(pool, "pool")?.pool.device()));
        Ok(())
    })
}

/// The pool's figures now. It briefly holds up every stream's allocations.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ebbpool_get_stats(
    pool: Option<&ebbpool_pool>,
    out: *mut ebbpool_stats,
    size: usize,
) -> ebbpool_status {
    entry!(ebbpool_get_stats(pool, out, size) {
        // SAFETY: the caller's promise.
        ebbpool_pool::usable(pool).map(|pool| unsafe { report(out, size, pool.pool.stats().into()) })
    })
}
