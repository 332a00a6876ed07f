//! Batches behind the fences of simulated streams, which are busy for as long as a gate on them is closed.

use std::sync::Arc;

use super::*;
use crate::driver::CountedDriver;
use crate::sim::{Call, Outcome, Sim};
use crate::stream::{ClientId, FenceSource, Stream, Timeline};

struct Rig {
    sim: Sim,
    driver: Arc<CountedDriver>,
    streams: [(Stream, Timeline); 2],
    free_list: CentralFreeList,
}

/// Ranges with different numbers do not touch.
fn range(number: u64) -> Range {
    Range::new(number << 30, 1 << 20)
}

impl Rig {
    fn new() -> Self {
        let sim = Sim::new(1 << 30);
        let driver = Arc::new(CountedDriver::new(sim.device()));
        let events = EventPool::new(driver.clone());
        let timeline = |slot| Timeline::new(OwnerId::new(slot, 1), FenceSource::Marks, events.clone());
        let streams = [0, 1].map(|slot| (Stream::new(&sim.device()).unwrap(), timeline(slot)));
        Self { sim, driver, streams, free_list: CentralFreeList::new(events) }
    }

    fn fence(&mut self, stream: usize) -> Fences {
        let (stream, timeline) = &mut self.streams[stream];
        [timeline.fence_now(stream.driver_stream())].into_iter().collect()
    }

    fn free(&mut self, stream: usize, range: Range) -> Fences {
        let fences = self.fence(stream);
        self.free_list.add(Batch::of(fences.clone(), Class::Small, range));
        fences
    }

    /// A client's, which is not recorded, as nothing watches this device's captures.
    fn global_fence(&self) -> Fence {
        Fence::global_for(ClientId::after(0).unwrap(), &self.free_list.events)
    }

    fn ready(&self) -> Vec<Range> {
        self.free_list.ready.ranges(0).collect()
    }
}

#[test]
fn past_the_most_batches_a_range_joins_its_own_streams_last_and_keeps_its_fence() {
    let mut rig = Rig::new();
    let most = MAX_BATCHES as u64;
    (0..most).for_each(|number| drop(rig.free(number as usize % 2, range(number))));
    let _gate = rig.sim.gate(&rig.streams[0].0).unwrap();
    rig.free(0, range(most));
    assert_eq!(rig.free_list.pending_batches(), MAX_BATCHES);
    rig.sim.run();
    rig.free_list.poll();
    let waiting = (0..=most).filter(|&number| rig.free_list.age_of(range(number)) > 0);
    assert_eq!(waiting.collect::<Vec<_>>(), [most - 2, most]);
    assert_eq!(rig.ready().len(), MAX_BATCHES - 1);
}

#[test]
fn a_batch_with_nothing_to_wait_for_is_ready_at_once() {
    let mut rig = Rig::new();
    let fences = rig.fence(0);
    fences.iter().try_for_each(Fence::synchronize).unwrap();
    rig.free_list.add(Batch::of(fences, Class::Large, range(1)));
    assert_eq!((rig.ready(), rig.free_list.pending_batches()), (vec![range(1)], 0));
}

#[test]
fn a_batch_with_no_ranges_holds_on_to_no_fence() {
    let mut rig = Rig::new();
    let empty = Batch::new(rig.fence(0));
    rig.free_list.add(empty);
    rig.free(1, range(1));
    rig.free_list.remove(&[range(1)], drop);
    assert_eq!(rig.free_list.batches().flat_map(|batch| batch.fences().iter()).count(), 0);
}

#[test]
fn a_poll_asks_each_busy_stream_once() {
    let mut rig = Rig::new();
    let _gates = rig.streams.each_ref().map(|(stream, _)| rig.sim.gate(stream).unwrap());
    (0..10).for_each(|number| drop(rig.free(number as usize % 2, range(number))));
    let before = rig.driver.counts()[1];
    rig.free_list.poll();
    assert_eq!((rig.driver.counts()[1] - before, rig.free_list.pending_batches()), (2, 10));
}

#[test]
fn a_range_is_as_old_as_the_youngest_batch_with_a_part_of_it() {
    let mut rig = Rig::new();
    (1..=3).for_each(|number| drop(rig.free(0, range(number))));
    let ranges = [range(0), range(1), Range { at: 0, end: range(2).end }];
    assert_eq!(ranges.map(|range| rig.free_list.age_of(range)), [0, 1, 2]);
}

#[test]
fn a_range_is_all_here_only_once_its_last_part_has_come() {
    let (mut rig, whole) = (Rig::new(), range(1));
    rig.free(0, Range { end: whole.end - 256, ..whole });
    assert!(!rig.free_list.has_all_of(whole));
    rig.free(1, Range { at: whole.end - 256, ..whole });
    assert!(rig.free_list.has_all_of(whole));
}

#[test]
fn a_small_block_takes_the_shortest_range_that_it_may_have_and_a_large_one_the_lowest() {
    for (class, size, best) in [(Class::Small, 256, 2), (Class::Large, 1 << 20, 1)] {
        let mut rig = Rig::new();
        let ranges = [size / 2, 4 * size, 2 * size, size].into_iter().zip(0..);
        let ranges: Vec<_> = ranges.map(|(len, number)| Range::new(range(number).at, len)).collect();
        for &range in &ranges {
            let batch = Batch::of(rig.fence(0), class, range);
            rig.free_list.add(batch);
        }
        let filter = |waits| RangeFilter { waits, ..RangeFilter::new(OwnerId::NONE, class, 0) };
        let fit = |waits| rig.free_list.find(filter(waits), Request { class, ..Request::new(size, 1).unwrap() });
        assert_eq!([fit(1), fit(3)], [None, Some(ranges[best])]);
    }
}

#[test]
fn a_wait_covers_the_earlier_frees_of_the_same_stream_and_no_others() {
    let mut rig = Rig::new();
    let waited = [(0, 1), (1, 2), (0, 3), (0, 4)].map(|(stream, number)| rig.free(stream, range(number)));
    assert_eq!(rig.free_list.covered_by(&waited[2], Class::Small, OwnerId::NONE), [range(1), range(3)]);
}

#[test]
fn only_a_fence_that_could_not_be_recorded_is_renewed() {
    let mut rig = Rig::new();
    rig.free(0, range(0));
    rig.sim.intercept(|call| if call == Call::Record { Outcome::Fail } else { Outcome::Proceed });
    rig.free(1, range(1));
    rig.sim.intercept(|_| Outcome::Proceed);
    let (later, mut asked) = (rig.fence(1), Vec::new());
    rig.free_list.renew(|owner| {
        asked.push(owner.slot());
        later.iter().next().cloned()
    });
    rig.sim.run();
    rig.free_list.poll();
    assert_eq!((asked, rig.ready()), (vec![1], vec![range(0), range(1)]));
}

#[test]
fn batches_that_wait_only_for_the_same_global_fence_become_one() {
    let mut rig = Rig::new();
    let (global, own) = (rig.global_fence(), rig.fence(0));
    let gate = rig.sim.gate(&rig.streams[1].0).unwrap();
    let late = rig.fence(1);
    for (number, others) in (0..).zip([Fences::default(), Fences::default(), own, late]) {
        rig.free_list.add(Batch::of(others.into_iter().chain([global.clone()]), Class::Small, range(number)));
    }
    assert_eq!(rig.free_list.pending_batches(), 3);
    rig.sim.run();
    rig.free_list.poll();
    assert_eq!(rig.free_list.pending_batches(), 2);
    drop(gate);
    rig.sim.run();
    rig.free_list.poll();
    assert_eq!((rig.free_list.pending_batches(), rig.ready()), (1, vec![]));
}

#[test]
fn a_poll_keeps_the_order_of_the_batches_that_still_wait() {
    let mut rig = Rig::new();
    let passing = rig.fence(0);
    let _gate = rig.sim.gate(&rig.streams[1].0).unwrap();
    let (clients, stream) = (OwnerId::new(2, 1).of(ClientId::after(0).unwrap()), rig.streams[1].0.driver_stream());
    let recorded = Fence::on_stream(clients, stream, &rig.free_list.events).unwrap();
    let fences = [vec![rig.global_fence()], passing.into_iter().chain([recorded]).collect()];
    (0..).zip(fences).for_each(|(number, fences)| rig.free_list.add(Batch::of(fences, Class::Small, range(number))));
    rig.free(1, range(2));
    rig.sim.run();
    rig.free_list.poll();
    assert_eq!([0, 1, 2].map(|number| rig.free_list.age_of(range(number))), [1, 2, 3]);
}

#[test]
fn a_late_fence_uses_up_the_brief_wait_until_it_has_passed() {
    let (mut rig, ms) = (Rig::new(), Duration::from_millis);
    let gate = rig.sim.gate(&rig.streams[0].0).unwrap();
    let late = rig.fence(0).into_iter().next().unwrap();
    for left in [Some(ms(5)), None] {
        rig.free_list.timed_out(late.clone(), ms(5));
        assert_eq!(rig.free_list.remaining(ms(10)), left);
    }
    drop(gate);
    rig.sim.run();
    assert_eq!(rig.free_list.remaining(ms(10)), Some(ms(10)));
}

#[test]
fn ranges_on_host_pages_are_told_from_the_others_and_cause_no_wait() {
    let mut rig = Rig::new();
    rig.free_list.set_offloaded(vec![range(1)], |_| Class::Small);
    assert_eq!([0, 1].map(|number| rig.free_list.is_offloaded(range(number))), [false, true]);
    rig.free(0, range(0));
    assert!(!rig.free_list.has_pending_offloaded());
    rig.free(1, range(1));
    assert!(rig.free_list.has_pending_offloaded());
    let fences = rig.free_list.fences_within(RangeFilter::new(OwnerId::NONE, Class::Small, 0).with_waits());
    assert_eq!(Vec::from_iter(fences.iter().map(|fence| fence.owner().slot())), [0]);
}
