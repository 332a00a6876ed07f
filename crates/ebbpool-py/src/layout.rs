//! Where an array's elements lie in its buffer.
//!
//! The bytes of a layout, counting each empty axis as 1, fit an `isize`, and so does the distance between any two of its
//! elements. Layouts made from another keep to its elements, so their arithmetic cannot overflow.

use pyo3::exceptions::{PyOverflowError, PyTypeError, PyValueError};
use pyo3::prelude::*;
use pyo3::types::{PyInt, PyList, PyTuple};
use smallvec::{SmallVec, smallvec};

use crate::dtype::Dtype;

pub type Axes = SmallVec<[isize; 4]>;

/// As in NumPy.
pub const MOST_AXES: usize = 64;

#[derive(Clone)]
pub struct Layout {
    pub dtype: &'static Dtype,
    pub shape: Axes,
    /// In bytes.
    pub strides: Axes,
    /// The bytes from the start of the buffer to the first element.
    pub offset: isize,
}

pub fn invalid<T>(why: String) -> PyResult<T> {
    Err(PyValueError::new_err(why))
}

/// From an integer, or a tuple or list of them.
#[inline]
pub fn axes(value: &Bound<'_, PyAny>) -> PyResult<Axes> {
    let one = |item: Bound<'_, PyAny>| {
        item.extract::<isize>().or_else(|error| match error.is_instance_of::<PyOverflowError>(item.py()) {
            true => invalid(format!("{item} is too large for an axis")),
            false => Err(PyTypeError::new_err(format!("expected an integer or a tuple of integers, not {value:?}"))),
        })
    };
    if value.is_exact_instance_of::<PyInt>() {
        Ok(smallvec![one(value.clone())?])
    } else if let Ok(tuple) = value.cast::<PyTuple>() {
        tuple.iter().map(one).collect()
    } else if let Ok(list) = value.cast::<PyList>() {
        list.iter().map(one).collect()
    } else {
        Ok(smallvec![one(value.clone())?])
    }
}

/// From the arguments of `f(2, 3)` or `f((2, 3))`.
pub fn spread_axes(arguments: &Bound<'_, PyTuple>) -> PyResult<Axes> {
    if arguments.len() == 1 { axes(&arguments.get_item(0)?) } else { axes(arguments) }
}

impl Layout {
    /// In C order, from the start of the buffer.
    #[inline]
    pub fn contiguous(shape: Axes, dtype: &'static Dtype) -> PyResult<Self> {
        if shape.len() > MOST_AXES {
            return invalid(format!("an array can have {MOST_AXES} axes, not {}", shape.len()));
        }
        let (mut strides, mut bytes) = (Axes::from_slice(&shape), dtype.size);
        for (stride, &len) in strides.iter_mut().zip(&shape).rev() {
            *stride = bytes;
            bytes = match bytes.checked_mul(len.max(1)) {
                _ if len < 0 => return invalid(format!("the shape {shape:?} has a negative length")),
                None => {
                    return invalid(format!("the shape {shape:?} of {} is too large: 2**63 bytes or more", dtype.name));
                }
                Some(bytes) => bytes,
            };
        }
        Ok(Self { dtype, shape, strides, offset: 0 })
    }

    /// The same shape with `steps` counted in elements, in the smallest buffer, and that buffer's size.
    pub fn strided(mut self, steps: &[i64]) -> Option<(Self, usize)> {
        if self.size() == 0 {
            return Some((self, 0));
        }
        let mut span = self.dtype.size;
        for ((stride, &len), &step) in self.strides.iter_mut().zip(&self.shape).zip(steps) {
            *stride = isize::try_from(step).ok()?.checked_mul(self.dtype.size)?;
            let reach = stride.checked_mul(len - 1)?;
            span = span.checked_add(reach.checked_abs()?)?;
            self.offset -= reach.min(0);
        }
        Some((self, span as usize))
    }

    pub fn size(&self) -> isize {
        self.shape.iter().product()
    }

    pub fn bytes(&self) -> isize {
        self.size() * self.dtype.size
    }

    pub fn is_contiguous(&self) -> bool {
        let next = |bytes, (&len, &stride)| (len == 1 || stride == bytes).then(|| bytes * len);
        self.size() == 0 || self.shape.iter().zip(&self.strides).rev().try_fold(self.dtype.size, next).is_some()
    }

    /// One length may be -1, for what the others leave.
    pub fn reshape(&self, asked: &Axes) -> PyResult<Self> {
        let mut shape = asked.clone();
        if let Some(open) = shape.iter().position(|&len| len == -1) {
            shape[open] = 1;
            let rest = Self::contiguous(shape.clone(), self.dtype)?.size();
            let Some(len) = self.size().checked_div(rest) else {
                return invalid(format!("the -1 in the shape {asked:?} could be any length"));
            };
            shape[open] = len;
        }
        let layout = Self { offset: self.offset, ..Self::contiguous(shape, self.dtype)? };
        if layout.size() != self.size() {
            return invalid(format!("{} elements cannot take the shape {asked:?}", self.size()));
        }
        if !self.is_contiguous() {
            return invalid("only a contiguous array can be reshaped: copy this one into a new array first".into());
        }
        Ok(layout)
    }

    /// With no `order`, the axes are reversed.
    pub fn transpose(&self, order: &[isize]) -> PyResult<Self> {
        let count = self.shape.len() as isize;
        let from: Axes = match order {
            [] => (0..count).rev().collect(),
            _ => order.iter().map(|&axis| if axis < 0 { axis + count } else { axis }).collect(),
        };
        if from.len() != self.shape.len() || !(0..count).all(|axis| from.contains(&axis)) {
            return invalid(format!("{order:?} does not name each of {count} axes once"));
        }
        let pick = |values: &Axes| from.iter().map(|&axis| values[axis as usize]).collect();
        Ok(Self { shape: pick(&self.shape), strides: pick(&self.strides), ..*self })
    }

    /// The same bytes as another type. If its size differs, the last axis changes length.
    pub fn retype(&self, dtype: &'static Dtype) -> PyResult<Self> {
        let (mut layout, old) = (Self { dtype, ..self.clone() }, self.dtype.size);
        if dtype.size == old {
            return Ok(layout);
        }
        let refuse =
            |why| invalid(format!("this array of {} cannot be viewed as {}: {why}", self.dtype.name, dtype.name));
        let (Some(len), Some(stride)) = (layout.shape.last_mut(), layout.strides.last_mut()) else {
            return refuse("it has no axis");
        };
        if *len > 1 && *stride != old {
            return refuse("its last axis is not contiguous");
        }
        if *len * old % dtype.size != 0 {
            return refuse("its last axis is not a whole number of those");
        }
        (*len, *stride) = (*len * old / dtype.size, dtype.size);
        let mut steps = layout.shape.iter().zip(&layout.strides).filter(|&(&len, _)| len > 1);
        if layout.offset % dtype.size != 0 || steps.any(|(_, stride)| stride % dtype.size != 0) {
            return refuse("its elements would not be aligned");
        }
        Ok(layout)
    }
}
