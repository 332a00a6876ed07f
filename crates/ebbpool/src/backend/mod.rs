//! The one narrow trait between the pool and a device, and its three implementations. No policy.
//!
//! The trait follows CUDA's virtual memory and stream calls, and is as strict as they are: a handle maps
//! and unmaps only whole, and nothing here waits for queued work unless it says so.

#[cfg(test)]
mod conformance;
pub(crate) mod cuda;
pub(crate) mod host;
pub mod sim;
mod system;
mod whole;

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use crate::error::{Error, Result};
use crate::lock::sync::thread_local;
use crate::range::Range;

pub(crate) use whole::{DriverPool, Kind, WholeDriver};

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
pub(crate) struct Peer(i32);

pub(crate) trait Driver: WholeDriver + Send + Sync {
    fn memory(&self) -> Result<Memory>;
    /// Whether all that was made through it is gone, so that the device has to be opened again.
    fn was_reset(&self) -> bool {
        false
    }
    /// Whether addresses can be reserved, and handles created and mapped.
    fn has_pages(&self) -> bool;

    fn as_peer(&self) -> Peer;
    /// Whether another device of this backend is able to use this one's memory.
    fn is_reachable_from(&self, peer: Peer) -> Result<bool>;
    /// Lets `peer` use all of this device's whole allocations, present and future. Mappings need `grant`,
    /// and the driver's own pools stay closed.
    fn enable_peer(&self, peer: Peer) -> Result<()>;

    /// Reserves `len` bytes of page-aligned addresses.
    fn reserve(&self, len: u64) -> Result<Range>;
    /// # Safety
    /// `range` must be a whole reservation with nothing mapped in it.
    unsafe fn unreserve(&self, range: Range) -> Result<()>;
    /// A `shareable` handle can be exported and used for RDMA, as far as the device and the system allow.
    fn create(&self, len: u64, shareable: bool) -> Result<Handle>;
    /// # Safety
    /// `handle` must be mapped nowhere, and not be used again if this succeeds.
    unsafe fn release(&self, handle: &Handle) -> Result<()>;
    /// # Safety
    /// The addresses must be reserved by the caller, and unmapped.
    unsafe fn map(&self, at: u64, handle: &Handle) -> Result<()>;
    /// Lets the device and `peers` use whole mappings. Earlier grants stand.
    fn grant(&self, range: Range, peers: &[Peer]) -> Result<()>;
    /// # Safety
    /// `range` must be one of the caller's mappings, and all work on it must be over.
    unsafe fn unmap(&self, range: Range) -> Result<()>;

    /// Creates a stream that does not synchronize with the default stream.
    fn create_stream(&self) -> Result<RawStream>;
    /// Returns at once; queued work still runs.
    ///
    /// # Safety
    /// `stream` must come from `create_stream`, and not be used again.
    unsafe fn destroy_stream(&self, stream: RawStream) -> Result<()>;
    /// Fails, and leaves the capture intact, if the stream is capturing a graph.
    fn identify(&self, stream: RawStream) -> Result<StreamId>;
    /// Fails if this device's events cannot be recorded on `stream`, which must not be capturing.
    fn check_stream(&self, _stream: RawStream) -> Result<()> {
        Ok(())
    }
    /// The capture that `stream` is in. Never ends one.
    fn capture_of(&self, _stream: RawStream) -> Result<Option<CaptureId>> {
        Ok(None)
    }
    /// Keeps `holder` until the graph that `stream` is capturing, and all made from it, are destroyed and have finished.
    fn give_to_graph(&self, _stream: RawStream, _holder: Arc<()>) -> Result<()> {
        Err(Error::Unavailable("this backend has no graphs".into()))
    }
    /// Whether all that an event recorded on it now would wait for is known to be over. The event would take
    /// microseconds to say so.
    fn is_idle(&self, stream: RawStream) -> Result<bool>;

    fn create_event(&self) -> Result<Event>;
    fn destroy_event(&self, event: Event) -> Result<()>;
    fn record(&self, event: &Event, stream: RawStream) -> Result<()>;
    /// Records it behind the work of every stream, destroyed ones too. Older drivers cannot.
    fn record_device(&self, event: &Event) -> Result<()>;
    fn can_record_device(&self) -> bool {
        true
    }
    fn has_passed(&self, event: &Event) -> Result<bool>;
    /// Blocks the calling thread until the event has passed, for at most `timeout`, and says whether it has.
    fn passes_within(&self, event: &Event, timeout: Duration) -> Result<bool> {
        let deadline = Instant::now() + timeout;
        loop {
            let (is_last, passed) = (Instant::now() >= deadline, self.has_passed(event)?);
            if passed || is_last {
                return Ok(passed);
            }
            std::thread::yield_now();
        }
    }
    /// Makes later work on `stream` wait for the event as it is recorded now.
    fn wait(&self, stream: RawStream, event: &Event) -> Result<()>;
    /// Blocks the calling thread.
    fn synchronize(&self, what: Await<'_>) -> Result<()>;

    /// Queues `work` on `stream`. Host memory that it borrows is done with on return.
    ///
    /// # Safety
    /// The device addresses must be live, and no unordered work may use them.
    unsafe fn submit(&self, work: Work<'_>, stream: RawStream) -> Result<()>;
}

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

/// A number that no other thread has had or will have.
pub(crate) fn thread_number() -> u64 {
    static NEXT: AtomicU64 = AtomicU64::new(0);
    thread_local!(static NUMBER: u64 = NEXT.fetch_add(1, Relaxed));
    NUMBER.with(|number| *number)
}
