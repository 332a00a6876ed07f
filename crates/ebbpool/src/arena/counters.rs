//! The operations made on one stream, or the sum over several. Streams share no counter, so sums are made when needed.
//!
//! A *census* reads all streams at once, under the state lock. A *sample* is the background thread's, one at a time.

#[derive(Debug, Clone, Copy, Default)]
pub(crate) struct Counters {
    /// Negative on a stream that frees what others allocated. It may wrap in time, and the sums stay right.
    pub live: i64,
    /// The most that `live` has been since the last census or sample.
    pub recent_peak: i64,
    /// The most that it was between the last census and the last sample.
    earlier_peak: i64,
    pub allocations: u64,
    pub frees: u64,
    operations_at_census: u64,
    /// How many censuses in a row have found no new operation.
    pub idle_censuses: u64,
}

impl Counters {
    #[inline(always)]
    pub fn allocated(&mut self, size: u64) {
        self.live = self.live.wrapping_add(size as i64);
        self.recent_peak = self.recent_peak.max(self.live);
        self.allocations += 1;
    }

    #[inline(always)]
    pub fn freed(&mut self, size: u64) {
        self.live = self.live.wrapping_sub(size as i64);
        self.frees += 1;
    }

    pub fn operations(&self) -> u64 {
        self.allocations + self.frees
    }

    /// The most that has been live since the last census.
    pub fn peak(&self) -> i64 {
        self.recent_peak.max(self.earlier_peak)
    }

    pub fn add(&mut self, other: &Self) {
        self.earlier_peak = self.peak().wrapping_add(other.peak());
        self.live = self.live.wrapping_add(other.live);
        self.recent_peak = self.recent_peak.wrapping_add(other.recent_peak);
        self.allocations += other.allocations;
        self.frees += other.frees;
        self.operations_at_census += other.operations_at_census;
    }

    /// Starts the next sample's peak. A census sees no difference.
    pub fn end_sample(&mut self) {
        (self.earlier_peak, self.recent_peak) = (self.peak(), self.live);
    }

    /// Starts both peaks, and says whether there has been any operation since the last census.
    pub fn end_census(&mut self) -> bool {
        (self.earlier_peak, self.recent_peak) = (self.live, self.live);
        let operations = self.operations();
        let busy = std::mem::replace(&mut self.operations_at_census, operations) != operations;
        self.idle_censuses = if busy { 0 } else { self.idle_censuses + 1 };
        busy
    }
}
