//! Budgets for the costly ways to save memory. Allocations refill them, so they depend on no clock.

use crate::tuning::{REMAP_BURST, REMAP_BURST_PER_STREAM, REMAP_COST, REMAP_RESET_DIVISOR};

/// Each allocation puts one token back. `now` is the number of allocations so far.
#[derive(Debug, Default)]
pub(crate) struct TokenBucket {
    full_at: u64,
}

impl TokenBucket {
    pub fn spent(&self, now: u64) -> u64 {
        self.full_at.saturating_sub(now)
    }

    pub fn can_spend(&self, now: u64, cost: u64, capacity: u64) -> bool {
        self.spent(now) + cost <= capacity
    }

    pub fn spend(&mut self, now: u64, cost: u64) {
        self.full_at = self.full_at.max(now) + cost;
    }
}

/// How many aliases the pool maps where it could have grown.
#[derive(Debug, Default)]
pub(crate) struct RemapBudget {
    bucket: TokenBucket,
    /// Demand at the last reset, or the least that it has been since.
    demand: u64,
}

impl RemapBudget {
    /// Whether less than `factor` times the budget is spent.
    pub fn allows(&mut self, now: u64, demand: u64, streams: usize, factor: u64) -> bool {
        if demand > self.demand + self.demand / REMAP_RESET_DIVISOR {
            *self = Self { bucket: TokenBucket::default(), demand };
        }
        self.demand = self.demand.min(demand);
        self.bucket.spent(now) < factor * (REMAP_BURST + REMAP_BURST_PER_STREAM * streams as u64) * REMAP_COST
    }

    pub fn spend(&mut self, now: u64) {
        self.bucket.spend(now, REMAP_COST);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_bucket_runs_out_and_is_refilled_by_allocations() {
        let mut bucket = TokenBucket::default();
        let burst =
            |now| (0..1000).map_while(|_| bucket.can_spend(now, 32, 512).then(|| bucket.spend(now, 32))).count();
        assert_eq!([0, 31, 64, 9999].map(burst), [16, 0, 2, 16]);
    }

    #[test]
    fn the_remap_budget_is_refilled_by_allocations_or_a_new_peak() {
        let mut budget = RemapBudget::default();
        let mut burst = |now, demand, streams| {
            (0..1000).map_while(|_| budget.allows(now, demand, streams, 1).then(|| budget.spend(now))).count()
        };
        assert_eq!([burst(0, 1600, 1), burst(0, 1700, 1), burst(0, 1700, 3)], [24, 0, 16]);
        assert_eq!([burst(2 << 14, 1700, 3), burst(2 << 14, 1701, 1)], [2, 24]);
        // After a release, a peak is new again.
        assert_eq!([burst(2 << 14, 160, 1), burst(2 << 14, 171, 1)], [0, 24]);
    }
}
