//! Streams: our own, and the `stream=` argument.

use ebbpool_capi::*;
use pyo3::prelude::*;

use crate::package;
use crate::pool::{Pool, PoolRef};
use crate::status::{fetch_address, run};

/// A stream's value, which the caller's argument keeps alive for the length of one call.
#[derive(Clone, Copy)]
pub struct RawStream(pub usize);

pub type StreamArgument<'a, 'py> = Option<&'a Bound<'py, PyAny>>;

impl RawStream {
    #[inline]
    pub fn of(stream: StreamArgument<'_, '_>) -> PyResult<Self> {
        let Some(stream) = stream else { return Ok(Self(0)) };
        if let Ok(ours) = stream.cast_exact::<Stream>() {
            return Ok(ours.get().raw);
        }
        let plain = stream.is_exact_instance_of::<pyo3::types::PyInt>().then(|| stream.extract().ok()).flatten();
        plain.map_or_else(|| package::call(stream.py(), "stream_value", (stream,))?.extract(), Ok).map(Self)
    }

    pub fn get(self) -> ebbpool_stream {
        self.0 as ebbpool_stream
    }
}

/// A new stream on the device of `pool`, or of the default pool. Every pool on that device can use it.
///
/// It does not synchronize with the default stream, and must not capture a graph.
///
/// >>> first, second = ebbpool.Stream(), ebbpool.Stream()
/// >>> ebbpool.zeros(2, stream=first).to_numpy(stream=second).tolist()  # second waits for first
/// [0.0, 0.0]
#[allow(clippy::doc_lazy_continuation, reason = "it is a Python doctest, not a quotation")]
#[pyclass(frozen, weakref, module = "ebbpool")]
pub struct Stream {
    raw: RawStream,
    pool: PoolRef,
}

#[pymethods]
impl Stream {
    #[new]
    #[pyo3(signature = (pool = None))]
    fn new(py: Python<'_>, pool: Option<Bound<'_, Pool>>) -> PyResult<Self> {
        let pool = match pool {
            Some(pool) => pool,
            None => package::call(py, "default_pool", ())?.cast_into()?,
        };
        let pool = pool.get().handle.share(py)?;
        // SAFETY: we hold a reference to the pool.
        let raw = fetch_address(py, |out| unsafe { ebbpool_stream_create(pool.get(), 0, Some(out)) })?;
        Ok(Self { raw: RawStream(raw), pool })
    }

    /// Its `cudaStream_t`, which is valid while this object lives.
    #[getter]
    fn ptr(&self) -> usize {
        self.raw.0
    }

    /// Waits for all the work queued on it so far.
    fn synchronize(&self, py: Python<'_>) -> PyResult<()> {
        // SAFETY: we hold a reference to the pool, and the stream is ours.
        run(py, || unsafe { ebbpool_stream_synchronize(self.pool.get(), self.raw.get()) })
    }

    fn __cuda_stream__(&self) -> (u32, usize) {
        (0, self.raw.0)
    }

    fn __repr__(&self) -> String {
        format!("<ebbpool.Stream {:#x}>", self.raw.0)
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        // SAFETY: we hold a reference to the pool, and a call that was given this object would still hold it.
        package::detached(|| _ = unsafe { ebbpool_stream_release(self.pool.get(), self.raw.get()) });
    }
}
