//! An arena: the memory that one stream can use with no fence.
//!
//! Invariant: the last use of every free range in the heap is ordered before the stream's next work, and before the
//! timeline's next fence. An arena outlives its stream: the live blocks stay in its heap, and the next stream in the slot
//! is bound to it.

use std::sync::Arc;

use super::counters::Counters;
use super::gate::{FastPathGate, Frees};
use super::heap::{Heap, Placed};
use crate::base::{Result, thread_number};
use crate::driver::RawStream;
use crate::policy::{Class, Request, TokenBucket};
use crate::resource::{Block, ResourceId};
use crate::stream::{
    EventPool, Fence, FenceSource, Fencing, Identity, OwnerId, Registration, Reuse, Running, Stream, Timeline,
};
use crate::tuning::{REBALANCE_CHECKS, STEAL_BUDGET, STEAL_COST};

/// The stream that an arena now serves.
struct Binding {
    identity: Identity,
    /// The stream, if we may touch it outside the calls that pass it.
    stable_stream: Option<RawStream>,
    timeline: Timeline,
    /// Each free gets a fence of its own, so freed ranges must not merge in the heap.
    fences_every_free: bool,
    reuse: Reuse,
    steal_budget: TokenBucket,
    /// The thread that last took the slow path on it.
    thread: u64,
}

/// A block that was freed on this stream, and cannot go straight back to its heap.
pub(crate) struct DelayedFree {
    pub block: Block,
    /// Its own fence, if the stream records one at every free.
    pub fence: Option<Fence>,
}

/// The fields of the fast path come first, next to the lock.
#[repr(C)]
pub(crate) struct Arena {
    owner: OwnerId,
    resource_id: ResourceId,
    /// How many more times it checks for a chance to rebalance.
    rebalance_checks: u8,
    gate: FastPathGate,
    counters: Counters,
    heap: Heap,
    binding: Option<Binding>,
    delayed: Vec<DelayedFree>,
    /// The last fences of earlier streams, until they pass.
    previous_fences: Vec<Fence>,
    /// The number of allocations when the announced captures began, and at a client's first free since.
    allocations_at_pause: (u64, Option<u64>),
}

impl Arena {
    pub(super) fn new(resource_id: ResourceId) -> Self {
        Self {
            owner: OwnerId::NONE,
            resource_id,
            rebalance_checks: 0,
            gate: FastPathGate::closed(),
            counters: Counters::default(),
            heap: Heap::new(),
            binding: None,
            delayed: Vec::new(),
            previous_fences: Vec::new(),
            allocations_at_pause: (0, None),
        }
    }

    /// The fast allocation, for the stream with this `key`.
    #[inline(always)]
    pub(super) fn try_allocate(&mut self, key: u64, request: Request) -> Option<Block> {
        if !self.gate.admits_allocation(key, self.live_after(request)) {
            return None;
        }
        let request = self.heap.classify(request);
        let placed = self.heap.take_quickly(request)?;
        Some(self.issue(placed, request))
    }

    /// The fast free, on the stream with this `key`, or with none on the block's own. Says whether `block` is now freed.
    #[inline(always)]
    pub(super) fn try_free(&mut self, key: Option<u64>, block: &Block) -> bool {
        if self.gate.admits_free(key) && self.issued(block) {
            self.free_to_heap(block);
        } else if key.is_none() && self.gate.admits_delayed_free() && self.issued(block) {
            self.delay_free(block.by_fields(), None);
        } else {
            return false;
        }
        true
    }

    /// Frees a block that `issued` accepts, and that no other stream uses.
    #[inline(always)]
    pub fn free_to_heap(&mut self, block: &Block) {
        self.counters.freed(block.size);
        self.heap.free(block);
        // Work that starts from nothing then lands where it did the last time, and so needs no more memory.
        if self.counters.live == 0 {
            self.heap.restart();
            self.schedule_rebalance_check();
        }
    }

    /// Frees any of the pool's blocks, after `mark`.
    #[inline(always)]
    pub fn free(&mut self, block: Block) {
        let fence = if self.fences_every_free() { self.fence() } else { None };
        if fence.is_none() && self.issued(&block) { self.free_to_heap(&block) } else { self.delay_free(block, fence) }
    }

    #[inline(always)]
    fn delay_free(&mut self, block: Block, fence: Option<Fence>) {
        self.counters.freed(block.size);
        self.delayed.push(DelayedFree { block, fence });
    }

    pub fn delayed(&mut self) -> &mut Vec<DelayedFree> {
        &mut self.delayed
    }

    #[inline(always)]
    pub fn issue(&mut self, placed: Placed, request: Request) -> Block {
        self.counters.allocated(request.size);
        self.block(placed, request)
    }

    /// As `issue`, for a block that takes the place of another, and so is not counted.
    #[inline(always)]
    pub fn block(&mut self, (index, address): Placed, request: Request) -> Block {
        let index = self.heap.count_block(index, request);
        let tagged_address = address | Block::align_bits(request.align);
        Block { tagged_address, size: request.size, owner: self.owner, index, resource_id: self.resource_id }
    }

    /// Whether this arena's present stream allocated `block`.
    #[inline(always)]
    pub fn issued(&self, block: &Block) -> bool {
        block.owner == self.owner && block.resource_id == self.resource_id
    }

    #[inline(always)]
    fn live_after(&self, request: Request) -> i64 {
        self.counters.live.wrapping_add(request.size as i64)
    }

    pub fn is_over_threshold(&self, request: Request) -> bool {
        self.live_after(request) > self.gate.threshold()
    }

    pub fn is_over_quota(&self, request: Request) -> bool {
        self.live_after(request) > self.gate.quota()
    }

    /// What its live bytes would be with `bytes` more.
    pub fn live_plus(&self, bytes: u64) -> i64 {
        self.counters.live.saturating_add_unsigned(bytes)
    }

    pub fn owner(&self) -> OwnerId {
        self.owner
    }

    pub fn gate(&mut self) -> &mut FastPathGate {
        &mut self.gate
    }

    pub fn counters(&mut self) -> &mut Counters {
        &mut self.counters
    }

    pub fn heap(&mut self) -> &mut Heap {
        &mut self.heap
    }

    pub fn bind(&mut self, owner: OwnerId, Running { stream, identity }: Running<'_>, events: &Arc<EventPool>) {
        let (caller, device) = (stream.caller(), stream.device());
        let fencing = stream.registration().map(Registration::fencing);
        let source = match caller.reuse {
            Reuse::AfterDevice => FenceSource::Idle,
            _ if caller.is_client() => FenceSource::AllStreams,
            _ if fencing == Some(Fencing::Lazy) => FenceSource::Stream(stream.driver_stream()),
            _ => FenceSource::Marks,
        };
        self.owner = owner;
        self.binding = Some(Binding {
            identity,
            stable_stream: stream.is_stable().then(|| stream.driver_stream()),
            timeline: Timeline::new(owner, source, events.clone()),
            fences_every_free: fencing == Some(Fencing::EveryFree),
            reuse: caller.reuse,
            steal_budget: TokenBucket::default(),
            thread: thread_number(),
        });
        // Where a global fence cannot be recorded at just any time, the free itself has to see to it.
        let frees = match caller.reuse {
            Reuse::OnStream => Frees::Direct,
            _ if device.captures().are_watched() && device.driver().can_record_device() => Frees::Delayed,
            _ => Frees::Slow,
        };
        self.gate.set_stream(if matches!(source, FenceSource::Marks) { Stream::NO_KEY } else { stream.key() }, frees);
        self.pause(events.is_paused());
    }

    /// Records the stream's last fence, and returns its counters.
    pub fn unbind(&mut self) -> Counters {
        self.previous_fences.retain(|fence| !fence.poll());
        if let Some(fence) = self.fence() {
            self.heap.aliases().wait_for(&fence);
            // A client's block gets a new fence at its free.
            self.previous_fences.extend((!fence.owner().is_client_arena()).then_some(fence));
        }
        self.gate.set_stream(Stream::NO_KEY, Frees::Slow);
        (self.owner, self.binding, self.rebalance_checks) = (OwnerId::NONE, None, 0);
        std::mem::take(&mut self.counters)
    }

    pub(super) fn serves(&self, identity: Identity) -> bool {
        self.binding.as_ref().is_some_and(|binding| binding.identity == identity)
    }

    pub fn fences_every_free(&self) -> bool {
        self.binding.as_ref().is_some_and(|binding| binding.fences_every_free)
    }

    /// Its stream, if that may be touched at any time.
    pub fn stable_stream(&self) -> Option<RawStream> {
        self.binding.as_ref()?.stable_stream
    }

    /// Makes the next fence cover all that is now queued on `stream`, which is this arena's.
    pub fn mark(&mut self, stream: RawStream) -> Result<()> {
        self.binding.as_mut().map_or(Ok(()), |binding| binding.timeline.mark(stream))
    }

    /// A fence behind every free on this stream so far.
    pub fn fence(&mut self) -> Option<Fence> {
        self.binding.as_mut()?.timeline.fence()
    }

    /// A fence behind all that is now queued on `stream`, which is this arena's.
    pub fn fence_now(&mut self, stream: RawStream) -> Option<Fence> {
        Some(self.binding.as_mut()?.timeline.fence_now(stream))
    }

    /// A fence behind whatever used the memory before `owner` was given it, and for a client behind any use since.
    pub fn fence_of(&mut self, owner: OwnerId, events: &Arc<EventPool>) -> Option<Fence> {
        if owner == self.owner && self.binding.as_ref().is_some_and(|binding| binding.reuse == Reuse::OnStream) {
            self.fence()
        } else if owner.is_client_arena() {
            Some(Fence::global_for(owner.client(), events))
        } else {
            self.previous_fences.iter().find(|fence| fence.owner() == owner).cloned()
        }
    }

    /// Turns the fast path off for announced captures, or on again.
    pub fn pause(&mut self, paused: bool) {
        if !self.gate.set_paused(paused) {
            self.allocations_at_pause = (self.counters.allocations, None);
        }
    }

    /// Whether its stream has allocated outside the announced captures since they began.
    pub fn runs_beside_capture(&self) -> bool {
        self.counters.allocations != self.allocations_at_pause.0
    }

    /// Notes a free during a capture, and says whether the stream has allocated outside that since an earlier one. A
    /// client's own allocator would have reused the memory then, so no graph can count on what this stream frees.
    pub fn reuses_beside_capture(&mut self) -> bool {
        *self.allocations_at_pause.1.get_or_insert(self.counters.allocations) != self.counters.allocations
    }

    /// The thread that last took the slow path on it.
    pub fn thread(&mut self) -> Option<&mut u64> {
        Some(&mut self.binding.as_mut()?.thread)
    }

    pub fn try_spend_steal_budget(&mut self) -> bool {
        let now = self.counters.allocations;
        let budget = self.binding.as_mut().map(|binding| &mut binding.steal_budget);
        budget
            .filter(|budget| budget.can_spend(now, STEAL_COST, STEAL_BUDGET))
            .map(|budget| budget.spend(now, STEAL_COST))
            .is_some()
    }

    /// Notes that it has stolen or been stolen from, which is when a rebalance may help.
    pub fn note_steal(&mut self) {
        self.rebalance_checks = REBALANCE_CHECKS;
        self.schedule_rebalance_check();
    }

    /// Whether a check is due, which is then counted. One is due only while nothing is live here.
    pub fn take_rebalance_check(&mut self) -> bool {
        let due = self.rebalance_checks > 0 && self.counters.live == 0;
        self.rebalance_checks -= u8::from(due);
        due
    }

    #[inline(always)]
    fn schedule_rebalance_check(&mut self) {
        if self.rebalance_checks > 0 && self.counters.live == 0 {
            self.gate.set_threshold(i64::MIN);
        }
    }

    /// Follows a rebalance: later blocks land as they would in a new arena.
    pub fn reset_placement(&mut self) {
        self.rebalance_checks = 0;
        Class::ALL.into_iter().for_each(|class| self.heap.tlsf(class).set_frontier(0));
    }

    pub fn bookkeeping_bytes(&self) -> usize {
        size_of::<Self>() + self.heap.bookkeeping_bytes() + self.delayed.capacity() * size_of::<DelayedFree>()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_steal_earns_a_few_rebalance_checks_and_only_an_empty_arena_spends_them() {
        let mut arena = Arena::new(ResourceId::ANYONE);
        assert!(!arena.take_rebalance_check());
        arena.counters.allocated(1);
        arena.note_steal();
        assert!(!arena.take_rebalance_check() && arena.gate.threshold() == i64::MAX);
        arena.counters.freed(1);
        arena.schedule_rebalance_check();
        assert_eq!((arena.gate.threshold(), (0..99).filter(|_| arena.take_rebalance_check()).count()), (i64::MIN, 16));
    }
}
