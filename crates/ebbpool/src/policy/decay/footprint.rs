//! The memory that the workload needs held, its fragmentation included.
//!
//! The fast path counts only live bytes. But whenever the pool grows, it shows how much held memory this
//! workload needs for each live byte, and that ratio turns later peaks into held bytes.

use crate::tuning::DEMAND_MARGIN;

#[derive(Debug)]
pub(super) struct Footprint {
    /// The most live bytes that the memory now held is known to serve.
    served: f64,
    overhead: f64,
}

impl Default for Footprint {
    fn default() -> Self {
        Self { served: 0.0, overhead: 1.0 }
    }
}

impl Footprint {
    pub fn of(&mut self, held: u64, grown: u64, peak_live: u64, active: bool) -> u64 {
        let kept = held.saturating_sub(grown) as f64;
        self.served = self.served.min(kept / self.overhead).max(peak_live as f64);
        let ratio = (held as f64 / self.served.max(1.0)).max(1.0);
        self.overhead = if grown > 0 { ratio } else { self.overhead.min(ratio) };
        // With no allocations, there is no fragmentation to allow for.
        if active { (peak_live as f64 * self.overhead * DEMAND_MARGIN) as u64 } else { peak_live }
    }
}
