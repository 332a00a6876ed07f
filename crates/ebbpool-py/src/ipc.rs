//! Pickling an array for another process: an IPC handle for its whole buffer, and its layout there.

use std::mem::MaybeUninit;

use ebbpool_capi::*;
use pyo3::prelude::*;
use pyo3::types::PyBytes;

use crate::array::Array;
use crate::dtype::Dtype;
use crate::layout::{Layout, invalid};
use crate::package;
use crate::pool::{Pool, fetch_struct};
use crate::reference::Reference;
use crate::status::{fetch, run};
use crate::stream::RawStream;

/// The handle, the dtype, the shape, the strides counted in elements, the offset in bytes, and whether it is read-only.
type Pickled<'py> = (Bound<'py, PyBytes>, Bound<'py, PyAny>, Vec<isize>, Vec<i64>, isize, bool);

/// What `__reduce__` returns.
pub fn reduce<'py>(py: Python<'py>, array: &Array) -> PyResult<Bound<'py, PyAny>> {
    let (buffer, mut out) = (array.reference.handle(py)?, MaybeUninit::uninit());
    // SAFETY: the default stream is always alive, and a call that succeeds writes `out`.
    let handle = unsafe {
        run(py, || ebbpool_ipc_export(buffer, RawStream(0).get(), Some(&mut out)))?;
        PyBytes::new(py, &out.assume_init().bytes)
    };
    let Layout { dtype, shape, strides, offset } = &array.layout;
    let steps = strides.iter().map(|stride| (stride / dtype.size) as i64).collect();
    let pickled: Pickled<'_> =
        (handle, dtype.name.into_pyobject(py)?.into_any(), shape.to_vec(), steps, *offset, array.readonly);
    package::call(py, "reduce", (array.pool_info.gpu, pickled))
}

/// The array of `pool` that `reduce` described.
#[pyfunction]
pub fn import_ipc<'py>(py: Python<'py>, pool: &Pool, pickled: Pickled<'py>) -> PyResult<Bound<'py, Array>> {
    let (handle, dtype, shape, steps, offset, readonly) = pickled;
    let damaged = || invalid("this pickle of an ebbpool.Array is damaged".into());
    let Ok(handle) = handle.as_bytes().try_into().map(|bytes| ebbpool_ipc_handle { bytes }) else { return damaged() };
    // SAFETY: we hold a reference to the pool, the default stream is always alive, and the size is the structure's.
    let (reference, size) = unsafe {
        let buffer =
            fetch(py, |out| ebbpool_ipc_import(pool.handle.get(), Some(&handle), RawStream(0).get(), Some(out)))?;
        let size = fetch_struct(py, |out, size| ebbpool_buffer_describe(buffer, out, size))?.size as usize;
        (Reference::new(buffer, size), size)
    };
    let has_every_axis = steps.len() == shape.len();
    let Some((mut layout, span)) = Layout::contiguous(shape.into(), Dtype::parse(&dtype)?)?.strided(&steps) else {
        return damaged();
    };
    let lowest = offset.checked_sub(layout.offset).and_then(|lowest| usize::try_from(lowest).ok());
    if span > 0 {
        if !has_every_axis || offset % layout.dtype.size != 0 || lowest.is_none_or(|lowest| lowest + span > size) {
            return damaged();
        }
        layout.offset = offset;
    }
    Array { reference, layout, pool_info: pool.pool_info, readonly }.publish(py)
}

/// Gives up the export that `bytes` name, and says whether they named one of this process that nobody had imported.
#[pyfunction]
pub fn ipc_cancel(py: Python<'_>, bytes: [u8; 64]) -> PyResult<bool> {
    // SAFETY: any bytes may be passed.
    fetch(py, |out| match unsafe { ebbpool_ipc_cancel(Some(&ebbpool_ipc_handle { bytes }), Some(out)) } {
        EBBPOOL_INVALID_ARGUMENT => EBBPOOL_OK,
        status => status,
    })
}

/// Frees what other processes are done with.
#[pyfunction]
pub fn ipc_collect(py: Python<'_>) -> PyResult<()> {
    // SAFETY: it takes no pointer.
    run(py, || unsafe { ebbpool_ipc_collect() })
}
