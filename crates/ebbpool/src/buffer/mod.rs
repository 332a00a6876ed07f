//! Typed, owned memory. Knows nothing of pages or the driver.
//!
//! Every use names its stream, and [`uses`] orders it after the uses before. So safe code has no way to reach freed
//! memory, or to race with itself, on any stream.

#[macro_use]
mod region;
#[cfg(doctest)]
mod rules;
mod scope;
mod shared;
mod slice;
mod uses;

use std::marker::PhantomData;
use std::mem::ManuallyDrop;
use std::sync::PoisonError;

use bytemuck::Pod;

pub(crate) use region::Region;
pub use scope::Scope;
pub use shared::SharedBuffer;
pub use slice::{Slice, SliceMut};
#[cfg(feature = "cudarc")]
pub(crate) use uses::Access;
use uses::Uses;

use crate::base::{Mutex, OutOfMemory, Result};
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

    /// Frees it to the warm path of its resource's `pool`, or else gives it back. What may block as it is dropped is left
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

impl<T: Pod, R: Resource> std::fmt::Debug for Buffer<T, R> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.region().describe("Buffer", f)
    }
}

impl Pool {
    /// A [`Buffer`] with whatever contents the memory had.
    pub fn buffer<T: Pod>(&self, len: usize, stream: &Stream) -> Result<Buffer<T>> {
        Buffer::new(self.clone(), len, stream)
    }

    /// A [`Buffer`] of zeros.
    pub fn zeroed<T: Pod>(&self, len: usize, stream: &Stream) -> Result<Buffer<T>> {
        Buffer::zeroed(self.clone(), len, stream)
    }

    /// A [`Buffer`] with a copy of `elements`.
    pub fn from_host<T: Pod>(&self, elements: &[T], stream: &Stream) -> Result<Buffer<T>> {
        Buffer::from_host(self.clone(), elements, stream)
    }

    /// A guard that frees what is allocated from it.
    pub fn scope(&self) -> Result<Scope> {
        Scope::new(self.clone())
    }

    /// Lends `work` a workspace of `len` elements, and frees it afterwards.
    pub fn with_workspace<T: Pod, U>(
        &self,
        len: usize,
        stream: &Stream,
        work: impl FnOnce(SliceMut<'_, T>) -> U,
    ) -> Result<U> {
        let mut workspace = Buffer::new(self, len, stream)?;
        let result = work(workspace.slice_mut(..)?);
        workspace.free().map(|()| result)
    }
}
