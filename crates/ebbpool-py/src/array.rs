//! `ebbpool.Array`: a reference, and a layout over its bytes.

use ebbpool_capi::*;
use pyo3::exceptions::{PyAttributeError, PyBufferError, PyTypeError};
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyTuple};

use crate::dtype::Dtype;
use crate::layout::{Layout, invalid, spread_axes};
use crate::pool::PoolInfo;
use crate::reference::Reference;
use crate::status::fetch_address;
use crate::stream::{RawStream, StreamArgument};
use crate::{dlpack, ipc, package, scope};

type Object<'py> = Bound<'py, PyAny>;

/// One reference to a pool's memory, with a shape and a dtype. The memory returns with its last reference.
///
/// Get one from a pool. Once it has been freed it is dead, and every use raises `UseAfterFreeError`.
///
/// >>> whole = ebbpool.from_numpy([1, 2, 3])
/// >>> tail = whole[1:]
/// >>> whole.free(), tail.to_numpy().tolist(), tail.free()
/// (False, [2, 3], True)
#[allow(clippy::doc_lazy_continuation, reason = "it is a Python doctest, not a quotation")]
#[pyclass(frozen, weakref, module = "ebbpool")]
pub struct Array {
    pub reference: Reference,
    pub layout: Layout,
    pub pool_info: PoolInfo,
    pub readonly: bool,
}

impl Array {
    /// Makes it a Python object, which belongs to the scope that is open.
    #[inline]
    pub fn publish(self, py: Python<'_>) -> PyResult<Bound<'_, Self>> {
        let array = Bound::new(py, self)?;
        scope::add_to_scope(&array).map(|()| array)
    }

    fn live(&self, py: Python<'_>) -> PyResult<&Layout> {
        self.reference.handle(py).map(|_| &self.layout)
    }

    fn with_layout<'py>(&self, py: Python<'py>, layout: Layout) -> PyResult<Bound<'py, Self>> {
        Self { reference: self.reference.share(py)?, layout, pool_info: self.pool_info, readonly: self.readonly }
            .publish(py)
    }

    fn check_writable(&self, py: Python<'_>) -> PyResult<()> {
        self.live(py)?;
        if self.readonly { invalid("this array is read-only, as the one that it wraps is".into()) } else { Ok(()) }
    }
}

#[pymethods]
impl Array {
    /// Kills this reference, and says whether that put the memory back in the pool. It waits for no stream.
    ///
    /// It gives False while a view or an export lives, after a bare pointer was taken, for memory that is only wrapped,
    /// and when called again.
    fn free(&self, py: Python<'_>) -> PyResult<bool> {
        self.reference.free(py, self.pool_info.tracking)
    }

    /// False once it has been freed.
    #[getter]
    fn alive(&self) -> bool {
        self.reference.is_alive()
    }

    /// The length of each axis.
    #[getter]
    fn shape<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyTuple>> {
        PyTuple::new(py, &self.live(py)?.shape)
    }

    /// The bytes from one element to the next, along each axis.
    #[getter]
    fn strides<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyTuple>> {
        PyTuple::new(py, &self.live(py)?.strides)
    }

    /// The type of its elements, as a `numpy.dtype`.
    #[getter]
    fn dtype<'py>(&self, py: Python<'py>) -> PyResult<Object<'py>> {
        package::call(py, "numpy_dtype", (self.live(py)?.dtype.name,))
    }

    /// How many axes it has.
    #[getter]
    fn ndim(&self, py: Python<'_>) -> PyResult<usize> {
        Ok(self.live(py)?.shape.len())
    }

    /// How many elements it has.
    #[getter]
    fn size(&self, py: Python<'_>) -> PyResult<isize> {
        Ok(self.live(py)?.size())
    }

    /// The bytes of its elements.
    #[getter]
    fn nbytes(&self, py: Python<'_>) -> PyResult<isize> {
        Ok(self.live(py)?.bytes())
    }

    /// Whether it wraps memory that may not be written.
    #[getter]
    fn readonly(&self, py: Python<'_>) -> PyResult<bool> {
        self.live(py).map(|_| self.readonly)
    }

    /// A view of a contiguous array in another shape. One length may be -1.
    #[pyo3(signature = (*shape))]
    fn reshape<'py>(&self, py: Python<'py>, shape: &Bound<'py, PyTuple>) -> PyResult<Bound<'py, Self>> {
        self.with_layout(py, self.live(py)?.reshape(&spread_axes(shape)?)?)
    }

    /// A view with its axes in this order, or else reversed.
    #[pyo3(signature = (*axes))]
    fn transpose<'py>(&self, py: Python<'py>, axes: &Bound<'py, PyTuple>) -> PyResult<Bound<'py, Self>> {
        self.with_layout(py, self.live(py)?.transpose(&spread_axes(axes)?)?)
    }

    /// A view with its axes reversed.
    #[getter(T)]
    fn reversed<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, Self>> {
        self.with_layout(py, self.live(py)?.transpose(&[])?)
    }

    /// Another reference to the same bytes, as `dtype` if that is given.
    #[pyo3(signature = (dtype = None))]
    fn view<'py>(&self, py: Python<'py>, dtype: Option<&Object<'py>>) -> PyResult<Bound<'py, Self>> {
        self.with_layout(py, self.live(py)?.retype(dtype.map_or(Ok(self.layout.dtype), Dtype::parse)?)?)
    }

    /// Queues the setting of every element to `value`.
    #[pyo3(signature = (value, *, stream = None))]
    fn fill(slf: &Bound<'_, Self>, value: &Object<'_>, stream: StreamArgument<'_, '_>) -> PyResult<()> {
        slf.get().check_writable(slf.py())?;
        package::call(slf.py(), "fill", (slf, value, RawStream::of(stream)?.0)).map(drop)
    }

    /// Copies from an `Array` of the same shape and dtype, or from what NumPy can broadcast and cast to those.
    #[pyo3(signature = (source, *, stream = None))]
    fn copy_from(slf: &Bound<'_, Self>, source: &Object<'_>, stream: StreamArgument<'_, '_>) -> PyResult<()> {
        slf.get().check_writable(slf.py())?;
        package::call(slf.py(), "copy_from", (slf, source, RawStream::of(stream)?.0)).map(drop)
    }

    /// A copy on the host, in C order. It waits for `stream`.
    #[pyo3(signature = (*, stream = None))]
    fn to_numpy<'py>(slf: &Bound<'py, Self>, stream: StreamArgument<'_, 'py>) -> PyResult<Object<'py>> {
        package::call(slf.py(), "to_numpy", (slf, RawStream::of(stream)?.0))
    }

    /// The address of its first element, for kernels on `stream` that read it, or `write` it too.
    ///
    /// Queue them before the array is freed or next used on another stream. `free()` still returns the memory at once.
    #[pyo3(signature = (stream = None, *, write = true))]
    fn ptr_on(&self, py: Python<'_>, stream: StreamArgument<'_, '_>, write: bool) -> PyResult<usize> {
        let (handle, stream) = (self.reference.handle(py)?, RawStream::of(stream)?);
        if write {
            self.check_writable(py)?;
        }
        // SAFETY: the stream is the caller's to vouch for.
        let start = fetch_address(py, |out| unsafe { ebbpool_buffer_use(handle, stream.get(), write, Some(out)) })?;
        Ok(start + self.layout.offset as usize)
    }

    /// The address of its first element, for as long as this object lives. It is ready on the default stream, which
    /// any other must first wait for. From now on `free()` leaves the memory to the finalizer: see `ptr_on`.
    #[getter]
    fn ptr(&self, py: Python<'_>) -> PyResult<usize> {
        Ok(self.reference.expose_ptr(py)? + self.layout.offset as usize)
    }

    /// Version 3 of the protocol, on a GPU only. It has the effect of `ptr`.
    #[getter]
    fn __cuda_array_interface__<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyDict>> {
        let (layout, interface) = (self.live(py)?, PyDict::new(py));
        if self.pool_info.gpu.is_none() {
            return Err(PyAttributeError::new_err("an array on the host backend has no __cuda_array_interface__"));
        }
        interface.set_item("version", 3)?;
        interface.set_item("shape", self.shape(py)?)?;
        interface.set_item("strides", (!layout.is_contiguous()).then(|| self.strides(py)).transpose()?)?;
        interface.set_item("typestr", self.dtype(py)?.getattr("str")?)?;
        interface.set_item("data", (if layout.size() == 0 { 0 } else { self.ptr(py)? }, self.readonly))?;
        interface.set_item("stream", 1)?;
        Ok(interface)
    }

    /// A DLPack capsule, which is a reference of its own, for use on `stream`. Only the host can be given a copy.
    #[pyo3(signature = (*, stream = None, max_version = None, dl_device = None, copy = None))]
    fn __dlpack__<'py>(
        slf: &Bound<'py, Self>,
        stream: StreamArgument<'_, 'py>,
        max_version: Option<(u32, u32)>,
        dl_device: Option<(i32, i32)>,
        copy: Option<bool>,
    ) -> PyResult<Object<'py>> {
        let (py, here) = (slf.py(), slf.get().__dlpack_device__(slf.py())?);
        let there = dl_device.unwrap_or(here);
        if there == here && copy != Some(true) {
            let is_unknown = stream.is_some_and(|stream| stream.extract::<isize>().is_ok_and(|value| value == -1));
            let stream = (!is_unknown).then(|| RawStream::of(stream)).transpose()?;
            dlpack::export(py, slf.get(), stream, max_version.is_some_and(|(major, _)| major >= 1))
        } else if there == dlpack::device(None) && copy != Some(false) {
            package::call(py, "export_copy", (slf, max_version))
        } else {
            let why = format!("an array on the DLPack device {here:?} can be shared there, or copied to the host");
            Err(PyBufferError::new_err(why))
        }
    }

    /// DLPack's type and number of its device.
    fn __dlpack_device__(&self, py: Python<'_>) -> PyResult<(i32, i32)> {
        self.live(py).map(|_| dlpack::device(self.pool_info.gpu))
    }

    /// Refuses, so that NumPy neither copies unasked nor walks the elements one by one.
    #[pyo3(signature = (*_arguments, **_keywords))]
    fn __array__(&self, py: Python<'_>, _arguments: &Object<'_>, _keywords: Option<&Object<'_>>) -> PyResult<()> {
        self.live(py)?;
        Err(PyTypeError::new_err("an ebbpool.Array is not copied to the host unasked: call to_numpy()"))
    }

    /// The pickle is a reference to the same memory, for another process of this user. Loading it waits for the array's
    /// uses so far.
    fn __reduce__<'py>(&self, py: Python<'py>) -> PyResult<Object<'py>> {
        ipc::reduce(py, self)
    }

    /// Refuses, as the `copy` module would otherwise pickle it, and so share the memory.
    fn __copy__(&self) -> PyResult<()> {
        Err(PyTypeError::new_err("an ebbpool.Array is not copied unasked: call view(), or copy_from() of a new array"))
    }

    fn __deepcopy__(&self, _memo: &Object<'_>) -> PyResult<()> {
        self.__copy__()
    }

    fn __getitem__<'py>(&self, py: Python<'py>, key: &Object<'py>) -> PyResult<Bound<'py, Self>> {
        self.with_layout(py, self.live(py)?.index(key)?)
    }

    fn __len__(&self, py: Python<'_>) -> PyResult<usize> {
        let len = self.live(py)?.shape.first().map(|&len| len as usize);
        len.ok_or_else(|| PyTypeError::new_err("len() of unsized object: this array has no axis"))
    }

    /// As in NumPy, only an array of one element is true or false. That is read on the default stream.
    fn __bool__(slf: &Bound<'_, Self>) -> PyResult<bool> {
        match slf.get().live(slf.py())?.size() {
            1 => Self::to_numpy(slf, None)?.is_truthy(),
            size => invalid(format!(
                "the truth value of an array with {size} elements is ambiguous: \
                 use `a is not None`, `a.size > 0`, or `a.to_numpy().any()`"
            )),
        }
    }

    /// Python's own fallback would take an array with no axis for an empty one.
    fn __iter__<'py>(slf: &Bound<'py, Self>) -> PyResult<Object<'py>> {
        if slf.get().live(slf.py())?.shape.is_empty() {
            return Err(PyTypeError::new_err("iteration over an array with no axis"));
        }
        // SAFETY: we are attached, and the result is a new reference or null.
        unsafe { Bound::from_owned_ptr_or_err(slf.py(), pyo3::ffi::PySeqIter_New(slf.as_ptr())) }
    }

    fn __enter__<'py>(slf: &Bound<'py, Self>) -> PyResult<Bound<'py, Self>> {
        slf.get().live(slf.py()).map(|_| slf.clone())
    }

    fn __exit__(&self, py: Python<'_>, _type: &Object<'_>, _error: &Object<'_>, _trace: &Object<'_>) -> PyResult<()> {
        self.free(py).map(drop)
    }

    fn __repr__(&self, py: Python<'_>) -> PyResult<String> {
        let place = match self.pool_info.gpu {
            _ if !self.alive() => "freed".into(),
            Some(gpu) => format!("on GPU {gpu}"),
            None => "on the host".into(),
        };
        Ok(format!("<ebbpool.Array {} {}, {place}>", PyTuple::new(py, &self.layout.shape)?, self.layout.dtype.name))
    }
}
