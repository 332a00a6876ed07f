//! Blocks: proof that some memory is live, consumed by its free.

use std::fmt;
use std::num::NonZeroU32;

use crate::error::Error;
use crate::order::Tenant;

/// Live memory. It cannot be cloned and its free consumes it, so it cannot be freed twice.
///
/// A block is only an address and a size: using the memory is up to your kernels, and `unsafe`. The memory is
/// valid for work on the allocating stream from the allocation until the free, or until the pool is dropped.
/// Dropping a block instead of freeing it leaves it live.
#[must_use = "a block stays live until it is passed to `free`"]
pub struct Block {
    pub(crate) address: u64,
    pub(crate) size: u64,
    /// The stream that allocated it, and so the arena that it is in.
    pub(crate) tenant: Tenant,
    /// Where the arena finds it, with no lookup.
    pub(crate) ticket: u32,
    pub(crate) issuer: NonZeroU32,
}

impl Block {
    /// The device address: a multiple of 256, or 0 for an empty block. It never changes.
    #[inline]
    pub fn address(&self) -> u64 {
        self.address
    }

    /// The size that was asked for.
    #[inline]
    pub fn size(&self) -> u64 {
        self.size
    }

    /// The same block, as a copy for a call that is not inlined. Without it the compiler keeps the warm path's
    /// block in that call's stack slot too, and reads it back with wide loads that wait for every earlier store.
    #[inline(always)]
    pub(crate) fn by_fields(self) -> Self {
        use std::hint::black_box;
        let Self { address, size, tenant, ticket, issuer } = self;
        Self {
            address: black_box(address),
            size: black_box(size),
            tenant: black_box(tenant),
            ticket: black_box(ticket),
            issuer: black_box(issuer),
        }
    }
}

impl fmt::Debug for Block {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Block").field("address", &(self.address as *const ())).field("size", &self.size).finish()
    }
}

/// A free that did not happen. The block is still live, and is in here.
#[derive(Debug, thiserror::Error)]
#[error("{}", .0.0)]
pub struct FreeError(Box<(Error, Block)>);

impl FreeError {
    pub(crate) fn new(error: Error, block: Block) -> Self {
        Self(Box::new((error, block)))
    }

    /// Why it failed.
    pub fn error(&self) -> &Error {
        &self.0.0
    }

    /// The block, to free again.
    pub fn into_block(self) -> Block {
        self.0.1
    }
}

impl From<FreeError> for Error {
    fn from(failed: FreeError) -> Self {
        failed.0.0
    }
}
