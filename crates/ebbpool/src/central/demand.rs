//! What the program has asked of the pool, as of the last census, and the budgets that its allocations refill.

use crate::arena::StreamRegistry;
use crate::backing::Backing;
use crate::policy::{Class, RemapBudget, TokenBucket};
use crate::tuning::{
    CLASS_REVERSAL_BURST, CLASS_REVERSAL_COST, GLOBAL_WAIT_BURST, GLOBAL_WAIT_COST, REBALANCE_INTERVAL,
};

#[derive(Default)]
pub(crate) struct Demand {
    /// The most that is known to have been live at once: never above the true peak, nor above what a release left.
    bytes: u64,
    /// Never below the true peak.
    peak_live: u64,
    /// The most that a census has seen since the background thread last asked.
    recent_peak: u64,
    allocations: u64,
    failures: u64,
    /// The number of allocations before which there is no rebalance.
    next_rebalance: u64,
    remaps: RemapBudget,
    global_waits: TokenBucket,
    class_reversals: TokenBucket,
    /// The size class that last used the other's memory.
    borrower: Option<Class>,
}

impl Demand {
    /// Brings the peaks up to date, and returns the live bytes.
    pub fn census(&mut self, streams: &mut StreamRegistry, backing: &Backing) -> u64 {
        let (sum, is_exact) = streams.census();
        let on_device = |live: u64| live.saturating_sub(backing.offloaded());
        let peak = (sum.peak() as u64).min(backing.totals().peak_mapped);
        self.recent_peak = self.recent_peak.max(on_device(sum.recent_peak as u64));
        (self.peak_live, self.allocations) = (self.peak_live.max(peak), sum.allocations);
        self.bytes =
            self.bytes.max(if is_exact { on_device(peak).min(backing.held()) } else { on_device(sum.live as u64) });
        sum.live as u64
    }

    /// As `census`, less all that is on host pages.
    pub fn census_on_device(&mut self, streams: &mut StreamRegistry, backing: &Backing) -> u64 {
        self.census(streams, backing).saturating_sub(backing.offloaded())
    }

    pub fn bytes(&self) -> u64 {
        self.bytes
    }

    /// Follows a release.
    pub fn lower_to(&mut self, held: u64) {
        self.bytes = self.bytes.min(held);
    }

    pub fn peak_live(&self) -> u64 {
        self.peak_live
    }

    pub fn reset_peak(&mut self, live: u64) {
        self.peak_live = live;
    }

    pub fn take_recent_peak(&mut self) -> u64 {
        std::mem::take(&mut self.recent_peak)
    }

    pub fn failures(&self) -> u64 {
        self.failures
    }

    pub fn count_failure(&mut self) {
        self.failures += 1;
    }

    pub fn try_begin_rebalance(&mut self, streams: usize) -> bool {
        let is_due = self.allocations >= self.next_rebalance;
        if is_due {
            self.next_rebalance = self.allocations + REBALANCE_INTERVAL * streams as u64;
        }
        is_due
    }

    /// Whether less than `factor` times the remap budget is spent, at a demand of `bytes`.
    pub fn may_remap(&mut self, bytes: u64, streams: usize, factor: u64) -> bool {
        self.remaps.allows(self.allocations, bytes, streams, factor)
    }

    pub fn count_remap(&mut self) {
        self.remaps.spend(self.allocations);
    }

    /// Whether `class` may use the other's memory where the pool could grow instead.
    pub fn may_borrow(&self, class: Class) -> bool {
        let capacity = CLASS_REVERSAL_BURST * CLASS_REVERSAL_COST;
        self.borrower != Some(class.other())
            || self.class_reversals.can_spend(self.allocations, CLASS_REVERSAL_COST, capacity)
    }

    pub fn count_borrowing(&mut self, class: Class) {
        if self.may_borrow(class) && self.borrower.replace(class) == Some(class.other()) {
            self.class_reversals.spend(self.allocations, CLASS_REVERSAL_COST);
        }
    }

    pub fn may_wait_globally(&self) -> bool {
        self.global_waits.can_spend(self.allocations, GLOBAL_WAIT_COST, GLOBAL_WAIT_BURST * GLOBAL_WAIT_COST)
    }

    pub fn count_global_wait(&mut self) {
        self.global_waits.spend(self.allocations, GLOBAL_WAIT_COST);
    }
}
