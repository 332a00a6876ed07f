//! Looking at the whole pool at once: statistics, what live blocks pin, and the invariant.

use crate::error::{Error, OutOfMemory};
use crate::lock::BiasedGuard;
use crate::range::{self, Range};
use crate::resource::Trimmed;

use super::arena::Arena;
use super::central::Central;
use super::stats::Stats;
use super::table::Arenas;

/// Every arena, locked, so that the figures agree with each other.
pub(super) fn freeze(arenas: &Arenas) -> Vec<BiasedGuard<'_, Arena>> {
    arenas.all().map(|arena| arena.lock()).collect()
}

impl Central {
    pub fn stats(&self, arenas: &Arenas) -> Stats {
        let arenas = freeze(arenas);
        let mut sum = self.departed;
        arenas.iter().for_each(|arena| sum.add(&arena.tally));
        let shared =
            self.pages.bookkeeping_bytes() + self.chunks.bookkeeping_bytes() + self.unowned.bookkeeping_bytes();
        let [memory_calls, fence_calls, background_calls] = self.meter.counts();
        Stats {
            live_bytes: sum.live as u64,
            peak_live_bytes: self.peak_live.max((sum.highest() as u64).min(self.peak_held)),
            held_bytes: self.held(),
            peak_held_bytes: self.peak_held.max(self.held()),
            released_bytes: self.released_bytes,
            chunked: self.policy.chunked,
            allocations: sum.allocations,
            frees: sum.frees,
            failed_allocations: self.failed_allocations,
            pages_moved: self.pages_moved,
            collections: self.reclaim.collections,
            early_collections: self.reclaim.early_collections,
            collection_time: self.reclaim.time,
            early_collection_time: self.reclaim.early_time,
            driver_calls: memory_calls + fence_calls,
            fence_calls,
            background_calls,
            bookkeeping_bytes: (shared + arenas.iter().map(|arena| arena.bookkeeping_bytes()).sum::<usize>()) as u64,
        }
    }

    /// The bytes of the pages that live blocks touch. A chunk may start anywhere, so its pages count from there.
    pub fn touched(&mut self, arenas: &Arenas) -> u64 {
        self.settle(arenas);
        let (page, free) = (self.policy.page, self.free_runs(arenas));
        let touched_in = |unit: Range| {
            let mut counted = 0;
            let new_pages = range::parts_outside(unit, &free).map(|run| {
                let first = std::mem::replace(&mut counted, (run.end - unit.at).div_ceil(page));
                counted - first.max((run.at - unit.at) / page)
            });
            unit.len().min(new_pages.sum::<u64>() * page)
        };
        self.units_over(Range::ALL).map(touched_in).sum()
    }

    /// What is left after `released_bytes` have gone. It polls no fence, so what a trim had to leave still shows as
    /// pending.
    pub fn remains(&mut self, arenas: &Arenas, released_bytes: u64) -> Trimmed {
        let (live, whole) = (self.census(arenas), self.free_units(arenas, 0));
        let in_service: u64 = self.units_over(Range::ALL).map(Range::len).sum();
        let pending = whole.iter().filter(|&&unit| self.unowned.age_of(unit) > 0);
        Trimmed {
            released_bytes,
            held_bytes: self.held(),
            pinned_bytes: (in_service - range::total(&whole)).saturating_sub(live),
            pending_bytes: pending.map(|unit| unit.len()).sum(),
        }
    }

    pub fn out_of_memory(&mut self, arenas: &Arenas, requested_bytes: u64) -> Error {
        self.settle(arenas);
        let Trimmed { held_bytes, pinned_bytes, .. } = self.remains(arenas, 0);
        Error::OutOfMemory(Box::new(OutOfMemory {
            requested_bytes,
            live_bytes: self.census(arenas),
            held_bytes,
            limit_bytes: self.policy.limit,
            pinned_bytes,
            device_free_bytes: self.meter.memory_call().memory().ok().map(|memory| memory.free_bytes),
        }))
    }

    /// Asserts `held = live + free + pending`: that those ranges tile the handles, with no overlap.
    pub fn check(&self, arenas: &Arenas) {
        let arenas = freeze(arenas);
        let mut all = arenas.iter().flat_map(|arena| arena.heap.check()).chain(self.unowned.all_ranges(0)).collect();
        range::merge(&mut all);
        let mut units = self.units_over(Range::ALL).collect();
        range::merge(&mut units);
        assert_eq!(all, units, "live, free and pending ranges do not tile the held memory");
        let between = self.pages.unreleased() + self.transfers.leaving;
        assert_eq!(range::total(&units) + between, self.held());
        assert!(self.held() <= self.policy.most.max(self.policy.held_before), "more is held than the limit allows");
    }

    /// All free memory, whoever owns it and whatever it waits for, merged and by address.
    fn free_runs(&self, arenas: &Arenas) -> Vec<Range> {
        let mut runs: Vec<_> = self.unowned.all_ranges(0).collect();
        freeze(arenas).iter_mut().for_each(|arena| runs.extend(arena.heap.free_ranges(0)));
        range::merge(&mut runs);
        runs
    }
}
