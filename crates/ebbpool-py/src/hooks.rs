//! Python's collector and the user's callbacks as a pool's hooks. They do nothing once the interpreter is finalizing.
//!
//! They run on the allocating thread if it came through our own API. Any other caller may hold a lock of its own, which
//! a finalizer or the GIL's holder may want, so they then run [aside](crate::aside).

use std::cell::Cell;
use std::ffi::c_void;
use std::mem::ManuallyDrop;
use std::sync::Arc;
use std::time::Duration;

use ebbpool_capi::*;
use pyo3::prelude::*;

use crate::status::figures;
use crate::{aside, capture_gate, package, signals};

const EARLY_PATIENCE: Duration = Duration::from_millis(50);
const QUICK_PATIENCE: Duration = Duration::from_secs(1);
const LAST_PATIENCE: Duration = Duration::from_secs(5);

thread_local!(static IN_OWN_CALL: Cell<bool> = const { Cell::new(false) });

/// Makes a call of our own API, whose hooks may run on this thread.
#[inline]
pub fn own_call<T>(call: impl FnOnce() -> T) -> T {
    IN_OWN_CALL.with(|flag| {
        let before = flag.replace(true);
        let result = call();
        flag.set(before);
        if !before {
            signals::raise_rescued();
        }
        result
    })
}

pub extern "C" fn collect(collection: ebbpool_collection, _: *mut c_void) {
    let patience = match collection {
        EBBPOOL_COLLECT_EARLY if aside::is_busy() => return,
        EBBPOOL_COLLECT_EARLY => EARLY_PATIENCE,
        EBBPOOL_COLLECT_QUICK => QUICK_PATIENCE,
        EBBPOOL_COLLECT_FULL => LAST_PATIENCE,
        _ => return,
    };
    run(patience, move |py| report(py, package::call(py, "collect", (collection.0,)), None));
}

/// The `user` of [`out_of_memory`] and [`done`]. It is counted without the GIL, as a run may outlast the hook.
pub fn user(callback: Py<PyAny>) -> *mut c_void {
    Arc::into_raw(Arc::new(callback)).cast_mut().cast()
}

/// # Safety
/// Here and below, `user` is from [`user`], and has not been given to [`done`].
pub unsafe extern "C" fn out_of_memory(lack: *const ebbpool_out_of_memory, user: *mut c_void) {
    // SAFETY: the caller's promise, and the pool gives figures.
    let (callback, lack) = unsafe { (ManuallyDrop::new(Arc::from_raw(user.cast::<Py<PyAny>>())), figures(&*lack)) };
    let callback = Arc::clone(&callback);
    run(LAST_PATIENCE, move |py| {
        let callback = callback.bind(py);
        let outcome = (lack,).into_pyobject(py).and_then(|arguments| package::call_object(callback, &arguments));
        report(py, outcome, Some(callback));
    });
}

pub unsafe extern "C" fn done(user: *mut c_void) {
    // SAFETY: the caller's promise. Without the GIL, PyO3 puts off the release of the function.
    let callback = unsafe { Arc::from_raw(user.cast::<Py<PyAny>>()) };
    package::attached(|_| drop(callback));
}

fn run(patience: Duration, work: impl FnOnce(Python<'_>) + Send + 'static) {
    if IN_OWN_CALL.get() {
        package::attached(|py| signals::rescuing(py, work));
    } else {
        // No signal handler runs on that thread.
        aside::run(patience, |py| capture_gate::outside_captures(py, work));
    }
}

fn report(py: Python<'_>, outcome: PyResult<Bound<'_, PyAny>>, hook: Option<&Bound<'_, PyAny>>) {
    if let Err(error) = outcome {
        error.write_unraisable(py, hook);
    }
}
