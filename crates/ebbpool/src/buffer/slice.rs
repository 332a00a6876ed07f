//! Borrowed parts of a buffer, under the rules of `&[T]` and `&mut [T]`.

use std::fmt;

use bytemuck::Pod;

use super::region::Region;

/// Some elements of a [`Buffer`](crate::Buffer), which cannot be written or freed while this is borrowed.
#[derive(Clone, Copy)]
pub struct Slice<'a, T>(pub(super) Region<'a, T>);

/// Some elements of a [`Buffer`](crate::Buffer), which nothing else can use while this is borrowed.
pub struct SliceMut<'a, T>(pub(super) Region<'a, T>);

impl<T: Pod> Slice<'_, T> {
    reads!();

    fn region(&self) -> Region<'_, T> {
        self.0
    }
}

impl<T: Pod> SliceMut<'_, T> {
    reads!();
    writes!();

    fn region(&self) -> Region<'_, T> {
        self.0
    }
}

impl<T: Pod> fmt::Debug for Slice<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.describe("Slice", f)
    }
}

impl<T: Pod> fmt::Debug for SliceMut<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.describe("SliceMut", f)
    }
}
