//! Statistics. Each arena counts for itself under its own lock, and the sums are made when asked for.

use std::time::Duration;

/// A pool's figures at one moment.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Stats {
    /// The sizes asked for, of the blocks not yet freed.
    pub live_bytes: u64,
    /// The most that has been live. Exact on one stream. Streams share no counter, so on several it is an
    /// upper bound: at least the true peak, and at most `peak_held_bytes`.
    pub peak_live_bytes: u64,
    /// The memory taken from the device, or from upstream.
    pub held_bytes: u64,
    /// The most that has been held.
    pub peak_held_bytes: u64,
    /// All the memory that has been given back, on request or not.
    pub released_bytes: u64,
    /// Whether the pool takes chunks from an upstream, and so has no pages to move. It chooses that by itself on a
    /// device without virtual memory management.
    pub chunked: bool,
    /// Blocks allocated, other than empty ones.
    pub allocations: u64,
    /// Blocks freed, other than empty ones.
    pub frees: u64,
    /// Allocations that ended in an out-of-memory error.
    pub failed_allocations: u64,
    /// Pages mapped at a fresh address so that scattered memory could serve one request.
    pub pages_moved: u64,
    /// How often the pool has run its [collectors](crate::Pool::on_collect).
    pub collections: u64,
    /// Those of `collections` that were early: no request was about to fail.
    pub early_collections: u64,
    /// The time that `collections` took.
    pub collection_time: Duration,
    /// The time that `early_collections` took.
    pub early_collection_time: Duration,
    /// Calls that the pool has made to the driver on the program's threads, of every kind. A call to an
    /// upstream counts as one.
    pub driver_calls: u64,
    /// Those of `driver_calls` that were about streams and events, not memory.
    pub fence_calls: u64,
    /// Calls to the driver by the release thread.
    pub background_calls: u64,
    /// The host memory that the pool uses to keep track: its vectors exactly, and its trees by estimate.
    pub bookkeeping_bytes: u64,
}

/// The operations made on one stream, or the sum over several.
#[derive(Debug, Clone, Copy, Default)]
pub(super) struct Tally {
    /// Negative on a stream that frees what others allocated.
    pub live: i64,
    /// The most that `live` has been since the last census or sample.
    pub peak: i64,
    /// The most that it was between the last census and the last sample.
    earlier: i64,
    pub allocations: u64,
    pub frees: u64,
    /// `allocations + frees` at the last census.
    counted: u64,
    /// How many censuses in a row have found no new operation.
    pub quiet: u64,
}

impl Tally {
    // A stream that only allocates, for another to free, may wrap in time. The sums stay right.

    #[inline(always)]
    pub fn allocated(&mut self, size: u64) {
        self.live = self.live.wrapping_add(size as i64);
        self.peak = self.peak.max(self.live);
        self.allocations += 1;
    }

    #[inline(always)]
    pub fn freed(&mut self, size: u64) {
        self.live = self.live.wrapping_sub(size as i64);
        self.frees += 1;
    }

    /// The most that `live` has been since the last census.
    pub fn highest(&self) -> i64 {
        self.peak.max(self.earlier)
    }

    /// The tally so far. The next sample's peak starts here, and a census sees no difference.
    pub fn sample(&mut self) -> Self {
        let so_far = *self;
        (self.earlier, self.peak) = (self.highest(), self.live);
        so_far
    }

    pub fn add(&mut self, other: &Self) {
        self.earlier = self.highest().wrapping_add(other.highest());
        self.live = self.live.wrapping_add(other.live);
        self.peak = self.peak.wrapping_add(other.peak);
        self.allocations += other.allocations;
        self.frees += other.frees;
        self.counted += other.counted;
    }

    /// Starts a new interval, and says whether the last one saw any operation.
    pub fn restart(&mut self) -> bool {
        (self.earlier, self.peak) = (self.live, self.live);
        let operations = self.allocations + self.frees;
        let busy = std::mem::replace(&mut self.counted, operations) != operations;
        self.quiet = if busy { 0 } else { self.quiet + 1 };
        busy
    }
}
