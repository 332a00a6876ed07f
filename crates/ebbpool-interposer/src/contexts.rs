//! Questions about contexts, none of which starts one.

use std::ffi::{c_int, c_uint};

use crate::driver::{Opaque, Ordinal, Status, check, fetch, real};

/// Tells one context from every other. A reset keeps a primary context's address, and changes this.
pub type Id = u64;

/// 0 if the thread has none.
#[inline]
pub fn current() -> Opaque {
    // SAFETY: it takes only its result.
    unsafe { fetch!(cuCtxGetCurrent(_) -> Opaque) }.unwrap_or(0)
}

/// That of the thread's context, or 0 if it has none, or none that is running.
#[inline]
pub fn current_id() -> Id {
    // SAFETY: null means the current one.
    unsafe { id_of(0) }.unwrap_or(0)
}

pub fn current_device() -> Result<Ordinal, Status> {
    // SAFETY: it takes only its result.
    unsafe { fetch!(cuCtxGetDevice(_) -> Ordinal) }
}

pub fn devices() -> std::ops::Range<Ordinal> {
    // SAFETY: it takes only its result.
    0..unsafe { fetch!(cuDeviceGetCount(_) -> c_int) }.unwrap_or(0)
}

/// The primary context of `device`, if it is running.
pub fn primary(device: Ordinal) -> Option<Opaque> {
    // SAFETY: the pointer is to a temporary, and the release undoes the retain.
    unsafe {
        let is_active = fetch!(cuDevicePrimaryCtxGetState(device => Ordinal, &mut 0 => *mut c_uint; _) -> c_int);
        is_active.ok().filter(|&is_active| is_active != 0)?;
        let context = fetch!(cuDevicePrimaryCtxRetain(_, device => Ordinal) -> Opaque).ok()?;
        let _ = real!(cuDevicePrimaryCtxRelease_v2(device => Ordinal));
        Some(context)
    }
}

/// # Safety
/// `stream` is alive.
pub unsafe fn of_stream(stream: Opaque) -> Result<Opaque, Status> {
    // SAFETY: the caller's contract.
    unsafe { fetch!(cuStreamGetCtx(stream => Opaque; _) -> Opaque) }
}

/// # Safety
/// `context` is alive, or primary.
pub unsafe fn id_of(context: Opaque) -> Result<Id, Status> {
    // SAFETY: the caller's contract.
    unsafe { fetch!(cuCtxGetId(context => Opaque; _) -> Id) }
}

/// Whether `context` is no longer the one that had this `id`.
///
/// # Safety
/// `context` is alive, or primary.
pub unsafe fn was_reset(context: Opaque, id: Id) -> bool {
    const INVALID_CONTEXT: Status = 201;
    const CONTEXT_IS_DESTROYED: Status = 709;
    // SAFETY: the caller's contract.
    match unsafe { id_of(context) } {
        Ok(now) => now != id,
        Err(status) => matches!(status, INVALID_CONTEXT | CONTEXT_IS_DESTROYED),
    }
}

/// # Safety
/// `context` is alive, or primary.
pub unsafe fn device_of(context: Opaque) -> Result<Ordinal, Status> {
    // SAFETY: the caller's contract.
    unsafe { inside(context, current_device) }
}

/// Does `work` with `context` current.
///
/// # Safety
/// `context` is alive, or primary.
pub unsafe fn inside<T>(context: Opaque, work: impl FnOnce() -> Result<T, Status>) -> Result<T, Status> {
    if current() == context {
        return work();
    }
    // SAFETY: the caller's contract, and the pop undoes the push.
    unsafe {
        check(real!(cuCtxPushCurrent_v2(context => Opaque)))?;
        let outcome = work();
        let _ = fetch!(cuCtxPopCurrent_v2(_) -> Opaque);
        outcome
    }
}
