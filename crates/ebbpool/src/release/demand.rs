//! Demand: the memory that the workload needs held, its fragmentation included.
//!
//! The warm path counts only live bytes. But whenever the pool grows, it shows how much held memory this
//! workload needs for each live byte, and that ratio turns later peaks into demand.

use super::Sample;

/// Peaks wander, and a little too much costs less than a little too little.
const MARGIN: f64 = 1.125;

#[derive(Debug)]
pub(super) struct Demand {
    /// The most live bytes that the memory now held is known to serve.
    served: f64,
    overhead: f64,
}

impl Default for Demand {
    fn default() -> Self {
        Self { served: 0.0, overhead: 1.0 }
    }
}

impl Demand {
    pub fn of(&mut self, sample: Sample) -> u64 {
        let kept = sample.held.saturating_sub(sample.grown) as f64;
        self.served = self.served.min(kept / self.overhead).max(sample.peak_live as f64);
        let ratio = (sample.held as f64 / self.served.max(1.0)).max(1.0);
        self.overhead = if sample.grown > 0 { ratio } else { self.overhead.min(ratio) };
        // With no allocations, there is no fragmentation to allow for.
        if sample.active { (sample.peak_live as f64 * self.overhead * MARGIN) as u64 } else { sample.peak_live }
    }
}
