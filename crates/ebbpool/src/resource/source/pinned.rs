//! Pinned host memory, one driver allocation for each block.

use super::plain::{PlainSource, plain_source};
use crate::base::Result;
use crate::driver::{Device, Kind};

/// Locked host memory from `cuMemHostAlloc`. The host and kernels use a block at the same address, and a copy
/// between it and the device does not block the host.
///
/// A free blocks until its stream has finished, and the driver then waits for the rest of the device.
pub struct Pinned(PlainSource);

impl Pinned {
    /// A source of host memory that `device` can address.
    pub fn new(device: &Device) -> Result<Self> {
        PlainSource::new(device, Kind::Pinned).map(Self)
    }
}

plain_source!(Pinned);
