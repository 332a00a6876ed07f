//! Hearing of graph captures by their streams, with no pool at hand.

use ebbpool::internal;

use crate::entry::ordinal;
use crate::status::{Failure, ebbpool_status};
use crate::streams::ebbpool_stream;

/// As `ebbpool_announce_capture`, for all pools on the GPU `device`, present and future, and a capture that this thread is
/// about to begin on `stream`. Call `ebbpool_capture_ended` once it is over, or has failed to begin.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ebbpool_capture_begins(device: i32, stream: ebbpool_stream) -> ebbpool_status {
    entry!(ebbpool_capture_begins(device, stream) {
        // SAFETY: the caller's promise.
        ordinal(device).map(|ordinal| unsafe { internal::capture_begins(ordinal, stream as usize) })
    })
}

/// Undoes one `ebbpool_capture_begins`. The stream may have been destroyed just now.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ebbpool_capture_ended(stream: ebbpool_stream) -> ebbpool_status {
    entry!(ebbpool_capture_ended(stream) {
        let unknown = || Failure::invalid(format!("no capture has been announced on the stream {stream:p}"));
        internal::capture_ended(stream as usize).then_some(()).ok_or_else(unknown)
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
