//! Announcing every graph capture to the pools, and keeping our own waits out of them.
//!
//! The streams are the caller's, and so alive.

use std::ffi::c_int;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{PoisonError, RwLock};

use ebbpool_capi::*;

use crate::contexts;
use crate::driver::{Opaque, SUCCESS, Status, fetch};

/// It rises before a capture begins.
static OPEN: AtomicUsize = AtomicUsize::new(0);
/// Shared by each wait that would end a capture.
static WAITS: ProcessLocal<RwLock<()>> = ProcessLocal::new();

pub unsafe fn begin(stream: Opaque, call: impl Fn() -> Status) -> Status {
    OPEN.fetch_add(1, SeqCst);
    drop(WAITS.get().write());
    // SAFETY: the stream is the caller's.
    unsafe {
        let device = contexts::of_stream(stream).and_then(|context| contexts::device_of(context));
        let announced = device.is_ok_and(|device| ebbpool_capture_begins(device, stream as _) == EBBPOOL_OK);
        let status = call();
        match (announced, status == SUCCESS) {
            (true, true) => {}
            (true, false) => ended(stream),
            (false, true) => _ = ebbpool_watch_captures(false),
            (false, false) => _ = OPEN.fetch_sub(1, SeqCst),
        }
        status
    }
}

/// A call that fails may have ended the capture or not.
pub unsafe fn end(stream: Opaque, call: impl Fn() -> Status) -> Status {
    // SAFETY: the stream is the caller's.
    let (was_capturing, status) = (unsafe { is_capturing(stream) } == Ok(true), call());
    // SAFETY: likewise.
    if status == SUCCESS || was_capturing && unsafe { is_capturing(stream) } != Ok(true) {
        ended(stream);
    }
    status
}

/// The capture that began on `stream`, if any, is over.
pub fn ended(stream: Opaque) {
    // SAFETY: only the value is used.
    if unsafe { ebbpool_capture_ended(stream as _) } == EBBPOOL_OK {
        OPEN.fetch_sub(1, SeqCst);
    }
}

/// It fails for the legacy stream while a blocking stream is capturing.
#[inline(always)]
pub unsafe fn is_capturing(stream: Opaque) -> Result<bool, Status> {
    if OPEN.load(SeqCst) == 0 {
        return Ok(false);
    }
    // SAFETY: the stream is the caller's.
    unsafe { fetch!(cuStreamIsCapturing(stream => Opaque; _) -> c_int) }.map(|capture| capture != 0)
}

/// Does `wait`, unless a capture is open. None begins meanwhile, so `wait` must run no hook.
pub fn outside<T>(wait: impl FnOnce() -> T) -> Option<T> {
    let _shared = WAITS.get().read().unwrap_or_else(PoisonError::into_inner);
    (!any_is_open()).then(wait)
}

pub fn any_is_open() -> bool {
    OPEN.load(SeqCst) > 0
}
