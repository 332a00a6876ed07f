//! The one narrow trait between the pool and a device.
//!
//! It follows CUDA's virtual memory and stream calls, and is as strict as they are: a handle maps and unmaps only whole,
//! and nothing here waits for queued work unless it says so.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::{
    Await, CaptureId, Event, ExportedHandle, Handle, Memory, Peer, PlainAllocDriver, RawStream, StreamId, Work,
};
use crate::base::{Error, Range, Result};

pub(crate) trait Driver: PlainAllocDriver + Send + Sync {
    fn memory(&self) -> Result<Memory>;
    /// Whether all that was made through it is gone, so that the device has to be opened again.
    fn was_reset(&self) -> bool {
        false
    }
    /// Whether addresses can be reserved, and handles created and mapped.
    fn has_pages(&self) -> bool;

    /// Names the GPU in every process, whichever number it has there. Other backends share no memory between processes.
    fn uuid(&self) -> Option<u128> {
        None
    }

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
    /// A handle in host memory, which maps like any other, and cannot be exported.
    fn create_on_host(&self, len: u64) -> Result<Handle>;
    /// How much more host memory such handles can have, if that is known.
    fn host_memory(&self) -> Option<u64> {
        super::host_memory::available()
    }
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

    /// Whether a handle that is created `shareable` can be exported.
    fn can_export(&self) -> Result<bool> {
        Ok(false)
    }
    fn export(&self, _handle: &Handle) -> Result<ExportedHandle> {
        Err(Error::Unavailable("this backend cannot export memory".into()))
    }
    /// A handle to the same memory, which lasts until it is released, even if its exporter ends.
    fn import(&self, _exported: ExportedHandle) -> Result<Handle> {
        Err(Error::Unavailable("this backend cannot import memory".into()))
    }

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
