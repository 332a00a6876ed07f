//! Devices, and the three backends behind one trait. No policy.

mod captures;
#[cfg(test)]
mod conformance;
mod counted;
pub(crate) mod cuda;
mod device;
pub(crate) mod host;
mod host_memory;
mod interface;
mod plain;
pub(crate) mod sim;
mod system;

use crate::base::Range;
use crate::base::descriptor::Descriptor;

pub(crate) use captures::{CaptureListener, Captures};
pub use captures::{capture_begins, capture_ended, watch_gpus};
pub(crate) use counted::CountedDriver;
pub use device::{Announcement, Backend, Device};
pub(crate) use interface::Driver;
pub(crate) use plain::{DriverPool, Kind, PlainAllocDriver};

/// How much memory a device has.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub struct Memory {
    /// What can still be allocated. The host backend counts pages that nobody has written as using
    /// no memory, so there this may exceed the total.
    pub free_bytes: u64,
    /// The size of the device.
    pub total_bytes: u64,
}

/// Physical memory. Not `Clone`, so it is released at most once.
#[derive(Debug)]
pub(crate) struct Handle {
    id: u64,
    len: u64,
}

impl Handle {
    pub fn len(&self) -> u64 {
        self.len
    }

    /// A second name for it, to map. That one must not be released, or be used once this one is.
    pub fn borrowed(&self) -> Self {
        Self { id: self.id, len: self.len }
    }
}

/// A handle on its way to another process: `len` bytes of `file`, from `offset` on.
pub(crate) struct ExportedHandle {
    pub file: Descriptor,
    pub offset: u64,
    pub len: u64,
}

/// A driver event.
#[derive(Debug)]
pub(crate) struct Event(usize);

/// A driver stream that is known to be alive.
#[derive(Debug, Clone, Copy)]
pub(crate) struct RawStream(usize);

impl RawStream {
    /// The value that names a different stream on each thread.
    pub const PER_THREAD: usize = 2;

    /// # Safety
    /// `value` must name a stream whenever the result is passed to a driver.
    pub unsafe fn new(value: usize) -> Self {
        Self(value)
    }

    pub fn value(self) -> usize {
        self.0
    }

    /// Whether it is the legacy default stream, by either of its values.
    pub fn is_legacy(self) -> bool {
        self.0 < Self::PER_THREAD
    }

    /// Whether it is the legacy or the per-thread default stream, whose values name no context.
    fn is_default(self) -> bool {
        self.0 <= Self::PER_THREAD
    }
}

/// Names one stream for the life of the process, whatever value it goes by.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct StreamId(pub u64);

/// Names one graph capture for the life of the process.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct CaptureId(u64);

impl CaptureId {
    /// Every capture that has been invalidated: the driver no longer tells them apart. None of their work ever runs.
    pub const LOST: Self = Self(u64::MAX);
}

/// Names a device to the others of its backend.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Peer(pub i32);

/// What a thread can wait for.
#[derive(Clone, Copy)]
pub(crate) enum Await<'a> {
    Event(&'a Event),
    Stream(RawStream),
    /// This ends every capture.
    Device,
    /// The same work, but as `cuMemFree` waits for it, which ends none. It costs an allocation, and so can lack memory.
    AsFree,
}

/// Work on device memory. The two sides of a copy must not overlap.
pub(crate) enum Work<'a> {
    Fill { to: Range, byte: u8 },
    Write { to: u64, from: &'a [u8] },
    Read { to: &'a mut [u8], from: u64 },
    Copy { to: u64, from: Range },
}
