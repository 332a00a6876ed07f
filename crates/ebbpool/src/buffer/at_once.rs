//! Making and freeing a shared buffer with no call that may block. For the C interface, and not part of this crate's.

use std::marker::PhantomData;
use std::mem::ManuallyDrop;
use std::sync::{Arc, PoisonError};

use super::uses::Uses;
use super::{Buffer, SharedBuffer};
use crate::lock::sync::Mutex;
use crate::pool::Pool;
use crate::resource::Resource;
use crate::stream::Stream;

#[doc(hidden)]
impl<R: Resource> SharedBuffer<u8, R> {
    /// `len` bytes of `pool`, if its warm path has them.
    ///
    /// # Safety
    /// `resource` must give one that keeps `pool` alive, and frees blocks to it.
    #[inline]
    pub unsafe fn at_once(pool: &Pool, len: usize, stream: &Stream, resource: impl FnOnce() -> R) -> Option<Self> {
        let uses = Mutex::new(stream.is_lasting().then(|| Uses::new(stream))?.ok()?);
        let block = pool.allocate_at_once(len as u64, stream)?;
        Some(Self::new(Buffer { resource: resource(), block, len, uses, elements: PhantomData }))
    }

    /// Gives up this reference, and returns the buffer if it was the last.
    #[inline]
    pub fn into_last(self) -> Option<Buffer<u8, R>> {
        Arc::into_inner(self.buffer)
    }
}

#[doc(hidden)]
impl<R: Resource> Buffer<u8, R> {
    /// Frees it to the warm path of its resource's `pool`, or else gives it back. What may block as it is dropped is left
    /// to the caller: the resource, and the stream if nothing else has it.
    #[inline]
    #[allow(clippy::result_large_err, reason = "the error is the buffer, which a box would move to the heap")]
    pub fn free_at_once(mut self, pool: fn(&R) -> &Pool) -> Result<(R, Option<impl Send + use<R>>), Self> {
        let uses = self.uses.get_mut().unwrap_or_else(PoisonError::into_inner);
        if !uses.only_user().is_some_and(|stream| pool(&self.resource).free_at_once(&mut self.block, stream)) {
            return Err(self);
        }
        let this = ManuallyDrop::new(self);
        // SAFETY: each is moved out once, and the other fields own nothing.
        let (resource, uses) = unsafe { ((&raw const this.resource).read(), (&raw const this.uses).read()) };
        Ok((resource, uses.into_inner().unwrap_or_else(PoisonError::into_inner).into_home().into_last()))
    }
}
