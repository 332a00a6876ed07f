//! Typed, owned memory. Knows nothing of pages or the driver.
//!
//! Every use names its stream, and [`uses`] orders it after the uses before. So safe code has no way to reach freed
//! memory, or to race with itself, on any stream.

#[macro_use]
mod slice;
#[cfg(feature = "cudarc")]
pub(crate) mod arg;
mod conveniences;
mod ipc;
mod region;
#[cfg(doctest)]
mod rules;
mod scope;
mod uses;

use std::fmt;
use std::marker::PhantomData;
use std::mem::ManuallyDrop;
use std::ops::{Range, RangeBounds};
use std::sync::{Arc, PoisonError};

use bytemuck::Pod;

use region::Region;
pub use scope::Scope;
pub use slice::{Slice, SliceMut};
use uses::{Access, Uses};

use crate::base::{Mutex, OutOfMemory, Result, locked};
use crate::pool::Pool;
use crate::resource::{Block, Resource};
use crate::stream::Stream;

/// An array of plain data on a device. Dropping it frees it at once, after the work of every stream that has used it.
///
/// `R` is how it holds its resource: a [`Pool`], a reference to one, a [`Scope`], or any other.
///
/// ```
/// use ebbpool::{Device, Pool, Stream};
///
/// let device = Device::auto(0)?;
/// let (pool, a, b) = (Pool::new(&device)?, Stream::new(&device)?, Stream::new(&device)?);
/// let mut buffer = pool.zeroed::<f32>(4, &a)?;
/// buffer.slice_mut(1..3)?.fill(2.5, &b)?; // `b` waits for `a`
/// assert_eq!(buffer.to_vec(&a)?, [0.0, 2.5, 2.5, 0.0]); // and `a` for `b`
/// # Ok::<(), ebbpool::Error>(())
/// ```
pub struct Buffer<T, R: Resource = Pool> {
    resource: R,
    block: Block,
    len: usize,
    uses: Mutex<Uses>,
    elements: PhantomData<fn(T) -> T>,
}

impl<T: Pod, R: Resource> Buffer<T, R> {
    /// `len` elements with whatever contents the memory had.
    pub fn new(resource: R, len: usize, stream: &Stream) -> Result<Self> {
        stream.check_device(resource.device())?;
        let (block, uses) = Self::allocate(&resource, len, stream)?;
        Ok(Self { resource, block, len, uses, elements: PhantomData })
    }

    /// `len` zeros.
    pub fn zeroed(resource: R, len: usize, stream: &Stream) -> Result<Self> {
        let mut buffer = Self::new(resource, len, stream)?;
        buffer.fill(T::zeroed(), stream).map(|()| buffer)
    }

    /// A copy of `elements`.
    pub fn from_host(resource: R, elements: &[T], stream: &Stream) -> Result<Self> {
        let mut buffer = Self::new(resource, elements.len(), stream)?;
        buffer.copy_from_host(elements, stream).map(|()| buffer)
    }

    reads!();
    writes!();

    /// Moves it to `len` elements of new memory. Those that it had are kept, and any others are zero. If there is no
    /// room for both at once, it is unchanged.
    pub fn resize(&mut self, len: usize, stream: &Stream) -> Result<()> {
        if len != self.len {
            let (mut new, kept) = (Buffer::<T, &R>::new(&self.resource, len, stream)?, len.min(self.len));
            new.slice_mut(..kept)?.copy_from(self.slice(..kept)?, stream)?;
            new.slice_mut(kept..)?.fill(T::zeroed(), stream)?;
            std::mem::swap(&mut self.block, &mut new.block);
            std::mem::swap(&mut self.uses, &mut new.uses);
            self.len = len;
        }
        Ok(())
    }

    /// Makes it one of many references to the same memory.
    pub fn into_shared(self) -> SharedBuffer<T, R> {
        SharedBuffer::new(self)
    }

    fn allocate(resource: &R, len: usize, stream: &Stream) -> Result<(Block, Mutex<Uses>)> {
        let size = len.checked_mul(size_of::<T>()).ok_or_else(|| OutOfMemory::new(u64::MAX))? as u64;
        let uses = Mutex::new(Uses::new(stream)?);
        let block = match align_of::<T>() as u64 {
            ..=256 => resource.allocate(size, stream),
            align => resource.allocate_aligned(size, align, stream),
        };
        Ok((block?, uses))
    }

    fn region(&self) -> Region<'_, T> {
        Region::new(self.resource.device(), &self.uses, self.block.address(), self.len)
    }
}

impl<T, R: Resource> Buffer<T, R> {
    /// Frees it as dropping it does, and reports a failure. The memory then stays with the resource.
    pub fn free(mut self) -> Result<()> {
        self.release()
    }

    /// The resource that it came from.
    pub fn resource(&self) -> &R {
        &self.resource
    }

    fn release(&mut self) -> Result<()> {
        let block = std::mem::replace(&mut self.block, Block::empty());
        if block.size() == 0 || self.resource.device().is_inherited() {
            return Ok(());
        }
        Ok(self.uses.get_mut().unwrap_or_else(PoisonError::into_inner).free(&self.resource, block)?)
    }
}

/// For the C interface: no call here may block.
#[doc(hidden)]
impl<R: Resource> Buffer<u8, R> {
    #[inline]
    fn try_new(pool: &Pool, len: usize, stream: &Stream, resource: impl FnOnce() -> R) -> Option<Self> {
        let uses = Mutex::new(stream.is_stable().then(|| Uses::new(stream))?.ok()?);
        let block = pool.arenas().try_allocate::<false>(len as u64, stream)?;
        Some(Self { resource: resource(), block, len, uses, elements: PhantomData })
    }

    /// Frees it to the fast path of its resource's `pool`, or else gives it back. What may block as it is dropped is left
    /// to the caller: the resource, and the stream if nothing else has it.
    #[inline]
    #[allow(clippy::result_large_err, reason = "the error is the buffer, which a box would move to the heap")]
    pub fn try_free(mut self, pool: fn(&R) -> &Pool) -> Result<(R, Option<impl Send + use<R>>), Self> {
        let uses = self.uses.get_mut().unwrap_or_else(PoisonError::into_inner);
        if !uses
            .only_user()
            .is_some_and(|stream| pool(&self.resource).arenas().try_free::<false>(&self.block, Some(stream)))
        {
            return Err(self);
        }
        let this = ManuallyDrop::new(self);
        // SAFETY: each is moved out once, and the other fields own nothing.
        let (resource, uses) = unsafe { ((&raw const this.resource).read(), (&raw const this.uses).read()) };
        Ok((resource, uses.into_inner().unwrap_or_else(PoisonError::into_inner).into_home().into_last()))
    }
}

impl<T, R: Resource> Drop for Buffer<T, R> {
    fn drop(&mut self) {
        // Memory that cannot be freed stays live, which is safe.
        let _ = self.release();
    }
}

impl<T: Pod, R: Resource> fmt::Debug for Buffer<T, R> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.region().describe("Buffer", f)
    }
}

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
    buffer: Arc<Buffer<T, R>>,
    range: Range<usize>,
}

impl<T: Pod, R: Resource> SharedBuffer<T, R> {
    fn new(buffer: Buffer<T, R>) -> Self {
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
        self.buffer.resource.device().is_inherited() || locked(&self.buffer.uses).is_exported()
    }

    fn region(&self) -> Region<'_, T> {
        self.buffer.region().part(self.range.clone())
    }
}

/// For the C interface: no call here may block.
#[doc(hidden)]
impl<R: Resource> SharedBuffer<u8, R> {
    /// `len` bytes of `pool`, if its fast path has them.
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
