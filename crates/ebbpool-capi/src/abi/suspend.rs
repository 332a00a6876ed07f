//! Moving live memory to the host and back, and naming the parts to move.

use std::ffi::{c_char, c_void};
use std::mem::MaybeUninit;
use std::sync::PoisonError;

use ebbpool::Selection;

use crate::abi::entry::{entry, non_null, string, strings, usable, write_versioned};
use crate::runtime::pool::ebbpool_pool;
use crate::runtime::records::{ebbpool_resumed, ebbpool_suspended};
use crate::runtime::status::ebbpool_status;

/// Names a tag that is open.
pub type ebbpool_tag_scope = u64;

/// # Safety
/// Each is null, or strings that end with a null pointer.
unsafe fn selection(tags: *const *const c_char, discard: *const *const c_char) -> Selection {
    // SAFETY: the caller's contract.
    let names = |list| unsafe { strings(list) }.into_iter().map(|name| String::from_utf8_lossy(&name).into_owned());
    if tags.is_null() { Selection::all() } else { Selection::tags(names(tags)) }.discard(names(discard))
}

/// Waits for the device, moves live memory to the host, and gives the device's back. No address changes, and work on the
/// memory is still right, only slower. Too little host memory is `EBBPOOL_OUT_OF_MEMORY`, and then nothing has moved.
///
/// `tags` is NULL for all memory, or names followed by NULL. `discard` is NULL, or names further tags whose contents are
/// not kept: those are arbitrary until their resume, and zeros after it. `out` may be NULL.
///
/// Nothing may start to use the pool's memory until it returns, though other threads' calls on buffers wait. Memory that is
/// registered with NCCL or for RDMA must have been given to `ebbpool_mark_registered`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ebbpool_suspend(
    pool: Option<&ebbpool_pool>,
    tags: *const *const c_char,
    discard: *const *const c_char,
    out: *mut ebbpool_suspended,
    size: usize,
) -> ebbpool_status {
    entry!(ebbpool_suspend(pool, tags, discard, out, size) {
        let pool = usable(pool)?;
        let _exclusive = pool.buffer_lock().write().unwrap_or_else(PoisonError::into_inner);
        // SAFETY: the caller's contract.
        unsafe { write_versioned(out, size, pool.core().suspend_with(&selection(tags, discard))?.into()) };
        Ok(())
    })
}

/// Brings what is suspended of `tags` back to the device, under the rules of `ebbpool_suspend`. If that has no room, it
/// brings nothing, and gives `EBBPOOL_OUT_OF_MEMORY`. It also brings as much of their spilled memory as fits.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ebbpool_resume(
    pool: Option<&ebbpool_pool>,
    tags: *const *const c_char,
    out: *mut ebbpool_resumed,
    size: usize,
) -> ebbpool_status {
    entry!(ebbpool_resume(pool, tags, out, size) {
        let pool = usable(pool)?;
        let exclude = || pool.buffer_lock().write().unwrap_or_else(PoisonError::into_inner);
        // SAFETY: the caller's contract.
        unsafe { write_versioned(out, size, pool.core().resume_excluding(&selection(tags, std::ptr::null()), exclude)?.into()) };
        Ok(())
    })
}

/// Takes the host memory that `ebbpool_suspend` would need now, which is most of its time. Other threads may go on working.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ebbpool_prepare_suspend(
    pool: Option<&ebbpool_pool>,
    tags: *const *const c_char,
    discard: *const *const c_char,
) -> ebbpool_status {
    entry!(ebbpool_prepare_suspend(pool, tags, discard) {
        // SAFETY: the caller's contract.
        Ok(usable(pool)?.core().prepare_suspend(&unsafe { selection(tags, discard) })?)
    })
}

/// Tags all that this thread allocates from the pool until `ebbpool_tag_end`. The innermost tag counts.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ebbpool_tag_begin(
    pool: Option<&ebbpool_pool>,
    name: *const c_char,
    out: Option<&mut MaybeUninit<ebbpool_tag_scope>>,
) -> ebbpool_status {
    entry!(ebbpool_tag_begin(pool, name, out) {
        // SAFETY: the caller's contract.
        let (pool, name, out) = (usable(pool)?, unsafe { string(name, "name") }?, non_null(out, "out")?);
        out.write(pool.tags().insert(pool.core().tag(&name.to_string_lossy())?));
        Ok(())
    })
}

/// Ends a tag, on any thread. Its blocks keep it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ebbpool_tag_end(pool: Option<&ebbpool_pool>, scope: ebbpool_tag_scope) -> ebbpool_status {
    entry!(ebbpool_tag_end(pool, scope) {
        let pool = non_null(pool, "pool")?;
        if pool.is_inherited() { Ok(()) } else { pool.tags().remove(scope) }
    })
}

/// Says that `size` bytes at `pointer` are registered with NCCL or for RDMA, so that suspending and compacting leave them
/// in place. They must be on the device.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ebbpool_mark_registered(
    pool: Option<&ebbpool_pool>,
    pointer: *const c_void,
    size: usize,
) -> ebbpool_status {
    entry!(ebbpool_mark_registered(pool, pointer, size) {
        Ok(usable(pool)?.core().mark_registered(pointer as u64, size as u64)?)
    })
}

/// Undoes one `ebbpool_mark_registered` at `pointer`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ebbpool_unmark_registered(
    pool: Option<&ebbpool_pool>,
    pointer: *const c_void,
) -> ebbpool_status {
    entry!(ebbpool_unmark_registered(pool, pointer) {
        Ok(usable(pool)?.core().unmark_registered(pointer as u64)?)
    })
}
