//! What the background thread remembers from one run to the next.

use std::time::Duration;

use crate::arena::StreamRegistry;
use crate::backing::Backing;
use crate::central::Demand;
use crate::policy::decay::{DecayPolicy, Sample};
use crate::tuning::{POLL, POLLS, TICK};

#[derive(Default)]
pub(super) struct Decay {
    policy: DecayPolicy,
    is_awake: bool,
    next_tick: Duration,
    polls_left: u32,
    /// At the last sample: the allocations, the frees, and the bytes ever grown.
    seen: [u64; 3],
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

    /// What has happened since the last sample, and whether that is no allocation and no free.
    pub fn sample(&mut self, streams: &mut StreamRegistry, demand: &mut Demand, backing: &Backing) -> (Sample, bool) {
        let (sum, held) = (streams.sample(), backing.held());
        let now = [sum.allocations, sum.frees, backing.totals().grown];
        let before = std::mem::replace(&mut self.seen, now);
        self.releasable = self.releasable.filter(|_| now == before);
        let [live, peak] = [sum.live, sum.recent_peak]
            .map(|bytes| (bytes.max(0) as u64).saturating_sub(backing.offloaded()).min(held));
        let (peak_live, active) = (demand.take_recent_peak().min(held).max(peak), now[0] != before[0]);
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
