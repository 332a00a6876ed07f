//! Changing the limit of a pool that is in use, and starting its peaks afresh.

use crate::block::MAX_SIZE;
use crate::device::Device;
use crate::error::Result;
use crate::size::Size;

use super::Pool;

/// The most that a pool may hold under `limit`, in whole pages. A given upstream may have more memory than the device.
pub(super) fn most_held(limit: Option<u64>, device: &Device, upstream_is_given: bool) -> u64 {
    let capacity = if upstream_is_given { MAX_SIZE } else { device.capacity() };
    limit.unwrap_or(u64::MAX).min(capacity) / device.page_size() * device.page_size()
}

impl Pool {
    /// The most that it may hold, if it has a limit. An [inherited](Device::is_inherited) pool has none.
    pub fn limit_bytes(&self) -> Option<u64> {
        if self.device().is_inherited() { None } else { self.shared.turn().policy.limit }
    }

    /// Changes the limit, or removes it. If more is held, the pool [trims](Self::trim) down to the limit as far as live
    /// blocks allow, and does not grow until it is under it. Free memory beside those blocks may still be handed out.
    ///
    /// If the trim fails, the new limit holds all the same.
    pub fn set_limit(&self, limit: Option<Size>) -> Result<()> {
        let (shared, device) = (&self.shared, self.device());
        shared.process.check()?;
        let limit = limit.map(Size::validate).transpose()?.map(|limit| limit.bytes_on(device));
        let is_given = shared.upstream.as_ref().is_some_and(|upstream| !upstream.is_ours);
        let most = most_held(limit, device, is_given);

        let mut turn = shared.turn();
        let held = turn.held() + turn.transfers.arriving;
        let policy = &mut turn.policy;
        (policy.limit, policy.most, policy.held_before) = (limit, most, held);
        policy.initial = policy.initial.min(most);
        turn.lower_marks();
        turn.watch();
        drop(turn);
        if held > most { self.trim(most).map(drop) } else { Ok(()) }
    }

    /// Lowers the peaks in [`stats`](Self::stats) to what is live and held now.
    pub fn reset_peaks(&self) {
        if !self.device().is_inherited() {
            let mut turn = self.shared.turn();
            turn.peak_live = turn.census(&self.shared.arenas);
            turn.peak_held = turn.held();
        }
    }
}
