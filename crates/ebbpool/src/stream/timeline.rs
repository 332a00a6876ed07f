//! When a range is safe for whom.
//!
//! A free is ordered on its stream, so that stream may reuse the memory at once. Any other must be behind
//! a fence recorded after the free. A [`Timeline`] is where one stream's fences come from.

#[cfg(test)]
mod tests;

use std::sync::Arc;

use super::events::{EventPool, PooledEvent};
use super::fence::Fence;
use super::owner::OwnerId;
use crate::base::Result;
use crate::driver::RawStream;

/// How a timeline gets a fence behind its frees.
#[derive(Clone, Copy)]
pub(crate) enum FenceSource {
    /// Its user calls `mark` after each free.
    Marks,
    /// It records on this stream, on demand.
    Stream(RawStream),
    /// Any stream may have used the memory, so each fence is a global one.
    AllStreams,
    /// Its memory has no work by the time that it is free.
    Idle,
}

/// The source of one stream's fences.
pub(crate) struct Timeline {
    owner: OwnerId,
    source: FenceSource,
    events: Arc<EventPool>,
    /// The latest mark, while no fence shares it and so it may be recorded again.
    open: Option<PooledEvent>,
    last: Option<Fence>,
    serial: u64,
}

impl Timeline {
    pub fn new(owner: OwnerId, source: FenceSource, events: Arc<EventPool>) -> Self {
        Self { owner, source, events, open: None, last: None, serial: 0 }
    }

    /// Makes the next fence cover everything queued on `stream` so far.
    #[inline]
    pub fn mark(&mut self, stream: RawStream) -> Result<()> {
        match (self.source, &self.open) {
            (FenceSource::Marks, Some(event)) if event.can_record() => event.record(stream),
            (FenceSource::Marks, _) => {
                PooledEvent::on_stream(&self.events, stream).map(|event| self.open = Some(event))
            }
            _ => Ok(()),
        }
    }

    /// A fence behind every free so far, unless there is nothing to wait for.
    ///
    /// This cannot fail, as its callers have memory in hand that must go somewhere. If the driver refuses
    /// the event, the fence is one that waits for the whole device.
    pub fn fence(&mut self) -> Option<Fence> {
        match (self.source, self.open.take()) {
            (FenceSource::Marks, Some(event)) => Some(self.close(event)),
            (FenceSource::Marks, None) => self.last.clone(),
            (FenceSource::Stream(stream), _) => (!self.events.is_idle(stream)).then(|| self.fence_late(stream)),
            (FenceSource::AllStreams, _) => Some(Fence::global(self.owner, &self.events)),
            (FenceSource::Idle, _) => None,
        }
    }

    /// An event on the legacy stream would make the blocking streams wait for each other, at a moment that the program has not
    /// chosen. One on the whole device delays none, but needs every capture to be announced.
    fn fence_late(&mut self, stream: RawStream) -> Fence {
        let spares_others = stream.is_legacy() && self.events.driver().device().captures().are_watched();
        match spares_others.then(|| PooledEvent::on_device(&self.events)).flatten() {
            Some(event) => self.close(event),
            None => self.fence_now(stream),
        }
    }

    /// As `fence`, behind everything queued on `stream` so far. Not for a client's timeline.
    pub fn fence_now(&mut self, stream: RawStream) -> Fence {
        self.open = None;
        self.close(PooledEvent::on_stream(&self.events, stream).unwrap_or_else(|_| PooledEvent::none(&self.events)))
    }

    /// As `fence`, behind everything queued on the device so far.
    pub fn fence_device(&mut self) -> Fence {
        self.close(PooledEvent::on_device(&self.events).unwrap_or_else(|| PooledEvent::none(&self.events)))
    }

    fn close(&mut self, event: PooledEvent) -> Fence {
        self.serial += 1;
        self.last.insert(Fence::new(self.owner, self.serial, event)).clone()
    }
}
