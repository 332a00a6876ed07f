//! Finding the default pool, and allocating from it, with no Python code when the package knows that pool already.

use ebbpool_capi::*;
use pyo3::prelude::*;

use crate::array::Array;
use crate::package;
use crate::pool::Pool;
use crate::status::fetch_attached;
use crate::stream::StreamArgument;

/// The default pool of the current device, if the package has an object for it and that can be told at once.
#[pyfunction]
#[inline]
pub fn known_default(py: Python<'_>) -> PyResult<Option<Bound<'_, Pool>>> {
    for (_, pool) in package::default_pools(py)? {
        let pool = pool.cast_into::<Pool>()?;
        // SAFETY: we hold a reference to the pool.
        if fetch_attached(py, |_, out| unsafe { ebbpool_is_default_pool(pool.get().handle.get(), Some(out)) })? {
            return Ok(Some(pool));
        }
    }
    Ok(None)
}

/// `Pool.empty`, on the default pool.
#[pyfunction]
#[pyo3(signature = (shape, dtype = None, *, stream = None))]
pub fn empty<'py>(
    shape: &Bound<'py, PyAny>,
    dtype: Option<&Bound<'py, PyAny>>,
    stream: StreamArgument<'_, 'py>,
) -> PyResult<Bound<'py, Array>> {
    let pool = match known_default(shape.py())? {
        Some(pool) => pool,
        None => package::call(shape.py(), "default_pool", ())?.cast_into()?,
    };
    pool.get().empty(shape, dtype, stream)
}
