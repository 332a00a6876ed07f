//! Rations for the costly ways to save memory. Allocations earn them, so they depend on no clock.

/// A debt, which each allocation lowers by one.
#[derive(Debug, Default)]
struct Debt {
    /// The count of allocations at which nothing is owed.
    clear_at: u64,
}

impl Debt {
    fn owed(&self, allocations: u64) -> u64 {
        self.clear_at.saturating_sub(allocations)
    }

    fn add(&mut self, allocations: u64, price: u64) {
        self.clear_at = self.clear_at.max(allocations) + price;
    }
}

/// How often a stream takes memory from others, which costs as much as a hundred warm operations and may make the
/// other stream take it back. A small request costs the most, as it saves the least.
#[derive(Debug, Default)]
pub(super) struct Takings(Debt);

impl Takings {
    const PER_SHARE: u64 = 4;
    const DEAREST: u64 = 32;
    const MOST_DEBT: u64 = 512;

    /// Pays for a request of which peak demand holds `shares`, if there is credit for it.
    pub fn pay(&mut self, allocations: u64, shares: u64) -> bool {
        let price = (Self::PER_SHARE * shares).min(Self::DEAREST);
        let affordable = self.0.owed(allocations) + price <= Self::MOST_DEBT;
        if affordable {
            self.0.add(allocations, price);
        }
        affordable
    }
}

/// How often the host waits for a client's hand-over where the pool could have grown. That drains every stream, so
/// streams that need memory at the same time soon get their own.
#[derive(Debug, Default)]
pub(super) struct Drains(Debt);

impl Drains {
    const PRICE: u64 = 512;
    const AT_ONCE: u64 = 16;

    pub fn is_affordable(&self, allocations: u64) -> bool {
        self.0.owed(allocations) + Self::PRICE <= Self::AT_ONCE * Self::PRICE
    }

    pub fn charge(&mut self, allocations: u64) {
        self.0.add(allocations, Self::PRICE);
    }
}

/// How many views the pool maps where it could have grown. A program that repeats itself needs a few for each new
/// peak. One whose sizes never repeat would need them for ever, at a millisecond a GiB, and is better off growing.
#[derive(Debug, Default)]
pub(super) struct Mappings {
    debt: Debt,
    /// Peak demand when the debt was last forgiven, or the least that it has been since.
    demand: u64,
}

impl Mappings {
    const PRICE: u64 = 1 << 14;
    const AT_ONCE: u64 = 16;
    const PER_STREAM: u64 = 8;
    /// Demand that rises by one part in this many clears the debt.
    const RISE: u64 = 16;

    /// How many rations are used up.
    pub fn spent(&mut self, allocations: u64, demand: u64, streams: usize) -> u64 {
        if demand > self.demand + self.demand / Self::RISE {
            *self = Self { debt: Debt::default(), demand };
        }
        self.demand = self.demand.min(demand);
        self.debt.owed(allocations) / ((Self::AT_ONCE + Self::PER_STREAM * streams as u64) * Self::PRICE)
    }

    pub fn charge(&mut self, allocations: u64) {
        self.debt.add(allocations, Self::PRICE);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn takings_run_out_sooner_for_small_requests_and_are_earned_back() {
        let burst = |takings: &mut Takings, shares| (0..1000).filter(|_| takings.pay(0, shares)).count();
        let mut takings = Takings::default();
        assert_eq!([burst(&mut Takings::default(), 1), burst(&mut takings, 256)], [128, 16]);
        assert!(!takings.pay(31, 256));
        assert!(takings.pay(32, 256));
    }

    #[test]
    fn drains_run_out_and_are_earned_back() {
        let mut drains = Drains::default();
        let mut burst = |allocations| {
            (0..1000).map_while(|_| drains.is_affordable(allocations).then(|| drains.charge(allocations))).count()
        };
        assert_eq!([0, 511, 1024].map(&mut burst), [16, 0, 2]);
    }

    #[test]
    fn mappings_run_out_and_are_earned_back_by_allocations_or_a_new_peak() {
        let mut mappings = Mappings::default();
        let mut burst = |allocations, demand, streams| {
            let mut map = || (mappings.spent(allocations, demand, streams) == 0).then(|| mappings.charge(allocations));
            (0..1000).map_while(|_| map()).count()
        };
        assert_eq!([burst(0, 1600, 1), burst(0, 1700, 1), burst(0, 1700, 3)], [24, 0, 16]);
        assert_eq!([burst(2 << 14, 1700, 3), burst(2 << 14, 1701, 1)], [2, 24]);
        // After a release, a peak is new again.
        assert_eq!([burst(2 << 14, 160, 1), burst(2 << 14, 171, 1)], [0, 24]);
    }
}
