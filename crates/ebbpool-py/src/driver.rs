//! Telling the pools what the rest of the process does with the driver.

use ebbpool_capi::*;
use pyo3::prelude::*;

use crate::status::run;

/// Gets in front of the driver, unless that is loaded already or missing, and says whether it did.
#[pyfunction]
pub fn interpose() -> bool {
    ebbpool_interposer::interpose()
}

/// Announces a capture that this thread is about to begin. `stream` must live until `capture_ended`.
#[pyfunction]
pub fn capture_begins(py: Python<'_>, device: i32, stream: usize) -> PyResult<()> {
    // SAFETY: the stream is the caller's to vouch for.
    run(py, || unsafe { ebbpool_capture_begins(device, stream as ebbpool_stream) })
}

/// Does nothing if the end of the stream has ended the announcement.
#[pyfunction]
pub fn capture_ended(py: Python<'_>, stream: usize) {
    // SAFETY: only the value is used.
    py.detach(|| _ = unsafe { ebbpool_capture_ended(stream as ebbpool_stream) });
}

#[pyfunction]
pub fn expect_peer_copies(py: Python<'_>) -> PyResult<()> {
    // SAFETY: it takes nothing.
    run(py, || unsafe { ebbpool_expect_peer_copies() })
}
