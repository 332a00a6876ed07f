//! Pinned host memory, one driver allocation for each block.

use super::whole::{Whole, whole_source};
use crate::backend::Kind;
use crate::device::Device;
use crate::error::Result;

/// Locked host memory from `cuMemHostAlloc`. The host and kernels use a block at the same address, and a copy
/// between it and the device does not block the host.
///
/// A free blocks until its stream has finished, and the driver then waits for the rest of the device.
pub struct Pinned(Whole);

impl Pinned {
    /// A source of host memory that `device` can address.
    pub fn new(device: &Device) -> Result<Self> {
        Whole::new(device, Kind::Pinned).map(Self)
    }
}

whole_source!(Pinned);
