//! Blocks: proof that some memory is live, consumed by its free.

use std::fmt;
use std::num::NonZeroU32;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use crate::base::{Error, Result};
use crate::stream::OwnerId;
use crate::tlsf::MIN_ALIGN;

/// Addresses are below 2^57. The two bits above them are a chunk's colour, and the rest a block's alignment.
pub(crate) const ADDRESS_BITS: u32 = 57;
pub(crate) const ADDRESS_MASK: u64 = (1 << ADDRESS_BITS) - 1;
const ALIGN_SHIFT: u32 = ADDRESS_BITS + 2;

/// The largest alignment that may be asked for.
const MAX_ALIGN: u64 = 1 << 30;

/// The alignment that a request for `align` gets.
pub(crate) fn check_align(align: u64) -> Result<u64> {
    if align.is_power_of_two() && align <= MAX_ALIGN {
        return Ok(align.max(MIN_ALIGN));
    }
    Err(Error::InvalidArgument(format!("an alignment must be a power of two up to 1 GiB, not {align}")))
}

/// Names the resource that made a block. No two get the same, so a free to the wrong one is always caught.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct ResourceId(NonZeroU32);

impl ResourceId {
    /// The maker of empty blocks, and of those from [`Block::from_raw`].
    pub const ANYONE: Self = Self(NonZeroU32::MIN);

    pub fn new() -> Result<Self> {
        static LAST: AtomicU32 = AtomicU32::new(ResourceId::ANYONE.0.get());
        let last = LAST.fetch_update(Relaxed, Relaxed, |last| last.checked_add(1)).ok();
        last.and_then(|last| NonZeroU32::new(last + 1).map(Self))
            .ok_or_else(|| Error::Unavailable("this process has made 2^32 resources: reuse one instead".into()))
    }

    /// A block that is in no arena. `index` is the resource's to use.
    pub fn issue(self, address: u64, size: u64, index: u32) -> Block {
        Block { tagged_address: address, size, owner: OwnerId::NONE, index, resource_id: self }
    }

    pub fn check(self, block: &Block) -> Result<()> {
        if block.resource_id == self {
            return Ok(());
        }
        Err(Error::InvalidArgument(format!("{block:?} came from another pool or resource: free it there")))
    }
}

/// Live memory. It cannot be cloned and its free consumes it, so it cannot be freed twice.
///
/// A block is only an address and a size: using the memory is up to your kernels, and `unsafe`. The memory is
/// valid for work on the allocating stream from the allocation until the free, or until its resource is dropped.
/// Dropping a block instead of freeing it leaves it live.
#[must_use = "a block stays live until it is passed to `free`"]
pub struct Block {
    /// The address, and the bits above it.
    pub(crate) tagged_address: u64,
    pub(crate) size: u64,
    /// The stream that allocated it, and so the arena that it is in.
    pub(crate) owner: OwnerId,
    /// Where its resource finds it, with no lookup.
    pub(crate) index: u32,
    pub(crate) resource_id: ResourceId,
}

impl Block {
    /// A block of no bytes. Every resource accepts its free.
    pub fn empty() -> Self {
        ResourceId::ANYONE.issue(0, 0, 0)
    }

    /// A block for a [`Resource`](crate::Resource) of your own to hand out. Of this crate's resources, only the
    /// tracking adaptor accepts its free.
    ///
    /// # Safety
    /// `address` must be below 2^57. If the block is freed to a resource that has a live block of this address
    /// and size, that one must not be used again.
    pub unsafe fn from_raw(address: u64, size: u64) -> Self {
        ResourceId::ANYONE.issue(address, size, 0)
    }

    /// The device address: a multiple of 256, or 0 for an empty block. Only relocation changes it.
    #[inline]
    pub fn address(&self) -> u64 {
        self.tagged_address & ADDRESS_MASK
    }

    /// The size that was asked for.
    #[inline]
    pub fn size(&self) -> u64 {
        self.size
    }

    /// What to add to an address, for [`align`](Self::align) to give `align` back.
    #[inline(always)]
    pub(crate) fn align_bits(align: u64) -> u64 {
        u64::from((align / MIN_ALIGN).trailing_zeros()) << ALIGN_SHIFT
    }

    /// The alignment that a pool was asked for.
    pub(crate) fn align(&self) -> u64 {
        MIN_ALIGN << (self.tagged_address >> ALIGN_SHIFT)
    }

    /// A copy to use in place of this one, in a call that is not inlined. Without it the compiler keeps the fast path's
    /// block in that call's stack slot too, and reads it back with wide loads that wait for every earlier store.
    #[inline(always)]
    pub(crate) fn by_fields(&self) -> Self {
        use std::hint::black_box;
        let Self { tagged_address, size, owner, index, resource_id } = *self;
        Self {
            tagged_address: black_box(tagged_address),
            size: black_box(size),
            owner: black_box(owner),
            index: black_box(index),
            resource_id: black_box(resource_id),
        }
    }
}

impl fmt::Debug for Block {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Block").field("address", &(self.address() as *const ())).field("size", &self.size).finish()
    }
}

/// A free that did not happen. The block is still live, and is in here.
#[derive(Debug, thiserror::Error)]
#[error("{}", .0.0)]
pub struct FreeError(Box<(Error, Block)>);

impl FreeError {
    /// The failure to free `block`.
    pub fn new(error: Error, block: Block) -> Self {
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

    pub(crate) fn into_parts(self) -> (Error, Block) {
        *self.0
    }
}

impl From<FreeError> for Error {
    fn from(failed: FreeError) -> Self {
        failed.0.0
    }
}
