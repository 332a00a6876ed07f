//! Waiting on the host for memory that is free but not yet idle. No lock is held meanwhile.
//!
//! A wait that is queued on a stream ends its overlap with others, and can deadlock behind a send. So while the pool can
//! grow, only the host waits, and only briefly: that is what bounds the memory of a host that is far ahead of the device.

use std::time::Duration;

use crate::error::Result;
use crate::order::Fence;

use super::central::Central;
use super::policy::BRIEF_WAIT;
use super::turn::Turn;

impl Central {
    /// Whether brief waits are worth trying.
    pub fn is_patient(&mut self) -> bool {
        self.late.take_if(|late| late.poll());
        self.late.is_none()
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

    /// Waits for `fences` until `BRIEF_WAIT` after `start`. One that is late stops all such waits until it has passed: it
    /// may be behind a message that this thread has yet to send.
    pub fn wait_briefly(&mut self, fences: &[Fence], start: Duration) {
        let clock = self.shared.meter.device.clock();
        let is_late = |fence: &&Fence| !fence.passes_within((start + BRIEF_WAIT).saturating_sub(clock.now()));
        if let Some(late) = self.unlocked(|| fences.iter().find(is_late).cloned()) {
            self.late = Some(late);
        }
        self.poll();
    }
}
