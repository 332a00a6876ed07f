//! Ordinary system memory, one mapping for each block.

use super::plain::{PlainSource, plain_source};
use crate::base::Result;
use crate::driver::{Device, Kind};

/// Ordinary, pageable memory from the operating system.
///
/// A kernel may use it only if [`kernels_can_use`](Self::kernels_can_use) says so. A [`Stream`](crate::Stream)
/// can always fill, read, write and copy it, but on a GPU each of those waits for the stream, and so does a free.
pub struct System(PlainSource);

impl System {
    /// A source of system memory, ordered by `device`'s streams.
    pub fn new(device: &Device) -> Result<Self> {
        PlainSource::new(device, Kind::System).map(Self)
    }

    /// Whether the device's kernels can use this memory. A GPU needs pageable memory access for that, which comes
    /// with heterogeneous memory management in Linux, or with a coherent link to the processor.
    pub fn kernels_can_use(&self) -> bool {
        self.0.live_blocks().device().driver().kernels_reach_system_memory()
    }
}

plain_source!(System);
