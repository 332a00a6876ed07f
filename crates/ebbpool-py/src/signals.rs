//! Getting a signal handler's exception out of a hook, and to the program.
//!
//! A handler runs wherever Python code does, and Python drops what a finalizer raises, as we do for a hook. All of that
//! goes through `sys.unraisablehook`. So while a hook runs, a filter stands there and keeps what a handler raised. It is
//! raised again once the pool's call is over, as if the signal had come then.
//!
//! None of this is written in Python, as a second signal would land in it.

use std::cell::Cell;
use std::ffi::{c_int, c_void};
use std::mem::ManuallyDrop;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread::{self, ThreadId};

use pyo3::exceptions::{PyBaseException, PyKeyboardInterrupt};
use pyo3::prelude::*;
use pyo3::{ffi, intern};

use crate::package::{self, call_object};

/// How many partials and callable objects may lie between a handler and its function.
const MAX_WRAPPERS: usize = 8;

thread_local! {
    /// From the hooks of the call that this thread is making. It has no destructor, as it is empty between calls.
    static RESCUED: Cell<ManuallyDrop<Vec<Py<PyBaseException>>>> = const { Cell::new(ManuallyDrop::new(Vec::new())) };
}

/// Runs `hook`, and keeps the exceptions of signal handlers that it drops for [`raise_rescued`].
pub fn rescuing(py: Python<'_>, hook: impl FnOnce(Python<'_>)) {
    // Only a program that has broken `sys` gets no filter.
    let Ok(filter) = Filter::install(py) else { return hook(py) };
    // A signal that has come already would otherwise end the hook at its first line.
    let _ = package::call(py, "run_signal_handlers", ()).map_err(|error| filter.get().keep_if_from_handler(py, error));
    hook(py);
    filter.get().over.store(true, Relaxed);
    let _ = Filter::uninstall(py);
}

/// Has the main thread raise each of them where it next checks for signals. It needs no GIL.
#[inline]
pub fn raise_rescued() {
    extern "C" fn raise(exception: *mut c_void) -> c_int {
        // SAFETY: Python makes a pending call with the GIL, and once. The reference is the one given up below.
        unsafe {
            let exception = Bound::from_owned_ptr(Python::assume_attached(), exception.cast());
            ffi::PyErr_SetObject(exception.get_type().as_ptr(), exception.as_ptr());
        }
        -1
    }
    for exception in ManuallyDrop::into_inner(RESCUED.take()) {
        // SAFETY: it may be called with no GIL. It fails only if 32 calls are pending already.
        unsafe { ffi::Py_AddPendingCall(Some(raise), exception.into_ptr().cast()) };
    }
}

/// A `sys.unraisablehook`.
#[pyclass(frozen, module = "ebbpool._native")]
struct Filter {
    previous: Py<PyAny>,
    /// The code of each signal handler. It is noted beforehand, as a handler may remove itself.
    handlers: Vec<Py<PyAny>>,
    /// The thread that runs its hook.
    thread: ThreadId,
    over: AtomicBool,
}

#[pymethods]
impl Filter {
    fn __call__(&self, report: &Bound<'_, PyAny>) -> PyResult<()> {
        let py = report.py();
        let dropped = report.getattr(intern!(py, "exc_value"))?.cast_into::<PyBaseException>().map(Bound::into_any);
        if dropped.is_ok_and(|dropped| self.keep_if_from_handler(py, PyErr::from_value(dropped)).is_ok()) {
            return Ok(());
        }
        let passed_on = call_object(self.previous.bind(py), &(report,).into_pyobject(py)?);
        passed_on.map(drop).or_else(|error| self.keep_if_from_handler(py, error))
    }
}

impl Filter {
    fn install(py: Python<'_>) -> PyResult<Bound<'_, Self>> {
        // The functions of `signal` are these, wrapped in Python code.
        let (sys, signal) = (module(py, "sys")?, module(py, "_signal")?);
        let (handler_of, mut handlers) = (signal.getattr(intern!(py, "getsignal"))?, Vec::new());
        for number in 1..signal.getattr(intern!(py, "NSIG"))?.extract::<c_int>()? {
            handlers.extend(code_of(handler_of.call1((number,))?));
        }
        let previous = sys.getattr_opt(intern!(py, "unraisablehook"))?.filter(|hook| !hook.is_none());
        let previous = previous.map_or_else(|| sys.getattr("__unraisablehook__"), Ok)?.unbind();
        let filter = Bound::new(py, Self { previous, handlers, thread: thread::current().id(), over: false.into() })?;
        sys.setattr(intern!(py, "unraisablehook"), &filter).map(|()| filter)
    }

    /// Takes away the filters on top whose hooks are over. Those of several threads end in any order.
    fn uninstall(py: Python<'_>) -> PyResult<()> {
        let (sys, name) = (module(py, "sys")?, intern!(py, "unraisablehook"));
        while let Some(top) = sys.getattr(name)?.cast_into::<Self>().ok().filter(|top| top.get().is_over()) {
            sys.setattr(name, &top.get().previous)?;
        }
        Ok(())
    }

    fn is_over(&self) -> bool {
        self.over.load(Relaxed)
    }

    /// Gives any other back.
    fn keep_if_from_handler(&self, py: Python<'_>, error: PyErr) -> PyResult<()> {
        let tracebacks = std::iter::successors(error.traceback(py).map(Bound::into_any), |traceback| {
            traceback.getattr(intern!(py, "tb_next")).ok().filter(|next| !next.is_none())
        });
        let mut codes = tracebacks.flat_map(|traceback| traceback.getattr("tb_frame")?.getattr("f_code"));
        // The default handler of Ctrl-C has no frame.
        let is_from_handler = error.is_instance_of::<PyKeyboardInterrupt>(py)
            || codes.any(|code| self.handlers.iter().any(|handler| code.is(handler)));
        if !is_from_handler || self.is_over() || self.thread != thread::current().id() {
            return Err(error);
        }
        let (exception, mut rescued) = (error.into_value(py), RESCUED.take());
        rescued.push(exception);
        RESCUED.set(rescued);
        Ok(())
    }
}

/// Unlike an import statement, it runs no Python code for a module that is loaded.
fn module<'py>(py: Python<'py>, name: &str) -> PyResult<Bound<'py, PyAny>> {
    // SAFETY: we are attached, and the dict is borrowed from the interpreter.
    unsafe { Bound::from_borrowed_ptr(py, ffi::PyImport_GetModuleDict()) }.get_item(name)
}

/// The code that runs first when `handler` is called: a function, a method, a partial or an object with `__call__`.
fn code_of(handler: Bound<'_, PyAny>) -> Option<Py<PyAny>> {
    let py = handler.py();
    let inner = |outer: &Bound<'_, PyAny>| {
        let call = outer.get_type().getattr(intern!(py, "__call__")).ok();
        let written_in_python = call.filter(|call| call.hasattr(intern!(py, "__code__")).unwrap_or(false));
        written_in_python.or_else(|| outer.getattr(intern!(py, "func")).ok()).map(Bound::unbind)
    };
    std::iter::successors(Some(handler).filter(Bound::is_callable), |outer| Some(inner(outer)?.into_bound(py)))
        .take(MAX_WRAPPERS)
        .find_map(|layer| layer.getattr(intern!(py, "__code__")).ok().map(Bound::unbind))
}
