//! One pool's events, and the two kinds that are recorded later than they are asked for.
//!
//! - While a capture is announced, no event may be recorded. Fences are then *deferred*: they share one event, which is
//!   recorded behind the whole device at the end.
//! - A *global fence* is behind every stream that can reach the memory. All that are asked for share the next one, which is
//!   recorded only where that is known to end no capture. Elsewhere the host has to wait for it, as in `cudaFree`.

use std::iter::once;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::{Arc, OnceLock};

use crate::base::{AtomicBool, AtomicU64, Mutex, Result, locked};
use crate::driver::{CountedDriver, Device, Event, RawStream};
use crate::tuning::SPARE_EVENTS;

pub(crate) struct EventPool {
    driver: Arc<CountedDriver>,
    spare: Mutex<Vec<Event>>,
    paused: AtomicBool,
    /// What fences share while `paused`.
    deferred: Mutex<Option<Deferred>>,
    /// The global fence that is not recorded yet, and its serial number.
    global_fence: Mutex<Option<(u64, Deferred)>>,
    /// The events of the other devices that can use the pool's memory.
    peers: Mutex<Vec<Arc<EventPool>>>,
    serial: AtomicU64,
}

/// Once they are recorded, the events to wait for: one for each device, or none if the host has waited in their place.
type Deferred = Arc<OnceLock<Vec<PooledEvent>>>;

impl EventPool {
    pub fn new(driver: Arc<CountedDriver>) -> Arc<Self> {
        let (spare, paused, deferred, global_fence, peers, serial) = Default::default();
        Arc::new(Self { driver, spare, paused, deferred, global_fence, peers, serial })
    }

    pub fn driver(&self) -> &CountedDriver {
        &self.driver
    }

    pub fn is_paused(&self) -> bool {
        self.paused.load(Acquire)
    }

    pub fn pause(&self) {
        *locked(&self.deferred) = Some(Deferred::default());
        self.paused.store(true, Release);
    }

    /// Records the deferred event, if any fence has it.
    pub fn resume(self: &Arc<Self>) {
        let deferred = locked(&self.deferred).take();
        self.paused.store(false, Release);
        if let Some(deferred) = deferred.filter(|deferred| Arc::strong_count(deferred) > 1) {
            PooledEvent::on_device(self).map(|pooled| deferred.set(vec![pooled]));
        }
    }

    /// Makes later global fences cover the streams of `peer`.
    pub fn add_peer(&self, peer: &Device) {
        let mut peers = locked(&self.peers);
        if peers.iter().all(|known| known.driver.device() != peer) {
            peers.push(Self::new(Arc::new(CountedDriver::new(peer.clone()))));
        }
    }

    /// Records the global fence that fences are waiting for, unless that might end a capture.
    pub fn record_global_fence(self: &Arc<Self>) {
        if !self.driver.device().captures().are_watched() {
            return;
        }
        let mut global_fence = locked(&self.global_fence);
        let Some((_, deferred)) = global_fence.as_ref().filter(|_| !self.is_paused()) else { return };
        let on_peer =
            |peer: &Arc<Self>| peer.driver.device().captures().try_outside(|| PooledEvent::on_device(peer)).flatten();
        let events =
            once(PooledEvent::on_device(self)).chain(locked(&self.peers).iter().map(on_peer)).collect::<Option<_>>();
        if events.is_some_and(|events| deferred.set(events).is_ok()) {
            *global_fence = None;
        }
    }

    /// The next global fence, and its serial number.
    pub(super) fn global_fence(self: &Arc<Self>) -> (u64, PooledEvent) {
        let next = || (self.next_serial(), Deferred::default());
        let (serial, deferred) = locked(&self.global_fence).get_or_insert_with(next).clone();
        (serial, PooledEvent { event: None, deferred: Some(deferred), events: self.clone() })
    }

    /// A number above all that this has given.
    pub(super) fn next_serial(&self) -> u64 {
        self.serial.fetch_add(1, Relaxed)
    }

    /// Whether `stream` is known to need no event.
    pub(super) fn is_idle(&self, stream: RawStream) -> bool {
        !self.is_paused() && self.driver.fence_call().is_idle(stream).unwrap_or(false)
    }

    /// Whether an announced capture keeps the host from waiting for all streams.
    pub fn is_capturing(&self) -> bool {
        self.is_paused()
            || self.driver.device().captures().is_announced()
            || locked(&self.peers).iter().any(|peer| peer.is_capturing())
    }

    /// Waits for every stream that can reach the pool's memory, which passes the global fences so far.
    pub(super) fn synchronize_all(&self, wait: fn(&CountedDriver) -> Result<()>) -> Result<()> {
        let (global_fence, peers) = (locked(&self.global_fence).take(), locked(&self.peers).clone());
        let waited = once(&self.driver).chain(peers.iter().map(|peer| &peer.driver)).try_for_each(|on| wait(on));
        match (global_fence, &waited) {
            (Some((_, deferred)), Ok(())) => _ = deferred.set(Vec::new()),
            // It is the next one again, and so later than any that has been recorded meanwhile.
            (Some((_, deferred)), Err(_)) => {
                _ = locked(&self.global_fence).get_or_insert((self.next_serial(), deferred))
            }
            (None, _) => {}
        }
        waited
    }
}

impl Drop for EventPool {
    fn drop(&mut self) {
        for event in locked(&self.spare).drain(..) {
            // If the driver will not take it back, there is nobody left to tell.
            let _ = self.driver.fence_call().destroy_event(event);
        }
    }
}

/// An event from the pool, to which it returns. A stream that waits for it is not affected by its next use.
pub(super) struct PooledEvent {
    event: Option<Event>,
    deferred: Option<Deferred>,
    events: Arc<EventPool>,
}

impl PooledEvent {
    /// Behind everything queued on `stream` so far.
    pub fn on_stream(events: &Arc<EventPool>, stream: RawStream) -> Result<Self> {
        let pooled = Self::new(events)?;
        pooled.record(stream).map(|()| pooled)
    }

    /// Behind everything queued on the device so far, if the driver can record that.
    pub fn on_device(events: &Arc<EventPool>) -> Option<Self> {
        let record =
            |pooled: &Self| pooled.event.iter().all(|event| events.driver.fence_call().record_device(event).is_ok());
        Self::new(events).ok().filter(record)
    }

    /// No event, where none could be recorded. Only a wait for the whole device can stand in for it.
    pub fn none(events: &Arc<EventPool>) -> Self {
        Self { event: None, deferred: None, events: events.clone() }
    }

    fn new(events: &Arc<EventPool>) -> Result<Self> {
        if let Some(deferred) = events.is_paused().then(|| locked(&events.deferred).clone()).flatten() {
            return Ok(Self { event: None, deferred: Some(deferred), events: events.clone() });
        }
        let spare = locked(&events.spare).pop();
        let event = spare.map_or_else(|| events.driver.fence_call().create_event(), Ok)?;
        Ok(Self { event: Some(event), deferred: None, events: events.clone() })
    }

    pub fn pool(&self) -> &EventPool {
        &self.events
    }

    /// Whether it may be recorded again now.
    pub fn can_record(&self) -> bool {
        self.event.is_some() && !self.events.is_paused()
    }

    pub fn record(&self, stream: RawStream) -> Result<()> {
        self.event.as_ref().map_or(Ok(()), |event| self.events.driver.fence_call().record(event, stream))
    }

    /// The events that stand for it, each with the way to its device. `None` until they are recorded.
    pub fn recorded(&self) -> Option<impl Iterator<Item = (&CountedDriver, &Event)>> {
        let events = if self.event.is_some() { std::slice::from_ref(self) } else { self.deferred.as_ref()?.get()? };
        Some(events.iter().filter_map(|pooled| Some((&*pooled.events.driver, pooled.event.as_ref()?))))
    }
}

impl Drop for PooledEvent {
    fn drop(&mut self) {
        let Some(event) = self.event.take() else { return };
        let mut spare = locked(&self.events.spare);
        if spare.len() < SPARE_EVENTS {
            spare.push(event);
        } else {
            drop(spare);
            let _ = self.events.driver.fence_call().destroy_event(event);
        }
    }
}
