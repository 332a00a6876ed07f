//! Borrowed parts of a buffer, under the rules of `&[T]` and `&mut [T]`.

use std::fmt;

use bytemuck::Pod;

use super::region::Region;

/// Some elements of a [`Buffer`](crate::Buffer), which cannot be written or freed while this is borrowed.
#[derive(Clone, Copy)]
pub struct Slice<'a, T>(pub(super) Region<'a, T>);

/// Some elements of a [`Buffer`](crate::Buffer), which nothing else can use while this is borrowed.
pub struct SliceMut<'a, T>(pub(super) Region<'a, T>);

/// The methods that read, for a type with `region()`.
macro_rules! reads {
    () => {
        /// How many elements it has.
        pub fn len(&self) -> usize {
            self.region().len
        }

        /// Whether it has no elements.
        pub fn is_empty(&self) -> bool {
            self.len() == 0
        }

        /// Some of its elements, to read.
        pub fn slice(&self, range: impl std::ops::RangeBounds<usize>) -> $crate::Result<$crate::Slice<'_, T>> {
            Ok($crate::buffer::slice::Slice(self.region().part(self.region().check(range)?)))
        }

        /// Copies it to `elements`, which must be as long. Waits for `stream`.
        pub fn copy_to_host(&self, elements: &mut [T], stream: &$crate::Stream) -> $crate::Result<()> {
            self.region().copy_to_host(elements, stream)
        }

        /// Its elements. Waits for `stream`.
        pub fn to_vec(&self, stream: &$crate::Stream) -> $crate::Result<Vec<T>> {
            let mut elements = vec![T::zeroed(); self.len()];
            self.copy_to_host(&mut elements, stream).map(|()| elements)
        }

        /// Its address, for kernels on `stream` that read it. The stream is made to wait for the last writer, and the
        /// free will wait for the stream. Queue them before the buffer is next written or freed.
        pub fn address_on(&self, stream: &$crate::Stream) -> $crate::Result<u64> {
            self.region().enter(stream, $crate::buffer::uses::Access::Read)
        }

        /// It, as an argument that cudarc reads on `stream`, which must be [from cudarc](crate::Stream::from_cudarc).
        #[cfg(feature = "cudarc")]
        pub fn arg<'a>(&'a self, stream: &'a $crate::Stream) -> $crate::Result<$crate::buffer::arg::Arg<'a, T>> {
            $crate::buffer::arg::Arg::new(self.region(), stream)
        }
    };
}

/// The methods that write.
macro_rules! writes {
    () => {
        /// Some of its elements, to write.
        pub fn slice_mut(
            &mut self,
            range: impl std::ops::RangeBounds<usize>,
        ) -> $crate::Result<$crate::SliceMut<'_, T>> {
            Ok($crate::buffer::slice::SliceMut(self.region().part(self.region().check(range)?)))
        }

        /// Queues the setting of every element to `value`.
        pub fn fill(&mut self, value: T, stream: &$crate::Stream) -> $crate::Result<()> {
            self.region().fill(value, stream)
        }

        /// Copies from `elements`, which must be as long, and is done with them on return. May wait for `stream`.
        pub fn copy_from_host(&mut self, elements: &[T], stream: &$crate::Stream) -> $crate::Result<()> {
            self.region().copy_from_host(elements, stream)
        }

        /// Queues a copy from `from`, which must be as long, and on the same device.
        pub fn copy_from(&mut self, from: $crate::Slice<'_, T>, stream: &$crate::Stream) -> $crate::Result<()> {
            self.region().copy_from(from.0, stream)
        }

        /// As [`address_on`](Self::address_on), for kernels that write it. The stream waits for readers too. Queue them
        /// before the buffer is next used on another stream, or freed.
        pub fn address_mut_on(&mut self, stream: &$crate::Stream) -> $crate::Result<u64> {
            self.region().enter(stream, $crate::buffer::uses::Access::Write)
        }

        /// As [`arg`](Self::arg), for cudarc to write.
        #[cfg(feature = "cudarc")]
        pub fn arg_mut<'a>(
            &'a mut self,
            stream: &'a $crate::Stream,
        ) -> $crate::Result<$crate::buffer::arg::ArgMut<'a, T>> {
            $crate::buffer::arg::ArgMut::new(self.region(), stream)
        }
    };
}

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
