//! Which other streams a request takes free memory from.

use super::free_list::{CentralFreeList, RangeFilter};
use crate::arena::{ArenaGuard, StreamRegistry};
use crate::backing::Backing;
use crate::base::{Range, range, thread_number};
use crate::policy::{Class, Request};
use crate::stream::OwnerId;
use crate::tuning::{FEW_STREAMS, FRAGMENT_BYTES, IDLE_CENSUSES_PER_STREAM, MIN_STEAL_BYTES};

/// The slots of the other streams, without those that another thread is busy with if the request is modest. Threads that
/// stole from each other would never get back on the fast path.
pub(crate) fn candidates(streams: &StreamRegistry, thief: OwnerId, request: Request) -> Vec<usize> {
    let (thread, idle_after) = (thread_number(), IDLE_CENSUSES_PER_STREAM * streams.slots().len() as u64);
    let slot_if_stealable = |mut arena: ArenaGuard<'_>| {
        if arena.owner() == thief {
            *arena.thread()? = thread;
            return None;
        }
        let is_idle = *arena.thread()? == thread || arena.counters().idle_censuses > idle_after;
        (is_idle || request.len >= MIN_STEAL_BYTES).then(|| arena.owner().slot())
    };
    streams.each().filter_map(slot_if_stealable).collect()
}

/// The slots that are worth stealing from before the pool grows, and the addresses to take.
///
/// For a large block, that is the lowest run of free ranges that holds it, whoever has them, or else the one that growth
/// would extend. Lowest first keeps long-lived blocks out of the longest ranges.
pub(crate) fn victims(
    streams: &StreamRegistry,
    free_list: &CentralFreeList,
    backing: &Backing,
    filter: RangeFilter,
    request: Request,
) -> (Vec<usize>, Range) {
    let (class, own, mut others) = (request.class, filter.owner.slot(), candidates(streams, filter.owner, request));
    if others.len() > FEW_STREAMS {
        return (others, Range::ALL);
    }
    if class == Class::Small || others.is_empty() {
        others.retain(|&slot| idle_bytes(streams, slot, class) >= MIN_STEAL_BYTES);
        return (others, Range::ALL);
    }
    let mut owned = Vec::new();
    for &slot in others.iter().chain([&own]) {
        owned.extend(
            streams.arenas().lock(slot).heap().tlsf(class).free_ranges(filter.min).map(|free| (slot, free.range)),
        );
    }
    let runs = range::merged(owned.iter().map(|&(_, range)| range).chain(free_list.ranges(filter)));
    let fits = runs.iter().find(|run| run.len() >= request.padded());
    let extensible = || runs.iter().find(|run| backing.room_at(class, run.end) > 0);
    let span = fits.or_else(extensible).copied().unwrap_or(Range::new(0, 0));
    owned.retain(|&(slot, range)| slot != own && range.overlap(span).is_some());
    owned.dedup_by_key(|&mut (slot, _)| slot);
    (owned.into_iter().map(|(slot, _)| slot).collect(), span)
}

/// The free bytes of `class` in an arena, fragments aside.
pub(crate) fn idle_bytes(streams: &StreamRegistry, slot: usize, class: Class) -> u64 {
    streams.arenas().lock(slot).heap().tlsf(class).free_ranges(FRAGMENT_BYTES).map(|free| free.range.len()).sum()
}
