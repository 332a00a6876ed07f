//! An arena: the memory that one stream can use with no fence, and that stream's share of the figures.
//!
//! Invariant: the last use of every free range in the heap is ordered before the stream's next work, and
//! before the timeline's next fence. An arena outlives its stream: the blocks still live stay in its heap, and
//! the next stream in the slot moves in beside them.

use std::sync::Arc;

use crate::backend::{RawStream, StreamId};
use crate::block::{Block, Issuer};
use crate::error::Result;
use crate::order::{Events, Fence, Tenant, Timeline};
use crate::stream::{Reuse, Stream};

use super::heap::{Heap, Placed};
use super::ration::Takings;
use super::request::{Class, Request};
use super::stats::Tally;

/// What tells one stream from every other.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Identity {
    Known(u64),
    Raw(StreamId),
}

/// The stream that an arena now serves.
pub(super) struct Tenancy {
    pub identity: Identity,
    /// The stream, if we may touch it outside the calls that pass it.
    pub stream: Option<RawStream>,
    pub timeline: Timeline,
    /// Each free gets a fence of its own, so freed ranges must not merge in the heap.
    pub fences_every_free: bool,
    pub reuse: Reuse,
    /// Whether a hand-over can be recorded at any later time, and so need not be at the free.
    pub is_watched: bool,
    pub takings: Takings,
    /// The thread that last missed on it.
    pub thread: u64,
}

/// A block freed on this stream that cannot go straight back to its heap.
pub(super) struct Deferred {
    pub block: Block,
    /// Its own fence, if the stream records one at every free.
    pub fence: Option<Fence>,
}

/// The fields of the warm path come first, next to the lock.
#[repr(C)]
pub(super) struct Arena {
    /// The key of the stream, if its frees need no driver call. One comparison admits it to the warm path.
    warm_key: u64,
    /// The same for frees, unless the pool is shedding.
    pub warm_free_key: u64,
    pub tenant: Tenant,
    pub issuer: Issuer,
    /// A request that would take the tally's live bytes past this must look at the whole pool first.
    pub pressure_mark: i64,
    pub tally: Tally,
    pub heap: Heap,
    /// The pool is above its soft limit, so a free may have to release memory.
    pub sheds: bool,
    /// A client's free only has to be listed in `deferred`.
    pub defers_warm: bool,
    /// The most that the tally's live bytes may be under its client's limit. The pressure mark is never above it.
    quota: i64,
    /// What the warm keys are, when nothing is in the way.
    pub key: u64,
    /// A capture is announced, so every call must ask whether its stream is in it.
    paused: bool,
    /// The tally's allocations when that began, and at a client's first free since.
    allocations_at_pause: u64,
    allocations_at_free: Option<u64>,
    /// How many more times it makes the pool look whether it can start afresh.
    pub looks_left: u8,
    pub tenancy: Option<Tenancy>,
    pub deferred: Vec<Deferred>,
    /// The last fences of earlier tenants, until they pass.
    pub former: Vec<Fence>,
}

impl Arena {
    pub fn new(issuer: Issuer) -> Self {
        Self {
            warm_key: Stream::NO_KEY,
            warm_free_key: Stream::NO_KEY,
            tenant: Tenant::NONE,
            issuer,
            pressure_mark: i64::MAX,
            tally: Tally::default(),
            heap: Heap::new(),
            sheds: false,
            defers_warm: false,
            quota: i64::MAX,
            key: Stream::NO_KEY,
            paused: false,
            allocations_at_pause: 0,
            allocations_at_free: None,
            looks_left: 0,
            tenancy: None,
            deferred: Vec::new(),
            former: Vec::new(),
        }
    }

    pub fn set_keys(&mut self, key: u64, sheds: bool) {
        (self.key, self.sheds) = (key, sheds);
        self.pause(self.paused);
    }

    pub fn pause(&mut self, paused: bool) {
        if !(paused && self.paused) {
            (self.allocations_at_pause, self.allocations_at_free) = (self.tally.allocations, None);
        }
        self.paused = paused;
        self.warm_key = if paused { Stream::NO_KEY } else { self.key };
        let free_key = if self.sheds { Stream::NO_KEY } else { self.warm_key };
        let deferring = self.tenancy.as_ref().filter(|tenancy| tenancy.reuse == Reuse::AfterDevice);
        self.warm_free_key = if deferring.is_some() { Stream::NO_KEY } else { free_key };
        self.defers_warm = free_key != Stream::NO_KEY && deferring.is_some_and(|tenancy| tenancy.is_watched);
    }

    pub fn set_quota(&mut self, quota: i64) {
        self.quota = quota;
        self.set_pressure_mark(self.pressure_mark);
    }

    pub fn set_pressure_mark(&mut self, mark: i64) {
        self.pressure_mark = mark.min(self.quota);
    }

    pub fn exceeds_quota(&self, size: u64) -> bool {
        self.tally.live.wrapping_add(size as i64) > self.quota
    }

    #[inline(always)]
    pub fn is_pressed(&self, request: Request) -> bool {
        self.tally.live.wrapping_add(request.size as i64) > self.pressure_mark
    }

    /// The warm allocation, for the stream with this `key`.
    #[inline(always)]
    pub fn take_warm(&mut self, key: u64, request: Request) -> Option<Block> {
        if self.warm_key != key || self.is_pressed(request) {
            return None;
        }
        let placed = self.heap.take_quickly(request)?;
        Some(self.issue(placed, request))
    }

    /// Whether the stream with this `key` may `put_back` `block` with nothing else to do.
    #[inline(always)]
    pub fn frees_warm(&self, key: u64, block: &Block) -> bool {
        self.warm_free_key == key && self.issued(block)
    }

    pub fn take(&mut self, request: Request) -> Option<Block> {
        let placed = self.heap.take(request)?;
        Some(self.issue(placed, request))
    }

    #[inline(always)]
    pub fn issue(&mut self, placed: Placed, request: Request) -> Block {
        self.tally.allocated(request.size);
        self.block(placed, request)
    }

    /// As `issue`, for a block that takes the place of another, and so is not counted.
    #[inline(always)]
    pub fn block(&self, (ticket, address): Placed, request: Request) -> Block {
        let place = address | Block::align_bits(request.align);
        Block { place, size: request.size, tenant: self.tenant, ticket, issuer: self.issuer }
    }

    /// Whether this arena's present stream allocated `block`.
    #[inline(always)]
    pub fn issued(&self, block: &Block) -> bool {
        block.tenant == self.tenant && block.issuer == self.issuer
    }

    /// Frees a block that `issued` accepts.
    #[inline(always)]
    pub fn put_back(&mut self, block: Block) {
        self.tally.freed(block.size);
        self.heap.free(block.ticket, block.size);
        // Work that starts from nothing then lands where it did the last time, and so needs no more.
        if self.tally.live == 0 {
            self.heap.sweep();
            self.leave_warm_path_if_due();
        }
    }

    /// Whether freeing `block` on this stream could leave a whole page or chunk free.
    pub fn may_empty(&mut self, block: &Block, page: u64) -> bool {
        self.fences_every_free()
            || !self.issued(block)
            || self.heap.may_empty(block.ticket, Class::of(block.size), page)
    }

    /// Frees any of the pool's blocks, after `mark`.
    #[inline(always)]
    pub fn accept(&mut self, block: Block) {
        let fence = if self.fences_every_free() { self.fence() } else { None };
        if fence.is_none() && self.issued(&block) {
            return self.put_back(block);
        }
        self.tally.freed(block.size);
        self.deferred.push(Deferred { block, fence });
    }

    pub fn serves(&self, identity: Identity) -> bool {
        self.tenancy.as_ref().is_some_and(|tenancy| tenancy.identity == identity)
    }

    pub fn fences_every_free(&self) -> bool {
        self.tenancy.as_ref().is_some_and(|tenancy| tenancy.fences_every_free)
    }

    /// The stream that allocated `block`, if it is still here and may be touched at any time.
    pub fn lasting_stream_of(&self, block: &Block) -> Option<RawStream> {
        self.tenancy.as_ref().filter(|_| self.issued(block))?.stream
    }

    /// Whether the stream that allocated `block` has allocated outside the announced captures since they began.
    pub fn runs_beside_capture(&self, block: &Block) -> bool {
        self.issued(block) && self.tally.allocations != self.allocations_at_pause
    }

    /// Notes the free of `block` during a capture, and says whether its stream has allocated outside that since an earlier
    /// one. A client's own allocator would have reused the memory then, so no graph can count on what this stream frees.
    pub fn reuses_beside_capture(&mut self, block: &Block) -> bool {
        self.issued(block) && *self.allocations_at_free.get_or_insert(self.tally.allocations) != self.tally.allocations
    }

    /// Makes the next fence cover all that is now queued on `stream`, which is the tenant.
    pub fn mark(&mut self, stream: RawStream) -> Result<()> {
        self.tenancy.as_mut().map_or(Ok(()), |tenancy| tenancy.timeline.mark(stream))
    }

    /// A fence behind every free on this stream so far.
    pub fn fence(&mut self) -> Option<Fence> {
        self.tenancy.as_mut()?.timeline.fence()
    }

    /// A fence behind all that `tenant` has queued, if that is this arena's stream and may be touched at any time.
    pub fn fence_now(&mut self, tenant: Tenant) -> Option<Fence> {
        let tenancy = self.tenancy.as_mut().filter(|_| tenant == self.tenant)?;
        Some(tenancy.timeline.fence_now(tenancy.stream?))
    }

    /// A fence behind whatever used the memory before `tenant` was given it, and for a client behind any use since.
    pub fn fence_of(&mut self, tenant: Tenant, events: &Arc<Events>) -> Option<Fence> {
        let keeps_its_own = self.tenancy.as_ref().is_some_and(|tenancy| tenancy.reuse == Reuse::OnStream);
        match tenant == self.tenant {
            true if keeps_its_own => self.fence(),
            _ if tenant.hands_over() => Some(Fence::handover(Tenant::DEVICE.of(tenant.client()), events)),
            _ => self.former.iter().find(|fence| fence.tenant() == tenant).cloned(),
        }
    }

    pub fn bookkeeping_bytes(&self) -> usize {
        size_of::<Self>() + self.heap.bookkeeping_bytes() + self.deferred.capacity() * size_of::<Deferred>()
    }
}
