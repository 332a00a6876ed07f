//! Basic indexing: integers, slices, `...` and `None`.

use pyo3::exceptions::PyIndexError;
use pyo3::prelude::*;
use pyo3::types::{PyBool, PyEllipsis, PySlice, PyTuple};

use crate::layout::{Axes, Layout, MOST_AXES};

fn refuse<T>(why: String) -> PyResult<T> {
    Err(PyIndexError::new_err(why))
}

impl Layout {
    pub fn index(&self, key: &Bound<'_, PyAny>) -> PyResult<Self> {
        let items = key.cast::<PyTuple>().map_or_else(|_| vec![key.clone()], |tuple| tuple.iter().collect());
        let ellipses = items.iter().filter(|item| item.is_instance_of::<PyEllipsis>()).count();
        let named = items.iter().filter(|item| !item.is_none()).count() - ellipses;
        let Some(unnamed) = self.shape.len().checked_sub(named) else {
            return refuse(format!("{named} indices are too many for {} axes", self.shape.len()));
        };
        if ellipses > 1 {
            return refuse("an index can have only one ellipsis".into());
        }
        let (mut kept, mut offset, mut axis) = (Vec::new(), self.offset, 0);
        let whole = |axis: usize| (self.shape[axis], self.strides[axis]);
        for item in &items {
            if item.is_none() {
                kept.push((1, self.dtype.size));
            } else if item.is_instance_of::<PyEllipsis>() {
                kept.extend((axis..axis + unnamed).map(whole));
                axis += unnamed;
            } else {
                let (len, stride) = whole(axis);
                if let Ok(slice) = item.cast::<PySlice>() {
                    let part = slice.indices(len)?;
                    offset += if part.slicelength > 0 { part.start * stride } else { 0 };
                    kept.push((
                        part.slicelength as isize,
                        if part.slicelength > 1 { stride * part.step } else { stride },
                    ));
                } else {
                    offset += position(item, axis, len)? * stride;
                }
                axis += 1;
            }
        }
        kept.extend((axis..self.shape.len()).map(whole));
        if kept.len() > MOST_AXES {
            return refuse(format!("an array can have {MOST_AXES} axes, not {}", kept.len()));
        }
        let (shape, strides): (Axes, Axes) = kept.into_iter().unzip();
        Ok(Self { offset: if shape.contains(&0) { 0 } else { offset }, shape, strides, dtype: self.dtype })
    }
}

fn position(item: &Bound<'_, PyAny>, axis: usize, len: isize) -> PyResult<isize> {
    match item.extract::<i128>().ok().filter(|_| !item.is_instance_of::<PyBool>()) {
        Some(index) if (-len as i128..len as i128).contains(&index) => Ok((index as isize).rem_euclid(len)),
        Some(index) => refuse(format!("index {index} is outside axis {axis}, of length {len}")),
        None => {
            refuse(format!("only integers, slices, ... and None can index an array, not {}", item.get_type().name()?))
        }
    }
}
