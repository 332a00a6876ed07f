//! Fills and copies of contiguous bytes, which the package builds strided ones from.
//!
//! An offset counts from an array's first element. The C interface refuses bytes outside its buffer.

use std::ffi::c_void;

use ebbpool_capi::*;
use pyo3::buffer::PyBuffer;
use pyo3::prelude::*;

use crate::array::Array;
use crate::layout::invalid;
use crate::status::{fetch, run};
use crate::stream::RawStream;

fn place(py: Python<'_>, array: &Array, offset: isize) -> PyResult<(ebbpool_buffer, usize)> {
    Ok((array.reference.handle(py)?, array.layout.offset.wrapping_add(offset) as usize))
}

/// The address and size of the host's bytes, which stay there while `bytes` lives.
fn host(bytes: &PyBuffer<u8>, is_written: bool) -> PyResult<(usize, usize)> {
    if !bytes.is_c_contiguous() || is_written && bytes.readonly() {
        return invalid("the host's side of a copy must be contiguous, and writable if it is the target".into());
    }
    Ok((bytes.buf_ptr() as usize, bytes.len_bytes()))
}

/// Where the first element is, only to compare with others.
#[pyfunction]
pub fn address(py: Python<'_>, array: &Array) -> PyResult<u64> {
    let (handle, offset) = place(py, array, 0)?;
    let size = size_of::<ebbpool_buffer_info>();
    // SAFETY: the size is the structure's.
    let info = fetch(py, |out| unsafe { ebbpool_buffer_describe(handle, out.as_mut_ptr(), size) })?;
    Ok(info.address + offset as u64)
}

#[pyfunction]
pub fn read(py: Python<'_>, array: &Array, offset: isize, to: PyBuffer<u8>, stream: usize) -> PyResult<()> {
    let ((handle, offset), (to, size)) = (place(py, array, offset)?, host(&to, true)?);
    // SAFETY: the host's bytes are held, and the stream is the caller's to vouch for.
    run(py, || unsafe { ebbpool_buffer_read(handle, offset, to as *mut c_void, size, RawStream(stream).get()) })
}

#[pyfunction]
pub fn write(py: Python<'_>, array: &Array, offset: isize, source: PyBuffer<u8>, stream: usize) -> PyResult<()> {
    let ((handle, offset), (from, size)) = (place(py, array, offset)?, host(&source, false)?);
    // SAFETY: as in `read`.
    run(py, || unsafe { ebbpool_buffer_write(handle, offset, from as *const c_void, size, RawStream(stream).get()) })
}

#[pyfunction]
pub fn fill(py: Python<'_>, array: &Array, offset: isize, size: usize, pattern: &[u8], stream: usize) -> PyResult<()> {
    let ((handle, offset), stream) = (place(py, array, offset)?, RawStream(stream));
    // SAFETY: as in `read`.
    run(py, || unsafe {
        ebbpool_buffer_fill(handle, offset, size, pattern.as_ptr().cast(), pattern.len(), stream.get())
    })
}

#[pyfunction]
pub fn copy(
    py: Python<'_>,
    to: &Array,
    source: &Array,
    offsets: (isize, isize),
    size: usize,
    stream: usize,
) -> PyResult<()> {
    let (to, from) = (place(py, to, offsets.0)?, place(py, source, offsets.1)?);
    // SAFETY: the stream is the caller's to vouch for.
    run(py, || unsafe { ebbpool_buffer_copy(to.0, to.1, from.0, from.1, size, RawStream(stream).get()) })
}
