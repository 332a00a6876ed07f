//! Memory for CUDA graphs: allocating it, tying it to their lives, and pausing for their captures.
//!
//! A capturing stream is never recorded on or made to wait. Chunks come through a stream of the pool's own, which the host
//! waits for, so they have no earlier users left by the time of the first launch.

use std::fmt;
use std::sync::{Arc, OnceLock};

use rustc_hash::FxHashMap;

use crate::backend::{CaptureId, RawStream};
use crate::block::{Block, FreeError, check_align};
use crate::capture::Listener;
use crate::device::Device;
use crate::error::{Error, Result};
use crate::fit::GRAIN;
use crate::order::Tenant;
use crate::range::Range;
use crate::resource::{After, Resource, Trimmed, Wait};
use crate::stream::Stream;

use super::arena::Identity;
use super::central::Central;
use super::graph_memory::{GraphMemory, Lane};
use super::request::Request;
use super::table::Arenas;
use super::tenancy::State;
use super::{Pool, Shared};

/// Memory that several CUDA graphs share: what one frees during its capture, the next may use. So they must be launched
/// one at a time, and a launch overwrites what later ones left there. Freed memory serves only the stream that allocated
/// it, so capture them on the same streams.
///
/// The memory stays mapped at its addresses, and counts as live in the pool, until its blocks are freed and the last
/// clone of this and the last of those graphs are gone. A graph that shares nothing needs none: [`Pool::allocate`] on a
/// capturing stream makes one for it.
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
    pool: Pool,
    id: u32,
    _holder: Arc<()>,
}

#[derive(Default)]
pub(super) struct Graphs {
    pub pools: FxHashMap<u32, GraphMemory>,
    /// The graph pools that were made for one capture.
    by_capture: FxHashMap<CaptureId, u32>,
    last_id: u32,
    /// Whether a capture has ever come with no announcement, so that one may be under way at any time.
    surprised: bool,
    /// How many capturing streams are waiting for a chunk.
    waiting: usize,
}

impl Graphs {
    fn add(&mut self) -> (u32, Arc<()>) {
        let holder = Arc::new(());
        while self.pools.contains_key(&self.last_id) {
            self.last_id = self.last_id.wrapping_add(1);
        }
        self.pools.insert(self.last_id, GraphMemory::new(Arc::downgrade(&holder)));
        (self.last_id, holder)
    }

    /// Whether a capture that was not announced still has its graph, and so may not have ended.
    pub fn may_be_capturing(&self) -> bool {
        self.pools.values().any(|memory| memory.unannounced && memory.holder.strong_count() > 0)
    }

    /// Whether graph pool `id` was made for one capture, and not by the program.
    pub fn is_implicit(&self, id: u32) -> bool {
        self.by_capture.values().any(|&other| other == id)
    }

    /// A count of graph pool `id`, which only its blocks may have kept.
    fn hold(&mut self, id: u32) -> (u32, Arc<()>) {
        let memory = self.get(id);
        let holder = memory.holder.upgrade().unwrap_or_default();
        memory.holder = Arc::downgrade(&holder);
        (id, holder)
    }

    pub fn get(&mut self, id: u32) -> &mut GraphMemory {
        self.pools.get_mut(&id).expect("a graph pool outlives its handles and its blocks")
    }
}

impl Pool {
    /// A new [`GraphPool`], with no memory yet.
    pub fn graph_pool(&self) -> Result<GraphPool> {
        self.shared.process.check()?;
        let (id, holder) = self.shared.turn().graphs.add();
        Ok(GraphPool { pool: self.clone(), id, _holder: holder })
    }
}

impl GraphPool {
    /// Makes `size` bytes at `address` live again, to go back to an earlier state. They must be free memory of this graph
    /// pool. Ordering their new use after their last is up to you.
    pub fn allocate_at(&self, address: u64, size: u64, stream: &Stream) -> Result<Block> {
        let (shared, capture) = (&self.pool.shared, self.pool.shared.capture_of(stream)?);
        let mut turn = shared.turn();
        turn.hold_graph_pool(Some(self.id), capture, stream.driver_stream())?;
        let is_possible =
            |request: &Request| address.is_multiple_of(GRAIN) && address.checked_add(request.len).is_some();
        let take =
            |request: &Request| turn.graphs.get(self.id).take_at(Range::new(address, request.len), Lane::of(stream));
        let not_free =
            || Error::InvalidArgument(format!("{size} bytes at {address:#x} are not free in this graph pool"));
        let request = Request::new(size, GRAIN).filter(is_possible).filter(take).ok_or_else(not_free)?;
        Ok(shared.graph_block(self.id, address, request))
    }
}

// SAFETY: blocks are disjoint parts of the pool's. Each is reused only on the stream that allocated it, after its others.
unsafe impl Resource for GraphPool {
    fn device(&self) -> &Device {
        self.pool.device()
    }

    /// `stream` must be capturing, or else be attached or a client's.
    fn allocate_aligned(&self, size: u64, align: u64, stream: &Stream) -> Result<Block> {
        let shared = &self.pool.shared;
        let Some(request) = Request::new(size, check_align(align)?) else {
            return self.pool.allocate_aligned(size, align, stream);
        };
        match shared.inspect(stream)? {
            State::Capturing(capture) => shared.allocate_in_graph(Some(self.id), Some(capture), request, stream),
            // A client's own allocator knows a stream by its value too.
            State::Running(_) if stream.is_lasting() || stream.owner.is_client() => {
                shared.allocate_in_graph(Some(self.id), None, request, stream)
            }
            State::Running(_) => {
                Err(Error::InvalidArgument("outside a capture, a graph pool needs an attached stream".into()))
            }
        }
    }

    fn free(&self, block: Block, stream: &Stream) -> Result<(), FreeError> {
        self.pool.free(block, stream)
    }

    fn free_after(&self, block: Block, stream: &Stream, others: After<'_>) -> Result<(), FreeError> {
        self.pool.free_after(block, stream, others)
    }

    fn trim_with(&self, keep: u64, wait: Wait) -> Result<Trimmed> {
        self.pool.trim_with(keep, wait)
    }
}

impl fmt::Debug for GraphPool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("GraphPool").field("device", self.device()).finish_non_exhaustive()
    }
}

impl Shared {
    /// Allocates in graph pool `id`, or in the capture's own.
    pub(super) fn allocate_in_graph(
        self: &Arc<Self>,
        id: Option<u32>,
        capture: Option<CaptureId>,
        request: Request,
        stream: &Stream,
    ) -> Result<Block> {
        let mut turn = self.turn();
        let (id, _holder) = turn.hold_graph_pool(id, capture, stream.driver_stream())?;
        // Chunks of an upstream may touch, and no block may span two.
        let (page, gap) = (turn.policy.page, if turn.policy.chunked { GRAIN } else { 0 });
        let chunks = turn.find_account(stream.owner.client).map(|account| account.chunks.clone());
        turn.events.record_handover();
        loop {
            if let Some(address) = turn.graphs.get(id).take(request, Lane::of(stream), capture) {
                return Ok(self.graph_block(id, address, request));
            }
            let len = (request.padded() + gap).next_multiple_of(page);
            turn.graphs.waiting += usize::from(capture.is_some());
            let chunk = turn.unlocked(|| self.idle_block(len, chunks.as_ref()));
            turn.graphs.waiting -= usize::from(capture.is_some());
            match chunk {
                Ok(chunk) => turn.graphs.get(id).add(chunk, len - gap, Lane::of(stream)),
                Err(error) => {
                    let parked = turn.graphs.get(id).parked_fences(Lane::of(stream));
                    let may_wait = matches!(error, Error::OutOfMemory(_)) && capture.is_none() && !parked.is_empty();
                    if !(may_wait && turn.wait_unless_capturing(&parked)?) {
                        return Err(error.for_request(request.size));
                    }
                }
            }
        }
    }

    /// The stream in `cell`, which is made on first use.
    pub(super) fn own_stream<'a>(&self, cell: &'a OnceLock<Stream>) -> Result<&'a Stream> {
        cell.get().map_or_else(|| Stream::new(&self.meter.device).map(|stream| cell.get_or_init(|| stream)), Ok)
    }

    fn graph_block(&self, id: u32, address: u64, request: Request) -> Block {
        Block { place: address, size: request.size, tenant: Tenant::GRAPH, ticket: id, issuer: self.issuer }
    }

    /// A block that no queued work uses. It runs no hook, as a finalizer could end the capture.
    fn idle_block(self: &Arc<Self>, len: u64, of_client: Option<&Stream>) -> Result<Block> {
        let stream = of_client.map_or_else(|| self.own_stream(&self.side_stream), Ok)?;
        let request = Request::new(len, GRAIN).ok_or_else(|| self.refuse(len))?;
        let block = self.miss(request, stream, Identity::Known(stream.key)).inspect_err(|error| self.count(error))?;
        match of_client.map_or_else(|| stream.synchronize(), |_| Ok(())) {
            Ok(()) => Ok(block),
            Err(error) => {
                self.arenas.lock(stream.slot).put_back(block);
                Err(error)
            }
        }
    }
}

impl Central {
    /// Whether a capture is known to be under way, or about to be.
    pub fn is_capturing(&self) -> bool {
        self.graphs.waiting > 0 || self.meter.device.captures().is_announced()
    }

    /// Graph pool `id`, or else the capture's own, with a count for the graph that `stream` is capturing.
    pub fn hold_graph_pool(
        &mut self,
        id: Option<u32>,
        capture: Option<CaptureId>,
        stream: RawStream,
    ) -> Result<(u32, Arc<()>)> {
        let graphs = &mut self.graphs;
        let own = capture.and_then(|capture| graphs.by_capture.get(&capture).copied());
        let held = match id {
            Some(id) => Some(graphs.hold(id)),
            None => own.and_then(|id| Some((id, graphs.pools.get(&id)?.holder.upgrade()?))),
        };
        let (held_id, holder) = held.unwrap_or_else(|| graphs.add());
        if let Some(capture) = capture.filter(|capture| !graphs.get(held_id).captures.contains(capture)) {
            graphs.surprised |= !self.events.is_paused();
            self.meter.fence_call().give_to_graph(stream, holder.clone())?;
            graphs.get(held_id).unannounced |= !self.events.is_paused();
            graphs.get(held_id).captures.insert(capture);
            graphs.by_capture.extend(id.is_none().then_some((capture, held_id)));
        }
        Ok((held_id, holder))
    }

    /// Takes back the memory of graph pools that nothing holds any more. Where captures come unannounced, it leaves what
    /// needs a fence on the whole device, which could end one.
    pub fn reap_graphs(&mut self, arenas: &Arenas) {
        self.reap(arenas, !self.graphs.surprised);
    }

    /// As `reap_graphs`, for a caller who has to have the memory. Says whether there was any.
    pub fn reap_all_graphs(&mut self, arenas: &Arenas) -> bool {
        self.reap(arenas, self.graphs.waiting == 0)
    }

    fn reap(&mut self, arenas: &Arenas, may_fence: bool) -> bool {
        let is_due = |memory: &GraphMemory| memory.holder.strong_count() == 0 && (may_fence || !memory.users.unfenced);
        let due: Vec<_> = self.graphs.pools.iter().filter(|(_, memory)| is_due(memory)).map(|(&id, _)| id).collect();
        let mut any = false;
        for id in due {
            let blocks = self.graphs.get(id).shed();
            if !blocks.is_empty() && std::mem::take(&mut self.graphs.get(id).users.unfenced) {
                let fence = self.device_fence();
                self.graphs.get(id).users.fences.extend([fence]);
            }
            any |= !blocks.is_empty();
            for block in blocks {
                let fences = self.graphs.get(id).users.fences.clone();
                self.set_aside(arenas, block, fences);
            }
            if self.graphs.get(id).owned.is_empty() {
                self.graphs.pools.remove(&id);
                self.graphs.by_capture.retain(|_, &mut other| other != id);
            }
        }
        any
    }
}

impl Listener for Shared {
    fn pause(&self, paused: bool) {
        let mut turn = self.turn();
        if paused {
            // While fences can still be recorded, so that the capture and other streams can have this memory. A pool
            // that has closed has no stream.
            if !turn.occupied.is_empty() {
                turn.reap_all_graphs(&self.arenas);
                turn.collect_all(&self.arenas);
                turn.events.record_handover();
            }
            turn.events.pause();
        }
        // This also waits for a record that another thread has begun.
        turn.occupied.iter().for_each(|&slot| self.arenas.lock(slot).pause(paused));
        if !paused {
            turn.events.resume();
            turn.events.record_handover();
        }
    }
}
