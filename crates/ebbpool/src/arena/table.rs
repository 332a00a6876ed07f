//! The arenas by slot, and the way in to the fast path. An entry never moves or goes, so finding one takes no lock.

use std::sync::OnceLock;

use super::arena::Arena;
use super::raw_streams::RawStreamTable;
use crate::base::{BiasedGuard, BiasedLock, Process, Result};
use crate::driver::StreamId;
use crate::policy::Request;
use crate::resource::{Block, ResourceId};
use crate::stream::{Identity, Running, Stream};
use crate::tlsf::MIN_ALIGN;

pub(crate) type ArenaGuard<'a> = BiasedGuard<'a, Arena>;

/// Aligned so that no two streams write to the same pair of cache lines.
#[repr(align(128))]
struct Entry(BiasedLock<Arena>);

type Cell = OnceLock<Box<Entry>>;

const NEAR: usize = 128;

pub(crate) struct ArenaTable {
    process: Process,
    resource_id: ResourceId,
    near: [Cell; NEAR],
    /// Level `n` has the slots from `NEAR << n` up to twice that.
    far: [OnceLock<Box<[Cell]>>; 16],
    raw_streams: RawStreamTable,
}

impl ArenaTable {
    pub fn new(process: Process, resource_id: ResourceId) -> Self {
        let (near, far) = ([const { OnceLock::new() }; NEAR], [const { OnceLock::new() }; 16]);
        Self { process, resource_id, near, far, raw_streams: RawStreamTable::new() }
    }

    /// The fast allocation. Unless it may `WAIT`, it gives up where another thread has the arena.
    #[inline(always)]
    pub fn try_allocate<const WAIT: bool>(&self, size: u64, stream: &Stream) -> Option<Block> {
        let request = Request::new(size, MIN_ALIGN)?;
        self.enter::<WAIT>(stream.slot())?.try_allocate(stream.key(), request)
    }

    /// The fast free, on `stream` or else on the block's own. If this returns `true`, the caller must drop `block`.
    #[inline(always)]
    pub fn try_free<const WAIT: bool>(&self, block: &Block, stream: Option<&Stream>) -> bool {
        // A closure here would not be inlined.
        let Some(mut arena) = self.enter::<WAIT>(stream.map_or(block.owner.slot(), Stream::slot)) else { return false };
        arena.try_free(stream.map(Stream::key), block)
    }

    #[inline(always)]
    fn enter<const WAIT: bool>(&self, slot: usize) -> Option<ArenaGuard<'_>> {
        if !self.process.is_current() {
            return None;
        }
        let arena = self.get(slot)?;
        if WAIT { Some(arena.lock()) } else { arena.try_lock() }
    }

    #[inline(always)]
    pub fn get(&self, slot: usize) -> Option<&BiasedLock<Arena>> {
        let cell = if slot < NEAR { &self.near[slot] } else { self.far_cell(slot)? };
        cell.get().map(|entry| &entry.0)
    }

    #[inline(never)]
    fn far_cell(&self, slot: usize) -> Option<&Cell> {
        let level = (slot / NEAR).ilog2() as usize;
        Some(&self.far.get(level)?.get()?[slot - (NEAR << level)])
    }

    /// The stream's arena, if it has one.
    #[inline(always)]
    pub fn find(&self, on: Running<'_>) -> Option<ArenaGuard<'_>> {
        let slot = match on.identity {
            Identity::Registered(_) => on.stream.slot(),
            Identity::Raw(id) => self.raw_streams.slot_of(id)?,
        };
        Some(self.get(slot)?.lock()).filter(|arena| arena.serves(on.identity))
    }

    /// Locks an arena that exists.
    pub fn lock(&self, slot: usize) -> ArenaGuard<'_> {
        self.get(slot).expect("a slot in use has an arena").lock()
    }

    pub fn lock_or_make(&self, slot: usize) -> ArenaGuard<'_> {
        let cell = self.near.get(slot).unwrap_or_else(|| {
            let level = (slot / NEAR).ilog2() as usize;
            let cells = self.far[level].get_or_init(|| (0..NEAR << level).map(|_| OnceLock::new()).collect());
            &cells[slot - (NEAR << level)]
        });
        cell.get_or_init(|| Box::new(Entry(BiasedLock::new(Arena::new(self.resource_id))))).0.lock()
    }

    /// Locks each arena in turn, with a stream or without.
    pub fn each(&self) -> impl Iterator<Item = ArenaGuard<'_>> {
        let far = self.far.iter().filter_map(OnceLock::get).flatten();
        self.near.iter().chain(far).filter_map(OnceLock::get).map(|entry| entry.0.lock())
    }

    /// A slot for a new raw stream. If there are too many, it calls `unbind` for the slot of one that has been idle.
    pub fn slot_for_raw(&self, id: StreamId, unbind: impl FnMut(usize)) -> Result<usize> {
        let operations = |slot| self.lock(slot).counters().operations();
        self.raw_streams.insert(id, operations, unbind)
    }

    pub fn resource_id(&self) -> ResourceId {
        self.resource_id
    }
}
