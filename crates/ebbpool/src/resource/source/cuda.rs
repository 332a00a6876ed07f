//! Plain device memory, one driver allocation for each block.

use super::plain::{PlainSource, plain_source};
use crate::base::Result;
use crate::driver::{Device, Kind};

/// Device memory from `cuMemAlloc`. It needs no virtual memory management, and suits legacy CUDA IPC.
///
/// A free blocks until its stream has finished, and the driver then waits for the rest of the device.
pub struct Cuda(PlainSource);

impl Cuda {
    /// A source of `device`'s memory.
    pub fn new(device: &Device) -> Result<Self> {
        PlainSource::new(device, Kind::Device).map(Self)
    }

    /// Lets `peer` use this source's blocks, present and future. The driver keeps this setting for the pair of
    /// devices, so it opens all of this device's `cuMemAlloc` memory, and outlasts the source.
    pub fn share_with(&self, peer: &Device) -> Result<()> {
        let device = &self.0.live_blocks().device();
        device.driver().enable_peer(device.peer_id(peer)?)
    }
}

plain_source!(Cuda);
