//! Turning the C interface's status codes into exceptions.

use std::ffi::{CStr, c_void};
use std::mem::MaybeUninit;

use ebbpool_capi::*;
use pyo3::prelude::*;

use crate::{hooks, package};

/// Call it on the thread that got `status`, before anything else can fail there.
#[inline]
pub fn check(py: Python<'_>, status: ebbpool_status) -> PyResult<()> {
    if status == EBBPOOL_OK { Ok(()) } else { Err(last_error(py, status)) }
}

/// Makes a call with the GIL released, and gives what it wrote. That starts as the default, so a failure is harmless.
#[inline]
pub fn fetch<T: Default + Send>(
    py: Python<'_>,
    call: impl FnOnce(&mut MaybeUninit<T>) -> ebbpool_status + Send,
) -> PyResult<T> {
    let mut out = MaybeUninit::new(T::default());
    check(py, py.detach(|| hooks::own_call(|| call(&mut out))))?;
    // SAFETY: it was initialized, and the C interface writes only whole values.
    Ok(unsafe { out.assume_init() })
}

/// As [`fetch`], for a call that keeps the GIL, and says itself which parts may block.
#[inline]
pub fn fetch_attached<T: Default>(
    py: Python<'_>,
    call: impl FnOnce(ebbpool_blocking, &mut MaybeUninit<T>) -> ebbpool_status,
) -> PyResult<T> {
    let mut out = MaybeUninit::new(T::default());
    check(py, call(Some(without_gil), &mut out))?;
    // SAFETY: it was initialized, and the C interface writes only whole values.
    Ok(unsafe { out.assume_init() })
}

/// # Safety
/// This thread has the GIL, and `work` takes `argument`.
pub unsafe extern "C" fn without_gil(work: unsafe extern "C" fn(*mut c_void), argument: *mut c_void) {
    let argument = argument as usize;
    // SAFETY: the caller's contract.
    unsafe { detached(|| hooks::own_call(|| work(argument as *mut c_void))) }
}

/// As [`without_gil`], whose contract it has, for a library's call. That may hold locks, so no hook runs on its thread.
pub unsafe extern "C" fn without_gil_for_library(work: unsafe extern "C" fn(*mut c_void), argument: *mut c_void) {
    let argument = argument as usize;
    // SAFETY: the caller's contract.
    unsafe { detached(|| work(argument as *mut c_void)) }
}

/// # Safety
/// This thread has the GIL.
unsafe fn detached(work: impl FnOnce() + Send) {
    // SAFETY: the caller's contract. The work stays on this thread. PyO3's own guard against the end of a daemon thread
    // does not run once it is inlined into a C function.
    package::park_if_ended(|| unsafe { Python::assume_attached().detach(work) });
}

/// Makes a call with the GIL released.
pub fn run(py: Python<'_>, call: impl FnOnce() -> ebbpool_status + Send) -> PyResult<()> {
    check(py, py.detach(call))
}

/// As [`fetch`], for a call that writes a pointer.
pub fn fetch_address<T>(
    py: Python<'_>,
    call: impl FnOnce(&mut MaybeUninit<*mut T>) -> ebbpool_status + Send,
) -> PyResult<usize> {
    fetch(py, |address| {
        let mut pointer = MaybeUninit::new(std::ptr::null_mut());
        let status = call(&mut pointer);
        // SAFETY: it was initialized.
        address.write(unsafe { pointer.assume_init() } as usize);
        status
    })
}

/// The statistics, in the order of `OutOfMemoryError`'s arguments.
pub fn oom_fields(oom: &ebbpool_out_of_memory) -> [Option<u64>; 6] {
    let known = |bytes| Some(bytes).filter(|&bytes| bytes != EBBPOOL_NONE);
    let (limit, free) = (known(oom.limit_bytes), known(oom.device_free_bytes));
    [Some(oom.requested_bytes), Some(oom.live_bytes), Some(oom.held_bytes), limit, Some(oom.pinned_bytes), free]
}

#[cold]
fn last_error(py: Python<'_>, status: ebbpool_status) -> PyErr {
    let mut oom = ebbpool_out_of_memory::default();
    // SAFETY: the size is the structure's, and the message is copied before another call can replace it.
    let message = unsafe {
        ebbpool_last_out_of_memory(&raw mut oom, size_of_val(&oom));
        CStr::from_ptr(ebbpool_last_error()).to_string_lossy().into_owned()
    };
    exception(py, status, &message, &oom)
}

#[cold]
pub fn exception(py: Python<'_>, status: ebbpool_status, message: &str, oom: &ebbpool_out_of_memory) -> PyErr {
    package::call(py, "exception", (status.0, message, oom_fields(oom))).map_or_else(|error| error, PyErr::from_value)
}
