//! What an allocation checks when it would pass its arena's threshold, or has no arena yet.

use super::state::{PoolInner, State, StateGuard};
use super::{drain, quota};
use crate::gc::{Collecting, Collection, hooks};
use crate::stream::Running;

/// Renews the arena's quota, rebalances or collects if either is due, and sets the next threshold.
#[cold]
pub(super) fn check(pool: &PoolInner, size: u64, on: Running<'_>) {
    // The threshold stays low, so that each of a hook's allocations is counted.
    if hooks::is_running() || pool.device().captures().is_announced() {
        return;
    }
    let (mut guard, arena) = (pool.lock(), || pool.arenas().find(on));
    if let Some(owner) = arena().map(|arena| arena.owner()) {
        quota::reserve(guard.parts(), owner, size);
    }
    if arena().is_some_and(|mut arena| arena.take_rebalance_check()) {
        rebalance_if_empty(guard.parts());
    }
    // Twice what the arena would have live, so that a stream that keeps growing comes here less and less.
    let doubled = 2 * size + arena().map_or(0, |mut arena| arena.counters().live.max(0) as u64);
    let gc = &mut guard.parts().gc;
    let room = match gc.is_enabled() {
        true if gc.try_draw(doubled) => Some(doubled),
        true => Some(size + collect_if_due(&mut guard, size)),
        false => None,
    };
    if let Some(mut arena) = arena() {
        let threshold = room.map_or(i64::MAX, |room| arena.live_plus(room));
        arena.gate().set_threshold(threshold);
    }
}

/// When nothing is live, every stream gives up all its memory.
///
/// Which arena has which range decides where later blocks land. Without this, work that repeats on streams that steal
/// would land somewhere new each time, and keep needing new aliases.
fn rebalance_if_empty(state: &mut State) {
    let State { streams, demand, backing, .. } = state;
    // Cheap check first: most calls stop here. The census locks all arenas at once, and counts streams that are gone too.
    let is_empty = streams.each().all(|mut arena| arena.counters().live == 0);
    if is_empty && demand.census(streams, backing) == 0 && demand.try_begin_rebalance(streams.slots().len()) {
        drain::flush_all(state);
        state.streams.each().for_each(|mut arena| arena.reset_placement());
    }
}

/// Returns how many bytes each stream may allocate, beyond these `size`, before the next check.
fn collect_if_due(guard: &mut StateGuard<'_>, size: u64) -> u64 {
    let pool = guard.pool();
    let is_due = |state: &mut State| state.gc.is_due(pool.device().clock().now());
    let measure = |State { demand, streams, backing, config, .. }: &mut State| {
        let live = demand.census_on_device(streams, backing) + size;
        let capacity = backing.capacity(config.limit);
        (live, ((capacity as f64 * config.pressure) as u64).saturating_sub(live), capacity)
    };
    let (mut live, mut room, mut capacity) = measure(guard.parts());
    if room == 0 && is_due(guard.parts()) {
        guard.unlocked(|| {
            // Another thread may have collected since we asked.
            let collecting = pool.hooks().begin(Collection::Early).filter(|_| is_due(pool.lock().parts()));
            collecting.map(|collecting| collect(pool, &collecting, Collection::Early))
        });
        (live, room, capacity) = measure(guard.parts());
    }
    let State { gc, streams, .. } = guard.parts();
    gc.share_out(streams, live, room, capacity)
}

/// Runs the collectors, and notes what that cost and freed.
pub(super) fn collect(pool: &PoolInner, collecting: &Collecting<'_>, collection: Collection) {
    let (clock, mut guard) = (pool.device().clock(), pool.lock());
    let State { gc, streams, demand, backing, .. } = guard.parts();
    gc.reset_thresholds(streams);
    let before = demand.census(streams, backing);
    let (start, (), end) = guard.unlocked(|| (clock.now(), collecting.run(collection), clock.now()));
    let State { gc, streams, demand, backing, config, .. } = guard.parts();
    let freed = before.saturating_sub(demand.census(streams, backing));
    gc.collected(collection, end, end - start, freed, backing.capacity(config.limit));
    gc.recheck(streams);
}
