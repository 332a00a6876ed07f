//! Free ranges that are in no arena, each with the fences that it waits for.
//!
//! Ranges merge only when they wait for the same fences, so none ever loses a fence or gains a false one.

#[cfg(test)]
mod tests;

use std::collections::VecDeque;

use crate::order::{Fence, Fences, Tenant};
use crate::range::{Range, RangeSet};

use super::request::{Class, Request};

/// Past this many batches, a new one joins the last from the same streams. That bounds the events in use,
/// at the price of a later fence than it needed.
const MAX_BATCHES: usize = 1024;

/// Ranges that wait for the same fences.
#[derive(Default)]
pub(super) struct Batch {
    pub fences: Fences,
    ranges: [RangeSet; 2],
}

impl Batch {
    pub fn new(fences: Fences) -> Self {
        Self { fences, ranges: Default::default() }
    }

    pub fn of(fences: Fences, class: Class, range: Range) -> Self {
        let mut batch = Self::new(fences);
        batch.insert(class, range);
        batch
    }

    pub fn insert(&mut self, class: Class, range: Range) {
        self.ranges[class as usize].insert(range);
    }

    pub fn bytes_in(&self, range: Range) -> u64 {
        self.ranges.iter().map(|set| set.bytes_in(range)).sum()
    }

    /// Its ranges of at least `min` bytes.
    pub fn ranges(&self, min: u64) -> impl Iterator<Item = Range> {
        self.ranges.iter().flat_map(move |set| set.at_least(min))
    }

    fn sets(&self, class: Option<Class>) -> &[RangeSet] {
        class.map_or(&self.ranges, |class| std::slice::from_ref(&self.ranges[class as usize]))
    }

    fn absorb(&mut self, other: Self) {
        self.fences.extend(other.fences.iter().cloned());
        self.ranges.iter_mut().zip(other.ranges).for_each(|(mine, theirs)| mine.absorb(theirs));
    }

    /// Whether it waits only for a hand-over that is not recorded yet, which may be for long, and which others share.
    fn awaits_handover(&self) -> bool {
        self.fences.iter().all(|fence| fence.is_a_clients() && !fence.has_event())
    }

    fn is_empty(&self) -> bool {
        self.ranges.iter().all(|set| set.count() == 0)
    }
}

/// Which of the unowned ranges a stream is prepared to take.
#[derive(Debug, Clone, Copy)]
pub(super) struct Reach {
    pub tenant: Tenant,
    /// `None` for both.
    pub class: Option<Class>,
    /// How many of the oldest batches it will wait for.
    pub waits: usize,
    /// The fences that it will wait for.
    pub accepts: fn(&Fence) -> bool,
    /// Shorter ranges are not worth looking at.
    pub min: u64,
}

impl Reach {
    /// The ranges of `class` that `tenant` can have with no wait.
    pub fn new(tenant: Tenant, class: Class, min: u64) -> Self {
        Self { tenant, class: Some(class), waits: 0, accepts: |fence| !fence.is_promised(), min }
    }
}

#[derive(Default)]
pub(super) struct Unowned {
    /// What waits for nothing.
    pub ready: Batch,
    /// Oldest first.
    pending: VecDeque<Batch>,
}

impl Unowned {
    pub fn add(&mut self, mut batch: Batch) {
        let full = self.pending.len() >= MAX_BATCHES;
        let shares_handover = batch.awaits_handover();
        if batch.fences.settle(Fence::known_passed) || batch.is_empty() {
            batch.fences = Fences::default();
            self.ready.absorb(batch);
        } else if full && let Some(like) = self.pending.iter_mut().rfind(|old| old.fences.same_streams(&batch.fences)) {
            like.absorb(batch);
        } else if let Some(same) =
            self.pending.iter_mut().rfind(|old| shares_handover && old.fences.same_points(&batch.fences))
        {
            same.absorb(batch);
        } else {
            self.pending.push_back(batch);
        }
    }

    /// Makes ready the batches whose fences have passed. A busy stream is asked only once.
    pub fn poll(&mut self) {
        let mut busy = Fences::default();
        let mut has_passed = |fence: &Fence| {
            if busy.iter().any(|earlier| fence.covers(earlier)) {
                return fence.known_passed();
            }
            let passed = fence.poll();
            busy.extend((!passed && fence.has_event()).then(|| fence.clone()));
            passed
        };
        let mut moving = Vec::new();
        self.pending.retain_mut(|batch| {
            let before = batch.fences.iter().len();
            let passed = batch.fences.settle(&mut has_passed);
            let moves = passed || batch.fences.iter().len() < before && batch.awaits_handover();
            moving.extend(moves.then(|| std::mem::take(batch)));
            !moves
        });
        moving.into_iter().for_each(|batch| self.add(batch));
    }

    /// Replaces each fence that the driver refused to record, as no poll would see it pass, by a `later` one of its stream.
    pub fn renew(&mut self, mut later: impl FnMut(Tenant) -> Option<Fence>) {
        for batch in &mut self.pending {
            let unrecorded =
                batch.fences.iter().filter(|fence| !fence.has_event() && !fence.is_promised() && !fence.is_a_clients());
            let renewed: Vec<_> = unrecorded.filter_map(|fence| later(fence.tenant())).collect();
            batch.fences.extend(renewed);
        }
    }

    pub fn pending_batches(&self) -> usize {
        self.pending.len()
    }

    pub fn batches(&self) -> impl Iterator<Item = &Batch> {
        [&self.ready].into_iter().chain(&self.pending)
    }

    /// A range within `reach` that holds `request`: the shortest for a small block, and the lowest for a large.
    pub fn fit(&self, reach: Reach, request: Request) -> Option<Range> {
        let fitting = self.sets(reach).map(|set| set.at_least(request.padded()));
        match request.class {
            Class::Small => fitting.filter_map(|mut ranges| ranges.next()).min_by_key(|range| range.len()),
            Class::Large => fitting.flatten().min(),
        }
    }

    pub fn ranges(&self, reach: Reach) -> impl Iterator<Item = Range> {
        self.sets(reach).flat_map(move |set| set.at_least(reach.min))
    }

    /// Every range of at least `min` bytes, whatever it waits for.
    pub fn all_ranges(&self, min: u64) -> impl Iterator<Item = Range> {
        self.batches().flat_map(move |batch| batch.ranges(min))
    }

    /// The age of the youngest batch that has part of `range`: 0 if none is pending.
    pub fn age_of(&self, range: Range) -> usize {
        self.pending.iter().rposition(|batch| batch.bytes_in(range) > 0).map_or(0, |index| index + 1)
    }

    pub fn has_all_of(&self, range: Range) -> bool {
        self.batches().map(|batch| batch.bytes_in(range)).sum::<u64>() == range.len()
    }

    /// What `tenant` must wait for before it uses `ranges`.
    pub fn fences_over(&self, ranges: &[Range], tenant: Tenant) -> Fences {
        self.each_fence_over(ranges, tenant).into_iter().collect()
    }

    /// As `fences_over`, but not merged: one with no event is seen to pass only when it is waited for itself.
    pub fn each_fence_over(&self, ranges: &[Range], tenant: Tenant) -> Vec<Fence> {
        let touched = |batch: &&Batch| batch.ranges.iter().any(|set| ranges.iter().any(|&range| set.overlaps(range)));
        self.pending.iter().filter(touched).flat_map(|batch| batch.fences.binding(tenant)).cloned().collect()
    }

    /// What must pass for all that is within `reach` to need no wait, oldest first.
    pub fn fences_within(&self, reach: Reach) -> Vec<Fence> {
        let useful = |batch: &&Batch| batch.sets(reach.class).iter().any(|set| set.count() > 0);
        self.within(reach).filter(useful).flat_map(|batch| batch.fences.binding(reach.tenant)).cloned().collect()
    }

    /// Removes whatever part of `ranges` is here. The caller has dealt with `fences_over` them.
    pub fn remove(&mut self, ranges: &[Range], mut taken: impl FnMut(Range)) {
        for set in [&mut self.ready].into_iter().chain(&mut self.pending).flat_map(|batch| &mut batch.ranges) {
            ranges.iter().for_each(|&range| set.remove(range, &mut taken));
        }
        self.pending.retain(|batch| !batch.is_empty());
    }

    /// The ranges of `class` that `tenant` may have for nothing once it has waited for `waited`.
    pub fn covered_by(&self, waited: &Fences, class: Class, tenant: Tenant) -> Vec<Range> {
        let covered = |batch: &&Batch| batch.fences.binding(tenant).all(|f| waited.iter().any(|have| have.covers(f)));
        self.pending.iter().filter(covered).flat_map(|batch| batch.ranges[class as usize].at_least(0)).collect()
    }

    pub fn bookkeeping_bytes(&self) -> usize {
        let ranges: usize = self.batches().flat_map(|batch| &batch.ranges).map(RangeSet::count).sum();
        self.pending.capacity() * size_of::<Batch>() + 3 * ranges * size_of::<Range>()
    }

    fn sets(&self, reach: Reach) -> impl Iterator<Item = &RangeSet> {
        self.within(reach).flat_map(move |batch| batch.sets(reach.class))
    }

    fn within(&self, reach: Reach) -> impl Iterator<Item = &Batch> {
        let is_within = move |age: usize, batch: &Batch| {
            batch.fences.binding(reach.tenant).all(|fence| age <= reach.waits && (reach.accepts)(fence))
        };
        self.batches().enumerate().filter_map(move |(age, batch)| is_within(age, batch).then_some(batch))
    }
}
