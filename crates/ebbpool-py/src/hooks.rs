//! Python's collector and the user's callbacks as a pool's hooks. They do nothing once the interpreter is finalizing.
//!
//! They run on the allocating thread if it came through our own API. Any other caller may hold a lock of its own, which
//! a finalizer or the GIL's holder may want, so they then run on a [helper thread](crate::gc_thread).

use std::cell::Cell;
use std::ffi::c_void;
use std::mem::ManuallyDrop;
use std::sync::Arc;
use std::time::Duration;

use ebbpool_capi::*;
use pyo3::prelude::*;

use crate::status::oom_fields;
use crate::{capture_gate, gc_thread, package, signals};

const EARLY_TIMEOUT: Duration = Duration::from_millis(50);
const QUICK_TIMEOUT: Duration = Duration::from_secs(1);
const FULL_TIMEOUT: Duration = Duration::from_secs(5);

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
    let timeout = match collection {
        EBBPOOL_COLLECT_EARLY if gc_thread::is_busy() => return,
        EBBPOOL_COLLECT_EARLY => EARLY_TIMEOUT,
        EBBPOOL_COLLECT_QUICK => QUICK_TIMEOUT,
        EBBPOOL_COLLECT_FULL => FULL_TIMEOUT,
        _ => return,
    };
    run(timeout, move |py| write_unraisable(py, package::call(py, "collect", (collection.0,)), None));
}

/// The `user` of [`out_of_memory`] and [`done`]. It is reference-counted without the GIL, as a run may outlast the hook.
pub fn user(callback: Py<PyAny>) -> *mut c_void {
    Arc::into_raw(Arc::new(callback)).cast_mut().cast()
}

/// # Safety
/// Here and below, `user` is from [`user`], and has not been given to [`done`].
pub unsafe extern "C" fn out_of_memory(oom: *const ebbpool_out_of_memory, user: *mut c_void) {
    // SAFETY: the caller's contract, and the pool gives statistics.
    let (callback, oom) = unsafe { (ManuallyDrop::new(Arc::from_raw(user.cast::<Py<PyAny>>())), oom_fields(&*oom)) };
    let callback = Arc::clone(&callback);
    run(FULL_TIMEOUT, move |py| {
        let callback = callback.bind(py);
        let outcome = (oom,).into_pyobject(py).and_then(|arguments| package::call_object(callback, &arguments));
        write_unraisable(py, outcome, Some(callback));
    });
}

pub unsafe extern "C" fn done(user: *mut c_void) {
    // SAFETY: the caller's contract. Without the GIL, PyO3 puts off the release of the function.
    let callback = unsafe { Arc::from_raw(user.cast::<Py<PyAny>>()) };
    package::attached(|_| drop(callback));
}

fn run(timeout: Duration, work: impl FnOnce(Python<'_>) + Send + 'static) {
    if IN_OWN_CALL.get() {
        package::attached(|py| signals::rescuing(py, work));
    } else {
        // No signal handler runs on that thread.
        gc_thread::run(timeout, |py| capture_gate::outside_captures(py, work));
    }
}

fn write_unraisable(py: Python<'_>, outcome: PyResult<Bound<'_, PyAny>>, hook: Option<&Bound<'_, PyAny>>) {
    if let Err(error) = outcome {
        error.write_unraisable(py, hook);
    }
}
