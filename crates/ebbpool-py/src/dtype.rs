//! The types of elements: those that NumPy and DLPack have in common.

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{PyDict, PyString};

use crate::package;

pub struct Dtype {
    /// NumPy's name for it.
    pub name: &'static str,
    pub size: isize,
    /// DLPack's code for its kind.
    pub code: u8,
}

const fn dtype(name: &'static str, size: isize, code: u8) -> Dtype {
    Dtype { name, size, code }
}

/// The first is the default.
pub static DTYPES: [Dtype; 14] = [
    dtype("float64", 8, 2),
    dtype("float32", 4, 2),
    dtype("float16", 2, 2),
    dtype("int8", 1, 0),
    dtype("int16", 2, 0),
    dtype("int32", 4, 0),
    dtype("int64", 8, 0),
    dtype("uint8", 1, 1),
    dtype("uint16", 2, 1),
    dtype("uint32", 4, 1),
    dtype("uint64", 8, 1),
    dtype("complex64", 8, 5),
    dtype("complex128", 16, 5),
    dtype("bool", 1, 6),
];

impl Dtype {
    /// From anything that `numpy.dtype` takes. NumPy is asked once about each spelling, and never about a name above.
    #[inline]
    pub fn parse(spelling: &Bound<'_, PyAny>) -> PyResult<&'static Self> {
        // A name that is written in a program is interned, so it is one of these very objects.
        static NAMES: PyOnceLock<[Py<PyString>; DTYPES.len()]> = PyOnceLock::new();
        let intern = || DTYPES.each_ref().map(|dtype| PyString::intern(spelling.py(), dtype.name).unbind());
        let index = NAMES.get_or_init(spelling.py(), intern).iter().position(|name| spelling.is(name));
        index.map_or_else(|| Self::look_up(spelling), |index| Ok(&DTYPES[index]))
    }

    fn look_up(spelling: &Bound<'_, PyAny>) -> PyResult<&'static Self> {
        static KNOWN: PyOnceLock<Py<PyDict>> = PyOnceLock::new();
        let known = KNOWN.get_or_init(spelling.py(), || PyDict::new(spelling.py()).unbind()).bind(spelling.py());
        if let Ok(Some(index)) = known.get_item(spelling) {
            return Ok(&DTYPES[index.extract::<usize>()?]);
        }
        let index = Self::find(spelling)?;
        // One that cannot be hashed is looked up again each time.
        let _ = known.set_item(spelling, index);
        Ok(&DTYPES[index])
    }

    #[cold]
    fn find(spelling: &Bound<'_, PyAny>) -> PyResult<usize> {
        let position = |name: &str| DTYPES.iter().position(|dtype| dtype.name == name);
        if let Some(index) = spelling.extract().ok().and_then(position) {
            return Ok(index);
        }
        let name: String = package::call(spelling.py(), "dtype_name", (spelling,))?.extract()?;
        position(&name).ok_or_else(|| {
            let names: Vec<_> = DTYPES.iter().map(|dtype| dtype.name).collect();
            PyValueError::new_err(format!("an array cannot have the dtype {name}: use one of {}", names.join(", ")))
        })
    }
}
