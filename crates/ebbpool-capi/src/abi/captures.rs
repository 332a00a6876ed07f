//! Announcing graph captures by their streams, with no pool at hand, and listening for announcements.

use std::ffi::c_void;

use ebbpool::internal;

use crate::abi::entry::{entry, non_null, ordinal};
use crate::runtime::captures;
use crate::runtime::status::ebbpool_status;
use crate::runtime::streams::ebbpool_stream;

/// Is told that an announcement is about to begin, or that one has ended.
pub type ebbpool_capture_listener = Option<unsafe extern "C" fn(begins: bool, user: *mut c_void)>;

/// Adds a listener to all later announcements in the process, for a collector that goes on after its hook has returned.
///
/// It runs with no lock held, on the thread that begins or ends one, and the capture waits for it. Announcements may
/// overlap. It is never removed, so its code and `user` must last. The child of a fork has none.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ebbpool_on_capture(listener: ebbpool_capture_listener, user: *mut c_void) -> ebbpool_status {
    entry!(ebbpool_on_capture(listener, user) {
        let (listener, user) = (non_null(listener, "listener")?, user as usize);
        // SAFETY: the caller's contract.
        captures::listen(move |begins| unsafe { listener(begins, user as *mut c_void) });
        Ok(())
    })
}

/// As `ebbpool_announce_capture`, for all pools on the GPU `device`, present and future, and a capture that this thread is
/// about to begin on `stream`. Call `ebbpool_capture_ended` once it is over, or has failed to begin.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ebbpool_capture_begins(device: i32, stream: ebbpool_stream) -> ebbpool_status {
    entry!(ebbpool_capture_begins(device, stream) {
        // SAFETY: the caller's contract.
        unsafe { captures::begin(ordinal(device)?, stream) };
        Ok(())
    })
}

/// Undoes one `ebbpool_capture_begins`. The stream may have been destroyed just now.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ebbpool_capture_ended(stream: ebbpool_stream) -> ebbpool_status {
    entry!(ebbpool_capture_ended(stream) {
        captures::end(stream)
    })
}

/// Promises that every capture in the process is announced, whoever begins it, or takes that back. Pools then fence all
/// streams whenever that is useful, so their clients share memory and give it back when idle. It needs CUDA 12.5.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ebbpool_watch_captures(watched: bool) -> ebbpool_status {
    entry!(ebbpool_watch_captures(watched) {
        internal::watch_gpus(watched);
        Ok(())
    })
}
