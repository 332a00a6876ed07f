//! Releasing the units that are wholly free, for a trim or by the pool's own choice.
//!
//! A unit first becomes unowned, behind fences on the streams that freed it. There any request may still have it.
//! It leaves the books only once those have passed, and goes to the driver with no lock held.

use crate::error::Result;
use crate::order::Tenant;
use crate::pages::Leaving;
use crate::range::{self, Range};
use crate::resource::{Trimmed, Wait};

use super::request::Class;
use super::turn::Turn;
use super::{Pool, Shared};

/// The most units in one transfer, which is the longest that a request may have to wait: about 2 ms.
const BATCH: usize = 32;

/// How much to release.
#[derive(Debug, Clone, Copy)]
pub(super) struct Quota {
    /// It is met at this many bytes,
    pub least: u64,
    /// and never goes past this many.
    pub most: u64,
    /// Shorter free ranges are not looked at. They are many, and streams are held up for the look.
    pub min: u64,
    pub released: u64,
}

impl Quota {
    fn is_met(&self) -> bool {
        self.released >= self.least
    }

    /// Whether a unit of `len` bytes may follow `planned` others.
    fn admits(&self, planned: u64, len: u64) -> bool {
        self.released + planned < self.least && self.released + planned + len <= self.most
    }
}

impl Pool {
    /// Returns wholly free memory until at most `keep` bytes are held, and then has its upstream do the same. It takes
    /// from all streams, and from between live blocks. No byte moves.
    ///
    /// It waits for the streams that freed that memory, and for no other. With lazy fences, that is for all their work
    /// so far. For what a hooked library freed, it waits for the whole device. Other threads may allocate and free meanwhile.
    ///
    /// ```
    /// # use ebbpool::{Device, Pool, Stream};
    /// # let device = Device::auto(0)?;
    /// # let (pool, stream) = (Pool::new(&device)?, Stream::new(&device)?);
    /// pool.free(pool.allocate(64 << 20, &stream)?, &stream)?;
    /// let trimmed = pool.trim(0)?;
    /// assert_eq!((trimmed.released_bytes, trimmed.held_bytes), (64 << 20, 0));
    /// # Ok::<(), ebbpool::Error>(())
    /// ```
    pub fn trim(&self, keep: u64) -> Result<Trimmed> {
        self.shared.trim(keep, Wait::Yes)
    }

    /// As [`trim`](Self::trim), but it never waits for a stream. What queued work may still use is left, and reported
    /// as pending.
    pub fn try_trim(&self, keep: u64) -> Result<Trimmed> {
        self.shared.trim(keep, Wait::No)
    }
}

impl Shared {
    pub(super) fn trim(&self, keep: u64, wait: Wait) -> Result<Trimmed> {
        self.process.check()?;
        let mut turn = self.turn();
        let released = turn.release_on_request(keep, wait)?;
        let own = turn.remains(&self.arenas, released);
        drop(turn);
        self.upstream.as_ref().map_or(Ok(own), |upstream| Ok(own.over(upstream.resource.trim_with(keep, wait)?)))
    }
}

impl Turn<'_> {
    fn release_on_request(&mut self, keep: u64, wait: Wait) -> Result<u64> {
        self.pages.do_chores()?;
        if wait == Wait::Yes {
            let arenas = self.arenas();
            self.reap_all_graphs(arenas);
        }
        let mut quota = self.quota_down_to(keep, 0);
        let outcome = self.release(&mut quota, wait);
        if wait == Wait::Yes {
            self.await_transfers();
        }
        self.policy.initial = self.policy.initial.min(self.held());
        if self.held() == 0 {
            // Reserved addresses keep their page tables, which take device memory.
            self.pages.unreserve();
        }
        self.follow_soft_limit();
        outcome.map(|()| quota.released)
    }

    pub fn quota_down_to(&self, keep: u64, min: u64) -> Quota {
        Quota { least: self.above(keep), most: u64::MAX, min, released: 0 }
    }

    /// By how much more than `bytes` will be held once the releases in progress are over.
    pub fn above(&self, bytes: u64) -> u64 {
        (self.held() - self.transfers.leaving).saturating_sub(bytes)
    }

    /// Releases what needs no wait first, and then what has waited longest.
    pub fn release(&mut self, quota: &mut Quota, wait: Wait) -> Result<()> {
        let arenas = self.arenas();
        self.settle(arenas);
        // An upstream's free may wait for the whole device.
        if self.policy.chunked && (self.is_capturing() || wait == Wait::No && self.graphs.may_be_capturing()) {
            return Ok(());
        }
        self.release_ready(quota)?;
        if quota.is_met() {
            return Ok(());
        }
        let (mut units, mut room) = (self.in_order(self.free_units(arenas, quota.min)), quota.most - quota.released);
        units.retain(|unit| room.checked_sub(unit.len()).map(|left| room = left).is_some());
        self.disown(arenas, &units, quota.min);
        self.poll();
        self.release_ready(quota)?;
        if wait == Wait::No {
            return Ok(());
        }
        units.sort_by_cached_key(|&unit| self.unowned.age_of(unit));
        for unit in units {
            if !quota.is_met() && self.unowned.age_of(unit) > 0 && self.unowned.has_all_of(unit) {
                let fences = self.unowned.each_fence_over(&[unit], Tenant::NONE);
                self.wait_unless_capturing(&fences)?;
                self.release_ready(quota)?;
            }
        }
        // Another thread's poll may have made some ready while the lock was let go.
        self.release_ready(quota)
    }

    /// The class with more to spare goes first, so that a little of the other is not lost for much of this one.
    fn in_order(&self, units: Vec<Range>) -> Vec<Range> {
        let (small, large): (Vec<_>, Vec<_>) = units.into_iter().partition(|&unit| self.class_of(unit) == Class::Small);
        if range::total(&small) > range::total(&large) { [small, large] } else { [large, small] }.concat()
    }

    fn release_ready(&mut self, quota: &mut Quota) -> Result<()> {
        let ready = self.unowned.ready.ranges(quota.min).take_while(|_| !quota.is_met()).collect();
        for units in self.in_order(self.units_in(ready)).chunks(BATCH) {
            let (mut batch, mut planned) = (units.to_vec(), 0);
            batch.retain(|&unit| {
                let goes = quota.admits(planned, unit.len()) && self.is_ready(unit);
                planned += if goes { unit.len() } else { 0 };
                goes
            });
            quota.released += match &self.shared.upstream {
                _ if batch.is_empty() => 0,
                Some(_) if self.is_capturing() => 0,
                Some(upstream) => self.return_chunks(&batch, &upstream.stream)?,
                None => self.release_handles(&batch)?,
            };
        }
        Ok(())
    }

    /// Whether it is still a unit, and wholly free with nothing to wait for.
    fn is_ready(&self, unit: Range) -> bool {
        self.units_over(unit).next() == Some(unit) && self.unowned.ready.bytes_in(unit) == unit.len()
    }

    fn release_handles(&mut self, homes: &[Range]) -> Result<u64> {
        self.pages.do_chores()?;
        self.unowned.remove(homes, drop);
        let (shared, mut spoiled) = (self.shared, Vec::new());
        let mut handles: Vec<_> = homes.iter().map(|&home| self.pages.detach(home, &mut spoiled)).collect();
        self.spoil_views(&shared.arenas, spoiled);
        // SAFETY: their fences have passed, and no request can reach them any more.
        let release = |handle: &mut Leaving| unsafe { handle.release(&shared.meter) };
        let outcome = self.send_away(range::total(homes), || handles.iter_mut().try_for_each(release));
        for (handle, &home) in handles.into_iter().zip(homes) {
            let class = self.class_of(home);
            match self.pages.conclude(handle) {
                Some(home) => self.unowned.ready.insert(class, home),
                None => self.count_release(class, home.len()),
            }
        }
        self.transfers.completed += 1;
        self.demand = self.demand.min(self.held());
        outcome.map(|()| range::total(homes))
    }

    /// A transfer of `bytes` out of the pool.
    pub fn send_away<T>(&mut self, bytes: u64, work: impl FnOnce() -> T) -> T {
        self.transfers.leaving += bytes;
        let result = self.transfer(work);
        self.transfers.leaving -= bytes;
        result
    }
}
