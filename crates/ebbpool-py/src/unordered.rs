//! Memory for a library that names no stream: it is ready for all of them at once, and is reused after the whole device.

use std::mem::MaybeUninit;

use ebbpool_capi::*;
use pyo3::prelude::*;

use crate::package;
use crate::pool::Pool;
use crate::status::{check, fetch_address, run};
use crate::stream::RawStream;

#[pyclass(frozen, module = "ebbpool._native")]
pub struct Unordered {
    handle: ebbpool_buffer,
    #[pyo3(get)]
    ptr: usize,
    #[pyo3(get)]
    size: usize,
}

#[pymethods]
impl Unordered {
    /// It waits for `stream`. With nothing else queued there, that is a wait for the memory's last owner only.
    #[new]
    fn new(py: Python<'_>, pool: &Pool, size: usize, stream: &Bound<'_, PyAny>) -> PyResult<Self> {
        let (stream, mut out) = (RawStream::of(Some(stream))?, MaybeUninit::new(0));
        // SAFETY: the pool is counted, and the stream is the caller's to vouch for.
        let create = || unsafe { ebbpool_buffer_create(pool.count.get(), size, stream.get(), Some(&mut out)) };
        // Not through `fetch`, as the caller is a framework.
        check(py, py.detach(create))?;
        // SAFETY: it was initialized.
        let mut memory = Self { handle: unsafe { out.assume_init() }, ptr: 0, size };
        let handle = memory.handle;
        // SAFETY: as above.
        memory.ptr = fetch_address(py, |out| unsafe { ebbpool_buffer_export(handle, stream.get(), true, Some(out)) })?;
        // SAFETY: as above.
        run(py, || unsafe { ebbpool_stream_synchronize(pool.count.get(), stream.get()) }).map(|()| memory)
    }
}

impl Drop for Unordered {
    fn drop(&mut self) {
        // SAFETY: any handle may be passed. There is nobody to tell of a failure.
        package::detached(|| _ = unsafe { ebbpool_buffer_free(self.handle, None) });
    }
}
