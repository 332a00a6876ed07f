//! Caps live bytes.
//!
//! Bytes are counted from before their allocation until after their free, so the count is never below what is
//! live, and never above the limit.

use std::mem;
use std::sync::atomic::Ordering::{AcqRel, Acquire};

use super::Finally;
use crate::base::{AtomicU64, Error, OutOfMemory, Result};
use crate::driver::Device;
use crate::resource::{Block, FreeError, Resource, Trimmed, Wait, check_align, passes_frees_on};
use crate::size::Size;
use crate::stream::Stream;

/// Refuses a request that would take the live bytes past a limit. Several can divide one pool between its users.
///
/// It counts sizes as they were asked for. To cap what a pool holds, use
/// [`PoolBuilder::limit`](crate::PoolBuilder::limit).
///
/// ```
/// # use ebbpool::{Device, Pool, Stream};
/// # let device = Device::auto(0)?;
/// # let (pool, stream) = (Pool::new(&device)?, Stream::new(&device)?);
/// use ebbpool::{Resource, adaptor::Limit};
///
/// let (mine, yours) = (Limit::new(&pool, 1000)?, Limit::new(&pool, 1000)?);
/// let block = mine.allocate(600, &stream)?;
/// assert!(mine.allocate(600, &stream).is_err() && yours.allocate(600, &stream).is_ok());
/// # Ok::<(), ebbpool::Error>(())
/// ```
pub struct Limit<R> {
    upstream: R,
    limit: u64,
    live: AtomicU64,
}

wraps_upstream!(Limit, limit, live);

impl<R: Resource> Limit<R> {
    /// Allows `limit`, in bytes or as a share of the device.
    pub fn new(upstream: R, limit: impl Into<Size>) -> Result<Self> {
        let limit = limit.into().validate()?.bytes_on(upstream.device());
        Ok(Self { upstream, limit, live: AtomicU64::new(0) })
    }

    /// The most that may be live.
    pub fn limit_bytes(&self) -> u64 {
        self.limit
    }

    /// The bytes that are live, with those of calls that are under way.
    pub fn live_bytes(&self) -> u64 {
        self.live.load(Acquire)
    }

    /// Stops at 0, as a shared upstream also accepts blocks that were never counted here.
    fn subtract(&self, size: u64) {
        let _ = self.live.fetch_update(AcqRel, Acquire, |live| Some(live.saturating_sub(size)));
    }

    #[cold]
    fn refusal(&self, size: u64, live: u64) -> Error {
        Error::from(OutOfMemory {
            live_bytes: live,
            held_bytes: live,
            limit_bytes: Some(self.limit),
            device_free_bytes: self.device().memory().ok().map(|memory| memory.free_bytes),
            ..OutOfMemory::new(size)
        })
    }
}

// SAFETY: the blocks are the upstream's own.
unsafe impl<R: Resource> Resource for Limit<R> {
    fn device(&self) -> &Device {
        self.upstream.device()
    }

    fn allocate_aligned(&self, size: u64, align: u64, stream: &Stream) -> Result<Block> {
        self.device().process().check()?;
        check_align(align)?;
        let add = |live: u64| live.checked_add(size).filter(|&sum| sum <= self.limit);
        self.live.fetch_update(AcqRel, Acquire, add).map_err(|live| self.refusal(size, live))?;
        let undo = Finally(|| self.subtract(size));
        let block = self.upstream.allocate_aligned(size, align, stream)?;
        mem::forget(undo);
        Ok(block)
    }

    passes_frees_on!(|self, block, how| {
        let size = block.size();
        how.on(&self.upstream, block).inspect(|()| self.subtract(size))
    });

    fn trim_with(&self, keep: u64, wait: Wait) -> Result<Trimmed> {
        self.upstream.trim_with(keep, wait)
    }
}
