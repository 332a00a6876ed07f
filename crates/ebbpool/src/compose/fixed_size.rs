//! Blocks of one size: a pool that rounds every request up to it, over chunks that hold a whole number of them.

use crate::base::{Bytes, Error, Result};
use crate::driver::Device;
use crate::policy::Release;
use crate::pool::{Pool, Stats};
use crate::resource::{Block, FreeError, Resource, ResourceId, Trimmed, Wait, passes_frees_on};
use crate::stream::Stream;
use crate::tlsf::MIN_ALIGN;

const LARGEST_BLOCK: u64 = 1 << 40;

/// Serves every request with a block of one size, so its memory cannot fragment. A chunk goes back upstream when all
/// its blocks are free, in a trim or as a [`Pool`]'s would.
///
/// ```
/// use ebbpool::{Device, FixedSize, Pool, Resource, Stream};
///
/// let device = Device::auto(0)?;
/// let (tiles, stream) = (FixedSize::new(Pool::new(&device)?, 4096)?, Stream::new(&device)?);
/// tiles.free(tiles.allocate(1000, &stream)?, &stream)?;
/// assert_eq!(tiles.trim(0)?.held_bytes, 0);
/// # Ok::<(), ebbpool::Error>(())
/// ```
#[derive(Debug)]
pub struct FixedSize {
    pool: Pool,
    block_size: u64,
    resource_id: ResourceId,
}

impl FixedSize {
    /// Blocks of `block_size`, which it rounds up to a multiple of 256. A larger request is an error.
    pub fn new(upstream: impl Resource + 'static, block_size: u64) -> Result<Self> {
        Self::with_release(upstream, block_size, Release::default())
    }

    /// As [`new`](Self::new), with another policy for returning chunks.
    pub fn with_release(upstream: impl Resource + 'static, block_size: u64, release: Release) -> Result<Self> {
        if !(1..=LARGEST_BLOCK).contains(&block_size) {
            let (most, given) = (Bytes(LARGEST_BLOCK), Bytes(block_size));
            return Err(Error::InvalidArgument(format!("a fixed block size must be from 1 B to {most}, not {given}")));
        }
        let (block_size, device) = (block_size.next_multiple_of(MIN_ALIGN), upstream.device().clone());
        // A chunk is a page at least, and has 16 blocks if they fit in 16 pages.
        let page = device.page_size();
        let blocks = page.div_ceil(block_size).max((16 * page / block_size).min(16));
        let pool =
            Pool::builder(&device).upstream(upstream).release(release).fixed_chunk(blocks * block_size).build()?;
        Ok(Self { pool, block_size, resource_id: ResourceId::new()? })
    }

    /// The size of every block.
    pub fn block_size(&self) -> u64 {
        self.block_size
    }

    /// Its statistics, in which each block counts at the full size.
    pub fn stats(&self) -> Stats {
        self.pool.stats()
    }
}

// SAFETY: each block is the start of one of the pool's, and its resource id keeps it from any other resource.
unsafe impl Resource for FixedSize {
    fn device(&self) -> &Device {
        self.pool.device()
    }

    fn allocate_aligned(&self, size: u64, align: u64, stream: &Stream) -> Result<Block> {
        if size > self.block_size {
            let (size, most) = (Bytes(size), Bytes(self.block_size));
            return Err(Error::InvalidArgument(format!("{size} does not fit in a fixed block of {most}")));
        }
        let whole = match (size, align) {
            (0, _) => return self.pool.allocate_aligned(0, align, stream),
            (_, MIN_ALIGN) => self.pool.allocate(self.block_size, stream),
            _ => self.pool.allocate_aligned(self.block_size, align, stream),
        };
        whole
            .map(|whole| Block { size, resource_id: self.resource_id, ..whole })
            .map_err(|error| error.for_request(size))
    }

    passes_frees_on!(|self, block, how| {
        let size = block.size;
        match self.resource_id.check(&block) {
            _ if size == 0 => Ok(()),
            Err(error) => Err(FreeError::new(error, block)),
            Ok(()) => {
                let whole = Block { size: self.block_size, resource_id: self.pool.arenas().resource_id(), ..block };
                how.on(&self.pool, whole).map_err(|failed| {
                    let (error, whole) = failed.into_parts();
                    FreeError::new(error, Block { size, resource_id: self.resource_id, ..whole })
                })
            }
        }
    });

    fn trim_with(&self, keep: u64, wait: Wait) -> Result<Trimmed> {
        self.pool.trim_with(keep, wait)
    }
}
