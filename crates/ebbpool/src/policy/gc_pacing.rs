//! How often to collect early: a pure function of what collections have cost and yielded.

use std::time::Duration;

use crate::tuning::{GC_LONGEST_BACK_OFF, GC_LOW_YIELD_DIVISOR, GC_REST, GC_SHORTEST_BACK_OFF};

#[derive(Debug, Default)]
pub(crate) struct Pacer {
    not_before: Duration,
    back_off: Duration,
}

impl Pacer {
    pub fn allows(&self, now: Duration) -> bool {
        now >= self.not_before
    }

    /// Notes a collection that ended `now`.
    pub fn collected(&mut self, now: Duration, took: Duration, freed: u64, capacity: u64) {
        let rest = took.saturating_mul(GC_REST);
        let longer = self.back_off.max(rest).saturating_mul(2).clamp(GC_SHORTEST_BACK_OFF, GC_LONGEST_BACK_OFF);
        self.back_off = if freed < capacity / GC_LOW_YIELD_DIVISOR { longer } else { Duration::ZERO };
        self.not_before = now.saturating_add(rest.max(self.back_off));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MS: Duration = Duration::from_millis(1);

    /// How many collections of 2 ms there are in a minute of high pressure.
    fn collections(pacer: &mut Pacer, now: &mut Duration, freed: u64) -> u32 {
        let (end, mut count) = (*now + 60_000 * MS, 0);
        while *now < end {
            if pacer.allows(*now) {
                (*now, count) = (*now + 2 * MS, count + 1);
                pacer.collected(*now, 2 * MS, freed, 1000);
            }
            *now += MS;
        }
        count
    }

    #[test]
    fn collections_take_4_percent_back_off_while_they_yield_little_and_recover() {
        let (pacer, now) = (&mut Pacer::default(), &mut Duration::default());
        assert_eq!(collections(pacer, now, 500), 1200);
        assert!((8..16).contains(&collections(pacer, now, 10)));
        assert!(collections(pacer, now, 500) >= 1000);
    }
}
