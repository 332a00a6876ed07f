//! Waiting on the host for memory that is free but not yet idle. No lock is held meanwhile.
//!
//! A wait that is queued on a stream ends its overlap with others, and can deadlock behind a send. So while the pool can
//! grow, only the host waits, and only briefly: that is what bounds the memory of a host that is far ahead of the device.

use std::time::Duration;

use crate::error::Result;
use crate::order::Fence;

use super::central::Central;
use super::turn::Turn;

impl Central {
    /// What is left of `patience`, if anything. A fence that is late uses it up until it has passed: it may be behind a
    /// message that this thread has yet to send.
    pub fn left_of(&mut self, patience: Duration) -> Option<Duration> {
        self.late.take_if(|(late, _)| late.poll());
        patience.checked_sub(self.late.as_ref().map_or(Duration::ZERO, |late| late.1)).filter(|left| !left.is_zero())
    }
}

impl Turn<'_> {
    /// Waits for `fences`, and says whether it could. A capture that is in the way is no error.
    pub fn wait_unless_capturing(&mut self, fences: &[Fence]) -> Result<bool> {
        let captures = self.shared.meter.device.captures();
        self.events.record_handover();
        let wait =
            |fence: &Fence| match (!fence.is_promised()).then(|| captures.wait_if_possible(|| fence.synchronize())) {
                Some(Err(_)) if fence.is_promised() => Ok(false),
                waited => waited.unwrap_or(Ok(false)),
            };
        let waited = self.unlocked(|| fences.iter().try_fold(true, |all, fence| Ok(wait(fence)? && all)));
        self.poll();
        waited
    }

    /// Waits for `fences` until `patience` after `start`.
    pub fn wait_briefly(&mut self, fences: &[Fence], start: Duration, patience: Duration) {
        let clock = self.shared.meter.device.clock();
        let is_late = |fence: &&Fence| !fence.passes_within((start + patience).saturating_sub(clock.now()));
        if let Some(late) = self.unlocked(|| fences.iter().find(is_late).cloned()) {
            self.late.get_or_insert((late, Duration::ZERO)).1 += patience;
        }
        self.poll();
    }
}
