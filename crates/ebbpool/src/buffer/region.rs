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
