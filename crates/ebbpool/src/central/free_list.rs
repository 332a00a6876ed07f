//! Free ranges that are in no arena, each with the fences that it waits for.
//!
//! Ranges merge only when they wait for the same fences, so none ever loses a fence or gains a false one.

#[cfg(test)]
mod tests;

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use crate::base::{Range, RangeSet, range};
use crate::policy::{Class, Request};
use crate::stream::{EventPool, Fence, Fences, OwnerId};
use crate::tuning::MAX_BATCHES;

/// The place in a batch, after the classes, of the ranges on host pages. No request is shown those.
const OFFLOADED: usize = 2;

/// Ranges that wait for the same fences.
#[derive(Default)]
pub(crate) struct Batch {
    fences: Fences,
    ranges: [RangeSet; 3],
}

impl Batch {
    pub fn new(fences: impl IntoIterator<Item = Fence>) -> Self {
        Self { fences: fences.into_iter().collect(), ranges: Default::default() }
    }

    pub fn fences(&self) -> &Fences {
        &self.fences
    }

    pub fn of(fences: impl IntoIterator<Item = Fence>, class: Class, range: Range) -> Self {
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

    /// Its ranges on the device of at least `min` bytes.
    pub fn ranges(&self, min: u64) -> impl Iterator<Item = Range> {
        self.sets(None).iter().flat_map(move |set| set.at_least(min))
    }

    /// The same on host pages.
    pub fn offloaded(&self, min: u64) -> impl Iterator<Item = Range> {
        self.ranges[OFFLOADED].at_least(min)
    }

    /// Sets aside what it has of `offloaded`, which is sorted.
    fn set_aside(&mut self, offloaded: &[Range]) {
        if offloaded.is_empty() {
            return;
        }
        let [small, large, aside] = &mut self.ranges;
        for set in [small, large] {
            let parts: Vec<_> = set.at_least(0).flat_map(|free| range::parts_in(free, offloaded)).collect();
            parts.into_iter().for_each(|part| set.remove(part, |taken| aside.insert(taken)));
        }
    }

    fn sets(&self, class: Option<Class>) -> &[RangeSet] {
        class.map_or(&self.ranges[..OFFLOADED], |class| std::slice::from_ref(&self.ranges[class as usize]))
    }

    fn absorb(&mut self, other: Self) {
        self.fences.extend(other.fences.iter().cloned());
        self.ranges.iter_mut().zip(other.ranges).for_each(|(mine, theirs)| mine.absorb(theirs));
    }

    /// Whether it waits only for a global fence that is not recorded yet, which may be for long, and which others share.
    fn awaits_global_fence(&self) -> bool {
        self.fences.iter().all(|fence| fence.belongs_to_client() && !fence.has_event())
    }

    fn is_empty(&self) -> bool {
        self.ranges.iter().all(|set| set.count() == 0)
    }
}

/// Which of the central ranges a stream is prepared to take.
#[derive(Debug, Clone, Copy)]
pub(crate) struct RangeFilter {
    pub owner: OwnerId,
    /// `None` for both.
    pub class: Option<Class>,
    /// Whether it will have ranges on large handles, which a small block would pin.
    pub may_pin: bool,
    /// How many of the oldest batches it will wait for.
    pub waits: usize,
    /// The fences that it will wait for.
    pub accepts: fn(&Fence) -> bool,
    /// Shorter ranges are not worth looking at.
    pub min: u64,
}

impl RangeFilter {
    /// The ranges of `class` that `owner` can have with no wait.
    pub fn new(owner: OwnerId, class: Class, min: u64) -> Self {
        Self { owner, class: Some(class), may_pin: true, waits: 0, accepts: |fence| !fence.is_deferred(), min }
    }

    pub fn with_waits(self) -> Self {
        Self { waits: usize::MAX, ..self }
    }
}

pub(crate) struct CentralFreeList {
    events: Arc<EventPool>,
    /// What waits for nothing.
    ready: Batch,
    /// Oldest first.
    pending: VecDeque<Batch>,
    /// A fence that a brief wait gave up on, and the time that such waits have wasted since.
    late: Option<(Fence, Duration)>,
    /// The addresses of host pages, sorted.
    offloaded: Vec<Range>,
}

impl CentralFreeList {
    pub fn new(events: Arc<EventPool>) -> Self {
        Self { events, ready: Batch::default(), pending: VecDeque::new(), late: None, offloaded: Vec::new() }
    }

    pub fn ready(&self) -> &Batch {
        &self.ready
    }

    /// What is left of a brief wait's `timeout`, if anything. A fence that is late uses it up until it has passed: it may
    /// be behind a message that this thread has yet to send.
    pub fn remaining(&mut self, timeout: Duration) -> Option<Duration> {
        self.late.take_if(|(late, _)| late.poll());
        timeout.checked_sub(self.late.as_ref().map_or(Duration::ZERO, |late| late.1)).filter(|left| !left.is_zero())
    }

    pub fn timed_out(&mut self, late: Fence, timeout: Duration) {
        self.late.get_or_insert((late, Duration::ZERO)).1 += timeout;
    }

    /// From now on just these addresses, which are sorted, serve no request. Any other rejoins its class.
    pub fn set_offloaded(&mut self, offloaded: Vec<Range>, class_of: impl Fn(Range) -> Class) {
        for batch in [&mut self.ready].into_iter().chain(&mut self.pending) {
            std::mem::take(&mut batch.ranges[OFFLOADED])
                .at_least(0)
                .for_each(|range| batch.insert(class_of(range), range));
            batch.set_aside(&offloaded);
        }
        self.offloaded = offloaded;
    }

    pub fn is_offloaded(&self, range: Range) -> bool {
        range::parts_in(range, &self.offloaded).next().is_some()
    }

    /// Every range on host pages, whatever it waits for.
    pub fn all_offloaded(&self) -> impl Iterator<Item = Range> {
        self.batches().flat_map(|batch| batch.offloaded(0))
    }

    pub fn has_pending_offloaded(&self) -> bool {
        self.pending.iter().any(|batch| batch.ranges[OFFLOADED].count() > 0)
    }

    pub fn add(&mut self, mut batch: Batch) {
        batch.set_aside(&self.offloaded);
        let full = self.pending.len() >= MAX_BATCHES;
        let shares_global_fence = batch.awaits_global_fence();
        if batch.fences.drop_passed(Fence::known_passed) || batch.is_empty() {
            batch.fences = Fences::default();
            self.ready.absorb(batch);
        } else if full && let Some(like) = self.pending.iter_mut().rfind(|old| old.fences.same_streams(&batch.fences)) {
            like.absorb(batch);
        } else if let Some(same) =
            self.pending.iter_mut().rfind(|old| shares_global_fence && old.fences.same_points(&batch.fences))
        {
            same.absorb(batch);
        } else {
            self.pending.push_back(batch);
        }
    }

    /// Makes ready the batches whose fences have passed, and records the global fence that others wait for. A busy stream
    /// is asked only once.
    pub fn poll(&mut self) {
        self.events.record_global_fence();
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
            let passed = batch.fences.drop_passed(&mut has_passed);
            let moves = passed || batch.fences.iter().len() < before && batch.awaits_global_fence();
            moving.extend(moves.then(|| std::mem::take(batch)));
            !moves
        });
        moving.into_iter().for_each(|batch| self.add(batch));
    }

    /// Replaces each fence that the driver refused to record, as no poll would see it pass, by a `later` one of its stream.
    pub fn renew(&mut self, mut later: impl FnMut(OwnerId) -> Option<Fence>) {
        for batch in &mut self.pending {
            let unrecorded = batch
                .fences
                .iter()
                .filter(|fence| !fence.has_event() && !fence.is_deferred() && !fence.belongs_to_client());
            let renewed: Vec<_> = unrecorded.filter_map(|fence| later(fence.owner())).collect();
            batch.fences.extend(renewed);
        }
    }

    pub fn pending_batches(&self) -> usize {
        self.pending.len()
    }

    pub fn batches(&self) -> impl Iterator<Item = &Batch> {
        [&self.ready].into_iter().chain(&self.pending)
    }

    /// A range that `filter` admits that holds `request`: the shortest for a small block, and the lowest for a large.
    pub fn find(&self, filter: RangeFilter, request: Request) -> Option<Range> {
        let fitting = self.sets(filter).map(|set| set.at_least(request.padded()));
        match request.class {
            Class::Small => fitting.filter_map(|mut ranges| ranges.next()).min_by_key(|range| range.len()),
            Class::Large => fitting.flatten().min(),
        }
    }

    pub fn ranges(&self, filter: RangeFilter) -> impl Iterator<Item = Range> {
        self.sets(filter).flat_map(move |set| set.at_least(filter.min))
    }

    /// Every range on the device of at least `min` bytes, whatever it waits for.
    pub fn all_ranges(&self, min: u64) -> impl Iterator<Item = Range> {
        self.batches().flat_map(move |batch| batch.ranges(min))
    }

    /// The age of the youngest batch that has part of `range`: 0 if none is pending.
    pub fn age_of(&self, range: Range) -> usize {
        self.pending.iter().rposition(|batch| batch.bytes_in(range) > 0).map_or(0, |index| index + 1)
    }

    pub fn has_all_of(&self, range: Range) -> bool {
        self.bytes_in(range) == range.len()
    }

    pub fn bytes_in(&self, range: Range) -> u64 {
        self.batches().map(|batch| batch.bytes_in(range)).sum()
    }

    /// What `owner` must wait for before it uses `ranges`.
    pub fn fences_over(&self, ranges: &[Range], owner: OwnerId) -> Fences {
        self.each_fence_over(ranges, owner).into_iter().collect()
    }

    /// As `fences_over`, but not merged: one with no event is seen to pass only when it is waited for itself.
    pub fn each_fence_over(&self, ranges: &[Range], owner: OwnerId) -> Vec<Fence> {
        let touched = |batch: &&Batch| batch.ranges.iter().any(|set| ranges.iter().any(|&range| set.overlaps(range)));
        self.pending.iter().filter(touched).flat_map(|batch| batch.fences.blocking(owner)).cloned().collect()
    }

    /// What must pass for all that `filter` admits to need no wait, oldest first.
    pub fn fences_within(&self, filter: RangeFilter) -> Vec<Fence> {
        let useful = |batch: &&Batch| batch.sets(filter.class).iter().any(|set| set.count() > 0);
        self.within(filter).filter(useful).flat_map(|batch| batch.fences.blocking(filter.owner)).cloned().collect()
    }

    /// Removes whatever part of `ranges` is here. The caller has dealt with `fences_over` them.
    pub fn remove(&mut self, ranges: &[Range], mut taken: impl FnMut(Range)) {
        for set in [&mut self.ready].into_iter().chain(&mut self.pending).flat_map(|batch| &mut batch.ranges) {
            ranges.iter().for_each(|&range| set.remove(range, &mut taken));
        }
        self.pending.retain(|batch| !batch.is_empty());
    }

    /// The ranges of `class` that `owner` may have for nothing once it has waited for `waited`.
    pub fn covered_by(&self, waited: &Fences, class: Class, owner: OwnerId) -> Vec<Range> {
        let covered = |batch: &&Batch| batch.fences.blocking(owner).all(|f| waited.iter().any(|have| have.covers(f)));
        self.pending.iter().filter(covered).flat_map(|batch| batch.ranges[class as usize].at_least(0)).collect()
    }

    pub fn bookkeeping_bytes(&self) -> usize {
        let ranges: usize = self.batches().flat_map(|batch| &batch.ranges).map(RangeSet::count).sum();
        self.pending.capacity() * size_of::<Batch>() + 3 * ranges * size_of::<Range>()
    }

    fn sets(&self, filter: RangeFilter) -> impl Iterator<Item = &RangeSet> {
        self.within(filter).flat_map(move |batch| batch.sets(filter.class))
    }

    fn within(&self, filter: RangeFilter) -> impl Iterator<Item = &Batch> {
        let is_within = move |age: usize, batch: &Batch| {
            batch.fences.blocking(filter.owner).all(|fence| age <= filter.waits && (filter.accepts)(fence))
        };
        self.batches().enumerate().filter_map(move |(age, batch)| is_within(age, batch).then_some(batch))
    }
}
