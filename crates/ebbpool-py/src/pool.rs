//! The base of `ebbpool.Pool`: a reference to a C pool, the allocation path, and the bare calls for the rest.

use std::ffi::CString;
use std::ptr::null;

use ebbpool_capi::*;
use pyo3::prelude::*;

use crate::array::Array;
use crate::dtype::{DTYPES, Dtype};
use crate::layout::{Layout, axes};
use crate::reference::Reference;
use crate::status::{check, fetch, fetch_address, fetch_attached, run};
use crate::stream::{RawStream, StreamArgument};
use crate::{dlpack, hooks, package};

/// One reference to the pool at this address.
pub struct PoolRef(usize);

impl PoolRef {
    pub fn get(&self) -> Option<&ebbpool_pool> {
        // SAFETY: the reference keeps it alive. It may be another copy's, so it is only ever passed back.
        unsafe { (self.0 as *const ebbpool_pool).as_ref() }
    }

    pub fn key(&self) -> usize {
        self.0
    }

    pub fn share(&self, py: Python<'_>) -> PyResult<Self> {
        // SAFETY: we hold a reference to the pool.
        check(py, unsafe { ebbpool_pool_retain(self.get()) }).map(|()| Self(self.0))
    }

    fn of_default(py: Python<'_>, device: i32) -> PyResult<Self> {
        // SAFETY: it takes no pointer but `out`.
        fetch_address(py, |out| unsafe { ebbpool_default_pool(device, Some(out)) }).map(Self)
    }

    fn create(py: Python<'_>, settings: &[CString]) -> PyResult<Self> {
        let created = fetch_address(py, |out| {
            let list: Vec<_> = settings.iter().map(|setting| setting.as_ptr()).chain([null()]).collect();
            // SAFETY: the list is strings, and then null.
            unsafe { ebbpool_pool_create(list.as_ptr(), Some(out)) }
        });
        created.map(Self)
    }
}

impl Drop for PoolRef {
    fn drop(&mut self) {
        // SAFETY: this gives up the reference that it has.
        package::detached(|| _ = unsafe { ebbpool_pool_release(self.0 as *mut ebbpool_pool) });
    }
}

/// What an array knows of its pool. It holds no reference, so a dead array keeps nothing alive.
#[derive(Clone, Copy)]
pub struct PoolInfo {
    /// Tells the pool from every other that is alive.
    pub key: usize,
    /// The number of the GPU, or `None` on the host backend.
    pub gpu: Option<i32>,
    pub tracking: bool,
}

/// The `_key` that the default pool of `device` has now.
#[pyfunction]
pub fn default_address(py: Python<'_>, device: i32) -> PyResult<usize> {
    // SAFETY: the reference is given up at once, and null is ignored.
    fetch_address(py, |out| unsafe {
        let status = ebbpool_default_pool(device, Some(&mut *out));
        let _ = ebbpool_pool_release(out.assume_init());
        status
    })
}

#[derive(FromPyObject)]
enum Source {
    DefaultOf(i32),
    Settings(Vec<Vec<u8>>),
}

/// The named fields of one of the C interface's structures.
macro_rules! fields {
    ($record:expr, $($name:ident),*) => {{
        let record = $record;
        vec![$((stringify!($name), record.$name)),*]
    }};
}
pub(crate) use fields;

pub type Fields = Vec<(&'static str, u64)>;

/// Makes a call that fills in a structure.
pub fn fetch_struct<T: Default + Send>(
    py: Python<'_>,
    call: impl FnOnce(*mut T, usize) -> ebbpool_status + Send,
) -> PyResult<T> {
    fetch(py, |out| call(out.as_mut_ptr(), size_of::<T>()))
}

#[pyclass(frozen, subclass, module = "ebbpool._native")]
pub struct Pool {
    pub handle: PoolRef,
    pub pool_info: PoolInfo,
}

#[pymethods]
impl Pool {
    #[new]
    fn new(py: Python<'_>, source: Source) -> PyResult<Self> {
        let handle = match source {
            Source::DefaultOf(device) => PoolRef::of_default(py, device),
            Source::Settings(settings) => {
                PoolRef::create(py, &settings.into_iter().map(CString::new).collect::<Result<Vec<_>, _>>()?)
            }
        }?;
        // SAFETY: here and below, we hold a reference to the pool, and `fetch_struct` gives a structure with its size.
        let info = fetch_struct(py, |out, size| unsafe { ebbpool_pool_describe(handle.get(), out, size) })?;
        let gpu = (info.on_gpu == 1).then_some(info.device as i32);
        let pool_info = PoolInfo { key: handle.0, gpu, tracking: info.tracking == 1 };
        Ok(Self { handle, pool_info })
    }

    /// A new array in C order, for work on `stream`. Its contents are arbitrary. The default dtype is float64.
    #[pyo3(signature = (shape, dtype = None, *, stream = None))]
    pub fn empty<'py>(
        &self,
        shape: &Bound<'py, PyAny>,
        dtype: Option<&Bound<'py, PyAny>>,
        stream: StreamArgument<'_, 'py>,
    ) -> PyResult<Bound<'py, Array>> {
        let layout = Layout::contiguous(axes(shape)?, dtype.map_or(Ok(&DTYPES[0]), Dtype::parse)?)?;
        let (py, size, stream) = (shape.py(), layout.bytes() as usize, RawStream::of(stream)?);
        // SAFETY: we hold a reference to the pool, and the stream is the caller's to vouch for.
        let handle = fetch_attached(py, |blocking, out| unsafe {
            ebbpool_buffer_create_with(self.handle.get(), size, stream.get(), blocking, Some(out))
        })?;
        Array { reference: Reference::new(handle, size), layout, pool_info: self.pool_info, readonly: false }
            .publish(py)
    }

    /// "cuda", or "host" if ordinary memory stands in for a GPU's.
    #[getter]
    fn backend(&self) -> &'static str {
        if self.pool_info.gpu.is_some() { "cuda" } else { "host" }
    }

    /// The number of its GPU, or 0 on the host backend.
    #[getter]
    fn device(&self) -> i32 {
        self.pool_info.gpu.unwrap_or(0)
    }

    /// The most that it may hold, or `None`.
    #[getter]
    fn limit_bytes(&self, py: Python<'_>) -> PyResult<Option<u64>> {
        // SAFETY: as in `new`.
        let info = fetch_struct(py, |out, size| unsafe { ebbpool_pool_describe(self.handle.get(), out, size) })?;
        Ok(Some(info.limit_bytes).filter(|&bytes| bytes != EBBPOOL_NONE))
    }

    /// Makes its log, if it has one, plain CSV until the next row. The pool's end and the process's exit do so too.
    fn flush_log(&self, py: Python<'_>) -> PyResult<()> {
        // SAFETY: we hold a reference to the pool.
        run(py, || unsafe { ebbpool_flush_log(self.handle.get()) })
    }

    #[getter(_key)]
    fn key(&self) -> usize {
        self.pool_info.key
    }

    fn _import<'py>(&self, capsule: &Bound<'py, PyAny>, stream: usize) -> PyResult<Bound<'py, Array>> {
        dlpack::import(self, capsule, RawStream(stream))?.publish(capsule.py())
    }

    fn _make_default(&self, py: Python<'_>) -> PyResult<()> {
        // SAFETY: we hold a reference to the pool.
        run(py, || unsafe { ebbpool_set_default_pool(self.handle.get()) })
    }

    fn _parse_size(&self, py: Python<'_>, text: CString) -> PyResult<u64> {
        // SAFETY: we hold a reference to the pool, and the text is a string.
        fetch(py, |out| unsafe { ebbpool_parse_size(self.handle.get(), text.as_ptr(), Some(out)) })
    }

    fn _stats(&self, py: Python<'_>) -> PyResult<Fields> {
        // SAFETY: as in `new`.
        let stats = fetch_struct(py, |out, size| unsafe { ebbpool_get_stats(self.handle.get(), out, size) })?;
        let bytes =
            fields!(stats, live_bytes, peak_live_bytes, held_bytes, peak_held_bytes, released_bytes, external_bytes);
        let counts = fields!(stats, allocations, frees, failed_allocations, pages_moved, driver_calls);
        let collections = fields!(stats, collections, early_collections, collection_ns, early_collection_ns);
        let on_host =
            fields!(stats, suspended_bytes, discarded_bytes, spilled_bytes, peak_spilled_bytes, spare_host_bytes);
        Ok([bytes, on_host, counts, collections].concat())
    }

    fn _trim(&self, py: Python<'_>, keep: u64, wait: bool) -> PyResult<Fields> {
        // SAFETY: as in `new`.
        let trimmed = fetch_struct(py, |out, size| unsafe { ebbpool_trim(self.handle.get(), keep, wait, out, size) })?;
        Ok(fields!(trimmed, released_bytes, held_bytes, pinned_bytes, pending_bytes))
    }

    fn _compact(&self, py: Python<'_>, force: bool) -> PyResult<Fields> {
        // SAFETY: as in `new`. What `force` needs is passed on to the user.
        let compacted = fetch_struct(py, |out, size| unsafe { ebbpool_compact(self.handle.get(), force, out, size) })?;
        Ok(fields!(compacted, released_bytes, held_bytes, copied_bytes, skipped_bytes))
    }

    fn _write_report(&self, py: Python<'_>, path: &[u8]) -> PyResult<()> {
        let path = CString::new(path)?;
        // SAFETY: we hold a reference to the pool, and the path is a string.
        run(py, || unsafe { ebbpool_write_report(self.handle.get(), path.as_ptr()) })
    }

    fn _on_out_of_memory(&self, py: Python<'_>, hook: Py<PyAny>) -> PyResult<ebbpool_hook> {
        // SAFETY: we hold a reference to the pool, and `done` gives up the reference to the function.
        fetch(py, |out| unsafe {
            let user = hooks::user(hook);
            ebbpool_on_out_of_memory(self.handle.get(), Some(hooks::out_of_memory), Some(hooks::done), user, Some(out))
        })
    }

    fn _remove_hook(&self, py: Python<'_>, hook: ebbpool_hook) -> PyResult<()> {
        // SAFETY: we hold a reference to the pool.
        run(py, || unsafe { ebbpool_remove_hook(self.handle.get(), hook) })
    }
}
