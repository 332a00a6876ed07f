//! Wrapping a producer's memory. Its deleter runs when our last reference has gone.

use std::ffi::c_void;

use ebbpool_capi::*;
use pyo3::ffi;
use pyo3::prelude::*;

use super::{CUDA, CUDA_MANAGED, Legacy, Managed, Tensor, Versioned, device};
use crate::array::Array;
use crate::dtype::DTYPES;
use crate::layout::{Layout, MOST_AXES, invalid};
use crate::package;
use crate::pool::Pool;
use crate::reference::Reference;
use crate::status::fetch;
use crate::stream::RawStream;

/// Takes the tensor out of `capsule`. One that is refused stays the capsule's.
pub fn import(pool: &Pool, capsule: &Bound<'_, PyAny>, stream: RawStream) -> PyResult<Array> {
    // SAFETY: we are attached, and any object may be asked.
    let is_named = |name: &std::ffi::CStr| unsafe { ffi::PyCapsule_IsValid(capsule.as_ptr(), name.as_ptr()) == 1 };
    // SAFETY: the name says what is in it.
    unsafe {
        match (is_named(Versioned::NAME), is_named(Legacy::NAME)) {
            (true, _) => take::<Versioned>(pool, capsule, stream),
            (_, true) => take::<Legacy>(pool, capsule, stream),
            _ => invalid("__dlpack__ did not give a DLPack capsule that is still unused".into()),
        }
    }
}

/// # Safety
/// `capsule` has `M`'s name, and holds a valid one.
unsafe fn take<M: Managed>(pool: &Pool, capsule: &Bound<'_, PyAny>, stream: RawStream) -> PyResult<Array> {
    // SAFETY: the caller's contract.
    let managed = unsafe { ffi::PyCapsule_GetPointer(capsule.as_ptr(), M::NAME.as_ptr()) } as usize;
    // SAFETY: the caller's contract. It lasts until its deleter is called.
    let Some((tensor, readonly)) = unsafe { &*(managed as *const M) }.tensor() else {
        return invalid("this tensor is not of DLPack version 1, which was asked for".into());
    };
    let there = (if tensor.device_type == CUDA_MANAGED { CUDA } else { tensor.device_type }, tensor.device_id);
    if there != device(pool.pool_info.gpu) {
        return invalid(format!("this tensor is on the DLPack device {there:?}, and the pool is not"));
    }
    // SAFETY: the caller's contract.
    let (layout, size) = unsafe { layout_of(tensor) }?;
    let start = (tensor.data as usize).wrapping_add(tensor.byte_offset as usize).wrapping_sub(layout.offset as usize);
    // SAFETY: the name lasts. It makes the tensor ours, and `release` is called once whatever happens next.
    let handle = unsafe {
        ffi::PyCapsule_SetName(capsule.as_ptr(), M::USED_NAME.as_ptr());
        fetch(capsule.py(), |out| {
            let (start, user) = (start as *mut c_void, managed as *mut c_void);
            ebbpool_buffer_wrap(pool.handle.get(), start, size, stream.get(), Some(release::<M>), user, Some(out))
        })
    }?;
    Ok(Array { reference: Reference::new(handle, size), layout, pool_info: pool.pool_info, readonly })
}

/// # Safety
/// The tensor's shape, and its strides unless they are null, have a value for each axis.
unsafe fn layout_of(tensor: &Tensor) -> PyResult<(Layout, usize)> {
    let Tensor { code, bits, lanes, ndim, .. } = *tensor;
    let Some(dtype) = DTYPES.iter().find(|dtype| (dtype.code, dtype.size * 8, 1) == (code, bits.into(), lanes)) else {
        return invalid(format!(
            "no dtype has DLPack's code {code}, {bits} bits and {lanes} lanes: view it as integers"
        ));
    };
    if !(0..=MOST_AXES as i32).contains(&ndim) {
        return invalid(format!("an array can have {MOST_AXES} axes, not {ndim}"));
    }
    // SAFETY: the caller's contract.
    let values = |first: *const i64| (0..ndim as usize).map(move |axis| unsafe { first.add(axis).read() });
    let layout = Layout::contiguous(values(tensor.shape).map(|len| len as isize).collect(), dtype)?;
    if tensor.strides.is_null() {
        let size = layout.bytes() as usize;
        return Ok((layout, size));
    }
    let steps: Vec<_> = values(tensor.strides).collect();
    layout.strided(&steps).map_or_else(|| invalid(format!("the strides {steps:?} are too large")), Ok)
}

/// A producer's deleter may need the interpreter, so once that is finalizing, the tensor is left alone.
unsafe extern "C" fn release<M: Managed>(managed: *mut c_void) {
    // SAFETY: `take` made the tensor ours, and this is its last use.
    unsafe {
        if let Some(deleter) = (*managed.cast::<M>()).deleter().filter(|_| package::is_running()) {
            package::park_if_ended(|| deleter(managed.cast()));
        }
    }
}
