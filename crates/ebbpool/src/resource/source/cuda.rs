//! Plain device memory, one driver allocation for each block.

use super::whole::{Whole, whole_source};
use crate::backend::Kind;
use crate::device::Device;
use crate::error::Result;

/// Device memory from `cuMemAlloc`. It needs no virtual memory management, and suits legacy CUDA IPC.
///
/// A free blocks until its stream has finished, and the driver then waits for the rest of the device.
pub struct Cuda(Whole);

impl Cuda {
    /// A source of `device`'s memory.
    pub fn new(device: &Device) -> Result<Self> {
        Whole::new(device, Kind::Device).map(Self)
    }

    /// Lets `peer` use this source's blocks, present and future. The driver keeps this setting for the pair of
    /// devices, so it opens all of this device's `cuMemAlloc` memory, and outlasts the source.
    pub fn share_with(&self, peer: &Device) -> Result<()> {
        let device = &self.0.ledger.device;
        device.driver().enable_peer(device.peer_id(peer)?)
    }
}

whole_source!(Cuda);
