//! When a range is safe for whom. Knows nothing of sizes or placement.
//!
//! A free is ordered on its stream, so that stream may reuse the memory at once. Any other must be behind
//! a fence recorded after the free. A [`Timeline`] is where one stream's fences come from.

mod events;
mod fence;
mod slot;
mod tenant;
#[cfg(test)]
mod tests;

use std::sync::Arc;

pub(crate) use events::Events;
use events::Loan;
pub(crate) use fence::{Fence, Fences};
pub(crate) use slot::Slot;
pub(crate) use tenant::{ClientId, Tenant};

use crate::backend::RawStream;
use crate::error::Result;

/// How a timeline gets a fence behind its frees.
#[derive(Clone, Copy)]
pub(crate) enum Source {
    /// Its user calls `mark` after each free.
    Marks,
    /// It records on this stream, on demand.
    Stream(RawStream),
    /// Any stream may have used the memory, so each fence is a hand-over.
    AllStreams,
    /// Its memory has no work by the time that it is free.
    Idle,
}

/// The source of one stream's fences.
pub(crate) struct Timeline {
    tenant: Tenant,
    source: Source,
    events: Arc<Events>,
    /// The latest mark, while no fence shares it and so it may be recorded again.
    open: Option<Loan>,
    last: Option<Fence>,
    serial: u64,
}

impl Timeline {
    pub fn new(tenant: Tenant, source: Source, events: Arc<Events>) -> Self {
        Self { tenant, source, events, open: None, last: None, serial: 0 }
    }

    /// Makes the next fence cover everything queued on `stream` so far.
    #[inline]
    pub fn mark(&mut self, stream: RawStream) -> Result<()> {
        match (self.source, &self.open) {
            (Source::Marks, Some(loan)) if loan.can_record() => loan.record(stream),
            (Source::Marks, _) => Loan::on_stream(&self.events, stream).map(|loan| self.open = Some(loan)),
            _ => Ok(()),
        }
    }

    /// A fence behind every free so far, unless there is nothing to wait for.
    ///
    /// This cannot fail, as its callers have memory in hand that must go somewhere. If the driver refuses
    /// the event, the fence is one that waits for the whole device.
    pub fn fence(&mut self) -> Option<Fence> {
        match (self.source, self.open.take()) {
            (Source::Marks, Some(loan)) => Some(self.close(loan)),
            (Source::Marks, None) => self.last.clone(),
            (Source::Stream(stream), _) => (!self.events.is_idle(stream)).then(|| self.fence_now(stream)),
            (Source::AllStreams, _) => Some(Fence::handover(self.tenant, &self.events)),
            (Source::Idle, _) => None,
        }
    }

    /// As `fence`, behind everything queued on `stream` so far. Not for a client's timeline.
    pub fn fence_now(&mut self, stream: RawStream) -> Fence {
        self.open = None;
        self.close(Loan::on_stream(&self.events, stream).unwrap_or_else(|_| Loan::none(&self.events)))
    }

    /// As `fence`, behind everything queued on the device so far.
    pub fn fence_device(&mut self) -> Fence {
        self.close(Loan::on_device(&self.events).unwrap_or_else(|| Loan::none(&self.events)))
    }

    fn close(&mut self, loan: Loan) -> Fence {
        self.serial += 1;
        self.last.insert(Fence::new(self.tenant, self.serial, loan)).clone()
    }
}
