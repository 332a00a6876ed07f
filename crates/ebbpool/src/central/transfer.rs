//! Moving free ranges out of arenas. Each goes to the central free list behind the fences of its last users.

use super::free_list::{Batch, CentralFreeList};
use crate::arena::{Arena, StreamRegistry, class_of};
use crate::backing::Backing;
use crate::base::{Range, range};
use crate::policy::Class;
use crate::resource::Block;
use crate::stream::Fences;

/// Takes in the blocks that were freed on `slot`'s stream and could not go straight back to its heap.
///
/// Each waits for that stream, and also for the one that allocated it: the freeing stream need never have waited for the
/// block's previous user.
pub(crate) fn drain_delayed_frees(streams: &StreamRegistry, free_list: &mut CentralFreeList, slot: usize) {
    let mut arena = streams.arenas().lock(slot);
    if arena.delayed().is_empty() {
        return;
    }
    // Drained, not taken, so that the fast path keeps the vector.
    let mut delayed: Vec<_> = arena.delayed().drain(..).collect();
    let (freer, shared_fence) = (arena.owner(), (!arena.fences_every_free()).then(|| arena.fence()));
    drop(arena);
    if shared_fence.is_some() {
        delayed.sort_by_key(|freed| freed.block.owner);
    }
    for group in delayed.chunk_by(|a, b| shared_fence.is_some() && a.block.owner == b.block.owner) {
        let owner = group[0].block.owner;
        let mut arena = streams.arenas().lock(owner.slot());
        let fence = shared_fence.clone().unwrap_or_else(|| group[0].fence.clone());
        let is_covered = owner == freer && !owner.is_client_arena();
        let previous = if is_covered { None } else { arena.fence_of(owner, streams.events()) };
        let mut batch = Batch::new(fence.into_iter().chain(previous));
        group.iter().for_each(|freed| move_block(&mut arena, &freed.block, &mut batch));
        free_list.add(batch);
    }
}

/// Frees `block` behind `fences`, and behind its previous user.
pub(crate) fn free_fenced(
    streams: &mut StreamRegistry,
    free_list: &mut CentralFreeList,
    block: Block,
    mut fences: Fences,
) {
    let mut arena = streams.arenas().lock(block.owner.slot());
    if fences.iter().all(|fence| fence.owner() != block.owner) {
        fences.extend(arena.fence_of(block.owner, streams.events()));
    }
    let mut batch = Batch::new(fences.iter().cloned());
    move_block(&mut arena, &block, &mut batch);
    let counted = arena.issued(&block).then(|| arena.counters().freed(block.size));
    drop(arena);
    counted.unwrap_or_else(|| streams.count_retired_free(&block));
    free_list.add(batch);
}

/// Moves the ranges of `block`, which is live in `arena`, to `batch`.
pub(crate) fn move_block(arena: &mut Arena, block: &Block, batch: &mut Batch) {
    let (class, fences) = (class_of(block), batch.fences().clone());
    arena.heap().remove_live(block, &fences, |range| batch.insert(class, range));
}

/// Takes `arena`'s free ranges that have at least `min` bytes and are `wanted`. Says whether there were any.
pub(crate) fn flush(
    arena: &mut Arena,
    free_list: &mut CentralFreeList,
    classes: &[Class],
    min: u64,
    wanted: impl Fn(Range) -> bool,
) -> bool {
    let mut batch = None;
    for &class in classes {
        let free = arena.heap().tlsf(class).free_ranges(min);
        let listing: Vec<_> = free.filter(|free| wanted(free.range)).collect();
        if !listing.is_empty() {
            let batch = batch.get_or_insert_with(|| Batch::new(arena.fence()));
            arena.heap().tlsf(class).remove_free(&listing, |range| batch.insert(class, range));
        }
    }
    batch.map(|batch| free_list.add(batch)).is_some()
}

/// Takes whatever is free of `segments` from the arenas. A stream that has none of it gets no fence.
pub(crate) fn flush_segments(streams: &StreamRegistry, free_list: &mut CentralFreeList, segments: &[Range], min: u64) {
    let runs = range::merged(segments.iter().copied());
    for mut arena in streams.each().take_while(|_| !runs.is_empty()) {
        let parts = Class::ALL.map(|class| (class, arena.heap().tlsf(class).remove_free_within(&runs, min)));
        if parts.iter().any(|(_, ranges)| !ranges.is_empty()) {
            let mut batch = Batch::new(arena.fence());
            for (class, ranges) in parts {
                ranges.into_iter().for_each(|range| batch.insert(class, range));
            }
            free_list.add(batch);
        }
    }
}

/// The segments that are wholly free, going by the free ranges of at least `min` bytes. Streams are held up one at a time,
/// so it may be out of date at once.
pub(crate) fn free_segments(
    streams: &StreamRegistry,
    free_list: &CentralFreeList,
    backing: &Backing,
    min: u64,
) -> Vec<Range> {
    let mut free: Vec<_> = free_list.all_ranges(min).collect();
    streams.each().for_each(|mut arena| free.extend(arena.heap().free_ranges(min)));
    backing.segments_in(free)
}
