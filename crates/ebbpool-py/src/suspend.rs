//! The bare calls for suspending a pool, and for its tags.

use std::ffi::{CString, c_char, c_void};
use std::ptr::null;

use ebbpool_capi::*;
use pyo3::prelude::*;

use crate::pool::{Fields, Pool, fetch_struct, fields};
use crate::status::{fetch, run};

type Names = Option<Vec<CString>>;

/// Calls `call` with each as the C interface takes it: null, or strings and then null.
fn with_lists<T>(
    tags: &Names,
    discard: &Names,
    call: impl FnOnce(*const *const c_char, *const *const c_char) -> T,
) -> T {
    let list = |names: &Vec<CString>| names.iter().map(|name| name.as_ptr()).chain([null()]).collect::<Vec<_>>();
    let lists = [tags, discard].map(|names| names.as_ref().map(list));
    let [tags, discard] = lists.each_ref().map(|list| list.as_ref().map_or(null(), Vec::as_ptr));
    call(tags, discard)
}

#[pyfunction]
pub fn suspend(py: Python<'_>, pool: &Pool, tags: Names, discard: Names) -> PyResult<Fields> {
    // SAFETY: here and below, we hold a reference to the pool. The rule for other threads is passed on to the user.
    let report = fetch_struct(py, |out, size| unsafe {
        with_lists(&tags, &discard, |tags, discard| ebbpool_suspend(pool.handle.get(), tags, discard, out, size))
    })?;
    Ok(fields!(report, copied_bytes, discarded_bytes, held_bytes, shared_bytes, skipped_bytes, external_bytes))
}

#[pyfunction]
pub fn resume(py: Python<'_>, pool: &Pool, tags: Names) -> PyResult<Fields> {
    // SAFETY: as in `suspend`.
    let report = fetch_struct(py, |out, size| unsafe {
        with_lists(&tags, &None, |tags, _| ebbpool_resume(pool.handle.get(), tags, out, size))
    })?;
    Ok(fields!(report, restored_bytes, zeroed_bytes, held_bytes, spilled_bytes))
}

#[pyfunction]
pub fn prepare_suspend(py: Python<'_>, pool: &Pool, tags: Names, discard: Names) -> PyResult<()> {
    // SAFETY: as in `suspend`.
    run(py, || unsafe {
        with_lists(&tags, &discard, |tags, discard| ebbpool_prepare_suspend(pool.handle.get(), tags, discard))
    })
}

#[pyfunction]
pub fn begin_tag(py: Python<'_>, pool: &Pool, name: CString) -> PyResult<ebbpool_tag_scope> {
    // SAFETY: as in `suspend`.
    fetch(py, |out| unsafe { ebbpool_tag_begin(pool.handle.get(), name.as_ptr(), Some(out)) })
}

#[pyfunction]
pub fn end_tag(py: Python<'_>, pool: &Pool, scope: ebbpool_tag_scope) -> PyResult<()> {
    // SAFETY: as in `suspend`.
    run(py, || unsafe { ebbpool_tag_end(pool.handle.get(), scope) })
}

#[pyfunction]
pub fn mark_registered(py: Python<'_>, pool: &Pool, address: usize, size: usize) -> PyResult<()> {
    // SAFETY: as in `suspend`. The address is only compared.
    run(py, || unsafe { ebbpool_mark_registered(pool.handle.get(), address as *const c_void, size) })
}

#[pyfunction]
pub fn unmark_registered(py: Python<'_>, pool: &Pool, address: usize) -> PyResult<()> {
    // SAFETY: as in `mark_registered`.
    run(py, || unsafe { ebbpool_unmark_registered(pool.handle.get(), address as *const c_void) })
}
