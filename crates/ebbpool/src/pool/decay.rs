//! What the background thread remembers from one run to the next.

use std::time::Duration;

use crate::arena::StreamRegistry;
use crate::backing::Backing;
use crate::central::Demand;
use crate::policy::decay::{DecayPolicy, Sample};
use crate::tuning::{IDLE_TIME, POLL, POLLS, TICK};

#[derive(Default)]
pub(super) struct Decay {
    policy: DecayPolicy,
    is_awake: bool,
    next_tick: Duration,
    polls_left: u32,
    /// At the last sample: the allocations, the frees, and the bytes ever grown.
    seen: [u64; 3],
    last_sample: Duration,
    /// The time of the last sample that found a new allocation.
    last_active: Duration,
    /// The bytes of the wholly free segments, if they have been counted in full and nothing has happened since.
    releasable: Option<u64>,
}

impl Decay {
    pub fn policy(&mut self) -> &mut DecayPolicy {
        &mut self.policy
    }

    pub fn releasable(&mut self) -> &mut Option<u64> {
        &mut self.releasable
    }

    pub fn try_begin_tick(&mut self, now: Duration) -> bool {
        (now >= self.next_tick).then(|| self.next_tick = now + TICK).is_some()
    }

    /// The time of the sample that is about to be taken. Two threads take them, and each read its clock before the lock.
    pub fn begin_sample(&mut self, now: Duration) -> Duration {
        self.last_sample = self.last_sample.max(now);
        self.last_sample
    }

    pub fn was_active_after(&self, time: Duration) -> bool {
        self.last_active > time
    }

    /// Whether the samples of the last `IDLE_TIME` have found no allocation.
    pub fn has_been_idle(&self) -> bool {
        self.last_sample - self.last_active >= IDLE_TIME
    }

    /// What has happened since the last sample, and whether that is no allocation and no free.
    pub fn sample(&mut self, streams: &mut StreamRegistry, demand: &mut Demand, backing: &Backing) -> (Sample, bool) {
        let (sum, held) = (streams.sample(), backing.held());
        let now = [sum.allocations, sum.frees, backing.totals().grown];
        let before = std::mem::replace(&mut self.seen, now);
        self.releasable = self.releasable.filter(|_| now == before);
        let [live, peak] = [sum.live, sum.recent_peak]
            .map(|bytes| (bytes.max(0) as u64).saturating_sub(backing.offloaded()).min(held));
        let (peak_live, active) = (demand.take_recent_peak().min(held).max(peak), now[0] != before[0]);
        if active {
            self.last_active = self.last_sample;
        }
        (Sample { live, peak_live, held, grown: now[2] - before[2], active, short: false }, now[..2] == before[..2])
    }

    /// How long the thread may sleep. It polls while memory above the soft limit is `pending`, and ticks while the pool
    /// `holds_more` than its floor.
    pub fn sleep(&mut self, now: Duration, pending: bool, holds_more: bool) -> Option<Duration> {
        (self.polls_left, self.is_awake) = (if pending { self.polls_left.saturating_sub(1) } else { 0 }, holds_more);
        holds_more.then(|| if self.polls_left > 0 { POLL } else { self.next_tick - now })
    }

    /// Whether the same two facts give the thread something new to do.
    pub fn should_wake(&mut self, pending: bool, holds_more: bool) -> bool {
        let starts_polling = pending && std::mem::replace(&mut self.polls_left, POLLS) == 0;
        (holds_more && !std::mem::replace(&mut self.is_awake, true)) | starts_polling
    }
}
