//! The books of one graph pool. Makes no call but to poll fences.
//!
//! A graph uses the same addresses at every launch, so its chunks stay live in the pool for as long as it may run. Inside
//! them, what a stream frees serves only that stream, as a capture orders nothing else.

use std::collections::BTreeMap;
use std::sync::Weak;

use rustc_hash::{FxHashMap, FxHashSet};

use crate::backend::{CaptureId, RawStream, thread_number};
use crate::block::Block;
use crate::order::{ClientId, Fence, Fences};
use crate::range::{Range, RangeSet};
use crate::stream::Stream;

use super::request::Request;

/// What a graph pool knows a stream by. A capturing stream cannot be asked for its id.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct Lane(ClientId, Name);

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Name {
    Legacy,
    OfThread(u64),
    Known(u64),
    Raw(usize),
}

impl Lane {
    pub fn of(stream: &Stream) -> Self {
        let name = match stream.as_raw() {
            0 | 1 => Name::Legacy,
            RawStream::PER_THREAD => Name::OfThread(thread_number()),
            value => stream.lifetime().map_or(Name::Raw(value), |_| Name::Known(stream.key)),
        };
        Self(stream.owner.client, name)
    }
}

/// What a free has to wait for.
#[derive(Clone, Default)]
pub(super) struct Users {
    /// Work outside graphs.
    pub fences: Fences,
    /// There is such work that no fence covers, as none could be recorded.
    pub unfenced: bool,
    /// The captures that the streams are in.
    pub captures: Vec<CaptureId>,
}

/// Freed with work on other streams than its own.
struct Parked {
    range: Range,
    stream: Lane,
    users: Users,
}

#[derive(Default)]
pub(super) struct GraphMemory {
    /// Counted by each handle and each graph.
    pub holder: Weak<()>,
    /// The captures whose graphs have a count.
    pub captures: FxHashSet<CaptureId>,
    /// One of those came with no announcement, so nobody tells of its end.
    pub unannounced: bool,
    /// Blocks of the pool: chunks, and blocks from before a capture that were freed in it.
    pub owned: Vec<Block>,
    /// The end of each live range, its stream, and the capture that allocated it.
    live: BTreeMap<u64, (u64, Lane, Option<CaptureId>)>,
    free: FxHashMap<Lane, RangeSet>,
    parked: Vec<Parked>,
    /// What all its memory must wait for once the graphs are gone.
    pub users: Users,
}

impl GraphMemory {
    pub fn new(holder: Weak<()>) -> Self {
        Self { holder, ..Self::default() }
    }

    /// Adds a chunk, of which `usable` bytes may be handed out on `stream`.
    pub fn add(&mut self, chunk: Block, usable: u64, stream: Lane) {
        self.free.entry(stream).or_default().insert(Range::new(chunk.address(), usable));
        self.owned.push(chunk);
    }

    pub fn take(&mut self, request: Request, stream: Lane, capture: Option<CaptureId>) -> Option<u64> {
        let is_over = |Parked { users, .. }: &mut Parked| {
            !users.unfenced
                && capture.is_none_or(|own| !users.captures.contains(&own))
                && users.fences.settle(Fence::poll)
        };
        for Parked { range, stream, .. } in self.parked.extract_if(.., is_over) {
            self.free.entry(stream).or_default().insert(range);
        }
        let free = self.free.get_mut(&stream)?;
        let range = free.at_least(request.padded()).next()?.place(request.len, request.align)?;
        free.remove(range, drop);
        self.live.insert(range.at, (range.end, stream, capture));
        Some(range.at)
    }

    /// What the freed ranges of `stream` wait for.
    pub fn parked_fences(&self, stream: Lane) -> Vec<Fence> {
        let own = self.parked.iter().filter(|parked| parked.stream == stream);
        own.flat_map(|parked| parked.users.fences.iter()).filter(|fence| !fence.known_passed()).cloned().collect()
    }

    /// Makes `range` live on `stream`, if all of it is free, whatever that waits for.
    pub fn take_at(&mut self, range: Range, stream: Lane) -> bool {
        let parked = self.parked.iter().filter_map(|parked| parked.range.overlap(range)).map(Range::len);
        if self.free.values().map(|free| free.bytes_in(range)).chain(parked).sum::<u64>() < range.len() {
            return false;
        }
        for cut in Vec::from_iter(self.parked.extract_if(.., |parked| parked.range.overlap(range).is_some())) {
            let sides = [Range { end: range.at, ..cut.range }, Range { at: range.end, ..cut.range }];
            let rest = sides.into_iter().filter(|side| side.at < side.end);
            self.parked.extend(rest.map(|range| Parked { range, stream: cut.stream, users: cut.users.clone() }));
        }
        self.free.values_mut().for_each(|free| free.remove(range, drop));
        self.live.insert(range.at, (range.end, stream, None));
        true
    }

    /// Whether the live range at `at` may have been used outside `captures`.
    pub fn predates(&self, at: u64, captures: &[CaptureId]) -> bool {
        captures.iter().any(|&capture| self.live[&at].2 != Some(capture))
    }

    /// Frees the live range at `at`. `streams` are those that used it, or `None` if any may have.
    pub fn put_back(&mut self, at: u64, streams: Option<&[Lane]>, users: Users) {
        let (end, stream, _) = self.live.remove(&at).expect("a block of a graph pool is live in it");
        self.wait_for(&users);
        if streams.is_some_and(|streams| streams.iter().all(|&other| other == stream)) {
            self.free.entry(stream).or_default().insert(Range { at, end });
        } else {
            self.parked.push(Parked { range: Range { at, end }, stream, users });
        }
    }

    /// Takes a block from before a capture, which was freed in it.
    pub fn keep(&mut self, block: Block, users: &Users) {
        self.wait_for(users);
        self.owned.push(block);
    }

    fn wait_for(&mut self, users: &Users) {
        self.users.fences.settle(Fence::known_passed);
        self.users.fences.extend(users.fences.iter().cloned());
        self.users.unfenced |= users.unfenced;
    }

    /// Gives up the pool's blocks that have nothing live in them. Only for when no handle or graph is left.
    pub fn shed(&mut self) -> Vec<Block> {
        self.free.clear();
        self.parked.clear();
        let is_idle = |block: &mut Block| {
            let last = self.live.range(..block.address() + block.size()).next_back();
            last.is_none_or(|(_, &(end, ..))| end <= block.address())
        };
        self.owned.extract_if(.., is_idle).collect()
    }
}
