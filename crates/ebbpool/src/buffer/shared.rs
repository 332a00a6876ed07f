//! Counted references to one buffer. The memory returns with the last of them.

use std::fmt;
use std::ops::{Range, RangeBounds};
use std::sync::{Arc, PoisonError};

use bytemuck::Pod;

use super::Buffer;
use super::region::Region;
use super::uses::Access;
use crate::base::{Result, locked};
use crate::pool::Pool;
use crate::resource::Resource;
use crate::stream::Stream;

/// One of any number of references to a [`Buffer`] or a part of it. Safe code can only read through it.
///
/// ```
/// # use ebbpool::{Device, Pool, Stream};
/// # let device = Device::auto(0)?;
/// # let (pool, stream) = (Pool::new(&device)?, Stream::new(&device)?);
/// let all = pool.from_host(&[1, 2, 3], &stream)?.into_shared();
/// let tail = all.view(1..)?;
/// assert!(!all.free()?); // the view still holds the memory
/// assert_eq!(tail.to_vec(&stream)?, [2, 3]);
/// assert!(tail.free()?);
/// # Ok::<(), ebbpool::Error>(())
/// ```
pub struct SharedBuffer<T, R: Resource = Pool> {
    pub(super) buffer: Arc<Buffer<T, R>>,
    range: Range<usize>,
}

impl<T: Pod, R: Resource> SharedBuffer<T, R> {
    pub(super) fn new(buffer: Buffer<T, R>) -> Self {
        Self { range: 0..buffer.len, buffer: Arc::new(buffer) }
    }

    reads!();

    /// Another reference, to some of these elements.
    pub fn view(&self, range: impl RangeBounds<usize>) -> Result<Self> {
        let (part, start) = (self.region().check(range)?, self.range.start);
        Ok(Self { buffer: self.buffer.clone(), range: start + part.start..start + part.end })
    }

    /// Gives up this reference, and says whether it was the last, so that the memory was freed.
    pub fn free(self) -> Result<bool> {
        Arc::into_inner(self.buffer).map_or(Ok(false), |buffer| buffer.free().map(|()| true))
    }

    /// The whole buffer, if this is the only reference to it.
    pub fn try_into_buffer(self) -> Result<Buffer<T, R>, Self> {
        let mut buffer = Arc::try_unwrap(self.buffer).map_err(|buffer| Self { buffer, range: self.range })?;
        buffer.uses.get_mut().unwrap_or_else(PoisonError::into_inner).unshare();
        Ok(buffer)
    }

    /// Another reference, to all of the memory. For the C interface, and not part of this crate's.
    #[doc(hidden)]
    pub fn whole(&self) -> Self {
        Self { buffer: self.buffer.clone(), range: 0..self.buffer.len }
    }

    /// The resource that it came from.
    pub fn resource(&self) -> &R {
        &self.buffer.resource
    }

    /// Its address, with no stream made ready for it.
    pub fn address(&self) -> u64 {
        self.region().address
    }

    /// As [`Buffer::address_mut_on`]. Keeping other references from reading meanwhile is up to whoever uses it.
    pub fn address_mut_on(&self, stream: &Stream) -> Result<u64> {
        self.region().enter(stream, Access::Write)
    }

    /// Its address, for another library to use whenever it likes: on `stream`, which is made ready for it, or with
    /// `None` on any. From now on every use here, and the free, waits for that stream or for the whole device.
    pub fn export(&self, stream: Option<&Stream>) -> Result<u64> {
        let device = self.buffer.resource.device();
        stream.map_or_else(|| device.process().check(), |stream| stream.check_device(device))?;
        locked(&self.buffer.uses).export(stream).map(|()| self.address())
    }

    /// Whether any reference to this memory has been exported. For the C interface, and not part of this crate's.
    #[doc(hidden)]
    pub fn is_exported(&self) -> bool {
        self.buffer.resource.device().is_inherited() || locked(&self.buffer.uses).exported
    }

    fn region(&self) -> Region<'_, T> {
        self.buffer.region().part(self.range.clone())
    }
}

/// For the C interface: no call here may block.
#[doc(hidden)]
impl<R: Resource> SharedBuffer<u8, R> {
    /// `len` bytes of `pool`, if its warm path has them.
    ///
    /// # Safety
    /// `resource` must give one that keeps `pool` alive, and frees blocks to it.
    #[inline]
    pub unsafe fn try_new(pool: &Pool, len: usize, stream: &Stream, resource: impl FnOnce() -> R) -> Option<Self> {
        Buffer::try_new(pool, len, stream, resource).map(Self::new)
    }

    /// Gives up this reference, and returns the buffer if it was the last.
    #[inline]
    pub fn into_last(self) -> Option<Buffer<u8, R>> {
        Arc::into_inner(self.buffer)
    }
}

impl<T, R: Resource> Clone for SharedBuffer<T, R> {
    fn clone(&self) -> Self {
        Self { buffer: self.buffer.clone(), range: self.range.clone() }
    }
}

impl<T: Pod, R: Resource> fmt::Debug for SharedBuffer<T, R> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.region().describe("SharedBuffer", f)
    }
}
