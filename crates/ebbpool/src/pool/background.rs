//! Giving memory back unasked: the task that feeds the decay policy and acts on it.
//!
//! The fast path tells nobody of a free. So the task ticks for as long as there is anything that it might release.

use std::time::Duration;

use super::release::Goal;
use super::state::{PoolInner, State, StateGuard};
use super::{drain, offloaded, release};
use crate::base::{Result, Task, Worker, range};
use crate::central::transfer;
use crate::policy::Release;
use crate::policy::decay::Allowance;
use crate::resource::Wait;
use crate::tuning::{FRAGMENT_BYTES, LOW_MEMORY_DIVISOR};

impl Task for PoolInner {
    fn run(&self, now: Duration) -> Option<Duration> {
        let mut guard = self.lock();
        if guard.parts().decay.try_begin_tick(now) {
            // There is nobody to tell of a failure, and the next tick tries again.
            let _ = tick(&mut guard, now, false);
        }
        let (pending, holds_more) = release_at_once(&mut guard);
        guard.parts().decay.sleep(now, pending, holds_more)
    }
}

/// Follows a slow allocation or free: keeps to the soft limit, and wakes the task if it has something new to do.
pub(super) fn after_change(guard: &mut StateGuard<'_>) {
    let (pending, holds_more) = release_at_once(guard);
    if guard.parts().decay.should_wake(pending, holds_more) {
        guard.pool().worker().get().map(Worker::wake);
    }
}

/// Releases what is not kept once it is free: host pages, and memory above the soft limit. Says whether more of that waits
/// for a fence, and whether the pool has anything that the task might release.
fn release_at_once(guard: &mut StateGuard<'_>) -> (bool, bool) {
    let pending = offloaded::release_free(guard.parts()) | release::enforce_soft_limit(guard, FRAGMENT_BYTES);
    let backing = &guard.parts().backing;
    (pending, backing.held() > backing.floor() || backing.offloaded() > 0)
}

/// If another pool has `asked` for memory, the device counts as short, and an idle pool keeps nothing for its next peak.
pub(super) fn tick(guard: &mut StateGuard<'_>, now: Duration, asked: bool) -> Result<()> {
    let State { backing, graphs, streams, free_list, decay, demand, gc, .. } = guard.parts();
    let now = decay.begin_sample(now);
    // What the driver refused to take back is in no free range, so nothing below would find it.
    let _ = backing.retry_queued();
    // Until it is taken back, the memory of a graph that is gone counts as live.
    graphs.reap(streams, free_list, false);
    free_list.renew(|owner| {
        let mut arena = Some(streams.arenas().get(owner.slot())?.lock()).filter(|arena| arena.owner() == owner)?;
        arena.stable_stream().and_then(|stream| arena.fence_now(stream))
    });
    let (mut sample, is_idle) = decay.sample(streams, demand, backing);
    // Only while no stream would be held up is it worth looking at every fragment.
    let min = if is_idle { 0 } else { FRAGMENT_BYTES };
    if !is_idle {
        gc.recheck(streams);
    } else if *decay.releasable() != Some(0) {
        release::enforce_soft_limit(guard, min);
    }
    let (unused, state) = (sample.held - sample.live, guard.parts());
    if asked {
        sample.short = true;
    } else if state.config.release == Release::Auto && unused > 0 {
        let memory = state.backing.device_memory()?;
        sample.short = memory.free_bytes < state.config.headroom.max(memory.total_bytes / LOW_MEMORY_DIVISOR);
    }
    let allowance = state.decay.policy().observe(now, sample);
    let allowance = if asked && state.decay.has_been_idle() { Allowance::ALL } else { allowance };
    if state.decay.releasable().unwrap_or(unused) <= allowance.spare() {
        return Ok(());
    }
    drain::process(state);
    let State { streams, free_list, backing, decay, .. } = state;
    let releasable = range::total(&transfer::free_segments(streams, free_list, backing, min));
    *decay.releasable() = is_idle.then_some(releasable);
    let most = releasable.saturating_sub(allowance.spare()).min(backing.excess_over(backing.floor()));
    let mut goal = Goal { least: allowance.step(most), most, min, class: None, released: 0 };
    let outcome = release::release(guard, &mut goal, Wait::No);
    guard.parts().decay.policy().released(now, goal.released);
    outcome
}
