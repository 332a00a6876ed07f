//! The public interface of a graph pool.

use std::fmt;

use super::pool_ref::PoolRef;
use super::{allocate, free, graphs, release};
use crate::base::{Error, Range, Result};
use crate::driver::Device;
use crate::graph::{GraphRef, StreamKey};
use crate::policy::Request;
use crate::resource::{After, Block, FreeError, Resource, Trimmed, Wait, check_align};
use crate::stream::{Activity, Stream, identity};
use crate::tlsf::MIN_ALIGN;

/// Memory that several CUDA graphs share: what one frees during its capture, the next may use. So they must be launched
/// one at a time, and a launch overwrites what later ones left there. Freed memory serves only the stream that allocated
/// it, so capture them on the same streams.
///
/// The memory stays mapped at its addresses, and counts as live in the pool, until its blocks are freed and the last
/// clone of this and the last of those graphs are gone. A graph that shares nothing needs none: [`Pool::allocate`](crate::Pool::allocate) on a
/// capturing stream makes one for it.
///
/// Memory that it has taken since the last capture is in no graph. If one of its requests would otherwise fail, it gives
/// the idle part of that back.
///
/// ```
/// use ebbpool::{Pool, Resource, Stream, sim::Sim};
///
/// let sim = Sim::new(1 << 30);
/// let (pool, stream) = (Pool::new(&sim.device())?, Stream::new(&sim.device())?);
/// let shared = pool.graph_pool()?;
/// let capture = || {
///     let _announcement = sim.device().announce_capture()?;
///     sim.begin_capture(&stream)?; // `cuStreamBeginCapture` on a GPU
///     let scratch = shared.allocate(1 << 20, &stream)?;
///     let address = scratch.address();
///     shared.free(scratch, &stream)?;
///     sim.end_capture(&stream).map(|graph| (graph, address))
/// };
/// let (first, second) = (capture()?, capture()?);
/// assert_eq!(first.1, second.1);
/// # Ok::<(), ebbpool::Error>(())
/// ```
#[derive(Clone)]
pub struct GraphPool {
    pool: PoolRef,
    reference: GraphRef,
}

impl GraphPool {
    pub(super) fn new(pool: &PoolRef) -> Result<Self> {
        Ok(Self { pool: pool.clone(), reference: pool.lock()?.parts().graphs.add() })
    }

    /// What a [`ClientRange`](crate::internal::ClientRange) calls it.
    #[doc(hidden)]
    pub fn id(&self) -> u32 {
        self.reference.0
    }

    /// Makes `size` bytes at `address` live again, to go back to an earlier state. They must be free memory of this graph
    /// pool. Ordering their new use after their last is up to you.
    pub fn allocate_at(&self, address: u64, size: u64, stream: &Stream) -> Result<Block> {
        let (pool, id) = (self.pool.inner(), self.reference.0);
        let (capture, mut guard) = (identity::capture_of(pool.driver(), stream)?, pool.lock());
        let graphs = &mut guard.parts().graphs;
        graphs.retain(Some(id), capture, stream.driver_stream())?;
        let is_possible =
            |request: &Request| address.is_multiple_of(MIN_ALIGN) && address.checked_add(request.len).is_some();
        let take =
            |request: &Request| graphs.get(id).allocate_at(Range::new(address, request.len), StreamKey::of(stream));
        let not_free =
            || Error::InvalidArgument(format!("{size} bytes at {address:#x} are not free in this graph pool"));
        let request = Request::new(size, MIN_ALIGN).filter(is_possible).filter(take).ok_or_else(not_free)?;
        Ok(graphs::block_in(pool, id, address, request))
    }
}

// SAFETY: blocks are disjoint parts of the pool's. Each is reused only on the stream that allocated it, after its others.
unsafe impl Resource for GraphPool {
    fn device(&self) -> &Device {
        self.pool.inner().device()
    }

    /// `stream` must be capturing, or else be attached or a client's.
    fn allocate_aligned(&self, size: u64, align: u64, stream: &Stream) -> Result<Block> {
        let pool = self.pool.inner();
        let Some(request) = Request::new(size, check_align(align)?) else {
            return allocate::allocate(pool, size, align, stream);
        };
        let capture = match identity::inspect(pool.driver(), stream)? {
            Activity::Capturing(capture) => Some(capture),
            // A client's own allocator knows a stream by its value too.
            _ if stream.is_stable() || stream.caller().is_client() => None,
            _ => return Err(Error::InvalidArgument("outside a capture, a graph pool needs an attached stream".into())),
        };
        graphs::allocate(pool, Some(self.reference.0), capture, request, stream)
    }

    fn free(&self, block: Block, stream: &Stream) -> Result<(), FreeError> {
        free::on_stream(self.pool.inner(), block, stream)
    }

    fn free_after(&self, block: Block, stream: &Stream, others: After<'_>) -> Result<(), FreeError> {
        free::after(self.pool.inner(), block, Some((stream, others)))
    }

    fn trim_with(&self, keep: u64, wait: Wait) -> Result<Trimmed> {
        release::trim(self.pool.inner(), keep, wait)
    }
}

impl fmt::Debug for GraphPool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("GraphPool").field("device", self.device()).finish_non_exhaustive()
    }
}
