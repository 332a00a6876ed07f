//! When to ask collectors for an early collection.
//!
//! Streams share no counter. So each arena gets a threshold, at its share of the way to high pressure, and a request that
//! would pass it leaves the fast path to check the whole pool.

use std::time::Duration;

use super::hooks::Collection;
use crate::arena::StreamRegistry;
use crate::policy::Pacer;
use crate::tuning::GC_CHECK_DIVISOR;

#[derive(Default)]
pub(crate) struct GcTrigger {
    /// Whether arenas have thresholds.
    enabled: bool,
    pacer: Pacer,
    /// The most that has been seen live since the thresholds were reset.
    peak_live: u64,
    /// The number of collections and their time: of all, and of the early ones.
    totals: [(u64, Duration); 2],
}

impl GcTrigger {
    pub fn enable(&mut self, streams: &StreamRegistry) {
        self.enabled = true;
        self.recheck(streams);
    }

    pub fn is_enabled(&self) -> bool {
        self.enabled
    }

    /// Makes every stream check the pressure again. Thresholds do not fall by themselves.
    pub fn recheck(&mut self, streams: &StreamRegistry) {
        if self.enabled {
            self.reset_thresholds(streams);
        }
    }

    /// Sends every stream's next allocation down the slow path.
    pub fn reset_thresholds(&mut self, streams: &StreamRegistry) {
        self.peak_live = 0;
        streams.each().for_each(|mut arena| arena.gate().set_threshold(i64::MIN));
    }

    pub fn is_due(&self, now: Duration) -> bool {
        self.pacer.allows(now)
    }

    /// How many bytes each stream may add to `live` before the next check, when `room` is left to high pressure.
    pub fn share_out(&mut self, streams: &StreamRegistry, live: u64, room: u64, capacity: u64) -> u64 {
        let share = room.max(capacity / GC_CHECK_DIVISOR) / streams.slots().len().max(1) as u64;
        // Other arenas' thresholds were computed from more room. Lower them only at a new peak, or streams that alternate
        // would never be on the fast path.
        if live > self.peak_live {
            self.peak_live = live;
            for mut arena in streams.each() {
                let threshold = arena.live_plus(share).min(arena.gate().threshold());
                arena.gate().set_threshold(threshold);
            }
        }
        share
    }

    /// Notes a collection that `took` until `now`.
    pub fn collected(&mut self, collection: Collection, now: Duration, took: Duration, freed: u64, capacity: u64) {
        let is_early = collection == Collection::Early;
        for (count, time) in &mut self.totals[..=usize::from(is_early)] {
            (*count, *time) = (*count + 1, *time + took);
        }
        if is_early {
            self.pacer.collected(now, took, freed, capacity);
        }
    }

    pub fn totals(&self) -> [(u64, Duration); 2] {
        self.totals
    }
}
