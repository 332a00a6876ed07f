//! Fences on a simulated device. A stream is busy for as long as a gate on it is closed.

use super::*;
use crate::driver::CountedDriver;
use crate::sim::{Call, Outcome, Sim};
use crate::stream::{Fences, Slot, Stream};

struct Rig {
    sim: Sim,
    driver: Arc<CountedDriver>,
    events: Arc<EventPool>,
    stream: Stream,
}

impl Rig {
    fn new() -> Self {
        let sim = Sim::new(1 << 30);
        let driver = Arc::new(CountedDriver::new(sim.device()));
        Self { events: EventPool::new(driver.clone()), stream: Stream::new(&sim.device()).unwrap(), driver, sim }
    }

    fn raw(&self) -> RawStream {
        self.stream.driver_stream()
    }

    /// A timeline that has to be marked.
    fn timeline(&self, slot: usize) -> Timeline {
        Timeline::new(OwnerId::new(slot, 1), FenceSource::Marks, self.events.clone())
    }

    /// Whether `fence` passes once all work has run that is not behind a gate.
    fn passes(&self, fence: &Fence) -> bool {
        self.sim.run();
        fence.poll()
    }

    fn calls_in(&self, work: impl FnOnce()) -> u64 {
        let before = self.driver.counts()[1];
        work();
        self.driver.counts()[1] - before
    }
}

#[test]
fn no_two_owners_are_alike() {
    let last = OwnerId::SLOTS - 1;
    let streams = [(0, 1), (1, 1), (0, 2), (last, 1), (last, 2)];
    let owners = streams.map(|(slot, serial)| OwnerId::new(slot, serial));
    assert_eq!(owners.map(OwnerId::slot), streams.map(|(slot, _)| slot));
    let all = std::collections::BTreeSet::from_iter(owners.into_iter().chain([
        OwnerId::NONE,
        OwnerId::DEVICE,
        OwnerId::GRAPH,
    ]));
    assert_eq!(all.len(), 8);
}

#[test]
fn a_dropped_slots_number_is_used_again() {
    // Other tests take slots meanwhile, but never this many at once.
    assert!((0..10_000).all(|_| Slot::new().index() < 5000));
}

#[test]
fn a_fence_covers_the_earlier_ones_of_its_own_stream_only() {
    let rig = Rig::new();
    let mut timeline = rig.timeline(0);
    let [early, late] = [(); 2].map(|()| timeline.fence_now(rig.raw()));
    let other = rig.timeline(1).fence_now(rig.raw());
    assert!(late.covers(&early) && late.covers(&late));
    assert!(!early.covers(&late) && !late.covers(&other));
}

#[test]
fn the_later_of_a_streams_fences_is_kept_whichever_comes_first() {
    let rig = Rig::new();
    let mut timeline = rig.timeline(0);
    let early = timeline.fence_now(rig.raw());
    let _gate = rig.sim.gate(&rig.stream).unwrap();
    let late = timeline.fence_now(rig.raw());
    for pair in [[&early, &late], [&late, &early]] {
        let fences: Fences = pair.into_iter().cloned().collect();
        assert!(fences.iter().map(|fence| rig.passes(fence)).eq([false]));
    }
}

#[test]
fn sets_of_fences_are_alike_only_if_they_name_the_same_streams() {
    let rig = Rig::new();
    let of = |slots: &[usize]| slots.iter().map(|&slot| rig.timeline(slot).fence_now(rig.raw())).collect::<Fences>();
    assert!(of(&[0]).same_streams(&of(&[0])) && of(&[0, 1]).same_streams(&of(&[1, 0])));
    assert!(!of(&[0]).same_streams(&of(&[0, 1])) && !of(&[0, 1]).same_streams(&of(&[0, 2])));
}

#[test]
fn a_fence_that_was_seen_to_pass_costs_no_more_calls() {
    let rig = Rig::new();
    let fence = rig.timeline(0).fence_now(rig.raw());
    fence.synchronize().unwrap();
    let calls = rig.calls_in(|| {
        assert!(fence.poll());
        fence.order_before(rig.raw()).and_then(|()| fence.synchronize()).unwrap();
    });
    assert_eq!(calls, 0);
}

#[test]
fn marks_share_one_event_until_a_fence_takes_it() {
    let rig = Rig::new();
    let mut timeline = rig.timeline(0);
    (0..3).for_each(|_| timeline.mark(rig.raw()).unwrap());
    assert_eq!(rig.sim.usage().events, 1);
    let early = timeline.fence().unwrap();
    let _gate = rig.sim.gate(&rig.stream).unwrap();
    timeline.mark(rig.raw()).unwrap();
    assert!(rig.passes(&early) && !rig.passes(&timeline.fence().unwrap()));
}

#[test]
fn a_lazy_stream_is_not_marked_and_has_a_fence_only_while_it_is_busy() {
    let rig = Rig::new();
    let mut timeline = Timeline::new(OwnerId::new(0, 1), FenceSource::Stream(rig.raw()), rig.events.clone());
    assert_eq!(rig.calls_in(|| timeline.mark(rig.raw()).unwrap()), 0);
    assert!(timeline.fence().is_none());
    let _gate = rig.sim.gate(&rig.stream).unwrap();
    assert!(!rig.passes(&timeline.fence().unwrap()));
}

#[test]
fn an_older_mark_does_not_come_back_after_a_later_fence() {
    let rig = Rig::new();
    let mut timeline = rig.timeline(0);
    timeline.mark(rig.raw()).unwrap();
    let _gate = rig.sim.gate(&rig.stream).unwrap();
    timeline.fence_now(rig.raw());
    assert!(!rig.passes(&timeline.fence().unwrap()));
}

#[test]
fn a_mark_during_a_pause_makes_no_call_and_is_kept_at_its_end() {
    let rig = Rig::new();
    let mut timeline = rig.timeline(0);
    timeline.mark(rig.raw()).unwrap();
    rig.events.pause();
    let gate = rig.sim.gate(&rig.stream).unwrap();
    assert_eq!(rig.calls_in(|| timeline.mark(rig.raw()).unwrap()), 0);
    let fence = timeline.fence().unwrap();
    assert!(fence.is_deferred());
    rig.events.resume();
    assert!(fence.has_event() && !fence.is_deferred() && !rig.passes(&fence));
    drop(gate);
    assert!(rig.passes(&fence));
}

#[test]
fn a_mark_after_a_pause_covers_the_work_since_the_pause() {
    let rig = Rig::new();
    let mut timeline = rig.timeline(0);
    rig.events.pause();
    timeline.mark(rig.raw()).unwrap();
    rig.events.resume();
    let _gate = rig.sim.gate(&rig.stream).unwrap();
    timeline.mark(rig.raw()).unwrap();
    let fence = timeline.fence().unwrap();
    assert!(fence.has_event() && !rig.passes(&fence));
}

#[test]
fn a_pause_that_promised_nothing_records_nothing() {
    let rig = Rig::new();
    rig.events.pause();
    assert_eq!(rig.calls_in(|| rig.events.resume()), 0);
}

#[test]
fn a_fence_with_no_event_cannot_be_waited_for_once_a_capture_is_announced() {
    let rig = Rig::new();
    rig.sim.intercept(|call| if call == Call::Record { Outcome::Fail } else { Outcome::Proceed });
    let fence = rig.timeline(0).fence_now(rig.raw());
    assert!(!fence.has_event() && !fence.is_deferred() && !rig.passes(&fence));
    let announcement = rig.sim.device().announce_capture().unwrap();
    assert!(fence.is_deferred());
    drop(announcement);
    fence.order_before(rig.raw()).unwrap();
    assert!(fence.known_passed());
}

#[test]
fn at_most_256_unused_events_are_kept() {
    let rig = Rig::new();
    drop((0..300).map(|slot| rig.timeline(slot).fence_now(rig.raw())).collect::<Vec<_>>());
    assert_eq!(rig.sim.usage().events, 256);
}
