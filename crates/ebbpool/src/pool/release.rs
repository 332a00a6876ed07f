//! Releasing the segments that are wholly free: for a trim, above the soft limit, or to make room for a longer chunk.
//!
//! A segment first goes to the central free list, behind fences on the streams that freed it. There any request may still
//! have it. Only once those have passed does it leave, and it goes to the driver with no lock held.

use std::time::Duration;

use super::state::{PoolInner, State, StateGuard};
use super::{drain, inspect, offloaded};
use crate::backing::{Backing, Vmm};
use crate::base::{Range, Result, range};
use crate::central::{Batch, RangeFilter, transfer};
use crate::policy::Class;
use crate::resource::{Trimmed, Wait};
use crate::stream::{Fence, OwnerId, Stream};
use crate::tuning::{FRAGMENT_BYTES, HUGE_HANDLE_BYTES, RELEASE_BATCH};

/// How much to release.
#[derive(Debug, Clone, Copy)]
pub(super) struct Goal {
    /// It is met at this many bytes,
    pub least: u64,
    /// and never goes past this many.
    pub most: u64,
    /// Shorter free ranges are not looked at. They are many, and streams are held up meanwhile.
    pub min: u64,
    /// If set, segments of the other class stay, and so does demand.
    pub class: Option<Class>,
    pub released: u64,
}

pub(super) fn trim(pool: &PoolInner, keep: u64, wait: Wait) -> Result<Trimmed> {
    pool.device().process().check()?;
    if wait == Wait::Yes {
        pool.collect_exports();
    }
    let mut guard = pool.lock();
    guard.parts().backing.retry_queued()?;
    if wait == Wait::Yes {
        drain::reap_graphs(guard.parts());
    }
    let mut goal =
        Goal { least: guard.parts().backing.excess_over(keep), most: u64::MAX, min: 0, class: None, released: 0 };
    let outcome = release(&mut guard, &mut goal, wait).and_then(|()| offloaded::trim(&mut guard, wait));
    if wait == Wait::Yes {
        guard.await_in_flight();
    }
    let backing = &mut guard.parts().backing;
    backing.lower_floor(backing.held());
    // Reserved addresses keep their page tables, which take device memory.
    (backing.held() == 0).then(|| backing.vmm().map(Vmm::unreserve));
    if wait == Wait::Yes && backing.held() + backing.offloaded() == 0 {
        backing.vmm().into_iter().for_each(|vmm| vmm.release_spares(true));
    }
    follow_soft_limit(guard.parts());
    outcome?;
    let own = inspect::trimmed(guard.parts(), goal.released);
    let upstream = guard.parts().backing.upstream().cloned();
    drop(guard);
    upstream.map_or(Ok(own), |upstream| Ok(own.over(upstream.trim(keep, wait)?)))
}

/// Tells the arenas whether the pool is over its soft limit, and returns the excess if so.
pub(super) fn follow_soft_limit(State { config, backing, streams, .. }: &mut State) -> Option<u64> {
    let soft_limit = config.soft_limit.max(backing.floor());
    streams.set_over_soft_limit(backing.held() > soft_limit);
    (backing.held() > soft_limit).then(|| backing.excess_over(soft_limit))
}

/// Releases what is free above the soft limit, and says whether more may be once a fence has passed.
pub(super) fn enforce_soft_limit(guard: &mut StateGuard<'_>, min: u64) -> bool {
    let Some(least) = follow_soft_limit(guard.parts()) else { return false };
    let backing = &guard.parts().backing;
    let mut goal = Goal { least, most: backing.excess_over(backing.floor()), min, class: None, released: 0 };
    // The operation that brought us here has succeeded. A trim will report the failure.
    let _ = release(guard, &mut goal, Wait::No);
    follow_soft_limit(guard.parts()).is_some() && guard.parts().free_list.pending_batches() > 0
}

/// Releases what needs no wait first, and then what has waited longest.
pub(super) fn release(guard: &mut StateGuard<'_>, goal: &mut Goal, wait: Wait) -> Result<()> {
    drain::process(guard.parts());
    if could_end_capture(guard.parts(), wait == Wait::No) {
        return Ok(());
    }
    release_ready(guard, goal)?;
    if goal.released >= goal.least {
        return Ok(());
    }
    let State { streams, free_list, backing, .. } = guard.parts();
    let (free, mut room) = (transfer::free_segments(streams, free_list, backing, goal.min), goal.most - goal.released);
    let mut segments = in_order(backing, free, goal);
    segments.retain(|segment| room.checked_sub(segment.len()).map(|left| room = left).is_some());
    transfer::flush_segments(streams, free_list, &segments, goal.min);
    free_list.poll();
    release_ready(guard, goal)?;
    if wait == Wait::No {
        return Ok(());
    }
    segments.sort_by_cached_key(|&segment| guard.parts().free_list.age_of(segment));
    for segment in segments {
        let free_list = &guard.parts().free_list;
        if goal.released < goal.least && free_list.age_of(segment) > 0 && free_list.has_all_of(segment) {
            let fences = free_list.each_fence_over(&[segment], OwnerId::NONE);
            guard.wait_for(&fences)?;
            release_ready(guard, goal)?;
        }
    }
    // Another thread's poll may have made some ready while the lock was let go.
    release_ready(guard, goal)
}

/// An upstream's free may wait for the whole device. A `cautious` caller allows for captures that were not announced.
fn could_end_capture(State { backing, graphs, .. }: &State, cautious: bool) -> bool {
    backing.upstream().is_some() && (graphs.is_capturing() || cautious && graphs.may_be_capturing())
}

/// The class with more to spare goes first, so that a little of the other is not lost for much of this one.
fn in_order(backing: &Backing, mut segments: Vec<Range>, goal: &Goal) -> Vec<Range> {
    segments.retain(|&segment| goal.class.is_none_or(|class| backing.class_of(segment) == class));
    let (small, large): (Vec<_>, Vec<_>) = segments.into_iter().partition(|&at| backing.class_of(at) == Class::Small);
    if range::total(&small) > range::total(&large) { [small, large] } else { [large, small] }.concat()
}

fn release_ready(guard: &mut StateGuard<'_>, goal: &mut Goal) -> Result<()> {
    let State { free_list, backing, .. } = guard.parts();
    let ready = backing.segments_in(free_list.ready().ranges(goal.min).take_while(|_| goal.released < goal.least));
    for segments in in_order(backing, ready, goal).chunks(RELEASE_BATCH) {
        let (mut batch, mut total, State { free_list, backing, .. }) =
            (segments.to_vec(), goal.released, guard.parts());
        // The lock may have been let go since the list was made.
        batch.retain(|&segment| {
            let is_ready = backing.segments_over(segment).next() == Some(segment)
                && free_list.ready().bytes_in(segment) == segment.len();
            let goes = is_ready && total < goal.least && total + segment.len() <= goal.most;
            total += if goes { segment.len() } else { 0 };
            goes
        });
        if !batch.is_empty() && !could_end_capture(guard.parts(), false) {
            // SAFETY: they are ready, so their fences have passed.
            let outcome = unsafe { release_segments(guard, &batch, None) };
            let State { demand, backing, .. } = guard.parts();
            if goal.class.is_none() {
                demand.lower_to(backing.held());
            }
            goal.released += outcome?;
        }
    }
    Ok(())
}

/// Releases about `bytes` of large handles, so that pages for small blocks can take their place. It gives their fences
/// `timeout` to pass. If it fails, the small blocks use those handles as they are.
pub(super) fn exchange(guard: &mut StateGuard<'_>, bytes: u64, timeout: Option<Duration>) {
    let backing = &guard.parts().backing;
    let most = backing.excess_over(backing.floor()).min(bytes + HUGE_HANDLE_BYTES);
    let mut goal = Goal { least: bytes, most, min: FRAGMENT_BYTES, class: Some(Class::Large), released: 0 };
    if release(guard, &mut goal, Wait::No).is_ok()
        && goal.released == 0
        && let Some(timeout) = timeout
    {
        let filter =
            RangeFilter { accepts: Fence::has_event, ..RangeFilter::new(OwnerId::NONE, Class::Large, 0).with_waits() };
        let fences = guard.parts().free_list.fences_within(filter);
        guard.wait_briefly(&fences, guard.pool().device().clock().now(), timeout);
        let _ = release_ready(guard, &mut goal);
    }
}

/// Releases at least `bytes` of free chunks, if there are that many, behind waits on `stream`. Where those cannot be
/// queued it only waits on the host, and is called again.
pub(super) fn make_room(guard: &mut StateGuard<'_>, bytes: u64, stream: &Stream, owner: OwnerId) -> Result<()> {
    let State { streams, free_list, backing, .. } = guard.parts();
    let (mut chunks, mut found) = (transfer::free_segments(streams, free_list, backing, 0), 0);
    chunks.sort_by_cached_key(|&chunk| free_list.age_of(chunk));
    chunks.retain(|chunk| (found < bytes).then(|| found += chunk.len()).is_some());
    transfer::flush_segments(streams, free_list, &chunks, 0);
    chunks.retain(|&chunk| free_list.has_all_of(chunk));
    free_list.poll();
    // An upstream knows nothing of clients, so their chunks go back idle.
    let (on, exempt) = if owner.is_client_arena() { (None, OwnerId::NONE) } else { (Some(stream), owner) };
    let fences = free_list.fences_over(&chunks, exempt);
    if !fences.can_be_queued_for(owner) {
        let fences = free_list.each_fence_over(&chunks, exempt);
        return guard.wait_for(&fences).map(drop);
    }
    fences.order_before(stream.driver_stream())?;
    // SAFETY: the stream is behind their fences. For a client there are none.
    unsafe { release_segments(guard, &chunks, on) }.map(drop)
}

/// Returns the bytes that went. Any segment that is refused goes back to the central free list.
///
/// # Safety
/// No block may be in use in them. Their work must be over, or for chunks be ordered before this point on `stream`.
pub(super) unsafe fn release_segments(
    guard: &mut StateGuard<'_>,
    segments: &[Range],
    stream: Option<&Stream>,
) -> Result<u64> {
    let (State { streams, free_list, retired, backing, .. }, mut broken) = (guard.parts(), Vec::new());
    let mut releasing = backing.begin_release(segments, &mut broken)?;
    let fences = free_list.fences_over(segments, OwnerId::NONE);
    free_list.remove(segments, drop);
    retired.invalidate(broken, streams, backing);
    // SAFETY: the caller's contract, and no request can reach them any more.
    let outcome = guard.in_flight(|| unsafe { releasing.run(stream) });
    let State { free_list, backing, .. } = guard.parts();
    let bytes = backing.commit_release(releasing, |class, kept| free_list.add(Batch::of(fences.clone(), class, kept)));
    outcome.map(|()| bytes)
}
