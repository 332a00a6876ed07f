//! Handing an array to a consumer. An export is a reference of its own and holds nothing of Python's, so its deleter can
//! run on any thread, and after the interpreter has ended.

use ebbpool_capi::*;
use pyo3::exceptions::PyBufferError;
use pyo3::ffi;
use pyo3::prelude::*;

use super::{Legacy, Managed, Tensor, Versioned, device};
use crate::array::Array;
use crate::status::fetch_address;
use crate::stream::RawStream;

struct Handle(ebbpool_buffer);

impl Drop for Handle {
    fn drop(&mut self) {
        // SAFETY: any handle may be passed. There is nobody to tell of a failure.
        let _ = unsafe { ebbpool_buffer_free(self.0, None) };
    }
}

/// The consumer gets a pointer to the first field, which is one to the whole.
#[repr(C)]
struct Export<M> {
    managed: M,
    /// The shape, and then the strides.
    axes: Vec<i64>,
    handle: Handle,
}

/// With no `stream`, the consumer may use any.
pub fn export<'py>(
    py: Python<'py>,
    array: &Array,
    stream: Option<RawStream>,
    versioned: bool,
) -> PyResult<Bound<'py, PyAny>> {
    if array.readonly && !versioned {
        return Err(PyBufferError::new_err("this array is read-only, which DLPack before 1.0 cannot say"));
    }
    let (handle, layout) = (Handle(array.reference.share_handle(py)?), &array.layout);
    let (any_stream, stream) = (stream.is_none(), stream.unwrap_or(RawStream(0)));
    // SAFETY: the stream is the consumer's to vouch for.
    let start =
        fetch_address(py, |out| unsafe { ebbpool_buffer_export(handle.0, stream.get(), any_stream, Some(out)) })?;
    let steps = layout.strides.iter().map(|stride| stride / layout.dtype.size);
    let axes: Vec<_> = layout.shape.iter().copied().chain(steps).map(|value| value as i64).collect();
    let (device_type, device_id) = device(array.pool_info.gpu);
    let tensor = Tensor {
        data: (start + layout.offset as usize) as *mut _,
        device_type,
        device_id,
        ndim: layout.shape.len() as i32,
        code: layout.dtype.code,
        bits: (layout.dtype.size * 8) as u8,
        lanes: 1,
        shape: axes.as_ptr(),
        strides: axes[layout.shape.len()..].as_ptr(),
        byte_offset: 0,
    };
    if versioned {
        capsule(py, Export { managed: Versioned::new(tensor, array.readonly, Some(delete)), axes, handle })
    } else {
        capsule(py, Export { managed: Legacy::new(tensor, false, Some(delete)), axes, handle })
    }
}

fn capsule<M: Managed>(py: Python<'_>, export: Export<M>) -> PyResult<Bound<'_, PyAny>> {
    let managed = Box::into_raw(Box::new(export)).cast::<M>();
    // SAFETY: we are attached, and the name lasts. The export is the capsule's if there is one, and else still ours.
    unsafe {
        let capsule = ffi::PyCapsule_New(managed.cast(), M::NAME.as_ptr(), Some(delete_unless_taken::<M>));
        Bound::from_owned_ptr_or_err(py, capsule).inspect_err(|_| delete(managed))
    }
}

unsafe extern "C-unwind" fn delete<M>(managed: *mut M) {
    // SAFETY: it came from `capsule`, and a deleter is called once.
    drop(unsafe { Box::from_raw(managed.cast::<Export<M>>()) });
}

unsafe extern "C" fn delete_unless_taken<M: Managed>(capsule: *mut ffi::PyObject) {
    // SAFETY: Python gives the capsule, with the GIL. While it has its first name, the export is its own.
    unsafe {
        if ffi::PyCapsule_IsValid(capsule, M::NAME.as_ptr()) == 1 {
            delete(ffi::PyCapsule_GetPointer(capsule, M::NAME.as_ptr()).cast::<M>());
        }
    }
}
