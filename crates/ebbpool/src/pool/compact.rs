//! Compacting: releasing the free pages of partly used handles, with every pointer kept.

use crate::error::Result;
use crate::fit::GRAIN;
use crate::range::{self, Range};
use crate::stream::Stream;

use super::Pool;
use super::turn::Turn;

/// What [`Pool::compact`] did.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Compacted {
    /// What left the pool, or the stack under it.
    pub released_bytes: u64,
    /// What is still held.
    pub held_bytes: u64,
    /// The bytes of the pages that were copied.
    pub copied_bytes: u64,
    /// Free pages that are still held, as the rest of their handles could not be copied, or had no room to.
    pub skipped_bytes: u64,
}

impl Pool {
    /// Trims, and then splits each partly used handle, so that exactly the pages that live blocks touch are held. No
    /// address changes. It first waits for all work on the device.
    ///
    /// A split copies the handle's live pages, and needs room for them under the limit and on the device. Where there
    /// is none, the handle is skipped. Chunks cannot be split, so over an upstream this only trims.
    ///
    /// An error leaves every block as it was, unless it is [`Error::Damaged`](crate::Error::Damaged).
    ///
    /// # Safety
    /// Until it returns, nothing may start to use the pool's memory: no new work on any stream or device, and no
    /// thread of the host. Work on a peer must be over. No live block may be registered with NCCL or for RDMA, or be
    /// exported to another process, as those would keep using the old pages.
    ///
    /// ```
    /// # use ebbpool::{Device, Pool, Stream};
    /// # let device = Device::auto(0)?;
    /// # let (pool, stream) = (Pool::new(&device)?, Stream::new(&device)?);
    /// let (large, small) = (pool.allocate(63 << 20, &stream)?, pool.allocate(1 << 20, &stream)?);
    /// pool.free(large, &stream)?;
    /// // SAFETY: nothing else uses the pool.
    /// let compacted = unsafe { pool.compact() }?;
    /// assert_eq!(compacted.held_bytes, pool.touched_bytes());
    /// # Ok::<(), ebbpool::Error>(())
    /// ```
    pub unsafe fn compact(&self) -> Result<Compacted> {
        // SAFETY: the caller's promise.
        unsafe { self.compact_within(None) }
    }

    /// As [`compact`](Self::compact), but it skips each handle that has live bytes outside `blocks`: the address and the
    /// size of each block that may be copied. For the C interface, and not part of this crate's.
    ///
    /// # Safety
    /// As for `compact`, for those blocks alone, which must stay live meanwhile.
    #[doc(hidden)]
    pub unsafe fn compact_only(&self, blocks: &[(u64, u64)]) -> Result<Compacted> {
        // SAFETY: the caller's promise.
        unsafe { self.compact_within(Some(blocks)) }
    }

    unsafe fn compact_within(&self, blocks: Option<&[(u64, u64)]>) -> Result<Compacted> {
        self.shared.process.check()?;
        let (shared, mut turn) = (&self.shared, self.shared.turn());
        turn.pages.repair()?;
        turn.collect_all(&shared.arenas);
        drop(turn);
        shared.meter.synchronize_device()?;
        let trimmed = self.trim(0)?;
        let mut report =
            Compacted { released_bytes: trimmed.released_bytes, held_bytes: trimmed.held_bytes, ..Default::default() };
        if shared.upstream.is_none() {
            let (stream, mut turn) = (shared.own_stream(&shared.copy_stream)?, shared.turn());
            // SAFETY: the caller's promise, and the work from before is over.
            unsafe { turn.split_all(blocks, stream, &mut report) }?;
            turn.follow_soft_limit();
            report.held_bytes = turn.held();
        }
        Ok(report)
    }
}

impl Turn<'_> {
    /// Those that need least room go first, as each makes room for the next.
    unsafe fn split_all(
        &mut self,
        blocks: Option<&[(u64, u64)]>,
        stream: &Stream,
        report: &mut Compacted,
    ) -> Result<()> {
        let fences = self.outstanding();
        self.wait_unless_capturing(&fences)?;
        let mut splits = self.partly_used();
        splits.sort_by_key(|(_, kept)| range::total(kept));
        let loose = blocks.map(|blocks| self.free_or_in(blocks));
        for (home, kept) in splits {
            let (copied, before) = (range::total(&kept), self.held());
            let freed = home.len() - copied;
            let allowed = loose.as_ref().is_none_or(|loose| range::parts_outside(home, loose).next().is_none());
            let split = (allowed && copied <= self.room_under(self.policy.most)).then(|| {
                // SAFETY: the caller's promise. The other pages are unowned, and their fences have passed.
                unsafe { self.pages.split(home, &kept, stream.driver_stream()) }
            });
            let spoiled = match split {
                Some(Ok(spoiled)) => spoiled,
                Some(Err(error)) if !error.is_device_full() => return Err(error),
                _ => {
                    report.skipped_bytes += freed;
                    continue;
                }
            };
            let (arenas, class) = (self.arenas(), self.class_of(home));
            self.unowned.remove(&range::parts_outside(home, &kept).collect::<Vec<_>>(), drop);
            self.spoil_views(arenas, spoiled);
            self.peak_held = self.peak_held.max(before + copied);
            self.count_release(class, freed);
            self.demand = self.demand.min(self.held());
            self.policy.initial = self.policy.initial.min(self.held());
            report.released_bytes += freed;
            report.copied_bytes += copied;
        }
        Ok(())
    }

    /// The home ranges of `blocks`, and all that is free for anyone, sorted.
    fn free_or_in(&self, blocks: &[(u64, u64)]) -> Vec<Range> {
        let blocks = blocks.iter().map(|&(at, size)| Range::new(at, size.next_multiple_of(GRAIN)));
        let mut ranges: Vec<_> = blocks.flat_map(|block| self.pages.homes_of(block)).collect();
        ranges.sort_unstable();
        ranges.dedup();
        ranges.extend(self.unowned.ready.ranges(0));
        range::merge(&mut ranges);
        ranges
    }

    /// Each handle that has a whole page free, and the runs of its other pages.
    fn partly_used(&self) -> Vec<(Range, Vec<Range>)> {
        let (page, mut free) = (self.policy.page, self.unowned.ready.ranges(0).collect());
        range::merge(&mut free);
        let pages = free.iter().map(|run| Range { at: run.at.next_multiple_of(page), end: run.end / page * page });
        let pages: Vec<_> = pages.filter(|run| run.at < run.end).collect();
        let partly_free = self.pages.handles_over(Range::ALL).filter(|&home| range::parts_in(home, &pages).count() > 0);
        partly_free.map(|home| (home, range::parts_outside(home, &pages).collect())).collect()
    }
}
