//! The frees to a driver's pool that the host has not yet waited for, and which a trim therefore cannot release.
//!
//! Each stream has one fence here, behind all its frees so far. The lock is never held during a wait.

use std::sync::Arc;

use rustc_hash::FxHashMap;

use crate::base::{Mutex, Result, locked};
use crate::driver::{Await, Device, Event, RawStream, StreamId};
use crate::resource::Wait;

/// With fewer streams than this, only a trim looks for fences that have passed.
const FEW_STREAMS: usize = 64;

/// An event, destroyed when it is dropped.
pub(super) struct Fence {
    device: Device,
    event: Option<Event>,
}

impl Fence {
    pub fn new(device: &Device) -> Result<Arc<Self>> {
        Ok(Arc::new(Self { device: device.clone(), event: Some(device.driver().create_event()?) }))
    }

    pub fn event(&self) -> &Event {
        self.event.as_ref().expect("only the drop takes it")
    }
}

impl Drop for Fence {
    fn drop(&mut self) {
        let event = self.event.take().filter(|_| !self.device.is_inherited());
        // If the driver will not take it back, there is nobody left to tell.
        let _ = event.map(|event| self.device.driver().destroy_event(event));
    }
}

pub(super) struct Frees {
    device: Device,
    by_stream: Mutex<FxHashMap<StreamId, Pending>>,
}

#[derive(Clone)]
struct Pending {
    /// No other entry ever has the same one.
    fence: Arc<Fence>,
    /// If not, only a wait for the whole device can stand in for the fence.
    recorded: bool,
    /// Counts memory again each time that it is reused and freed.
    bytes: u64,
}

impl Frees {
    pub fn new(device: &Device) -> Self {
        Self { device: device.clone(), by_stream: Mutex::default() }
    }

    /// Notes that `bytes` were just freed on `stream`, and records `fence` behind them.
    pub fn note(&self, id: StreamId, stream: RawStream, fence: Arc<Fence>, bytes: u64) {
        let mut by_stream = locked(&self.by_stream);
        // Under the lock, so that the fence that stays is the latest.
        let recorded = self.device.driver().record(fence.event(), stream).is_ok();
        let earlier = by_stream.get(&id).map_or(0, |earlier| earlier.bytes);
        let is_new = by_stream.insert(id, Pending { fence, recorded, bytes: bytes.saturating_add(earlier) }).is_none();
        let is_crowded = is_new && by_stream.len().is_multiple_of(FEW_STREAMS);
        drop(by_stream);
        if is_crowded {
            // What this fails to forget, the next trim will.
            let _ = self.settle(Wait::No);
        }
    }

    /// Waits for the frees that have passed, or for all. Returns at least the bytes of the others.
    pub fn settle(&self, wait: Wait) -> Result<u64> {
        let (driver, mut left) = (self.device.driver(), 0u64);
        let all = locked(&self.by_stream).clone();
        for (id, Pending { fence, recorded, bytes }) in all {
            // Even for a fence that has passed: the driver's pool learns of a free from a wait.
            let synchronize =
                || if recorded { driver.synchronize(Await::Event(fence.event())) } else { self.device.synchronize() };
            let is_due = wait == Wait::Yes || recorded && driver.has_passed(fence.event())?;
            if !(is_due && self.device.captures().wait_if_possible(synchronize)?) {
                left = left.saturating_add(bytes);
                continue;
            }
            let mut by_stream = locked(&self.by_stream);
            if by_stream.get(&id).is_some_and(|latest| Arc::ptr_eq(&latest.fence, &fence)) {
                by_stream.remove(&id);
            }
        }
        Ok(left)
    }
}
