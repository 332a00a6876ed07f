//! CuPy's allocator: memory of the current device's default pool, for CuPy's current stream.
//!
//! Only the default stream is attached. Others may be destroyed before their arrays, so the driver tells them apart.

use std::sync::Mutex;

use ebbpool_capi::locked;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::PyTuple;

use crate::client::{Client, is_observed};
use crate::package::call_object;

/// What the allocator calls, as attributes of one object.
#[derive(FromPyObject)]
struct Parts {
    current_device: Py<PyAny>,
    current_stream: Py<PyAny>,
    unowned_memory: Py<PyAny>,
    memory_pointer: Py<PyAny>,
    /// Gives CuPy's client in the default pool of a device, which is the current one.
    client: Py<PyAny>,
    /// Gives the exception to raise in place of one of ours.
    translate: Py<PyAny>,
    /// Takes the place of `allocate` while clients are observed, and is given `allocate_unobserved` and the size.
    observed: Py<PyAny>,
}

/// What is kept from one allocation to the next on the same device.
struct OnDevice {
    number: i32,
    client: Py<Client>,
    /// The number, as the arguments of a call.
    just_device: Py<PyTuple>,
}

#[pyclass(frozen, module = "ebbpool._native")]
pub struct CupyAllocator {
    parts: Parts,
    /// The lock is taken only with the GIL.
    last: Mutex<Option<OnDevice>>,
}

#[pymethods]
impl CupyAllocator {
    #[new]
    fn new(parts: Parts) -> Self {
        Self { parts, last: Mutex::default() }
    }

    /// Gives a `cupy.cuda.MemoryPointer`. A method is called with no tuple of arguments, unlike an object.
    #[pyo3(signature = (size, /))]
    fn allocate<'py>(this: &Bound<'py, Self>, size: usize) -> PyResult<Bound<'py, PyAny>> {
        let (py, allocator) = (this.py(), this.get());
        if !is_observed() {
            return allocator.allocate_unobserved(py, size);
        }
        let arguments = (this.getattr(intern!(py, "allocate_unobserved"))?, size).into_pyobject(py)?;
        call_object(allocator.parts.observed.bind(py), &arguments)
    }

    #[inline(never)]
    fn allocate_unobserved<'py>(&self, py: Python<'py>, size: usize) -> PyResult<Bound<'py, PyAny>> {
        let parts = &self.parts;
        let device = call_object(parts.current_device.bind(py), &PyTuple::empty(py))?;
        let (client, just_device) = self.on_device(&device)?;
        // The object keeps the stream alive meanwhile.
        let stream = call_object(parts.current_stream.bind(py), &just_device)?;
        let block = Client::allocate(&client, size, stream.getattr(intern!(py, "ptr"))?.extract()?);
        let block = block.map_err(|error| self.translate(py, error))?;
        // CuPy's own pool gives the rounded size too.
        let arguments = (block.ptr, size.next_multiple_of(512), block, device).into_pyobject(py)?;
        let memory = call_object(parts.unowned_memory.bind(py), &arguments)?;
        call_object(parts.memory_pointer.bind(py), &(memory, 0).into_pyobject(py)?)
    }
}

impl CupyAllocator {
    fn on_device<'py>(&self, device: &Bound<'py, PyAny>) -> PyResult<(Bound<'py, Client>, Bound<'py, PyTuple>)> {
        let (py, number) = (device.py(), device.extract()?);
        let bind = |last: &OnDevice| (last.client.bind(py).clone(), last.just_device.bind(py).clone());
        let last = locked(&self.last).as_ref().filter(|last| last.number == number).map(bind);
        if let Some(last) = last
            && last.0.get().is_in_default_pool(py)?
        {
            return Ok(last);
        }
        let just_device = (device,).into_pyobject(py)?;
        let client = call_object(self.parts.client.bind(py), &just_device)?.cast_into::<Client>()?.unbind();
        let new = OnDevice { number, client, just_device: just_device.unbind() };
        let bound = bind(&new);
        // Dropping the one before may give up the GIL, so it comes after the lock is let go.
        let _before = locked(&self.last).replace(new);
        Ok(bound)
    }

    #[cold]
    fn translate(&self, py: Python<'_>, error: PyErr) -> PyErr {
        let arguments = (error.into_value(py),).into_pyobject(py);
        let translated = arguments.and_then(|arguments| call_object(self.parts.translate.bind(py), &arguments));
        translated.map_or_else(|error| error, PyErr::from_value)
    }
}
