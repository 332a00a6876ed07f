//! CuPy's allocator: memory of the current device's default pool, ordered on CuPy's current stream.
//!
//! The default stream is attached. Others stay raw, as code that we never hear from may make them capture.

use std::ffi::c_void;
use std::mem::MaybeUninit;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread::{self, ThreadId};

use ebbpool_capi::EBBPOOL_OK;
use ebbpool_capi::*;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyString, PyTuple};

use crate::adoption::ebbpool_python_adopt;
use crate::package::{self, call_object};
use crate::status::check;

const PER_THREAD_STREAM: usize = 2;
const MOST_DEVICES: usize = 256;

/// What the allocator calls, as attributes of one object.
#[derive(FromPyObject)]
struct Parts {
    current_device: Py<PyAny>,
    current_stream: Py<PyAny>,
    /// The class of the stream objects that do not keep their stream alive.
    external_stream: Py<PyAny>,
    /// The attribute of a stream that has another library's object, if it came from one. That may close it at any time.
    foreign_owner: Option<Py<PyString>>,
    unowned_memory: Py<PyAny>,
    memory_pointer: Py<PyAny>,
    /// Is told of each device, before the first allocation there.
    first_use: Py<PyAny>,
    /// Gives the exception to raise in place of one of ours.
    translate: Py<PyAny>,
}

/// A function from a size to a `cupy.cuda.MemoryPointer`.
#[pyclass(frozen, module = "ebbpool._native")]
pub struct CupyAllocator {
    parts: Parts,
    used: [AtomicBool; MOST_DEVICES],
}

#[pymethods]
impl CupyAllocator {
    #[new]
    fn new(parts: Parts) -> Self {
        Self { parts, used: std::array::from_fn(|_| false.into()) }
    }

    #[pyo3(signature = (size, /))]
    fn __call__<'py>(&self, py: Python<'py>, size: usize) -> PyResult<Bound<'py, PyAny>> {
        let parts = &self.parts;
        let device = call_object(parts.current_device.bind(py), &PyTuple::empty(py))?;
        let (number, just_device) = (device.extract::<i32>()?, (&device,).into_pyobject(py)?);
        if let Some(used) = self.used.get(number as usize).filter(|used| !used.load(Relaxed)) {
            call_object(parts.first_use.bind(py), &just_device)?;
            used.store(true, Relaxed);
        }
        let object = call_object(parts.current_stream.bind(py), &just_device)?;
        let stream = object.getattr(intern!(py, "ptr"))?.extract()?;
        let order = match stream {
            0 | 1 => Order::Default,
            PER_THREAD_STREAM => Order::PerThread(thread::current().id()),
            _ if self.is_borrowed(&object)? => Order::Device,
            _ => Order::Stream(stream, object.unbind()),
        };
        let (pool, address) = allocate(py, number, size, stream).map_err(|error| self.translate(py, error))?;
        let owner = Block { pool, address, order };
        let memory = call_object(parts.unowned_memory.bind(py), &(address, size, owner, device).into_pyobject(py)?)?;
        call_object(parts.memory_pointer.bind(py), &(memory, 0).into_pyobject(py)?)
    }
}

impl CupyAllocator {
    /// Whether the stream may be destroyed while its object is alive.
    fn is_borrowed(&self, stream: &Bound<'_, PyAny>) -> PyResult<bool> {
        let owner = self.parts.foreign_owner.as_ref().map_or(Ok(None), |name| stream.getattr_opt(name))?;
        Ok(owner.is_some_and(|owner| !owner.is_none())
            || stream.is_instance(self.parts.external_stream.bind(stream.py()))?)
    }

    #[cold]
    fn translate(&self, py: Python<'_>, error: PyErr) -> PyErr {
        let arguments = (error.into_value(py),).into_pyobject(py);
        let translated = arguments.and_then(|arguments| call_object(self.parts.translate.bind(py), &arguments));
        translated.map_or_else(|error| error, PyErr::from_value)
    }
}

/// A count of the device's default pool, and an address in it.
fn allocate(py: Python<'_>, device: i32, size: usize, stream: usize) -> PyResult<(usize, usize)> {
    // SAFETY: both results start as null. The pool is counted while it is used, and the stream is CuPy's current one.
    let (status, pool, address) = py.detach(|| unsafe {
        let (mut pool, mut address) = (MaybeUninit::zeroed(), MaybeUninit::zeroed());
        let mut status = ebbpool_default_pool(device, Some(&mut pool));
        let pool = pool.assume_init();
        if status == EBBPOOL_OK {
            ebbpool_python_adopt(pool);
            status = ebbpool_allocate(pool.as_ref(), size, stream as ebbpool_stream, Some(&mut address));
        }
        (status, pool as usize, address.assume_init() as usize)
    });
    // SAFETY: this gives up the count from above, and ignores null.
    let release = || _ = unsafe { ebbpool_pool_release(pool as *mut ebbpool_pool) };
    check(py, status).map(|()| (pool, address)).inspect_err(|_| package::detached(release))
}

/// The work that a block's free comes after.
enum Order {
    Default,
    /// The collector cannot see this reference, so it never destroys the stream first, even in a dead cycle.
    Stream(usize, Py<PyAny>),
    /// On any other thread, the same value is another stream.
    PerThread(ThreadId),
    /// The stream may be gone by then.
    Device,
}

/// The owner of a CuPy array's memory, with a count of its pool.
#[pyclass(frozen, module = "ebbpool._native")]
struct Block {
    pool: usize,
    address: usize,
    order: Order,
}

impl Drop for Block {
    fn drop(&mut self) {
        let stream = match self.order {
            Order::Default => Some(0),
            Order::Stream(stream, _) => Some(stream),
            Order::PerThread(owner) => (owner == thread::current().id()).then_some(PER_THREAD_STREAM),
            Order::Device => None,
        };
        // SAFETY: the pool is counted until the last call, and the stream is alive. There is nobody to tell of a failure.
        package::detached(|| unsafe {
            let (pool, address) = (self.pool as *mut ebbpool_pool, self.address as *mut c_void);
            let _ = match stream {
                Some(stream) => ebbpool_free_on(pool.as_ref(), address, stream as ebbpool_stream),
                None => ebbpool_free(pool.as_ref(), address),
            };
            let _ = ebbpool_pool_release(pool);
        });
        if let Order::Stream(_, object) = std::mem::replace(&mut self.order, Order::Device) {
            Python::try_attach(|py| package::release(object.into_bound(py)));
        }
    }
}
