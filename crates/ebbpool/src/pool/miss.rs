//! The miss path: the order in which the pool looks for memory that a stream's arena does not have.
//!
//! Each step costs more than the one before. [`Search`] carries them out.

use crate::block::Block;
use crate::error::Result;
use crate::fit::GRAIN;
use crate::range::{self, Range};

use super::policy::{self, LEAST_WORTH_TAKING};
use super::request::{Class, SMALL};
use super::search::Search;
use super::unowned::Reach;

/// Returns from the caller if a step found a block.
macro_rules! attempt {
    ($step:expr) => {
        if let Some(block) = $step? {
            return Ok(Some(block));
        }
    };
}

impl Search<'_> {
    /// `None` means out of memory.
    pub fn run(&mut self) -> Result<Option<Block>> {
        let (request, policy) = (self.request, self.central.policy);
        let near = Reach {
            tenant: self.tenant,
            class: Some(request.class),
            waits: 0,
            min: policy::least_useful(request.class),
        };

        // 1. Memory that belongs to no stream, or that has come free since we last looked.
        attempt!(self.lease(near));
        self.central.settle(self.arenas);
        attempt!(self.join(near));

        let wanted = self.central.census(self.arenas) + request.size;
        if wanted > policy.most {
            return Ok(None);
        }
        self.demand = self.central.demand.max(wanted);
        let (held, streams) = (self.central.pages.held(), self.central.occupied.len());
        // An initial size is used up before the pool grows.
        let may_grow = held == 0 || held > policy.initial;

        // 2. Other streams' memory whose fence has passed, unless this stream has been taking it too often.
        if let Some(span) = self.worth_taking(near) {
            if !self.pay_ration() && may_grow {
                attempt!(self.grow(near, policy.generous(self.demand, streams)));
            }
            self.collect(&[request.class], near.min, span);
            attempt!(self.join(near));
        }

        // 3. Growth, while held memory is reasonable.
        if may_grow {
            attempt!(self.grow(near, policy.reasonable(self.demand, streams)));
        }

        // 4. Memory behind a wait, and the other class's if much of that is idle.
        attempt!(self.by_age(near, Self::join));
        if policy.should_mix(request, self.idle(request.class.other()), held, self.central.small_bytes) {
            self.collect(&[request.class.other()], SMALL, Range::ALL);
            attempt!(self.by_age(Reach { class: None, ..near }, Self::join));
        }

        // 5. Growth, up to the limit or the slack.
        attempt!(self.grow(near, policy.ceiling(self.demand)));

        // 6. Moving pages: of this class, then of both, then with every last fragment.
        self.collect(&[request.class], SMALL, Range::ALL);
        attempt!(self.by_age(Reach { min: SMALL, ..near }, Self::stitch));
        for min in [SMALL, GRAIN] {
            self.collect(&Class::ALL, min, Range::ALL);
            let all = Reach { class: None, min, ..near };
            attempt!(self.by_age(all, Self::stitch));
            attempt!(self.grow_and_stitch(Reach { waits: usize::MAX, ..all }));
        }
        Ok(None)
    }

    /// Tries `step` with no wait, and then waiting for more and more batches, oldest first. An older fence
    /// passes sooner, and a later one may be behind work that waits for us.
    fn by_age(&mut self, reach: Reach, step: fn(&mut Self, Reach) -> Result<Option<Block>>) -> Result<Option<Block>> {
        let mut waits = 0;
        loop {
            attempt!(step(self, Reach { waits, ..reach }));
            if waits >= self.central.unowned.pending_batches() {
                return Ok(None);
            }
            waits += 1 + waits / 8;
        }
    }

    /// The addresses in which to take other streams' free ranges.
    ///
    /// For a large block, that is the lowest run of free ranges that holds it, whoever owns them, or else the
    /// one that growth would extend. Lowest first keeps long-lived blocks out of the longest ranges.
    fn worth_taking(&self, reach: Reach) -> Option<Range> {
        let (class, occupied) = (self.request.class, &self.central.occupied);
        if class == Class::Small || occupied.len() == 1 {
            let others = occupied.iter().filter(|&&slot| slot != self.tenant.slot());
            return others
                .map(|&slot| self.idle_in(slot, class))
                .any(|idle| idle >= LEAST_WORTH_TAKING)
                .then_some(Range::ALL);
        }
        let mut runs: Vec<_> = self.central.unowned.ranges(reach).collect();
        for &slot in occupied {
            runs.extend(self.arenas.lock(slot).heap.fit(class).free_ranges(reach.min).map(Range::from));
        }
        range::merge(&mut runs);
        let fits = runs.iter().find(|run| run.len() >= self.request.padded());
        fits.or_else(|| runs.iter().find(|run| self.central.pages.room_at(class.zone(), run.end) > 0)).copied()
    }

    fn idle_in(&self, slot: usize, class: Class) -> u64 {
        self.arenas.lock(slot).heap.fit(class).free_ranges(SMALL).map(|free| free.range.len()).sum()
    }

    /// The free bytes of `class` in the whole pool, without the fragments.
    fn idle(&self, class: Class) -> u64 {
        let all = Reach { tenant: self.tenant, class: Some(class), waits: usize::MAX, min: SMALL };
        let unowned = self.central.unowned.ranges(all).map(|range| range.len());
        self.central.occupied.iter().map(|&slot| self.idle_in(slot, class)).chain(unowned).sum()
    }

    fn pay_ration(&self) -> bool {
        let arena = &mut *self.arenas.lock(self.tenant.slot());
        arena.tenancy.as_mut().is_some_and(|tenancy| tenancy.ration.pay(arena.tally.allocations, self.request.len))
    }

    /// Takes the free ranges of `classes` in `span` from every heap but the one that the request is for.
    fn collect(&mut self, classes: &[Class], min: u64, span: Range) {
        let others: Vec<_> = classes.iter().copied().filter(|&class| class != self.request.class).collect();
        for slot in self.central.occupied.clone() {
            let classes = if slot == self.tenant.slot() { &others } else { classes };
            self.central.collect(&mut self.arenas.lock(slot), classes, min, span);
        }
        self.central.unowned.poll();
    }
}
