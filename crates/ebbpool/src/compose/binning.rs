//! Sends each request to a resource chosen by its size. The bins never change once blocks are out, so a free finds the
//! same one.

use std::fmt;
use std::sync::Arc;

use super::FixedSize;
use crate::base::{Bytes, Error, Result};
use crate::driver::Device;
use crate::resource::{Block, FreeError, Resource, Trimmed, Wait, passes_frees_on};
use crate::stream::Stream;

/// Serves each request from the smallest bin that takes its size, and larger ones from the upstream.
///
/// ```
/// use ebbpool::{Binning, Device, Pool, Resource, Stream};
///
/// let device = Device::auto(0)?;
/// let binning = Binning::new(Pool::new(&device)?).fixed_bin(1 << 10)?.fixed_bin(64 << 10)?;
/// let stream = Stream::new(&device)?;
/// for size in [100, 5000, 1 << 20] {
///     binning.free(binning.allocate(size, &stream)?, &stream)?;
/// }
/// assert_eq!(binning.trim(0)?.held_bytes, 0);
/// # Ok::<(), ebbpool::Error>(())
/// ```
pub struct Binning {
    /// By size.
    bins: Vec<Bin>,
    upstream: Arc<dyn Resource>,
}

struct Bin {
    largest: u64,
    resource: Box<dyn Resource>,
    /// Whether its chunks are the upstream's.
    shares_upstream: bool,
}

impl Binning {
    /// No bins yet. Add them all before the first allocation: a block that would now go to another bin cannot be freed.
    pub fn new(upstream: impl Resource + 'static) -> Self {
        Self { bins: Vec::new(), upstream: Arc::new(upstream) }
    }

    /// Adds a [`FixedSize`] over the upstream.
    pub fn fixed_bin(self, block_size: u64) -> Result<Self> {
        let bin = FixedSize::new(Untrimmed(self.upstream.clone()), block_size)?;
        self.add(Bin { largest: bin.block_size(), resource: Box::new(bin), shares_upstream: true })
    }

    /// Adds a bin for sizes up to `largest`. A trim's report counts what `resource` holds apart from the upstream.
    pub fn bin(self, largest: u64, resource: impl Resource + 'static) -> Result<Self> {
        self.add(Bin { largest, resource: Box::new(resource), shares_upstream: false })
    }

    fn add(mut self, bin: Bin) -> Result<Self> {
        let refuse = |why: &str| Err(Error::InvalidArgument(format!("the bin for {} {why}", Bytes(bin.largest))));
        match self.bins.binary_search_by_key(&bin.largest, |other| other.largest) {
            Ok(_) => return refuse("is there already"),
            Err(_) if bin.resource.device() != self.device() => {
                return refuse("is on another device than the upstream");
            }
            Err(index) => self.bins.insert(index, bin),
        }
        Ok(self)
    }

    fn resource_for(&self, size: u64) -> &dyn Resource {
        self.bins.get(self.bins.partition_point(|bin| bin.largest < size)).map_or(&*self.upstream, |bin| &*bin.resource)
    }
}

// SAFETY: each call goes to one resource, and any of them is unharmed by another's block.
unsafe impl Resource for Binning {
    fn device(&self) -> &Device {
        self.upstream.device()
    }

    fn allocate_aligned(&self, size: u64, align: u64, stream: &Stream) -> Result<Block> {
        self.resource_for(size).allocate_aligned(size, align, stream)
    }

    passes_frees_on!(|self, block, how| { how.on(self.resource_for(block.size()), block) });

    /// Each bin may keep what the smaller ones have left of `keep`.
    fn trim_with(&self, keep: u64, wait: Wait) -> Result<Trimmed> {
        let (mut sharing, mut apart) = (Trimmed::default(), Trimmed::default());
        for bin in &self.bins {
            let trimmed = bin.resource.trim_with(keep.saturating_sub(sharing.held_bytes + apart.held_bytes), wait)?;
            let sum = if bin.shares_upstream { &mut sharing } else { &mut apart };
            *sum = sum.beside(trimmed);
        }
        Ok(sharing.over(self.upstream.trim_with(keep.saturating_sub(apart.held_bytes), wait)?).beside(apart))
    }
}

impl fmt::Debug for Binning {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let sizes: Vec<_> = self.bins.iter().map(|bin| bin.largest).collect();
        f.debug_struct("Binning").field("device", self.device()).field("bins", &sizes).finish()
    }
}

/// The upstream as a bin sees it. It is trimmed once, after all the bins.
struct Untrimmed(Arc<dyn Resource>);

// SAFETY: the blocks and their order are the upstream's.
unsafe impl Resource for Untrimmed {
    fn device(&self) -> &Device {
        self.0.device()
    }

    fn allocate_aligned(&self, size: u64, align: u64, stream: &Stream) -> Result<Block> {
        self.0.allocate_aligned(size, align, stream)
    }

    passes_frees_on!(|self, block, how| { how.on(&*self.0, block) });

    fn trim_with(&self, _: u64, _: Wait) -> Result<Trimmed> {
        Ok(Trimmed::default())
    }
}
