//! Looking at the whole pool at once: statistics, what live blocks pin, and the invariant.

use crate::error::{Error, OutOfMemory};
use crate::lock::BiasedGuard;
use crate::range::{self, Range};

use super::arena::Arena;
use super::central::Central;
use super::request::Class;
use super::stats::Stats;
use super::table::Arenas;

/// Every arena, locked, so that the figures agree with each other.
fn freeze(arenas: &Arenas) -> Vec<BiasedGuard<'_, Arena>> {
    arenas.all().map(|arena| arena.lock()).collect()
}

impl Central {
    pub fn stats(&self, arenas: &Arenas) -> Stats {
        let arenas = freeze(arenas);
        let mut sum = self.departed;
        arenas.iter().for_each(|arena| sum.add(&arena.tally));
        let shared = self.pages.bookkeeping_bytes() + self.unowned.bookkeeping_bytes();
        let [memory_calls, fence_calls, background_calls] = self.meter.counts();
        Stats {
            live_bytes: sum.live as u64,
            peak_live_bytes: self.peak_live.max((sum.peak as u64).min(self.pages.held())),
            held_bytes: self.pages.held(),
            peak_held_bytes: self.peak_held.max(self.pages.held()),
            allocations: sum.allocations,
            frees: sum.frees,
            failed_allocations: self.failed_allocations,
            pages_moved: self.pages_moved,
            driver_calls: memory_calls + fence_calls,
            fence_calls,
            background_calls,
            bookkeeping_bytes: (shared + arenas.iter().map(|arena| arena.bookkeeping_bytes()).sum::<usize>()) as u64,
        }
    }

    /// The bytes of the pages that live blocks touch.
    pub fn touched(&mut self, arenas: &Arenas) -> u64 {
        let page = self.policy.page;
        self.settle(arenas);
        let whole_pages = |run: &Range| (run.end / page * page).saturating_sub(run.at.next_multiple_of(page));
        self.mapped() - self.free_runs(&freeze(arenas)).iter().map(whole_pages).sum::<u64>()
    }

    pub fn out_of_memory(&mut self, arenas: &Arenas, requested_bytes: u64) -> Error {
        self.failed_allocations += 1;
        self.settle(arenas);
        let live_bytes = self.census(arenas);
        let free = self.free_runs(&freeze(arenas));
        let movable: u64 = free.iter().filter_map(|&run| self.pages.boundaries(run)).map(Range::len).sum();
        Error::OutOfMemory(Box::new(OutOfMemory {
            requested_bytes,
            live_bytes,
            held_bytes: self.pages.held(),
            limit_bytes: self.policy.limit,
            pinned_bytes: (self.mapped() - movable).saturating_sub(live_bytes),
            device_free_bytes: self.meter.memory_call().memory().ok().map(|memory| memory.free_bytes),
        }))
    }

    /// Asserts `held = live + free + pending`: that those ranges tile the handles, with no overlap.
    pub fn check(&self, arenas: &Arenas) {
        let arenas = freeze(arenas);
        let mut all = self.free_runs(&arenas);
        all.extend(arenas.iter().flat_map(|arena| Class::ALL.map(|class| arena.heap.fit(class).check())).flatten());
        range::merge(&mut all);
        let mut handles = self.pages.handles_over(Range::ALL).collect();
        range::merge(&mut handles);
        assert_eq!(all, handles, "live, free and pending ranges do not tile the held memory");
        assert_eq!(handles.iter().map(|range| range.len()).sum::<u64>(), self.mapped());
        assert!(self.pages.held() <= self.policy.most, "more is held than the limit allows");
    }

    fn mapped(&self) -> u64 {
        self.pages.held() - self.pages.unreleased()
    }

    /// All free memory, whoever owns it and whatever it waits for, merged and by address.
    fn free_runs(&self, arenas: &[BiasedGuard<'_, Arena>]) -> Vec<Range> {
        let fits = arenas.iter().flat_map(|arena| Class::ALL.map(|class| arena.heap.fit(class)));
        let mut runs =
            fits.flat_map(|fit| fit.free_ranges(0)).map(Range::from).chain(self.unowned.all_ranges()).collect();
        range::merge(&mut runs);
        runs
    }
}
