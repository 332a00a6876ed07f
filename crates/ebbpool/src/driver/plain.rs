//! The part of a backend that needs no virtual memory management: allocations that come and go only whole.
//!
//! Each starts at a multiple of 256. Two may touch, but no work may span them.

use super::RawStream;
use crate::base::{Range, Result};

/// Where a whole allocation lies.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Kind {
    Device,
    /// Moves between the device and the host on demand. The driver grants more of it than the device has.
    Managed,
    /// Locked pages of the host, at the same address for the device.
    Pinned,
    System,
}

impl Kind {
    pub fn is_on_host(self) -> bool {
        matches!(self, Self::Pinned | Self::System)
    }
}

/// One of the driver's own stream-ordered pools. It keeps what is freed to it until it is trimmed.
#[derive(Debug)]
pub(crate) struct DriverPool(pub(super) usize);

/// No `len` here may be 0. A lack of memory, of whatever kind, is `Error::device_full`.
pub(crate) trait PlainAllocDriver {
    /// The memory has no earlier user, so any stream may use it at once.
    fn allocate(&self, kind: Kind, len: u64) -> Result<Range>;
    /// Unless the memory is the system's, this may wait for all the work on the device.
    ///
    /// # Safety
    /// `range` must be a live result of `allocate` for `kind`, and all work on it must be over.
    unsafe fn free(&self, kind: Kind, range: Range) -> Result<()>;
    fn kernels_reach_system_memory(&self) -> bool;

    /// Whether `address` is in managed memory, and the device can take that ahead of its use.
    fn can_prefetch(&self, address: u64) -> bool;
    /// Queues the move of `range` to the device. Its contents stay as they are.
    fn prefetch(&self, range: Range, stream: RawStream) -> Result<()>;

    fn create_pool(&self) -> Result<DriverPool>;
    /// # Safety
    /// `pool` must have no live allocation, and not be used again.
    unsafe fn destroy_pool(&self, pool: &DriverPool) -> Result<()>;
    /// The memory is valid from this point of `stream` on.
    fn allocate_from(&self, pool: &DriverPool, len: u64, stream: RawStream) -> Result<Range>;
    /// # Safety
    /// `range` must be a live allocation from `pool`. Its allocation, and all work on it, must be ordered before
    /// this point of `stream`.
    unsafe fn free_to(&self, pool: &DriverPool, range: Range, stream: RawStream) -> Result<()>;
    /// Releases memory whose free the host has waited for, but leaves *at least* `keep` bytes.
    fn trim_pool(&self, pool: &DriverPool, keep: u64) -> Result<()>;
    /// The physical memory that `pool` holds.
    fn held_by(&self, pool: &DriverPool) -> Result<u64>;
}
