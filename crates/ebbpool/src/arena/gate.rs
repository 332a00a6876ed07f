//! Whether a call may take the fast path. There are several reasons why not, and the fast path must not test each. So they
//! are folded into a key to compare with the stream's, and a threshold to compare with the arena's live bytes.

use crate::stream::Stream;

/// How a stream's frees reach its heap.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Frees {
    Direct,
    /// Through the list of delayed frees, as the block needs a global fence first.
    Delayed,
    /// Only on the slow path.
    Slow,
}

/// What the fast path reads comes first.
#[repr(C)]
pub(crate) struct FastPathGate {
    allocate_key: u64,
    free_key: u64,
    /// An allocation that would take live bytes past this must first check the whole pool: for a client's limit, for
    /// a collector, or for a chance to rebalance.
    threshold: i64,
    delays_frees: bool,
    /// A capture is announced, so every call must ask whether its stream is in it.
    paused: bool,
    /// A free may have to release memory.
    over_soft_limit: bool,
    /// A thread has a tag open, which its blocks must get.
    tagging: bool,
    /// A freed block may be on host pages, which must not serve again.
    offloading: bool,
    frees: Frees,
    /// The stream's key, or `NO_KEY` if there is no stream or each of its frees needs a driver call.
    key: u64,
    /// The arena's share of its client's limit. The threshold is never above it.
    quota: i64,
}

impl FastPathGate {
    pub(super) fn closed() -> Self {
        let [allocate_key, free_key, key] = [Stream::NO_KEY; 3];
        let (delays_frees, paused, over_soft_limit, tagging, offloading) = Default::default();
        let (threshold, quota, frees) = (i64::MAX, i64::MAX, Frees::Slow);
        Self {
            allocate_key,
            free_key,
            threshold,
            delays_frees,
            paused,
            over_soft_limit,
            tagging,
            offloading,
            frees,
            key,
            quota,
        }
    }

    #[inline(always)]
    pub(super) fn admits_allocation(&self, key: u64, live_after: i64) -> bool {
        self.allocate_key == key && live_after <= self.threshold
    }

    /// With no `key`, for a free on whichever stream allocated the block.
    #[inline(always)]
    pub(super) fn admits_free(&self, key: Option<u64>) -> bool {
        key.map_or(self.free_key != Stream::NO_KEY, |key| self.free_key == key)
    }

    #[inline(always)]
    pub(super) fn admits_delayed_free(&self) -> bool {
        self.delays_frees
    }

    pub(super) fn set_stream(&mut self, key: u64, frees: Frees) {
        (self.key, self.frees) = (key, frees);
        self.derive_keys();
    }

    /// Returns whether it was paused already.
    pub(super) fn set_paused(&mut self, paused: bool) -> bool {
        let before = std::mem::replace(&mut self.paused, paused);
        self.derive_keys();
        before
    }

    pub fn set_over_soft_limit(&mut self, over: bool) {
        self.over_soft_limit = over;
        self.derive_keys();
    }

    pub fn is_over_soft_limit(&self) -> bool {
        self.over_soft_limit
    }

    pub(super) fn set_tagging(&mut self, tagging: bool) {
        self.tagging = tagging;
        self.derive_keys();
    }

    pub(super) fn set_offloading(&mut self, offloading: bool) {
        self.offloading = offloading;
        self.derive_keys();
    }

    pub fn is_offloading(&self) -> bool {
        self.offloading
    }

    fn derive_keys(&mut self) {
        self.allocate_key = if self.paused || self.tagging { Stream::NO_KEY } else { self.key };
        let is_slow = self.paused || self.over_soft_limit || self.offloading || self.key == Stream::NO_KEY;
        let frees = if is_slow { Frees::Slow } else { self.frees };
        self.free_key = if frees == Frees::Direct { self.key } else { Stream::NO_KEY };
        self.delays_frees = frees == Frees::Delayed;
    }

    pub fn threshold(&self) -> i64 {
        self.threshold
    }

    #[inline(always)]
    pub fn set_threshold(&mut self, threshold: i64) {
        self.threshold = threshold.min(self.quota);
    }

    pub fn quota(&self) -> i64 {
        self.quota
    }

    pub fn set_quota(&mut self, quota: i64) {
        self.quota = quota;
        self.set_threshold(self.threshold);
    }
}
