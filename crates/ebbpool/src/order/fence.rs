//! Fences: points on a stream, or on all streams, after which the memory freed before them is safe for anyone.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::time::Duration;

use super::events::{Events, Loan};
use super::{ClientId, Tenant};
use crate::backend::{Await, Driver, Event, RawStream};
use crate::error::Result;
use crate::lock::sync::AtomicBool;
use crate::meter::Meter;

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

    /// Behind everything queued so far on any stream that can reach the pool's memory. Only `tenant` need not wait for it.
    pub fn handover(tenant: Tenant, events: &Arc<Events>) -> Self {
        let (serial, loan) = events.handover();
        Self::new(tenant, serial, loan)
    }

    /// Behind everything queued on `stream` so far, for a `tenant` that has no timeline. Callers must take turns.
    pub fn on_stream(tenant: Tenant, stream: RawStream, events: &Arc<Events>) -> Result<Self> {
        Loan::on_stream(events, stream).map(|loan| Self::new(tenant, events.next_serial(), loan))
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
        self.0.loan.recorded().is_some()
    }

    /// Whether nothing can wait for it until a capture is over: it is recorded only then, or needs the whole device.
    pub fn is_promised(&self) -> bool {
        !self.has_event() && !self.is_a_clients() && self.0.loan.supply().is_capturing()
    }

    /// With no event, such a one is a hand-over.
    pub fn is_a_clients(&self) -> bool {
        self.0.tenant.client() != ClientId::NONE
    }

    /// Whether `order_before` leaves the waiting to the stream, and so returns at once.
    pub fn can_be_queued(&self) -> bool {
        self.known_passed() || self.0.loan.recorded().is_some_and(|events| events.count() <= 1)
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
        let ask = |(meter, event): (&Meter, _)| has_passed(meter.fence_call(), event).unwrap_or(false);
        if !self.known_passed() && self.0.loan.recorded().is_some_and(|mut events| events.all(ask)) {
            self.0.passed.store(true, Release);
        }
        self.known_passed()
    }

    /// Makes later work on `stream` run after this point. Unless it `can_be_queued`, the calling thread waits.
    pub fn order_before(&self, stream: RawStream) -> Result<()> {
        match self.0.loan.recorded().filter(|_| !self.known_passed() && self.can_be_queued()) {
            Some(mut events) => events.try_for_each(|(meter, event)| meter.fence_call().wait(stream, event)),
            None => self.synchronize(),
        }
    }

    /// Blocks the calling thread until it has passed.
    pub fn synchronize(&self) -> Result<()> {
        if !self.known_passed() {
            match self.0.loan.recorded() {
                Some(mut events) => {
                    events.try_for_each(|(meter, event)| meter.fence_call().synchronize(Await::Event(event)))?;
                }
                None if self.is_a_clients() => self.0.loan.supply().synchronize_all(Meter::synchronize_as_free)?,
                None => self.0.loan.supply().synchronize_all(Meter::synchronize_device)?,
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

    /// The fences that `tenant` would have to wait for.
    pub fn binding(&self, tenant: Tenant) -> impl Iterator<Item = &Fence> {
        self.0.iter().filter(move |fence| fence.tenant() != tenant && !fence.known_passed())
    }

    pub fn same_streams(&self, other: &Self) -> bool {
        self.0.len() == other.0.len() && self.iter().all(|a| other.iter().any(|b| a.tenant() == b.tenant()))
    }

    /// Whether they are the same points.
    pub fn same_points(&self, other: &Self) -> bool {
        self.0.len() == other.0.len() && self.iter().all(|a| other.iter().any(|b| a.covers(b) && b.covers(a)))
    }

    /// Forgets the fences that `has_passed` accepts, and says whether that was all of them.
    pub fn settle(&mut self, mut has_passed: impl FnMut(&Fence) -> bool) -> bool {
        self.0.retain(|fence| !has_passed(fence));
        self.0.is_empty()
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
