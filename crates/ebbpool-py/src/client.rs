//! A library's share of a pool, and the owner of each block that it is given.

use std::ffi::CString;
use std::mem::MaybeUninit;

use ebbpool_capi::*;
use pyo3::prelude::*;

use crate::package;
use crate::pool::{Fields, Pool, PoolRef, fetch_struct, fields};
use crate::status::{check, fetch, run};

/// The client of this name in `pool`. With `after_device`, its frees are as `cudaFree`'s.
#[pyclass(frozen, module = "ebbpool._native")]
pub struct Client {
    pool: PoolRef,
    client: ebbpool_client,
}

impl Client {
    /// The `_key` of its pool.
    pub fn pool_key(&self) -> usize {
        self.pool.key()
    }
}

#[pymethods]
impl Client {
    #[new]
    #[pyo3(signature = (pool, name, *, after_device = false))]
    fn new(py: Python<'_>, pool: &Pool, name: CString, after_device: bool) -> PyResult<Self> {
        let (pool, flags) = (pool.handle.share(py)?, if after_device { EBBPOOL_REUSE_AFTER_DEVICE } else { 0 });
        // SAFETY: here and below, we hold a reference to the pool. The name is a string.
        let client = fetch(py, |out| unsafe { ebbpool_client_open(pool.get(), name.as_ptr(), flags, Some(out)) })?;
        Ok(Self { pool, client })
    }

    /// `stream` must be alive.
    pub fn allocate(this: &Bound<'_, Self>, size: usize, stream: usize) -> PyResult<Block> {
        let (py, Self { pool, client }) = (this.py(), this.get());
        // SAFETY: the stream is the caller's to vouch for, and the result starts as null.
        let (status, ptr) = py.detach(|| unsafe {
            let mut out = MaybeUninit::zeroed();
            let status = ebbpool_client_allocate(pool.get(), *client, size, 1, stream as _, 0, Some(&mut out));
            (status, out.assume_init() as usize)
        });
        // Not through `fetch`, as the caller is a framework.
        check(py, status).map(|()| Block { client: this.clone().unbind(), ptr, size })
    }

    fn stats(&self, py: Python<'_>) -> PyResult<Fields> {
        // SAFETY: `fetch_struct` gives a structure with its size.
        let stats =
            fetch_struct(py, |out, size| unsafe { ebbpool_client_get_stats(self.pool.get(), self.client, out, size) })?;
        Ok(fields!(stats, live_bytes, held_bytes))
    }

    fn set_limit(&self, py: Python<'_>, bytes: Option<u64>) -> PyResult<()> {
        // SAFETY: as in `new`.
        run(py, || unsafe { ebbpool_client_set_limit(self.pool.get(), self.client, bytes.unwrap_or(EBBPOOL_NONE)) })
    }

    fn trim(&self, py: Python<'_>) -> PyResult<()> {
        // SAFETY: as in `new`.
        run(py, || unsafe { ebbpool_client_trim(self.pool.get(), self.client) })
    }
}

/// Memory that is freed when this is dropped.
#[pyclass(frozen, module = "ebbpool._native")]
pub struct Block {
    client: Py<Client>,
    #[pyo3(get)]
    pub ptr: usize,
    #[pyo3(get)]
    size: usize,
}

impl Drop for Block {
    fn drop(&mut self) {
        let (Client { pool, client }, pointer) = (self.client.get(), self.ptr);
        // SAFETY: we hold a reference to the pool. There is nobody to tell of a failure.
        let free = || _ = unsafe { ebbpool_client_free(pool.get(), *client, pointer as _, std::ptr::null(), 0) };
        package::detached(free);
    }
}
