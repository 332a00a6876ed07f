//! Fences: points on a stream, or on all streams, after which the memory freed before them is safe for anyone.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::time::Duration;

use super::events::{EventPool, PooledEvent};
use super::{ClientId, OwnerId};
use crate::base::{AtomicBool, Result};
use crate::driver::{Await, CountedDriver, Driver, Event, RawStream};

/// A point on one stream. It never changes, and it outlives the stream.
#[derive(Clone)]
pub(crate) struct Fence(Arc<Point>);

struct Point {
    owner: OwnerId,
    /// Orders the fences of one stream.
    serial: u64,
    event: PooledEvent,
    passed: AtomicBool,
}

impl Fence {
    pub(super) fn new(owner: OwnerId, serial: u64, event: PooledEvent) -> Self {
        Self(Arc::new(Point { owner, serial, event, passed: AtomicBool::new(false) }))
    }

    /// Behind everything queued so far on any stream that can reach the pool's memory. Only `owner` need not wait for it.
    pub fn global(owner: OwnerId, events: &Arc<EventPool>) -> Self {
        let (serial, event) = events.global_fence();
        Self::new(owner, serial, event)
    }

    /// A global fence that all of `client`'s streams wait for too.
    pub fn global_for(client: ClientId, events: &Arc<EventPool>) -> Self {
        Self::global(OwnerId::DEVICE.of(client), events)
    }

    /// Behind everything queued on `stream` so far, for an `owner` that has no timeline. Calls must not overlap.
    pub fn on_stream(owner: OwnerId, stream: RawStream, events: &Arc<EventPool>) -> Result<Self> {
        PooledEvent::on_stream(events, stream).map(|event| Self::new(owner, events.next_serial(), event))
    }

    pub fn owner(&self) -> OwnerId {
        self.0.owner
    }

    /// Whether this passing implies that `other` has.
    pub fn covers(&self, other: &Self) -> bool {
        self.0.owner == other.0.owner && self.0.serial >= other.0.serial
    }

    /// Whether it has been seen to pass. Makes no driver call.
    pub fn known_passed(&self) -> bool {
        self.0.passed.load(Acquire)
    }

    /// Whether the driver can be asked about it. If not, only a wait passes it.
    pub fn has_event(&self) -> bool {
        self.0.event.recorded().is_some()
    }

    /// Whether nothing can wait for it until a capture is over: it is recorded only then, or needs the whole device.
    pub fn is_deferred(&self) -> bool {
        !self.has_event() && !self.belongs_to_client() && self.0.event.pool().is_capturing()
    }

    /// A client's fence with no event is a global fence that is not yet recorded.
    pub fn belongs_to_client(&self) -> bool {
        self.0.owner.client() != ClientId::NONE
    }

    /// Whether `order_before` leaves the waiting to the stream, and so returns at once.
    pub fn can_be_queued(&self) -> bool {
        self.known_passed() || self.0.event.recorded().is_some_and(|events| events.count() <= 1)
    }

    /// Asks the driver. A failed query counts as "not yet": waiting is always safe, and reports the error.
    pub fn poll(&self) -> bool {
        self.ask(|driver, event| driver.has_passed(event))
    }

    /// As `poll`, but gives each device up to `timeout` to get there.
    pub fn passes_within(&self, timeout: Duration) -> bool {
        self.ask(|driver, event| driver.passes_within(event, timeout))
    }

    fn ask(&self, has_passed: impl Fn(&dyn Driver, &Event) -> Result<bool>) -> bool {
        let ask = |(driver, event): (&CountedDriver, _)| has_passed(driver.fence_call(), event).unwrap_or(false);
        if !self.known_passed() && self.0.event.recorded().is_some_and(|mut events| events.all(ask)) {
            self.0.passed.store(true, Release);
        }
        self.known_passed()
    }

    /// Makes later work on `stream` run after this point. Unless it `can_be_queued`, the calling thread waits.
    pub fn order_before(&self, stream: RawStream) -> Result<()> {
        match self.0.event.recorded().filter(|_| !self.known_passed() && self.can_be_queued()) {
            Some(mut events) => events.try_for_each(|(driver, event)| driver.fence_call().wait(stream, event)),
            None => self.synchronize(),
        }
    }

    /// Blocks the calling thread until it has passed.
    pub fn synchronize(&self) -> Result<()> {
        if !self.known_passed() {
            match self.0.event.recorded() {
                Some(mut events) => {
                    events.try_for_each(|(driver, event)| driver.fence_call().synchronize(Await::Event(event)))?;
                }
                None if self.belongs_to_client() => {
                    self.0.event.pool().synchronize_all(CountedDriver::synchronize_as_free)?
                }
                None => self.0.event.pool().synchronize_all(CountedDriver::synchronize_device)?,
            }
            self.0.passed.store(true, Release);
        }
        Ok(())
    }
}

/// Everything that some memory waits for: at most one fence for each stream.
#[derive(Clone, Default)]
pub(crate) struct Fences(Vec<Fence>);

impl Fences {
    pub fn iter(&self) -> std::slice::Iter<'_, Fence> {
        self.0.iter()
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Whether `owner`'s stream can be made to wait for them, and not the host. A client's stream never is.
    pub fn can_be_queued_for(&self, owner: OwnerId) -> bool {
        self.iter().all(|fence| !owner.is_client_arena() && fence.can_be_queued())
    }

    pub fn order_before(&self, stream: RawStream) -> Result<()> {
        self.iter().try_for_each(|fence| fence.order_before(stream))
    }

    /// The fences that `owner` would have to wait for.
    pub fn blocking(&self, owner: OwnerId) -> impl Iterator<Item = &Fence> {
        self.0.iter().filter(move |fence| fence.owner() != owner && !fence.known_passed())
    }

    pub fn same_streams(&self, other: &Self) -> bool {
        self.0.len() == other.0.len() && self.iter().all(|a| other.iter().any(|b| a.owner() == b.owner()))
    }

    /// Whether they are the same points.
    pub fn same_points(&self, other: &Self) -> bool {
        self.0.len() == other.0.len() && self.iter().all(|a| other.iter().any(|b| a.covers(b) && b.covers(a)))
    }

    /// Adds `others`, and forgets those that are known to have passed, so that the list stays short.
    pub fn add(&mut self, others: &Self) {
        self.drop_passed(Fence::known_passed);
        self.extend(others.clone());
    }

    /// Forgets the fences that `has_passed` accepts, and says whether that was all of them.
    pub fn drop_passed(&mut self, mut has_passed: impl FnMut(&Fence) -> bool) -> bool {
        self.0.retain(|fence| !has_passed(fence));
        self.0.is_empty()
    }
}

impl IntoIterator for Fences {
    type Item = Fence;
    type IntoIter = std::vec::IntoIter<Fence>;

    fn into_iter(self) -> Self::IntoIter {
        self.0.into_iter()
    }
}

impl Extend<Fence> for Fences {
    fn extend<I: IntoIterator<Item = Fence>>(&mut self, fences: I) {
        for fence in fences {
            match self.0.iter_mut().find(|mine| mine.owner() == fence.owner()) {
                Some(mine) if mine.covers(&fence) => {}
                Some(mine) => *mine = fence,
                None => self.0.push(fence),
            }
        }
    }
}

impl FromIterator<Fence> for Fences {
    fn from_iter<I: IntoIterator<Item = Fence>>(fences: I) -> Self {
        let mut all = Self::default();
        all.extend(fences);
        all
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::sim::Sim;

    fn events(sim: &Sim) -> Arc<EventPool> {
        EventPool::new(Arc::new(CountedDriver::new(sim.device())))
    }

    /// From each one's slot and serial number.
    fn fences(points: &[(usize, u64)]) -> Fences {
        let events = events(&Sim::new(1 << 30));
        points
            .iter()
            .map(|&(slot, serial)| Fence::new(OwnerId::new(slot, 1), serial, PooledEvent::none(&events)))
            .collect()
    }

    #[test]
    fn fences_are_the_same_points_only_if_none_is_earlier_or_missing() {
        let ours = fences(&[(0, 5), (1, 7)]);
        let others = [&[(1, 7), (0, 5)][..], &[(0, 4), (1, 7)], &[(0, 6), (1, 7)], &[(0, 5), (1, 7), (2, 1)]];
        assert_eq!(others.map(|points| ours.same_points(&fences(points))), [true, false, false, false]);
    }

    #[test]
    fn adding_fences_forgets_those_that_have_passed() {
        let mut all = fences(&[(0, 1), (1, 1)]);
        all.iter().next().unwrap().synchronize().unwrap();
        all.add(&fences(&[(2, 1)]));
        assert_eq!(Vec::from_iter(all.iter().map(|fence| fence.owner().slot())), [1, 2]);
    }

    #[test]
    fn a_global_fence_has_one_event_for_each_device_that_can_reach_the_memory() {
        let sim = Sim::new(1 << 30);
        let (events, peers) = (events(&sim), [(); 2].map(|()| sim.new_peer(1 << 30)));
        peers.iter().chain([&sim]).for_each(Sim::watch_captures);
        [0, 1, 1].into_iter().for_each(|peer| events.add_peer(&peers[peer].device()));
        let fence = Fence::global(OwnerId::DEVICE, &events);
        events.record_global_fence();
        let devices = Vec::from_iter(fence.0.event.recorded().unwrap().map(|(driver, _)| driver.device().clone()));
        assert_eq!(devices, [&sim, &peers[0], &peers[1]].map(Sim::device));
    }
}
