//! The trait that pools, sources and adaptors share.

use std::sync::Arc;

use crate::base::Result;
use crate::driver::Device;
use crate::resource::{Block, FreeError};
use crate::stream::Stream;
use crate::tlsf::MIN_ALIGN;

/// Something that allocates and frees in stream order, as [`Pool`](crate::Pool) does.
///
/// It is implemented for references, `Box` and `Arc`, so a stack can be one static type, or be built at run
/// time from `Box<dyn Resource>`.
///
/// # Safety
/// A block must have the size and alignment asked for, and overlap no other live block. It must be valid for
/// work queued on the allocating stream from then until its free, or until the resource is dropped. After a
/// free, no new use of the memory may run before the work queued so far on the freeing stream, nor before the
/// memory's earlier users. Freeing another resource's block must do no harm. If the type is `Clone`, a clone
/// must be the same resource: it frees the other's blocks, and keeps them valid.
pub unsafe trait Resource: Send + Sync {
    /// The device whose streams it takes.
    fn device(&self) -> &Device;

    /// Allocates `size` bytes for work on `stream`, at a multiple of 256 and of `align`: a power of two, up to
    /// 1 GiB. Size 0 succeeds and takes nothing.
    fn allocate_aligned(&self, size: u64, align: u64, stream: &Stream) -> Result<Block>;

    /// Frees `block` after the work now queued on `stream`.
    fn free(&self, block: Block, stream: &Stream) -> Result<(), FreeError>;

    /// Returns free memory upstream until it holds at most `keep` bytes, and then has its upstream do the same.
    /// A source that keeps no free memory returns the default report.
    fn trim_with(&self, keep: u64, wait: Wait) -> Result<Trimmed>;

    /// Frees `block` after the work now queued on `stream` and on `others`. Unless the resource has a better way, as
    /// a pool does, `stream` is made to wait for them. A resource that wraps another should pass this call on.
    fn free_after(&self, block: Block, stream: &Stream, others: After<'_>) -> Result<(), FreeError> {
        wait_and_free(self, block, stream, others)
    }

    /// Allocates `size` bytes, aligned to 256.
    #[inline]
    fn allocate(&self, size: u64, stream: &Stream) -> Result<Block> {
        self.allocate_aligned(size, MIN_ALIGN, stream)
    }

    /// Trims the whole stack, and waits for the streams that freed the memory.
    fn trim(&self, keep: u64) -> Result<Trimmed> {
        self.trim_with(keep, Wait::Yes)
    }

    /// Trims the whole stack, and leaves what queued work may still use.
    fn try_trim(&self, keep: u64) -> Result<Trimmed> {
        self.trim_with(keep, Wait::No)
    }
}

/// Makes `stream` wait for `others`, and frees `block` on it.
pub(super) fn wait_and_free(
    resource: &(impl Resource + ?Sized),
    block: Block,
    stream: &Stream,
    others: After<'_>,
) -> Result<(), FreeError> {
    let waited = match others {
        _ if resource.device().is_inherited() => return Ok(()),
        After::Streams(others) => others.iter().try_for_each(|other| stream.wait_outside_captures(other)),
        After::Device => stream.wait_for_device(),
    };
    match waited {
        Ok(()) => resource.free(block, stream),
        Err(error) => Err(FreeError::new(error, block)),
    }
}

/// The other work that may still use a block.
#[derive(Debug, Clone, Copy)]
#[non_exhaustive]
pub enum After<'a> {
    /// What is now queued on these streams.
    Streams(&'a [Stream]),
    /// All that is now queued on the device. This ends a graph capture that was not announced.
    Device,
}

/// Whether a trim waits for memory that is free, but that queued work may still use.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Wait {
    /// It waits for the streams that freed the memory.
    Yes,
    /// It leaves the memory, and reports it as pending.
    No,
}

/// What a trim did, and what it had to leave.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Trimmed {
    /// What left the stack.
    pub released_bytes: u64,
    /// What the stack still holds.
    pub held_bytes: u64,
    /// Held bytes that are not live, but share a handle or a chunk with a live block.
    pub pinned_bytes: u64,
    /// Held bytes that are wholly free, but that queued work may still use.
    pub pending_bytes: u64,
}

impl Trimmed {
    /// The report of a whole stack, from this one of its top layer and that of the rest.
    #[must_use]
    pub fn over(self, upstream: Self) -> Self {
        let lowest = if upstream == Self::default() { self } else { upstream };
        Self {
            pinned_bytes: self.pinned_bytes + upstream.pinned_bytes,
            pending_bytes: self.pending_bytes + upstream.pending_bytes,
            ..lowest
        }
    }

    /// The report of two stacks that share no memory.
    pub(crate) fn beside(self, other: Self) -> Self {
        Self {
            released_bytes: self.released_bytes + other.released_bytes,
            held_bytes: self.held_bytes + other.held_bytes,
            ..self.over(other)
        }
    }
}

macro_rules! forward {
    ($($pointer:ty),*) => {$(
        // SAFETY: every call goes to the one resource that it points at.
        unsafe impl<R: Resource + ?Sized> Resource for $pointer {
            fn device(&self) -> &Device {
                (**self).device()
            }

            #[inline(always)]
            fn allocate(&self, size: u64, stream: &Stream) -> Result<Block> {
                (**self).allocate(size, stream)
            }

            #[inline]
            fn allocate_aligned(&self, size: u64, align: u64, stream: &Stream) -> Result<Block> {
                (**self).allocate_aligned(size, align, stream)
            }

            #[inline(always)]
            fn free(&self, block: Block, stream: &Stream) -> Result<(), FreeError> {
                (**self).free(block, stream)
            }

            fn free_after(&self, block: Block, stream: &Stream, others: After<'_>) -> Result<(), FreeError> {
                (**self).free_after(block, stream, others)
            }

            fn trim_with(&self, keep: u64, wait: Wait) -> Result<Trimmed> {
                (**self).trim_with(keep, wait)
            }
        }
    )*};
}

forward!(&R, Box<R>, Arc<R>);
