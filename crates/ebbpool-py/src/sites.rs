//! Names, for a log, the line of Python that made PyTorch or CuPy allocate.
//!
//! That takes the GIL, as PyTorch's own history does. Other libraries may allocate under locks that the GIL's holder
//! wants, so they get no sites.

use std::cell::RefCell;
use std::ffi::{CStr, CString, c_char};
use std::ptr::null;

use ebbpool_capi::ebbpool_name_sites;
use pyo3::prelude::*;
use pyo3::types::PyString;
use pyo3::{ffi, intern};

use crate::package;
use crate::status::run;

/// A site is the innermost line outside these packages.
const LIBRARIES: [&str; 4] = ["torch", "cupy", "cupyx", "ebbpool"];

thread_local! {
    static LAST_SITE: RefCell<Option<CString>> = const { RefCell::new(None) };
    static IS_AUTOGRAD: bool = is_autograd_thread();
}

/// Gives the logs that are opened from now on a column of call sites.
#[pyfunction]
pub fn name_sites(py: Python<'_>) -> PyResult<()> {
    // SAFETY: the extension is never unloaded.
    run(py, || unsafe { ebbpool_name_sites(Some(name)) })
}

/// # Safety
/// `client` is a string.
unsafe extern "C" fn name(client: *const c_char) -> *const c_char {
    // SAFETY: the caller's contract.
    if ![c"torch", c"cupy"].contains(&unsafe { CStr::from_ptr(client) }) {
        return null();
    }
    if IS_AUTOGRAD.with(|&is_autograd| is_autograd) {
        return c"backward pass".as_ptr();
    }
    let site = std::panic::catch_unwind(current_site).ok().flatten();
    let keep = |last: &RefCell<Option<CString>>| Some(last.borrow_mut().insert(site?).as_ptr());
    LAST_SITE.try_with(keep).ok().flatten().unwrap_or(null())
}

fn is_autograd_thread() -> bool {
    std::fs::read("/proc/thread-self/comm").is_ok_and(|name| name.starts_with(b"pt_autograd"))
}

fn current_site() -> Option<CString> {
    // SAFETY: it may be asked without the GIL.
    if !package::is_running() || unsafe { ffi::PyGILState_GetThisThreadState() }.is_null() {
        return None;
    }
    let mut site = None;
    package::attached(|py| site = package::keeping_exception(py, || innermost_line(py).ok()));
    CString::new(site?).ok()
}

/// It runs no Python code, in which a signal's handler could raise.
fn innermost_line(py: Python<'_>) -> PyResult<String> {
    // SAFETY: we are attached, and it gives a borrowed frame or null.
    let innermost = unsafe { Bound::from_borrowed_ptr_or_opt(py, ffi::PyEval_GetFrame().cast()) };
    let Some(innermost) = innermost else { return Ok(String::new()) };
    let mut frame = innermost.clone();
    while !frame.is_none() && is_in_library(&frame) {
        frame = frame.getattr(intern!(py, "f_back"))?;
    }
    let frame = if frame.is_none() { innermost } else { frame };
    let file = frame.getattr(intern!(py, "f_code"))?.getattr(intern!(py, "co_filename"))?.cast_into::<PyString>()?;
    let line: Option<u32> = frame.getattr(intern!(py, "f_lineno"))?.extract()?;
    Ok(format!("{}:{}", file.to_string_lossy(), line.unwrap_or(0)))
}

fn is_in_library(frame: &Bound<'_, PyAny>) -> bool {
    let py = frame.py();
    let module = frame.getattr(intern!(py, "f_globals")).and_then(|names| names.get_item(intern!(py, "__name__")));
    let is_library = |module: &str| module.split('.').next().is_some_and(|package| LIBRARIES.contains(&package));
    module.is_ok_and(|module| module.extract().is_ok_and(is_library))
}
