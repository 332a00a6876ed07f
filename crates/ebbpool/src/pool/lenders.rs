//! Which other streams a miss takes free memory from.

use crate::backend::thread_number;
use crate::range::{self, Range};

use super::policy::WORTH_TAKING;
use super::request::{Class, SMALL};
use super::search::Search;
use super::unowned::Reach;

impl Search<'_> {
    /// The slots of the streams worth taking from before the pool grows, and the addresses to take.
    ///
    /// For a large block, that is the lowest run of free ranges that holds it, whoever owns them, or else the
    /// one that growth would extend. Lowest first keeps long-lived blocks out of the longest ranges.
    pub fn lenders(&self, reach: Reach) -> (Vec<usize>, Range) {
        let (class, mut others) = (self.request.class, self.approachable());
        if class == Class::Small || others.is_empty() {
            others.retain(|&slot| self.idle_in(slot, class) >= WORTH_TAKING);
            return (others, Range::ALL);
        }
        let mut owned = Vec::new();
        for &slot in others.iter().chain([&self.tenant.slot()]) {
            owned.extend(self.arenas.lock(slot).heap.fit(class).free_ranges(reach.min).map(|free| (slot, free.range)));
        }
        let mut runs = owned.iter().map(|&(_, range)| range).chain(self.central.unowned.ranges(reach)).collect();
        range::merge(&mut runs);
        let fits = runs.iter().find(|run| run.len() >= self.request.padded());
        let extensible = || runs.iter().find(|run| self.central.pages.room_at(class.zone(), run.end) > 0);
        let span = fits.or_else(extensible).copied().unwrap_or(Range::new(0, 0));
        let owners = owned.iter().filter(|(slot, range)| *slot != self.tenant.slot() && range.overlap(span).is_some());
        others = owners.map(|&(slot, _)| slot).collect();
        others.dedup();
        (others, span)
    }

    /// The other streams, without those that another thread is busy with if the request is modest. Threads
    /// that took from each other would never stop missing, and so would take turns at the central lock.
    pub fn approachable(&self) -> Vec<usize> {
        // A thread that only queues at the central lock looks quiet until each of the others has had its turn.
        let (thread, quiet) = (thread_number(), 2 * self.central.occupied.len() as u64);
        let mut slots: Vec<_> = self.central.occupied.iter().copied().collect();
        slots.retain(|&slot| {
            let arena = &mut *self.arenas.lock(slot);
            let Some(tenancy) = &mut arena.tenancy else { return false };
            if slot == self.tenant.slot() {
                tenancy.thread = thread;
                return false;
            }
            self.request.len >= WORTH_TAKING || tenancy.thread == thread || arena.tally.quiet > quiet
        });
        slots
    }

    /// Whether this stream may take from others now. If so, it is charged for that.
    pub fn pay_ration(&self) -> bool {
        let arena = &mut *self.arenas.lock(self.tenant.slot());
        let shares = self.demand / self.request.len;
        arena.tenancy.as_mut().is_some_and(|tenancy| tenancy.takings.pay(arena.tally.allocations, shares))
    }

    /// Takes the other class's free ranges, if so much of it is idle that this request should use it.
    pub fn mix(&mut self) -> bool {
        let (other, mut slots) = (self.request.class.other(), self.approachable());
        slots.push(self.tenant.slot());
        let all = Reach { waits: usize::MAX, ..Reach::new(self.tenant, other, SMALL) };
        let unowned = self.central.unowned.ranges(all).map(Range::len);
        let idle = slots.iter().map(|&slot| self.idle_in(slot, other)).chain(unowned).sum();
        let central = &self.central;
        let mix = self.policy.should_mix(self.request, idle, central.held(), central.small_bytes);
        if mix {
            self.collect_from(slots, &[other], SMALL, Range::ALL);
        }
        mix
    }

    fn idle_in(&self, slot: usize, class: Class) -> u64 {
        self.arenas.lock(slot).heap.fit(class).free_ranges(SMALL).map(|free| free.range.len()).sum()
    }

    /// Takes the free ranges of `classes` from every heap but the one that the request is for.
    pub fn collect(&mut self, classes: &[Class], min: u64) {
        self.collect_from(self.central.occupied.iter().copied().collect(), classes, min, Range::ALL);
    }

    pub fn collect_from(&mut self, slots: Vec<usize>, classes: &[Class], min: u64, span: Range) {
        let others: Vec<_> = classes.iter().copied().filter(|&class| class != self.request.class).collect();
        for &slot in &slots {
            let (mut arena, is_own) = (self.arenas.lock(slot), slot == self.tenant.slot());
            let took = self.central.collect(&mut arena, if is_own { &others } else { classes }, min, span);
            if took && !is_own && self.central.pages_moved > 0 {
                arena.note_trade();
                self.arenas.lock(self.tenant.slot()).note_trade();
            }
            // Its thread may have freed one block and allocated the next since the search began.
            drop(arena);
            self.central.take_deferred(self.arenas, slot);
        }
        if !slots.is_empty() {
            self.central.poll();
        }
    }
}
