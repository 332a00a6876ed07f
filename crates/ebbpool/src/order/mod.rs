//! When a range is safe for whom. Knows nothing of sizes or placement.
//!
//! A free is ordered on its stream, so that stream may reuse the memory at once. Any other must be behind
//! a fence recorded after the free. A [`Timeline`] is where one stream's fences come from.

mod fence;
mod slot;
#[cfg(test)]
mod tests;

use std::sync::Arc;

use fence::Loan;
pub(crate) use fence::{Events, Fence, Fences};
pub(crate) use slot::Slot;

use crate::backend::RawStream;
use crate::error::Result;

/// One stream as one pool knows it: its slot, and a serial number that tells the slot's streams apart.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct Tenant(u64);

impl Tenant {
    const SLOT_BITS: u32 = 20;
    pub const SLOTS: usize = 1 << Self::SLOT_BITS;
    /// No stream. Serial numbers start at 1.
    pub const NONE: Self = Self(0);
    /// All streams at once.
    pub const DEVICE: Self = Self(u64::MAX);

    /// No stream: the block is in a graph pool.
    pub const GRAPH: Self = Self(u64::MAX - 1);

    pub fn new(slot: usize, serial: u64) -> Self {
        Self(serial << Self::SLOT_BITS | slot as u64)
    }

    pub fn slot(self) -> usize {
        self.0 as usize % Self::SLOTS
    }
}

/// The source of one stream's fences.
pub(crate) struct Timeline {
    tenant: Tenant,
    /// The stream, only if we may touch it outside the calls that pass it.
    lazy: Option<RawStream>,
    events: Arc<Events>,
    /// The latest mark, while no fence shares it and so it may be recorded again.
    open: Option<Loan>,
    last: Option<Fence>,
    serial: u64,
}

impl Timeline {
    /// With a `lazy` stream, fences are recorded on demand. Without, its user calls `mark` after each free.
    pub fn new(tenant: Tenant, lazy: Option<RawStream>, events: Arc<Events>) -> Self {
        Self { tenant, lazy, events, open: None, last: None, serial: 0 }
    }

    /// Makes the next fence cover everything queued on `stream` so far.
    #[inline]
    pub fn mark(&mut self, stream: RawStream) -> Result<()> {
        match &self.open {
            _ if self.lazy.is_some() => Ok(()),
            Some(loan) if loan.can_record() => loan.record(stream),
            _ => self.record(stream).map(|loan| self.open = Some(loan)),
        }
    }

    /// A fence behind every free so far, unless there is nothing to wait for.
    ///
    /// This cannot fail, as its callers have memory in hand that must go somewhere. If the driver refuses
    /// the event, the fence is one that waits for the whole device.
    pub fn fence(&mut self) -> Option<Fence> {
        match (self.lazy, self.open.take()) {
            (Some(stream), _) if self.events.is_idle(stream) => None,
            (Some(stream), _) => Some(self.fence_now(stream)),
            (None, Some(loan)) => Some(self.close(loan)),
            (None, None) => self.last.clone(),
        }
    }

    /// As `fence`, behind everything queued on `stream` so far.
    pub fn fence_now(&mut self, stream: RawStream) -> Fence {
        self.open = None;
        self.close(self.record(stream).unwrap_or_else(|_| Loan::none(&self.events)))
    }

    /// As `fence`, behind everything queued on the device so far.
    pub fn fence_device(&mut self) -> Fence {
        self.close(Loan::on_device(&self.events))
    }

    fn close(&mut self, loan: Loan) -> Fence {
        self.serial += 1;
        self.last.insert(Fence::new(self.tenant, self.serial, loan)).clone()
    }

    fn record(&self, stream: RawStream) -> Result<Loan> {
        let loan = Loan::new(&self.events)?;
        loan.record(stream).map(|()| loan)
    }
}
