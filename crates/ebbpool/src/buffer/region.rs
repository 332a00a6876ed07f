//! The operations on some elements of a buffer, written once for every type that offers them.
//!
//! A region borrows what keeps its memory live. Whether it may write is for the type that holds it to say.

use std::fmt;
use std::marker::PhantomData;
use std::ops::{Bound, Range, RangeBounds};

use bytemuck::Pod;

use super::uses::{Access, Uses};
use crate::base::{Error, Mutex, Result, locked};
use crate::driver::Device;
use crate::stream::Stream;

#[derive(Clone, Copy)]
pub(crate) struct Region<'a, T> {
    device: &'a Device,
    uses: &'a Mutex<Uses>,
    pub address: u64,
    pub len: usize,
    elements: PhantomData<fn(T) -> T>,
}

impl<'a, T: Pod> Region<'a, T> {
    pub(super) fn new(device: &'a Device, uses: &'a Mutex<Uses>, address: u64, len: usize) -> Self {
        Self { device, uses, address, len, elements: PhantomData }
    }

    pub fn part(self, range: Range<usize>) -> Self {
        Self { address: self.address + (range.start * size_of::<T>()) as u64, len: range.len(), ..self }
    }

    pub fn check(self, range: impl RangeBounds<usize>) -> Result<Range<usize>> {
        let bound = |bound: Bound<&usize>, open: usize, is_end: bool| match bound {
            Bound::Included(&index) => index as u128 + u128::from(is_end),
            Bound::Excluded(&index) => index as u128 + u128::from(!is_end),
            Bound::Unbounded => open as u128,
        };
        let (start, end) = (bound(range.start_bound(), 0, false), bound(range.end_bound(), self.len, true));
        if start <= end && end <= self.len as u128 {
            return Ok(start as usize..end as usize);
        }
        Err(Error::InvalidArgument(format!("{start}..{end} is not a range within {} elements", self.len)))
    }

    /// The address, once `stream` is behind the uses that this one conflicts with.
    pub fn enter(self, stream: &Stream, access: Access) -> Result<u64> {
        stream.check_device(self.device)?;
        locked(self.uses).enter(stream, access).map(|_| self.address)
    }

    pub fn copy_to_host(self, to: &mut [T], stream: &Stream) -> Result<()> {
        self.check_len(to.len())?;
        // SAFETY: the memory is live, and the stream is behind its writer.
        unsafe { stream.read(self.enter(stream, Access::Read)?, bytemuck::cast_slice_mut(to)) }
    }

    pub fn copy_from_host(self, from: &[T], stream: &Stream) -> Result<()> {
        self.check_len(from.len())?;
        // SAFETY: the memory is live, and the stream is behind its other users.
        unsafe { stream.write(self.enter(stream, Access::Write)?, bytemuck::cast_slice(from)) }
    }

    pub fn copy_from(self, from: Region<'_, T>, stream: &Stream) -> Result<()> {
        self.check_len(from.len)?;
        let (from, to) = (from.enter(stream, Access::Read)?, self.enter(stream, Access::Write)?);
        // SAFETY: as in the two above.
        unsafe { stream.copy(to, from, self.bytes()) }
    }

    pub fn fill(self, value: T, stream: &Stream) -> Result<()> {
        // SAFETY: as in `copy_from_host`.
        unsafe { stream.fill_with(self.enter(stream, Access::Write)?, self.bytes(), bytemuck::bytes_of(&value)) }
    }

    pub fn describe(self, name: &str, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct(name).field("address", &(self.address as *const ())).field("len", &self.len).finish()
    }

    fn bytes(self) -> u64 {
        (self.len * size_of::<T>()) as u64
    }

    fn check_len(self, other: usize) -> Result<()> {
        let why =
            || format!("a copy needs equal lengths, but one side has {} elements and the other {other}", self.len);
        if other == self.len { Ok(()) } else { Err(Error::InvalidArgument(why())) }
    }
}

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
        pub fn arg<'a>(&'a self, stream: &'a $crate::Stream) -> $crate::Result<$crate::cudarc::Arg<'a, T>> {
            $crate::cudarc::Arg::new(self.region(), stream)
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
        pub fn arg_mut<'a>(&'a mut self, stream: &'a $crate::Stream) -> $crate::Result<$crate::cudarc::ArgMut<'a, T>> {
            $crate::cudarc::ArgMut::new(self.region(), stream)
        }
    };
}
