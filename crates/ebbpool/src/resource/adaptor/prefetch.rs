//! Moves managed memory to the device ahead of its use. It changes when pages move, and nothing else.

use crate::base::{Range, Result};
use crate::driver::Device;
use crate::resource::{Block, FreeError, Resource, Trimmed, Wait, passes_frees_on};
use crate::stream::Stream;

/// Queues the move of each new block to the device, on the allocating stream, so that the first kernel to use it
/// does not stop at every page.
///
/// Memory that is not [managed](crate::source::Managed) is left alone. A prefetch is only a hint: if the driver
/// refuses it, the allocation still succeeds.
pub struct Prefetch<R> {
    upstream: R,
}

impl<R: Resource> Prefetch<R> {
    /// Prefetches what `upstream` allocates.
    pub fn new(upstream: R) -> Self {
        Self { upstream }
    }
}

wraps_upstream!(Prefetch);

// SAFETY: the blocks and their order are the upstream's, and a prefetch changes no contents.
unsafe impl<R: Resource> Resource for Prefetch<R> {
    fn device(&self) -> &Device {
        self.upstream.device()
    }

    fn allocate_aligned(&self, size: u64, align: u64, stream: &Stream) -> Result<Block> {
        let block = self.upstream.allocate_aligned(size, align, stream)?;
        let driver = stream.device().driver();
        if size > 0 && driver.can_prefetch(block.address()) {
            let _ = driver.prefetch(Range::new(block.address(), size), stream.driver_stream());
        }
        Ok(block)
    }

    passes_frees_on!(|self, block, how| { how.on(&self.upstream, block) });

    fn trim_with(&self, keep: u64, wait: Wait) -> Result<Trimmed> {
        self.upstream.trim_with(keep, wait)
    }
}
