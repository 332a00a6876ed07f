//! The base of `ebbpool.Scope`: opening and closing one.
//!
//! A signal handler can raise between any two lines of Python, so these steps are here, where each is done whole.

use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use ebbpool_capi::locked;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyList, PySet, PyTuple};
use pyo3::{PyTraverseError, PyVisit, intern};

use crate::array::Array;
use crate::package;

/// The number of open scopes in the process. While there is none, a new array looks for none.
static OPEN: AtomicUsize = AtomicUsize::new(0);

/// Gives a new array to the scope that it belongs to, if there is one.
#[inline]
pub fn add_to_scope(array: &Bound<'_, Array>) -> PyResult<()> {
    if OPEN.load(Relaxed) > 0 {
        let stack = package::scope_stack(array.py())?;
        if stack.is_truthy()? {
            package::call(array.py(), "add_to_scope", (stack, array.get().pool_info.key, array))?;
        }
    }
    Ok(())
}

/// An entry that is in its stack, and counted, until this is dropped.
struct Open {
    entry: Py<PyAny>,
    stack: Py<PyList>,
}

impl Open {
    fn new(entry: Bound<'_, PyAny>) -> PyResult<Self> {
        let stack = entry.getattr(intern!(entry.py(), "stack"))?.cast_into::<PyList>()?;
        stack.append(&entry)?;
        OPEN.fetch_add(1, Relaxed);
        Ok(Self { entry: entry.unbind(), stack: stack.unbind() })
    }
}

impl Drop for Open {
    fn drop(&mut self) {
        OPEN.fetch_sub(1, Relaxed);
        Python::try_attach(|py| {
            // Generators leave their scopes in any order.
            let stack = self.stack.bind(py);
            stack.iter().rposition(|entry| entry.is(&self.entry)).map(|index| stack.del_item(index))
        });
    }
}

/// One that is dropped while open closes, and frees nothing.
#[pyclass(frozen, subclass, module = "ebbpool._native")]
pub struct Scope {
    /// The lock is taken only with the GIL, and no Python code runs under it.
    open: Mutex<Option<Open>>,
}

#[pymethods]
impl Scope {
    #[new]
    #[pyo3(signature = (*_arguments, **_keywords))]
    fn new(_arguments: &Bound<'_, PyTuple>, _keywords: Option<&Bound<'_, PyDict>>) -> Self {
        Self { open: Mutex::default() }
    }

    /// What `_open` was given, while it is open.
    #[getter(_entry)]
    fn entry(&self, py: Python<'_>) -> Option<Py<PyAny>> {
        locked(&self.open).as_ref().map(|open| open.entry.clone_ref(py))
    }

    #[pyo3(name = "_open")]
    fn enter(&self, entry: Bound<'_, PyAny>) -> PyResult<()> {
        let open = Open::new(entry)?;
        let _before = locked(&self.open).replace(open);
        Ok(())
    }

    /// Frees all its arrays even if some fail, and then raises the first failure.
    #[pyo3(signature = (*_exception))]
    fn __exit__(&self, py: Python<'_>, _exception: &Bound<'_, PyTuple>) -> PyResult<()> {
        let open = locked(&self.open).take();
        let Some(entry) = open.map(|open| open.entry.bind(py).clone()) else { return Ok(()) };
        let (references, mut outcome) = (entry.getattr(intern!(py, "arrays"))?.cast_into::<PySet>()?, Ok(()));
        while let Some(reference) = references.pop() {
            if let Ok(array) = reference.call0()?.cast_into::<Array>() {
                let Array { reference, pool_info, .. } = array.get();
                // Noting the line runs Python code. If that is interrupted, the array is freed without it.
                let freed = reference.free(py, pool_info.tracking).inspect_err(|_| _ = reference.free(py, false));
                outcome = outcome.and(freed.map(drop));
            }
        }
        outcome
    }

    fn __traverse__(&self, visit: PyVisit<'_>) -> Result<(), PyTraverseError> {
        locked(&self.open).iter().try_for_each(|open| visit.call(&open.entry).and(visit.call(&open.stack)))
    }

    fn __clear__(&self) {
        let _open = locked(&self.open).take();
    }
}
