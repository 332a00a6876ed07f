//! Managed memory, one driver allocation for each block.

use super::plain::{PlainSource, plain_source};
use crate::base::Result;
use crate::driver::{Device, Kind};

/// Memory from `cuMemAllocManaged`, which moves to whichever of the host and the device uses it.
///
/// The driver would grant more than the device has, and then page. This source refuses a request for more than
/// is free on the device. A GPU counts managed memory as used only while it is there, so blocks that it has not
/// touched can still add up to more: [`Prefetch`](crate::adaptor::Prefetch) moves them there early.
///
/// A free blocks until its stream has finished, and the driver then waits for the rest of the device.
pub struct Managed(PlainSource);

impl Managed {
    /// A source of managed memory for `device`. On a GPU that has none, its allocations fail.
    pub fn new(device: &Device) -> Result<Self> {
        PlainSource::new(device, Kind::Managed).map(Self)
    }
}

plain_source!(Managed);
