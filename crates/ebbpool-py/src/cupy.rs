//! CuPy's allocator: memory of the current device's default pool, for CuPy's current stream.
//!
//! Only the default stream is attached. Others may be destroyed before their arrays, so the driver tells them apart.

use std::sync::Mutex;

use ebbpool_capi::locked;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::PyTuple;

use crate::client::Client;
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
}

/// A function from a size to a `cupy.cuda.MemoryPointer`.
#[pyclass(frozen, module = "ebbpool._native")]
pub struct CupyAllocator {
    parts: Parts,
    /// The last one, with its device. The lock is taken only with the GIL.
    client: Mutex<Option<(i32, Py<Client>)>>,
}

#[pymethods]
impl CupyAllocator {
    #[new]
    fn new(parts: Parts) -> Self {
        Self { parts, client: Mutex::default() }
    }

    #[pyo3(signature = (size, /))]
    fn __call__<'py>(&self, py: Python<'py>, size: usize) -> PyResult<Bound<'py, PyAny>> {
        let parts = &self.parts;
        let device = call_object(parts.current_device.bind(py), &PyTuple::empty(py))?;
        let just_device = (&device,).into_pyobject(py)?;
        let client = self.client(device.extract()?, &just_device)?;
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
    fn client<'py>(&self, device: i32, just_device: &Bound<'py, PyTuple>) -> PyResult<Bound<'py, Client>> {
        let py = just_device.py();
        let last = locked(&self.client).as_ref().filter(|last| last.0 == device).map(|last| last.1.bind(py).clone());
        if let Some(client) = last
            && client.get().is_in_default_pool(py)?
        {
            return Ok(client);
        }
        let client = call_object(self.parts.client.bind(py), just_device)?.cast_into::<Client>()?;
        // Dropping the one before may give up the GIL, so it comes after the lock is let go.
        let _before = locked(&self.client).replace((device, client.clone().unbind()));
        Ok(client)
    }

    #[cold]
    fn translate(&self, py: Python<'_>, error: PyErr) -> PyErr {
        let arguments = (error.into_value(py),).into_pyobject(py);
        let translated = arguments.and_then(|arguments| call_object(self.parts.translate.bind(py), &arguments));
        translated.map_or_else(|error| error, PyErr::from_value)
    }
}
