//! A library's share of a pool, and the owner of each block that it is given.

use std::ffi::CString;
use std::mem::MaybeUninit;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use ebbpool_capi::*;
use pyo3::prelude::*;

use crate::package;
use crate::pool::{Fields, Pool, PoolRef, fetch_struct, fields};
use crate::status::{check, fetch, fetch_attached, run, without_gil_for_library};

static IS_OBSERVED: AtomicBool = AtomicBool::new(false);

/// Turns on or off the calls to Python that tell a library's own hooks of each allocation and free.
#[pyfunction]
pub fn observe_clients(observed: bool) {
    IS_OBSERVED.store(observed, Relaxed);
}

#[inline(always)]
pub fn is_observed() -> bool {
    IS_OBSERVED.load(Relaxed)
}

/// The client of this name in `pool`. With `after_device`, its frees are as `cudaFree`'s.
///
/// While clients are observed, `on_free` is called with a dropped block's address and size, and `False` before its free,
/// and again with `True` after it.
#[pyclass(frozen, module = "ebbpool._native")]
pub struct Client {
    pool: PoolRef,
    client: ebbpool_client,
    on_free: Option<Py<PyAny>>,
}

impl Client {
    /// Whether its pool is still its device's default one.
    pub fn is_in_default_pool(&self, py: Python<'_>) -> PyResult<bool> {
        // SAFETY: we hold a reference to the pool.
        fetch_attached(py, |_, out| unsafe { ebbpool_is_default_of_its_device(self.pool.get(), Some(out)) })
    }
}

#[pymethods]
impl Client {
    #[new]
    #[pyo3(signature = (pool, name, *, after_device = false, on_free = None))]
    fn new(
        py: Python<'_>,
        pool: &Pool,
        name: CString,
        after_device: bool,
        on_free: Option<Py<PyAny>>,
    ) -> PyResult<Self> {
        let (pool, flags) = (pool.handle.share(py)?, if after_device { EBBPOOL_REUSE_AFTER_DEVICE } else { 0 });
        // SAFETY: here and below, we hold a reference to the pool. The name is a string.
        let client = fetch(py, |out| unsafe { ebbpool_client_open(pool.get(), name.as_ptr(), flags, Some(out)) })?;
        Ok(Self { pool, client, on_free })
    }

    /// `stream` must be alive.
    pub fn allocate(this: &Bound<'_, Self>, size: usize, stream: usize) -> PyResult<Block> {
        let (py, Self { pool, client, .. }) = (this.py(), this.get());
        let mut out = MaybeUninit::uninit();
        // SAFETY: the stream is the caller's to vouch for, we have the GIL, and a call that succeeds writes `out`.
        let memory = unsafe {
            let blocking: ebbpool_blocking = Some(without_gil_for_library);
            check(
                py,
                ebbpool_client_allocate_block(pool.get(), *client, size, stream as _, 0, blocking, Some(&mut out)),
            )?;
            out.assume_init()
        };
        Ok(Block {
            client: this.clone().unbind(),
            ptr: memory.pointer as usize,
            size,
            memory: Memory(memory),
            is_freed: AtomicBool::new(false),
        })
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

/// Memory that is freed when this is dropped, if not before.
#[pyclass(frozen, module = "ebbpool._native")]
pub struct Block {
    client: Py<Client>,
    #[pyo3(get)]
    pub ptr: usize,
    #[pyo3(get)]
    size: usize,
    memory: Memory,
    is_freed: AtomicBool,
}

struct Memory(ebbpool_block);

// SAFETY: its pointer is never followed here, and any thread may free a block.
unsafe impl Send for Memory {}
// SAFETY: a shared one is only read.
unsafe impl Sync for Memory {}

impl Block {
    #[cold]
    fn tell_free(&self, is_over: bool) {
        let Some(on_free) = &self.client.get().on_free else { return };
        package::attached(|py| {
            package::keeping_exception(py, || {
                let arguments = (self.ptr, self.size, is_over).into_pyobject(py);
                if let Err(error) = arguments.and_then(|arguments| package::call_object(on_free.bind(py), &arguments)) {
                    error.write_unraisable(py, None);
                }
            });
        });
    }

    /// # Safety
    /// `stream` is alive.
    unsafe fn free_once(&self, stream: ebbpool_stream) -> ebbpool_status {
        if self.is_freed.swap(true, Relaxed) {
            return EBBPOOL_OK;
        }
        let (Client { pool, client, .. }, mut memory) = (self.client.get(), ebbpool_block { ..self.memory.0 });
        // SAFETY: we hold a reference to the pool, and the flag keeps the block's other copy from being used.
        unsafe {
            let listed = ebbpool_client_list_block(pool.get(), Some(&mut memory));
            if listed != EBBPOOL_OK {
                return listed;
            }
            ebbpool_client_free(pool.get(), *client, memory.pointer, &raw const stream, 1)
        }
    }
}

#[pymethods]
impl Block {
    /// Frees it now. Its own stream gets it again only after the work queued on `stream`, which must be alive. After a
    /// failure it is never reused, as that work may still need it.
    fn free_after(&self, py: Python<'_>, stream: usize) -> PyResult<()> {
        // SAFETY: the stream is the caller's to vouch for.
        run(py, || unsafe { self.free_once(stream as ebbpool_stream) })
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        if *self.is_freed.get_mut() {
            return;
        }
        let observed = is_observed().then(|| self.tell_free(false));
        let (Client { pool, client, .. }, memory) = (self.client.get(), &mut self.memory.0);
        // SAFETY: we hold a reference to the pool, and the GIL is given up only where it is held. There is nobody to tell
        // of a failure.
        let mut free = |blocking| _ = unsafe { ebbpool_client_free_block(pool.get(), *client, Some(memory), blocking) };
        Python::try_attach(|_| free(Some(without_gil_for_library))).unwrap_or_else(|| free(None));
        observed.inspect(|()| self.tell_free(true));
    }
}
