//! Making pools, counting references to them, and asking about them.

use std::ffi::c_char;
use std::mem::MaybeUninit;
use std::sync::Arc;

use ebbpool::Size;
use ebbpool_settings::Settings;

use crate::abi::entry::{entry, non_null, string, strings, usable, write_versioned};
use crate::runtime::pool::ebbpool_pool;
use crate::runtime::records::{ebbpool_pool_info, ebbpool_stats};
use crate::runtime::status::ebbpool_status;

/// Makes a pool, with one reference.
///
/// `settings` is NULL, or strings such as "limit=4GiB" followed by NULL. The names are backend, device, limit,
/// soft_limit, slack, initial_size, headroom, release, pressure, upstream, legacy_ipc, shareable, control, spill,
/// keep_host_memory, track, log and history. One that is not given is read from its variable, such as EBBPOOL_LIMIT.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ebbpool_pool_create(
    settings: *const *const c_char,
    out: Option<&mut MaybeUninit<*mut ebbpool_pool>>,
) -> ebbpool_status {
    entry!(ebbpool_pool_create(settings, out) {
        // SAFETY: the caller's contract.
        let (out, settings) = (non_null(out, "out")?, Settings::with_variables(&unsafe { strings(settings) })?);
        out.write(Arc::into_raw(ebbpool_pool::new(&settings, settings.open_device(None)?)?).cast_mut());
        Ok(())
    })
}

/// Adds a reference.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ebbpool_pool_retain(pool: Option<&ebbpool_pool>) -> ebbpool_status {
    entry!(ebbpool_pool_retain(pool) {
        non_null(pool, "pool").map(|pool| std::mem::forget(pool.share()))
    })
}

/// Gives up a reference, and ignores NULL. The last one removes the hooks, waits for the work that may still use the
/// pool's memory, and gives it all back, pointers that were never freed too.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ebbpool_pool_release(pool: *mut ebbpool_pool) -> ebbpool_status {
    entry!(ebbpool_pool_release(pool) {
        // SAFETY: the caller gives up its reference to a pool that is in an `Arc`.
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
        let info = non_null(pool, "pool")?.describe();
        // SAFETY: the caller's contract.
        unsafe { write_versioned(out, size, info) };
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
        // SAFETY: the caller's contract.
        let text = unsafe { string(text, "text") }?;
        let (out, size) = (non_null(out, "out")?, text.to_string_lossy().parse::<Size>()?);
        out.write(size.bytes_on(non_null(pool, "pool")?.core().device()));
        Ok(())
    })
}

/// The pool's statistics now. It briefly holds up every stream's allocations.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ebbpool_get_stats(
    pool: Option<&ebbpool_pool>,
    out: *mut ebbpool_stats,
    size: usize,
) -> ebbpool_status {
    entry!(ebbpool_get_stats(pool, out, size) {
        // SAFETY: the caller's contract.
        usable(pool).map(|pool| unsafe { write_versioned(out, size, pool.core().stats().into()) })
    })
}
