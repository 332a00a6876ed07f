//! Raises the alignment of requests. It never lowers one, and keeps no state.

use crate::base::Result;
use crate::driver::Device;
use crate::resource::{Block, FreeError, Resource, Trimmed, Wait, check_align, passes_frees_on};
use crate::stream::Stream;

/// Aligns blocks more strictly than their callers ask, as direct storage and RDMA need.
///
/// ```
/// # use ebbpool::{Device, Pool, Stream};
/// # let device = Device::auto(0)?;
/// # let (pool, stream) = (Pool::new(&device)?, Stream::new(&device)?);
/// use ebbpool::{Resource, adaptor::Aligned};
///
/// let aligned = Aligned::new(pool, 4096)?;
/// let blocks = [aligned.allocate(1, &stream)?, aligned.allocate(1, &stream)?];
/// assert!(blocks.iter().all(|block| block.address() % 4096 == 0));
/// # Ok::<(), ebbpool::Error>(())
/// ```
pub struct Aligned<R> {
    upstream: R,
    align: u64,
    threshold: u64,
}

wraps_upstream!(Aligned, align, threshold);

impl<R: Resource> Aligned<R> {
    /// Puts every block at a multiple of `align`: a power of two, up to 1 GiB.
    pub fn new(upstream: R, align: u64) -> Result<Self> {
        Ok(Self { upstream, align: check_align(align)?, threshold: 0 })
    }

    /// Leaves requests of fewer than `size` bytes as they are.
    #[must_use]
    pub fn with_threshold(self, size: u64) -> Self {
        Self { threshold: size, ..self }
    }
}

// SAFETY: the blocks are the upstream's own, and a multiple of the larger power of two is one of the smaller.
unsafe impl<R: Resource> Resource for Aligned<R> {
    fn device(&self) -> &Device {
        self.upstream.device()
    }

    fn allocate_aligned(&self, size: u64, align: u64, stream: &Stream) -> Result<Block> {
        let asked = check_align(align)?;
        let align = if size < self.threshold { asked } else { asked.max(self.align) };
        self.upstream.allocate_aligned(size, align, stream)
    }

    passes_frees_on!(|self, block, how| { how.on(&self.upstream, block) });

    fn trim_with(&self, keep: u64, wait: Wait) -> Result<Trimmed> {
        self.upstream.trim_with(keep, wait)
    }
}
