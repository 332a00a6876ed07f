//! The pool's side of requests between processes: doing what is asked, and asking before a request fails.
//!
//! Like the background thread, it never waits for the device, and releases only what the fences have let go of.

use std::time::Duration;

use super::reports::Stats;
use super::state::{PoolInner, State};
use super::{background, inspect, limit, release};
use crate::base::{Bytes, Error, OutOfMemory, Result};
use crate::ipc::control::{Controlled, Usage};
use crate::policy::Release;
use crate::resource::{Trimmed, Wait};
use crate::size::Size;

impl Controlled for PoolInner {
    fn usage(&self) -> Usage {
        let mut guard = self.lock();
        let Stats { live_bytes, held_bytes, .. } = inspect::stats(guard.parts());
        Usage { live_bytes, held_bytes, limit_bytes: guard.parts().config.limit }
    }

    fn try_trim(&self, keep: u64) -> Result<Trimmed> {
        release::trim(self, keep, Wait::No)
    }

    fn set_limit(&self, limit: Option<Size>) -> Result<Option<u64>> {
        let page = self.device().page_size();
        // Most likely its unit was left out, and the program's next allocation would fail.
        if let Some(bytes) = limit.map(|limit| limit.bytes_on(self.device())).filter(|&bytes| bytes < page) {
            let (bytes, page) = (Bytes(bytes), Bytes(page));
            return Err(Error::InvalidArgument(format!("a limit of {bytes} leaves no room for one page of {page}")));
        }
        limit::set(&mut self.lock(), limit)
    }

    fn give_back(&self, since: Option<Duration>) -> Result<bool> {
        let mut guard = self.lock();
        if guard.parts().config.release == Release::Never {
            return Ok(false);
        }
        background::tick(&mut guard, self.device().clock().now(), true)?;
        let State { decay, backing, demand, streams, free_list, config, .. } = guard.parts();
        let may_have_more = *decay.releasable() != Some(0)
            && backing.held() >= demand.census_on_device(streams, backing).max(backing.floor()) + config.page;
        let is_busy = since.is_some_and(|since| decay.was_active_after(since));
        Ok(may_have_more && !is_busy && (!decay.has_been_idle() || free_list.pending_batches() > 0))
    }
}

/// If `outcome` lacks only room on the device, asks the other pools there, and calls `retry` after each has answered. No lock
/// may be held.
pub(super) fn ask_others<T>(pool: &PoolInner, mut outcome: Result<T>, retry: impl Fn() -> Result<T>) -> Result<T> {
    let total = pool.device().total_bytes();
    let could_help =
        |outcome: &Result<T>| matches!(outcome, Err(Error::OutOfMemory(lack)) if others_are_in_the_way(lack, total));
    if let Some(registration) = pool.registration().get().filter(|_| could_help(&outcome)) {
        registration.ask_others(|| {
            outcome = retry();
            could_help(&outcome)
        });
    }
    outcome
}

/// Whether the request could fit on an empty device of `total` bytes, where the pool could hold more than it can now.
fn others_are_in_the_way(lack: &OutOfMemory, total: u64) -> bool {
    let most = lack.limit_bytes.unwrap_or(u64::MAX).min(total);
    // What is live beyond what is held is on the host.
    lack.requested_bytes.saturating_add(lack.live_bytes.min(lack.held_bytes)) <= most
        && lack.host_free_bytes.is_none()
        && lack.device_free_bytes.is_some_and(|free| free + lack.held_bytes < most)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::pool::Pool;
    use crate::sim::Sim;
    use crate::stream::Stream;

    const MIB: u64 = 1 << 20;

    #[test]
    fn a_pool_gives_an_old_peak_while_it_is_busy_and_the_rest_once_it_is_idle() {
        let sim = Sim::new(80 << 30);
        let (pool, stream) = (Pool::new(&sim.device()).unwrap(), Stream::new(&sim.device()).unwrap());
        let work = |size, times| {
            for _ in 0..times {
                pool.free(pool.allocate(size, &stream).unwrap(), &stream).unwrap();
                sim.advance(Duration::from_millis(100));
            }
        };
        let held_once_asked = || {
            pool.0.inner().give_back(None).unwrap();
            pool.stats().held_bytes / MIB
        };
        work(1024 * MIB, 1);
        work(100 * MIB, 10);
        assert_eq!(held_once_asked(), 1024);
        work(100 * MIB, 30);
        assert_eq!(pool.stats().held_bytes, 1024 * MIB);
        assert!((100..=256).contains(&held_once_asked()));
        sim.advance(Duration::from_millis(500));
        assert_eq!(held_once_asked(), 0);
    }
}
