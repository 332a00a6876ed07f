//! The metadata of graph pools: memory that CUDA graphs use, and that stays live in the pool for as long as they may run.
//!
//! What a stream frees in one serves only that stream, as a capture orders nothing else.

use std::collections::BTreeMap;
use std::sync::{Arc, Weak};

use rustc_hash::{FxHashMap, FxHashSet};

use crate::arena::StreamRegistry;
use crate::base::{Range, RangeSet, Result, range, thread_number};
use crate::central::{CentralFreeList, transfer};
use crate::driver::{CaptureId, RawStream};
use crate::policy::Request;
use crate::resource::Block;
use crate::stream::{ClientId, EventPool, Fence, Fences, OwnerId, Stream};

/// What a graph pool knows a stream by. A capturing stream cannot be asked for its id.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct StreamKey(ClientId, Name);

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Name {
    Legacy,
    OfThread(u64),
    Registered(u64),
    Raw(usize),
}

impl StreamKey {
    pub fn of(stream: &Stream) -> Self {
        let name = match stream.as_raw() {
            0 | 1 => Name::Legacy,
            RawStream::PER_THREAD => Name::OfThread(thread_number()),
            value => stream.registration().map_or(Name::Raw(value), |_| Name::Registered(stream.key())),
        };
        Self(stream.caller().client, name)
    }
}

/// The work that may still use a block when it is freed.
#[derive(Clone, Default)]
pub(crate) struct Users {
    /// Work outside graphs.
    pub fences: Fences,
    /// There is such work that no fence covers, as none could be recorded.
    pub unfenced: bool,
    /// The captures that its streams are in, each with one of those streams.
    pub captures: Vec<(CaptureId, RawStream)>,
}

/// A range that was freed with work on other streams than its own.
struct PendingFree {
    range: Range,
    stream: StreamKey,
    users: Users,
}

#[derive(Default)]
pub(crate) struct GraphMemory {
    references: Weak<()>,
    /// The captures whose graphs have a reference.
    captures: FxHashSet<CaptureId>,
    /// We are not told when an unannounced capture ends.
    has_unannounced_capture: bool,
    /// Blocks of the pool: those that it cuts up, and those from before a capture that were freed in it.
    blocks: Vec<Block>,
    /// Those that it has added since the last capture, which no graph can use yet.
    uncaptured: Vec<Block>,
    /// The end of each live range, its stream, and the capture that allocated it.
    live: BTreeMap<u64, (u64, StreamKey, Option<CaptureId>)>,
    free: FxHashMap<StreamKey, RangeSet>,
    pending: Vec<PendingFree>,
    /// What all its memory must wait for once the graphs are gone.
    users: Users,
}

impl GraphMemory {
    /// A new reference, even if only its blocks have kept it so far.
    fn retain(&mut self) -> Arc<()> {
        let reference = self.references.upgrade().unwrap_or_default();
        self.references = Arc::downgrade(&reference);
        reference
    }

    fn is_retained(&self) -> bool {
        self.references.strong_count() > 0
    }

    /// Adds a block, of which `usable` bytes may be handed out on `stream`.
    pub fn add(&mut self, block: Block, usable: u64, stream: StreamKey, capture: Option<CaptureId>) {
        self.free.entry(stream).or_default().insert(Range::new(block.address(), usable));
        if capture.is_some() { &mut self.blocks } else { &mut self.uncaptured }.push(block);
    }

    /// Keeps all its blocks for as long as it has a reference.
    fn pin(&mut self) {
        self.blocks.append(&mut self.uncaptured);
    }

    pub fn allocate(&mut self, request: Request, stream: StreamKey, capture: Option<CaptureId>) -> Option<u64> {
        let is_over = |PendingFree { users, .. }: &mut PendingFree| {
            !users.unfenced
                && users.captures.iter().all(|&(other, _)| Some(other) != capture)
                && users.fences.drop_passed(Fence::poll)
        };
        for PendingFree { range, stream, .. } in self.pending.extract_if(.., is_over) {
            self.free.entry(stream).or_default().insert(range);
        }
        let free = self.free.get_mut(&stream)?;
        let range = free.at_least(request.padded()).next()?.place(request.len, request.align)?;
        free.remove(range, drop);
        self.live.insert(range.at, (range.end, stream, capture));
        Some(range.at)
    }

    /// What the freed ranges of `stream` wait for.
    pub fn pending_fences(&self, stream: StreamKey) -> Vec<Fence> {
        let own = self.pending.iter().filter(|pending| pending.stream == stream);
        own.flat_map(|pending| pending.users.fences.iter()).filter(|fence| !fence.known_passed()).cloned().collect()
    }

    /// Makes `range` live on `stream`, if all of it is free, whatever that waits for.
    pub fn allocate_at(&mut self, range: Range, stream: StreamKey) -> bool {
        let pending = self.pending.iter().filter_map(|pending| pending.range.overlap(range)).map(Range::len);
        if self.free.values().map(|free| free.bytes_in(range)).chain(pending).sum::<u64>() < range.len() {
            return false;
        }
        self.remove_free(range);
        self.live.insert(range.at, (range.end, stream, None));
        true
    }

    fn remove_free(&mut self, range: Range) {
        for cut in Vec::from_iter(self.pending.extract_if(.., |pending| pending.range.overlap(range).is_some())) {
            let rest = Vec::from_iter(range::parts_outside(cut.range, &[range]));
            self.pending.extend(rest.into_iter().map(|range| PendingFree { range, users: cut.users.clone(), ..cut }));
        }
        self.free.values_mut().for_each(|free| free.remove(range, drop));
    }

    /// Whether the live range at `at` may have been used outside the captures among `users`.
    fn predates(&self, at: u64, users: &Users) -> bool {
        users.captures.iter().any(|&(capture, _)| self.live[&at].2 != Some(capture))
    }

    /// Frees the live range at `at`. `streams` are those that used it, or `None` if any may have.
    fn free(&mut self, at: u64, streams: Option<&[StreamKey]>, users: &Users) {
        let (end, stream, _) = self.live.remove(&at).expect("a block of a graph pool is live in it");
        self.wait_for(users);
        if streams.is_some_and(|streams| streams.iter().all(|&other| other == stream)) {
            self.free.entry(stream).or_default().insert(Range { at, end });
        } else {
            self.pending.push(PendingFree { range: Range { at, end }, stream, users: users.clone() });
        }
    }

    /// Takes a block from before a capture, which was freed in it.
    fn keep(&mut self, block: Block, users: &Users) {
        self.wait_for(users);
        self.blocks.push(block);
    }

    fn wait_for(&mut self, users: &Users) {
        self.users.fences.add(&users.fences);
        self.users.unfenced |= users.unfenced;
    }

    /// Gives up the blocks that have nothing live in them and that no graph can use. Says whether there were any.
    fn free_idle_blocks(&mut self, streams: &mut StreamRegistry, free_list: &mut CentralFreeList) -> bool {
        let is_retained = self.is_retained();
        if !is_retained {
            self.pin();
            self.free.clear();
            self.pending.clear();
        }
        let is_idle = |block: &mut Block| {
            let last = self.live.range(..block.address() + block.size()).next_back();
            last.is_none_or(|(_, &(end, ..))| end <= block.address())
        };
        let unused = if is_retained { &mut self.uncaptured } else { &mut self.blocks };
        let blocks: Vec<_> = unused.extract_if(.., is_idle).collect();
        let any = !blocks.is_empty();
        self.users.fences.extend((any && std::mem::take(&mut self.users.unfenced)).then(|| streams.fence_device()));
        for block in blocks {
            self.remove_free(Range::new(block.address(), block.size()));
            transfer::free_fenced(streams, free_list, block, self.users.fences.clone());
        }
        any
    }
}

/// A graph pool's id, and a reference that keeps its memory. Each graph has one too.
pub(crate) type GraphRef = (u32, Arc<()>);

pub(crate) struct GraphPools {
    events: Arc<EventPool>,
    pools: FxHashMap<u32, GraphMemory>,
    /// Those that were made for one capture, and not by the program.
    implicit: FxHashMap<CaptureId, u32>,
    last_id: u32,
    /// If so, a capture may be under way at any time.
    saw_unannounced_capture: bool,
    /// How many capturing streams are waiting for a block.
    waiting: usize,
}

impl GraphPools {
    pub fn new(events: Arc<EventPool>) -> Self {
        let (pools, implicit, last_id, saw_unannounced_capture, waiting) = Default::default();
        Self { events, pools, implicit, last_id, saw_unannounced_capture, waiting }
    }

    pub fn add(&mut self) -> GraphRef {
        while self.pools.contains_key(&self.last_id) {
            self.last_id = self.last_id.wrapping_add(1);
        }
        (self.last_id, self.pools.entry(self.last_id).or_default().retain())
    }

    pub fn get(&mut self, id: u32) -> &mut GraphMemory {
        self.pools.get_mut(&id).expect("a graph pool outlives its references and its blocks")
    }

    pub fn is_implicit(&self, id: u32) -> bool {
        self.implicit.values().any(|&other| other == id)
    }

    /// Counts a capturing stream that `begins` or ends a wait for a block.
    pub fn count_waiting(&mut self, begins: bool) {
        self.waiting = if begins { self.waiting + 1 } else { self.waiting - 1 };
    }

    /// Whether a capture is known to be under way, or about to be.
    pub fn is_capturing(&self) -> bool {
        self.waiting > 0 || self.events.driver().device().captures().is_announced()
    }

    /// Whether a capture that was not announced still has its graph, and so may not have ended.
    pub fn may_be_capturing(&self) -> bool {
        self.pools.values().any(|memory| memory.has_unannounced_capture && memory.is_retained())
    }

    /// Graph pool `id`, or else the capture's own. The graph that `stream` is capturing gets a reference too.
    pub fn retain(&mut self, id: Option<u32>, capture: Option<CaptureId>, stream: RawStream) -> Result<GraphRef> {
        let implicit = capture.and_then(|capture| self.implicit.get(&capture).copied());
        let existing = id.or(implicit.filter(|id| self.pools.get(id).is_some_and(GraphMemory::is_retained)));
        let (found, reference) = existing.map(|id| (id, self.get(id).retain())).unwrap_or_else(|| self.add());
        capture.inspect(|_| self.get(found).pin());
        if let Some(capture) = capture.filter(|&capture| !self.get(found).captures.contains(&capture)) {
            let is_announced = self.events.is_paused();
            self.saw_unannounced_capture |= !is_announced;
            self.events.driver().fence_call().give_to_graph(stream, reference.clone())?;
            self.get(found).captures.insert(capture);
            self.get(found).has_unannounced_capture |= !is_announced;
            self.implicit.extend(id.is_none().then_some((capture, found)));
        }
        Ok((found, reference))
    }

    /// The graph pool that must keep `block` for the captures among `users`, whose graphs may all use it.
    pub fn retain_for(&mut self, block: &Block, users: &Users) -> Result<Option<GraphRef>> {
        let (mut id, mut keeper) = ((block.owner == OwnerId::GRAPH).then_some(block.index), None);
        for &(capture, stream) in &users.captures {
            id = Some(keeper.insert(self.retain(id, Some(capture), stream)?).0);
        }
        Ok(keeper)
    }

    /// Whether `block` may have work from before the captures among `users`, which their streams can no longer fence.
    pub fn predates(&mut self, block: &Block, users: &Users) -> bool {
        block.owner != OwnerId::GRAPH || self.get(block.index).predates(block.address(), users)
    }

    /// Frees a graph pool's own block, or gives any other to `keeper`. With none, it hands the block back.
    pub fn free(
        &mut self,
        block: Block,
        keeper: Option<&GraphRef>,
        streams: Option<&[StreamKey]>,
        users: &Users,
    ) -> Option<Block> {
        match keeper {
            _ if block.owner == OwnerId::GRAPH => self.get(block.index).free(block.address(), streams, users),
            Some(&(id, _)) => self.get(id).keep(block, users),
            None => return Some(block),
        }
        None
    }

    /// Takes back the memory of the graph pools that have no reference left, and says whether there was any. Where captures
    /// come unannounced, a fence on the whole device could end one. So what needs that stays, unless this is `urgent`.
    pub fn reap(&mut self, streams: &mut StreamRegistry, free_list: &mut CentralFreeList, urgent: bool) -> bool {
        let may_fence = if urgent { self.waiting == 0 } else { !self.saw_unannounced_capture };
        let mut any = false;
        self.pools.retain(|&id, memory| {
            if memory.is_retained() || memory.users.unfenced && !may_fence {
                return true;
            }
            any |= memory.free_idle_blocks(streams, free_list);
            self.implicit.retain(|_, &mut other| other != id || !memory.blocks.is_empty());
            !memory.blocks.is_empty() || !memory.uncaptured.is_empty()
        });
        any
    }

    /// Takes back the idle blocks of graph pool `id` that no capture has seen, and says whether there were any.
    pub fn shrink(&mut self, id: u32, streams: &mut StreamRegistry, free_list: &mut CentralFreeList) -> bool {
        !self.is_capturing() && !self.events.is_paused() && self.get(id).free_idle_blocks(streams, free_list)
    }

    /// Follows a capture, whose graph may use any block, also of a graph pool that it did not allocate in.
    pub fn pin_all(&mut self) {
        self.pools.values_mut().for_each(GraphMemory::pin);
    }

    /// Each block, with the id of its graph pool.
    pub fn blocks(&self) -> impl Iterator<Item = (u32, &Block)> {
        let pools = self.pools.iter();
        pools.flat_map(|(&id, memory)| memory.blocks.iter().chain(&memory.uncaptured).map(move |block| (id, block)))
    }
}
