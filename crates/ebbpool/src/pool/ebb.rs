//! Giving memory back unasked: the task that feeds the release policy and acts on it, and the soft limit.
//!
//! The warm path tells nobody of a free. So the task ticks for as long as there is anything that it might release.

use std::sync::{Arc, Weak};
use std::time::Duration;

use crate::clock::{Alarm, Task};
use crate::error::Result;
use crate::range;
use crate::release::{Release, ReleasePolicy, Sample, TICK};
use crate::resource::Wait;

use super::Shared;
use super::request::SMALL;
use super::trim::Quota;
use super::turn::Turn;

/// Above the soft limit, memory that waits for a fence is looked at this often, and after `POLLS` times at each tick.
const POLL: Duration = Duration::from_millis(10);
const POLLS: u32 = 100;

/// The device is short when less than one part in this many is free.
const SHORT: u64 = 20;

#[derive(Default)]
pub(super) struct Ebb {
    policy: ReleasePolicy,
    /// Whether frees release memory.
    pub shedding: bool,
    ticking: bool,
    next_tick: Duration,
    polls_left: u32,
    /// Since the last sample.
    peak_live: u64,
    grown: u64,
    /// At the last sample.
    allocations: u64,
    frees: u64,
    /// The wholly free bytes, if they have been counted in full and nothing has happened since.
    whole: Option<u64>,
}

impl Ebb {
    pub fn saw_live(&mut self, bytes: u64) {
        self.peak_live = self.peak_live.max(bytes);
    }

    /// Notes that memory has come free without a free.
    pub fn moved(&mut self) {
        self.whole = None;
    }

    pub fn grew(&mut self, bytes: u64) {
        (self.grown, self.whole) = (self.grown + bytes, None);
    }
}

impl Shared {
    pub(super) fn start_releasing(self: &Arc<Self>) -> Result<()> {
        let alarm = self.meter.device.clock().start(Arc::downgrade(self) as Weak<dyn Task>)?;
        self.alarm.get_or_init(|| alarm);
        Ok(())
    }
}

impl Task for Shared {
    fn run(&self, now: Duration) -> Option<Duration> {
        let mut turn = self.turn();
        if now >= turn.ebb.next_tick {
            turn.ebb.next_tick = now + TICK;
            // There is nobody to tell of a failure, and the next tick tries again.
            let _ = turn.tick(now);
        }
        let pending = turn.shed(SMALL);
        turn.ebb.polls_left = if pending { turn.ebb.polls_left.saturating_sub(1) } else { 0 };
        turn.ebb.ticking = turn.held() > turn.policy.initial;
        turn.ebb.ticking.then(|| if turn.ebb.polls_left > 0 { POLL } else { turn.ebb.next_tick - now })
    }
}

impl Turn<'_> {
    /// Follows a miss or a free: keeps to the soft limit, and wakes the task if it has something new to do.
    pub fn watch(&mut self) {
        let mut wake = self.shed(SMALL) && std::mem::replace(&mut self.ebb.polls_left, POLLS) == 0;
        wake |= self.held() > self.policy.initial && !std::mem::replace(&mut self.ebb.ticking, true);
        self.shared.alarm.get().filter(|_| wake).map(Alarm::ring);
    }

    fn soft_limit(&self) -> u64 {
        self.policy.soft_limit.max(self.policy.initial)
    }

    /// Sends frees off the warm path for just as long as the pool is above its soft limit.
    pub fn follow_soft_limit(&mut self) {
        let above = self.held() > self.soft_limit();
        if std::mem::replace(&mut self.ebb.shedding, above) != above {
            for mut arena in self.occupied.iter().map(|&slot| self.arenas().lock(slot)) {
                let key = arena.key;
                arena.set_keys(key, above);
            }
        }
    }

    /// Releases what is free above the soft limit, and says whether more may be once a fence has passed.
    fn shed(&mut self, min: u64) -> bool {
        self.follow_soft_limit();
        if self.ebb.shedding {
            let mut quota =
                Quota { most: self.above(self.policy.initial), ..self.quota_down_to(self.soft_limit(), min) };
            // The operation that brought us here has succeeded. A trim will report the failure.
            let _ = self.release(&mut quota, Wait::No);
            self.follow_soft_limit();
        }
        self.ebb.shedding && self.unowned.pending_batches() > 0
    }

    fn tick(&mut self, now: Duration) -> Result<()> {
        // What the driver refused to take back is in no free range, so nothing below would find it.
        let _ = self.pages.do_chores();
        // Until it is taken back, the memory of a graph that is gone counts as live.
        let arenas = self.arenas();
        self.reap_graphs(arenas);
        self.unowned.renew(|tenant| arenas.get(tenant.slot())?.lock().fence_now(tenant));
        let (mut sample, still) = self.sample();
        if !still {
            self.lower_marks();
        }
        let min = if still { 0 } else { SMALL };
        if still && self.ebb.whole != Some(0) {
            self.shed(min);
        }
        let unused = sample.held - sample.live;
        if self.policy.release == Release::Auto && unused > 0 {
            let memory = self.device_memory()?;
            sample.short = memory.free_bytes < self.policy.headroom.max(memory.total_bytes / SHORT);
        }
        let allowance = self.ebb.policy.observe(now, sample);
        if self.ebb.whole.unwrap_or(unused) <= allowance.spare {
            return Ok(());
        }
        self.settle(arenas);
        let whole = range::total(&self.free_units(arenas, min));
        self.ebb.whole = still.then_some(whole);
        let most = whole.saturating_sub(allowance.spare).min(self.above(self.policy.initial));
        let mut quota = Quota { least: allowance.step(most), most, min, released: 0 };
        let outcome = self.release(&mut quota, Wait::No);
        self.ebb.policy.released(now, quota.released);
        outcome
    }

    /// What has happened since the last sample, and whether that is nothing. It holds up one stream at a time.
    fn sample(&mut self) -> (Sample, bool) {
        let (mut sum, held) = (self.departed.sample(), self.held());
        self.occupied.iter().for_each(|&slot| sum.add(&self.arenas().lock(slot).tally.sample()));
        let ebb = &mut self.ebb;
        let [live, peak] = [sum.live, sum.peak].map(|bytes| (bytes.max(0) as u64).min(held));
        let active = std::mem::replace(&mut ebb.allocations, sum.allocations) != sum.allocations;
        let still = std::mem::replace(&mut ebb.frees, sum.frees) == sum.frees && !active;
        ebb.whole = ebb.whole.filter(|_| still);
        let peak_live = std::mem::take(&mut ebb.peak_live).min(held).max(peak);
        (Sample { live, peak_live, held, grown: std::mem::take(&mut ebb.grown), active, short: false }, still)
    }
}
