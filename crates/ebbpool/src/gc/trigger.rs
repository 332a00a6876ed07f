//! When to ask collectors for an early collection.
//!
//! Streams share no counter. So each arena gets a threshold, at its share of the way to high pressure, and a request that
//! would pass it leaves the fast path to check the whole pool.

use std::time::Duration;

use super::hooks::Collection;
use crate::arena::StreamRegistry;
use crate::policy::Pacer;
use crate::tuning::{FEW_STREAMS, GC_CHECK_DIVISOR, GC_REST};

#[derive(Default)]
pub(crate) struct GcTrigger {
    /// Whether arenas have thresholds.
    enabled: bool,
    pacer: Pacer,
    /// The most that has been seen live since the thresholds were reset.
    peak_live: u64,
    /// What arenas may still add to their thresholds with no census, which with many streams is slow.
    reserve: u64,
    /// Until when a full collection would only repeat one that freed nothing.
    futile_until: Duration,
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
        (self.peak_live, self.reserve) = (0, 0);
        streams.each().for_each(|mut arena| arena.gate().set_threshold(i64::MIN));
    }

    pub fn is_due(&self, now: Duration) -> bool {
        self.pacer.allows(now)
    }

    pub fn is_full_collection_futile(&self, now: Duration) -> bool {
        now < self.futile_until
    }

    /// Takes `bytes` from the reserve, if it has so many.
    pub fn try_draw(&mut self, bytes: u64) -> bool {
        self.reserve.checked_sub(bytes).map(|left| self.reserve = left).is_some()
    }

    /// How many bytes each stream may add to `live` before the next check, when `room` is left to high pressure.
    pub fn share_out(&mut self, streams: &StreamRegistry, live: u64, room: u64, capacity: u64) -> u64 {
        let share = room.max(capacity / GC_CHECK_DIVISOR) / streams.slots().len().max(1) as u64;
        self.reserve = if streams.slots().len() > FEW_STREAMS { capacity / GC_CHECK_DIVISOR } else { 0 };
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
        } else if collection == Collection::Full {
            self.futile_until =
                if freed == 0 { now.saturating_add(took.saturating_mul(GC_REST)) } else { Duration::ZERO };
        }
    }

    pub fn totals(&self) -> [(u64, Duration); 2] {
        self.totals
    }
}
