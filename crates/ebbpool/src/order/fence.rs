//! Fences: points on a stream after which the memory freed before them is safe for anyone.
//!
//! While a capture is announced, no event may be recorded. Fences are then *promised*: they share one event, which is
//! recorded behind the whole device at the end.

use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::{Arc, OnceLock};

use super::Tenant;
use crate::backend::{Await, Event, RawStream};
use crate::error::Result;
use crate::lock::locked;
use crate::lock::sync::{AtomicBool, Mutex};
use crate::meter::Meter;

/// Unused events beyond this many are destroyed.
const SPARE_EVENTS: usize = 256;

/// One pool's supply of events.
pub(crate) struct Events {
    meter: Arc<Meter>,
    spare: Mutex<Vec<Event>>,
    paused: AtomicBool,
    /// What fences share while `paused`.
    promise: Mutex<Option<Promise>>,
}

type Promise = Arc<OnceLock<Loan>>;

impl Events {
    pub fn new(meter: Arc<Meter>) -> Arc<Self> {
        Arc::new(Self { meter, spare: Mutex::default(), paused: AtomicBool::new(false), promise: Mutex::default() })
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
        promise.filter(|promise| Arc::strong_count(promise) > 1).map(|promise| promise.set(Loan::on_device(self)));
    }

    /// Whether `stream` is known to need no event.
    pub(super) fn is_idle(&self, stream: RawStream) -> bool {
        !self.is_paused() && self.meter.fence_call().is_idle(stream).unwrap_or(false)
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
    pub fn new(events: &Arc<Events>) -> Result<Self> {
        if let Some(promise) = events.is_paused().then(|| locked(&events.promise).clone()).flatten() {
            return Ok(Self { event: None, promise: Some(promise), events: events.clone() });
        }
        let spare = locked(&events.spare).pop();
        let event = spare.map_or_else(|| events.meter.fence_call().create_event(), Ok)?;
        Ok(Self { event: Some(event), promise: None, events: events.clone() })
    }

    /// No event, where none could be recorded. Only a wait for the whole device can stand in for it.
    pub fn none(events: &Arc<Events>) -> Self {
        Self { event: None, promise: None, events: events.clone() }
    }

    /// Behind everything queued on the device so far.
    pub fn on_device(events: &Arc<Events>) -> Self {
        let record =
            |loan: &Self| loan.event.iter().all(|event| events.meter.fence_call().record_device(event).is_ok());
        Self::new(events).ok().filter(record).unwrap_or_else(|| Self::none(events))
    }

    /// Whether it may be recorded again now.
    pub fn can_record(&self) -> bool {
        self.event.is_some() && !self.events.is_paused()
    }

    fn event(&self) -> Option<&Event> {
        self.event.as_ref().or_else(|| self.promise.as_ref()?.get()?.event.as_ref())
    }

    pub fn record(&self, stream: RawStream) -> Result<()> {
        self.event.as_ref().map_or(Ok(()), |event| self.events.meter.fence_call().record(event, stream))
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

/// A point on one stream. It never changes, and it outlives the stream.
#[derive(Clone)]
pub(crate) struct Fence(Arc<Point>);

struct Point {
    tenant: Tenant,
    /// Orders the fences of one stream.
    serial: u64,
    loan: Loan,
    passed: AtomicBool,
}

impl Fence {
    pub(super) fn new(tenant: Tenant, serial: u64, loan: Loan) -> Self {
        Self(Arc::new(Point { tenant, serial, loan, passed: AtomicBool::new(false) }))
    }

    pub fn tenant(&self) -> Tenant {
        self.0.tenant
    }

    /// Whether this passing implies that `other` has.
    pub fn covers(&self, other: &Self) -> bool {
        self.0.tenant == other.0.tenant && self.0.serial >= other.0.serial
    }

    /// Whether it has been seen to pass. Makes no driver call.
    pub fn known_passed(&self) -> bool {
        self.0.passed.load(Acquire)
    }

    /// Whether the driver can be asked about it. If not, only a wait passes it.
    pub fn has_event(&self) -> bool {
        self.0.loan.event().is_some()
    }

    /// Whether nothing can wait for it until a capture is over: it is recorded only then, or needs the whole device.
    pub fn is_promised(&self) -> bool {
        !self.has_event() && (self.0.loan.events.is_paused() || self.meter().device.captures().is_announced())
    }

    /// Asks the driver. A failed query counts as "not yet": waiting is always safe, and reports the error.
    pub fn poll(&self) -> bool {
        let ask = |event| self.meter().fence_call().has_passed(event).unwrap_or(false);
        if !self.known_passed() && self.0.loan.event().is_some_and(ask) {
            self.0.passed.store(true, Release);
        }
        self.known_passed()
    }

    /// Makes later work on `stream` run after this point.
    pub fn order_before(&self, stream: RawStream) -> Result<()> {
        match self.0.loan.event() {
            Some(event) if !self.known_passed() => self.meter().fence_call().wait(stream, event),
            _ => self.synchronize(),
        }
    }

    /// Blocks the calling thread until it has passed.
    pub fn synchronize(&self) -> Result<()> {
        if !self.known_passed() {
            match self.0.loan.event() {
                Some(event) => self.meter().fence_call().synchronize(Await::Event(event))?,
                None => self.meter().synchronize_device()?,
            }
            self.0.passed.store(true, Release);
        }
        Ok(())
    }

    fn meter(&self) -> &Meter {
        &self.0.loan.events.meter
    }
}

/// Everything that some memory waits for: at most one fence for each stream.
#[derive(Clone, Default)]
pub(crate) struct Fences(Vec<Fence>);

impl Fences {
    pub fn iter(&self) -> std::slice::Iter<'_, Fence> {
        self.0.iter()
    }

    /// The fences that `tenant` would have to wait for.
    pub fn binding(&self, tenant: Tenant) -> impl Iterator<Item = &Fence> {
        self.0.iter().filter(move |fence| fence.tenant() != tenant && !fence.known_passed())
    }

    pub fn same_streams(&self, other: &Self) -> bool {
        self.0.len() == other.0.len() && self.iter().all(|a| other.iter().any(|b| a.tenant() == b.tenant()))
    }

    /// Forgets the fences that `has_passed` accepts, and says whether that was all of them.
    pub fn settle(&mut self, mut has_passed: impl FnMut(&Fence) -> bool) -> bool {
        self.0.retain(|fence| !has_passed(fence));
        self.0.is_empty()
    }

    pub fn synchronize(&self) -> Result<()> {
        self.iter().try_for_each(Fence::synchronize)
    }
}

impl Extend<Fence> for Fences {
    fn extend<I: IntoIterator<Item = Fence>>(&mut self, fences: I) {
        for fence in fences {
            match self.0.iter_mut().find(|mine| mine.tenant() == fence.tenant()) {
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
