//! Python functions as a pool's hooks. They run on any thread, and do nothing once the interpreter is finalizing.

use std::ffi::c_void;

use ebbpool_capi::*;
use pyo3::exceptions::PyKeyboardInterrupt;
use pyo3::ffi;
use pyo3::prelude::*;

use crate::package;
use crate::status::figures;

/// # Safety
/// Here and below, `user` is a counted reference to a Python function.
pub unsafe extern "C" fn collect(collection: ebbpool_collection, user: *mut c_void) {
    // SAFETY: the caller's promise.
    unsafe { call(user, collection as u32) }
}

pub unsafe extern "C" fn out_of_memory(lack: *const ebbpool_out_of_memory, user: *mut c_void) {
    // SAFETY: the caller's promise, and the pool gives figures.
    unsafe { call(user, figures(&*lack)) }
}

pub unsafe extern "C" fn done(user: *mut c_void) {
    // SAFETY: the caller's promise. This is the last use of the reference.
    attached(|py| drop(unsafe { Bound::from_owned_ptr(py, user.cast()) }));
}

unsafe fn call(user: *mut c_void, argument: impl for<'py> IntoPyObject<'py>) {
    attached(|py| {
        // SAFETY: the caller's promise.
        let hook = unsafe { Bound::from_borrowed_ptr(py, user.cast()) };
        match (argument,).into_pyobject(py).and_then(|arguments| package::call_object(&hook, &arguments)) {
            Ok(_) => {}
            // SAFETY: it only sets a flag, so that Ctrl-C is raised again once Python runs.
            Err(error) if error.is_instance_of::<PyKeyboardInterrupt>(py) => unsafe { ffi::PyErr_SetInterrupt() },
            Err(error) => error.write_unraisable(py, Some(&hook)),
        }
    });
}

fn attached(work: impl FnOnce(Python<'_>)) {
    if package::is_running() {
        // SAFETY: the interpreter is running, and the calls are paired. PyO3 alone would not know if foreign code
        // between one of our frames and this one had released the GIL.
        unsafe {
            let state = ffi::PyGILState_Ensure();
            Python::try_attach(work);
            ffi::PyGILState_Release(state);
        }
    }
}
