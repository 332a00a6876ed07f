//! One pool's events, and the two kinds that are recorded later than they are asked for.
//!
//! - While a capture is announced, no event may be recorded. Fences are then *promised*: they share one event, which is
//!   recorded behind the whole device at the end.
//! - A *hand-over* is behind every stream that can reach the memory. All that are asked for share the next one, which is
//!   recorded only where that is known to end no capture. Elsewhere the host has to wait for it, as in `cudaFree`.

use std::iter::once;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::{Arc, OnceLock};

use crate::backend::{Event, RawStream};
use crate::device::Device;
use crate::error::Result;
use crate::lock::locked;
use crate::lock::sync::{AtomicBool, AtomicU64, Mutex};
use crate::meter::Meter;

/// Unused events beyond this many are destroyed.
const SPARE_EVENTS: usize = 256;

pub(crate) struct Events {
    meter: Arc<Meter>,
    spare: Mutex<Vec<Event>>,
    paused: AtomicBool,
    /// What fences share while `paused`.
    promise: Mutex<Option<Promise>>,
    /// The hand-over that is not recorded yet, and its serial number.
    handover: Mutex<Option<(u64, Promise)>>,
    /// The events of the other devices that can use the pool's memory.
    peers: Mutex<Vec<Arc<Events>>>,
    serial: AtomicU64,
}

/// Once it is kept, the events to wait for: one for each device, or none if the host has waited in their place.
type Promise = Arc<OnceLock<Vec<Loan>>>;

impl Events {
    pub fn new(meter: Arc<Meter>) -> Arc<Self> {
        let (spare, paused, promise, handover, peers, serial) = Default::default();
        Arc::new(Self { meter, spare, paused, promise, handover, peers, serial })
    }

    pub fn is_paused(&self) -> bool {
        self.paused.load(Acquire)
    }

    pub fn pause(&self) {
        *locked(&self.promise) = Some(Promise::default());
        self.paused.store(true, Release);
    }

    /// Keeps the promise, if any fence has it.
    pub fn resume(self: &Arc<Self>) {
        let promise = locked(&self.promise).take();
        self.paused.store(false, Release);
        if let Some(promise) = promise.filter(|promise| Arc::strong_count(promise) > 1) {
            Loan::on_device(self).map(|loan| promise.set(vec![loan]));
        }
    }

    /// Makes later hand-overs cover the streams of `peer`.
    pub fn add_peer(&self, peer: &Device) {
        let mut peers = locked(&self.peers);
        if peers.iter().all(|known| known.meter.device != *peer) {
            peers.push(Self::new(Arc::new(Meter::new(peer.clone()))));
        }
    }

    /// Records the hand-over that fences are waiting for, unless that might end a capture.
    pub fn record_handover(self: &Arc<Self>) {
        if !self.meter.device.captures().are_watched() {
            return;
        }
        let mut handover = locked(&self.handover);
        let Some((_, promise)) = handover.as_ref().filter(|_| !self.is_paused()) else { return };
        let on_peer = |peer: &Arc<Self>| peer.meter.device.captures().try_outside(|| Loan::on_device(peer)).flatten();
        let loans = once(Loan::on_device(self)).chain(locked(&self.peers).iter().map(on_peer)).collect::<Option<_>>();
        if loans.is_some_and(|loans| promise.set(loans).is_ok()) {
            *handover = None;
        }
    }

    /// The next hand-over, and its serial number.
    pub(super) fn handover(self: &Arc<Self>) -> (u64, Loan) {
        let next = || (self.next_serial(), Promise::default());
        let (serial, promise) = locked(&self.handover).get_or_insert_with(next).clone();
        (serial, Loan { event: None, promise: Some(promise), events: self.clone() })
    }

    /// A number above all that this has given.
    pub(super) fn next_serial(&self) -> u64 {
        self.serial.fetch_add(1, Relaxed)
    }

    /// Whether `stream` is known to need no event.
    pub(super) fn is_idle(&self, stream: RawStream) -> bool {
        !self.is_paused() && self.meter.fence_call().is_idle(stream).unwrap_or(false)
    }

    /// Whether an announced capture keeps the host from waiting for all streams.
    pub fn is_capturing(&self) -> bool {
        self.is_paused()
            || self.meter.device.captures().is_announced()
            || locked(&self.peers).iter().any(|peer| peer.is_capturing())
    }

    /// Waits for every stream that can reach the pool's memory, which passes the hand-overs so far.
    pub(super) fn synchronize_all(&self, wait: fn(&Meter) -> Result<()>) -> Result<()> {
        let (handover, peers) = (locked(&self.handover).take(), locked(&self.peers).clone());
        let waited = once(&self.meter).chain(peers.iter().map(|peer| &peer.meter)).try_for_each(|on| wait(on));
        match (handover, &waited) {
            (Some((_, promise)), Ok(())) => _ = promise.set(Vec::new()),
            // It is the next one again, and so later than any that has been recorded meanwhile.
            (Some((_, promise)), Err(_)) => _ = locked(&self.handover).get_or_insert((self.next_serial(), promise)),
            (None, _) => {}
        }
        waited
    }
}

impl Drop for Events {
    fn drop(&mut self) {
        for event in locked(&self.spare).drain(..) {
            // If the driver will not take it back, there is nobody left to tell.
            let _ = self.meter.fence_call().destroy_event(event);
        }
    }
}

/// An event on loan from the supply. A stream that waits for it is not affected by its next use.
pub(super) struct Loan {
    event: Option<Event>,
    promise: Option<Promise>,
    events: Arc<Events>,
}

impl Loan {
    /// Behind everything queued on `stream` so far.
    pub fn on_stream(events: &Arc<Events>, stream: RawStream) -> Result<Self> {
        let loan = Self::new(events)?;
        loan.record(stream).map(|()| loan)
    }

    /// Behind everything queued on the device so far, if the driver can record that.
    pub fn on_device(events: &Arc<Events>) -> Option<Self> {
        let record =
            |loan: &Self| loan.event.iter().all(|event| events.meter.fence_call().record_device(event).is_ok());
        Self::new(events).ok().filter(record)
    }

    /// No event, where none could be recorded. Only a wait for the whole device can stand in for it.
    pub fn none(events: &Arc<Events>) -> Self {
        Self { event: None, promise: None, events: events.clone() }
    }

    fn new(events: &Arc<Events>) -> Result<Self> {
        if let Some(promise) = events.is_paused().then(|| locked(&events.promise).clone()).flatten() {
            return Ok(Self { event: None, promise: Some(promise), events: events.clone() });
        }
        let spare = locked(&events.spare).pop();
        let event = spare.map_or_else(|| events.meter.fence_call().create_event(), Ok)?;
        Ok(Self { event: Some(event), promise: None, events: events.clone() })
    }

    pub fn supply(&self) -> &Events {
        &self.events
    }

    /// Whether it may be recorded again now.
    pub fn can_record(&self) -> bool {
        self.event.is_some() && !self.events.is_paused()
    }

    pub fn record(&self, stream: RawStream) -> Result<()> {
        self.event.as_ref().map_or(Ok(()), |event| self.events.meter.fence_call().record(event, stream))
    }

    /// The events that stand for it, each with the way to its device. `None` until they are recorded.
    pub fn recorded(&self) -> Option<impl Iterator<Item = (&Meter, &Event)>> {
        let loans = if self.event.is_some() { std::slice::from_ref(self) } else { self.promise.as_ref()?.get()? };
        Some(loans.iter().filter_map(|loan| Some((&*loan.events.meter, loan.event.as_ref()?))))
    }
}

impl Drop for Loan {
    fn drop(&mut self) {
        let Some(event) = self.event.take() else { return };
        let mut spare = locked(&self.events.spare);
        if spare.len() < SPARE_EVENTS {
            spare.push(event);
        } else {
            drop(spare);
            let _ = self.events.meter.fence_call().destroy_event(event);
        }
    }
}
