//! Calling the Python half of the package, and other code that may take the GIL.

use std::ffi::{CStr, c_void};
use std::hint::black_box;
use std::mem::{forget, transmute, transmute_copy};

use pyo3::exceptions::PyImportError;
use pyo3::ffi::{self, PyObject};
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{PyDict, PyTuple};

struct Package {
    functions: Py<PyDict>,
    scope_stack: Py<PyAny>,
    default_pools: Py<PyDict>,
}

static PACKAGE: PyOnceLock<Package> = PyOnceLock::new();

/// Gives the extension its Python functions by name, a built-in that returns this context's stack of scopes or `None`,
/// and the dict whose values are the default pools.
#[pyfunction]
pub fn connect(py: Python<'_>, functions: Py<PyDict>, scope_stack: Py<PyAny>, default_pools: Py<PyDict>) {
    PACKAGE.get_or_init(py, || Package { functions, scope_stack, default_pools });
}

fn package(py: Python<'_>) -> PyResult<&Package> {
    PACKAGE.get(py).ok_or_else(|| PyImportError::new_err("the ebbpool package has not finished its import"))
}

pub fn scope_stack(py: Python<'_>) -> PyResult<Bound<'_, PyAny>> {
    package(py)?.scope_stack.bind(py).call0()
}

#[inline]
pub fn default_pools(py: Python<'_>) -> PyResult<&Bound<'_, PyDict>> {
    Ok(package(py)?.default_pools.bind(py))
}

/// Calls one of the functions given to [`connect`].
pub fn call<'py>(
    py: Python<'py>,
    name: &str,
    arguments: impl IntoPyObject<'py, Output = Bound<'py, PyTuple>, Error: Into<PyErr>>,
) -> PyResult<Bound<'py, PyAny>> {
    let function = package(py)?.functions.bind(py).as_any().get_item(name)?;
    call_object(&function, &arguments.into_pyobject(py).map_err(Into::into)?)
}

pub fn call_object<'py>(function: &Bound<'py, PyAny>, arguments: &Bound<'py, PyTuple>) -> PyResult<Bound<'py, PyAny>> {
    type Plain = unsafe extern "C" fn(*mut PyObject, *mut PyObject) -> *mut PyObject;
    type Unwinding = unsafe extern "C-unwind" fn(*mut PyObject, *mut PyObject) -> *mut PyObject;
    // SAFETY: the two types differ only in what the compiler may assume, and `black_box` keeps it from looking behind
    // that. We are attached, and the result is a new reference or null.
    unsafe {
        let call = black_box(transmute::<Plain, Unwinding>(ffi::PyObject_CallObject));
        Bound::from_owned_ptr_or_err(function.py(), park_if_ended(|| call(function.as_ptr(), arguments.as_ptr())))
    }
}

/// Before 3.14, Python ends a daemon thread that wants the GIL at exit by unwinding it, which aborts the process once
/// it reaches a frame that catches panics. So the thread stops here, as later versions make it do themselves.
#[inline(never)]
pub fn park_if_ended<T>(foreign: impl FnOnce() -> T) -> T {
    struct Park;
    impl Drop for Park {
        fn drop(&mut self) {
            loop {
                std::thread::park();
            }
        }
    }
    let park = Park;
    let result = foreign();
    forget(park);
    result
}

/// Whether the interpreter is running, and has not begun to finalize.
pub fn is_running() -> bool {
    // SAFETY: it may be asked at any time.
    unsafe { ffi::Py_IsInitialized() != 0 }
}

/// Runs `work` with the GIL released, from a destructor of a Python object.
pub fn detached(work: impl Fn() + Sync) {
    Python::try_attach(|py| py.detach(&work)).unwrap_or_else(&work);
}

/// Runs `work` with the GIL, from any thread, unless the interpreter is finalizing.
pub fn attached(work: impl FnOnce(Python<'_>)) {
    type Plain = unsafe extern "C" fn() -> ffi::PyGILState_STATE;
    type Unwinding = unsafe extern "C-unwind" fn() -> ffi::PyGILState_STATE;
    if is_running() {
        // SAFETY: the interpreter is running, and the calls are paired. PyO3 alone would not know if foreign code
        // between one of our frames and this one had released the GIL. The cast is as in `call_object`.
        unsafe {
            let ensure = black_box(transmute::<Plain, Unwinding>(ffi::PyGILState_Ensure));
            let state = park_if_ended(|| ensure());
            Python::try_attach(work);
            ffi::PyGILState_Release(state);
        }
    }
}

/// Runs `work` with the exception that may be on its way up set aside.
pub fn keeping_exception<T>(py: Python<'_>, work: impl FnOnce() -> T) -> T {
    let pending = PyErr::take(py);
    let result = work();
    pending.into_iter().for_each(|exception| exception.restore(py));
    result
}

/// One of the interpreter's functions that the stable ABI lacks, if this interpreter has it.
///
/// # Safety
/// `F` is its type, as a function pointer.
pub unsafe fn unstable_function<F>(name: &CStr) -> Option<F> {
    // SAFETY: the caller's contract, and a null pointer is `None`.
    unsafe { transmute_copy::<*mut c_void, Option<F>>(&libc::dlsym(libc::RTLD_DEFAULT, name.as_ptr())) }
}
