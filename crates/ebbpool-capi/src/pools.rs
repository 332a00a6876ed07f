//! Making pools, sharing them, and giving their memory back.

use std::ffi::{CStr, c_char};
use std::mem::MaybeUninit;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, PoisonError, RwLock};

use ebbpool::{Backend, Block, Device, HookId, Pool, Size, Stream};

use crate::choice::Choice;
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
    pub(crate) info: ebbpool_pool_info,
    /// Changes only under the lock of the default pools.
    is_default: AtomicBool,
}

/// For a `device`: the one that `EBBPOOL_DEVICE` names, or else the calling thread's current one. The
/// variable is not read again once it has led to a default pool.
pub const EBBPOOL_CURRENT_DEVICE: i32 = -1;

impl ebbpool_pool {
    fn new(settings: &Settings, (device, ordinal): (Device, u32)) -> Result<Arc<Self>> {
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

/// Gives a count of the pool that the whole process shares on `device`, Python included. Until one is set, it is made
/// on first use, from the EBBPOOL_* variables.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ebbpool_default_pool(
    device: i32,
    out: Option<&mut MaybeUninit<*mut ebbpool_pool>>,
) -> ebbpool_status {
    entry!(ebbpool_default_pool(device, out) {
        let (out, settings) = (given(out, "out")?, Settings::new(&[])?);
        if device < EBBPOOL_CURRENT_DEVICE {
            return Err(Failure::invalid(format!("{device} is not the number of a GPU")));
        }
        let current = || globals().choice.get().map_or_else(|| settings.choice(), |&choice| Ok(choice));
        let choice = u32::try_from(device).map_or_else(|_| current(), |ordinal| Ok(Choice::Fixed(ordinal)))?;
        let ordinal = choice.ordinal();
        let mut pools = locked(&globals().default_pools);
        let pool = match pools.iter().find(|pool| pool.info.device == u64::from(ordinal)) {
            Some(pool) => pool.clone(),
            None => {
                // The host stands in for every GPU.
                let device = settings.device(Some(ordinal))?;
                let same = pools.iter().find(|pool| *pool.pool.device() == device.0).cloned();
                same.map_or_else(|| ebbpool_pool::new(&settings, device).inspect(|new| pools.push(new.clone())), Ok)?
            }
        };
        pool.is_default.store(true, Relaxed);
        if device == EBBPOOL_CURRENT_DEVICE {
            globals().choice.get_or_init(|| choice);
        }
        out.write(Arc::into_raw(pool).cast_mut());
        Ok(())
    })
}

/// Says whether `ebbpool_default_pool` is known to give `pool` for `EBBPOOL_CURRENT_DEVICE`. If it is not, ask that.
/// This never blocks, so it is the fast way to check a pool that you have kept.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ebbpool_is_default_pool(
    pool: Option<&ebbpool_pool>,
    out: Option<&mut MaybeUninit<bool>>,
) -> ebbpool_status {
    entry!(ebbpool_is_default_pool(pool, out) {
        let (pool, out) = (given(pool, "pool")?, given(out, "out")?);
        let is_current = |choice: &Choice| u64::from(choice.ordinal()) == pool.info.device;
        out.write(pool.is_default.load(Relaxed) && !pool.is_inherited() && globals().choice.get().is_some_and(is_current));
        Ok(())
    })
}

/// Makes `pool` the default one of its device. What came from the one before must still be freed there.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ebbpool_set_default_pool(pool: Option<&ebbpool_pool>) -> ebbpool_status {
    entry!(ebbpool_set_default_pool(pool) {
        let (pool, mut pools) = (ebbpool_pool::usable(pool)?, locked(&globals().default_pools));
        let before = pools.extract_if(.., |other| other.info.device == pool.info.device).next();
        before.iter().for_each(|before| before.is_default.store(false, Relaxed));
        pool.is_default.store(true, Relaxed);
        pools.push(pool.share());
        // Closing it runs foreign code.
        drop(pools);
        drop(before);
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

/// Says what the pool is. `size` is `sizeof *out`, here and in every call that fills in a structure.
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
            info.limit_bytes = pool.pool.limit().unwrap_or(EBBPOOL_NONE);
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

/// Returns wholly free memory until at most `keep` bytes are held. With `wait`, it waits for the streams that freed
/// that memory, and without, it leaves what queued work may still use. `out` may be NULL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ebbpool_trim(
    pool: Option<&ebbpool_pool>,
    keep: u64,
    wait: bool,
    out: *mut ebbpool_trimmed,
    size: usize,
) -> ebbpool_status {
    entry!(ebbpool_trim(pool, keep, wait, out, size) {
        let pool = &ebbpool_pool::usable(pool)?.pool;
        let trimmed = if wait { pool.trim(keep) } else { pool.try_trim(keep) }?;
        // SAFETY: the caller's promise.
        unsafe { report(out, size, trimmed.into()) };
        Ok(())
    })
}

/// Waits for the device, trims, and splits partly used physical memory so that less is held. No address changes, but
/// live pages are copied and briefly unmapped. `out` may be NULL.
///
/// Without `force`, it copies only buffers that were never exported, and other threads' calls on them wait. With it, it
/// copies any live memory: nothing may start to use the pool's memory until it returns, and none may be registered with
/// NCCL or for RDMA. Either way, work on an address from `ebbpool_buffer_use` must be queued before it begins.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ebbpool_compact(
    pool: Option<&ebbpool_pool>,
    force: bool,
    out: *mut ebbpool_compacted,
    size: usize,
) -> ebbpool_status {
    entry!(ebbpool_compact(pool, force, out, size) {
        let pool = ebbpool_pool::usable(pool)?;
        let alone = pool.uses.write().unwrap_or_else(PoisonError::into_inner);
        let mut buffers = globals().references.of(pool);
        buffers.retain(|buffer| !buffer.is_empty() && !buffer.is_exported());
        let blocks: Vec<_> = buffers.iter().map(|buffer| (buffer.address(), buffer.len() as u64)).collect();
        // SAFETY: the caller's promise with `force`. Without, these buffers are kept live and out of use.
        let compacted = unsafe { if force { pool.pool.compact() } else { pool.pool.compact_only(&blocks) } };
        drop(alone);
        // SAFETY: the caller's promise.
        unsafe { report(out, size, compacted?.into()) };
        Ok(())
    })
}
