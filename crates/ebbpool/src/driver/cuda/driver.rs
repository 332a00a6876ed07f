//! The CUDA backend's calls for virtual memory, streams and events.

use std::sync::Arc;

use super::Cuda;
use super::api::{self, Access, Properties};
use crate::base::descriptor::Descriptor;
use crate::base::{Error, Range, Result};
use crate::driver::{Await, CaptureId, Driver, Event, ExportedHandle, Handle, Memory, Peer, RawStream, StreamId, Work};

impl Driver for Cuda {
    fn memory(&self) -> Result<Memory> {
        let _relaxed = self.relax();
        let (mut free, mut total) = (0, 0);
        // SAFETY: the pointers are to locals.
        unsafe { call_in_context!(self, cuMemGetInfo_v2(&mut free, &mut total)) }?;
        Ok(Memory { free_bytes: free as u64, total_bytes: total as u64 })
    }

    fn was_reset(&self) -> bool {
        self.context_is_gone()
    }

    fn has_pages(&self) -> bool {
        self.has_pages
    }

    fn uuid(&self) -> Option<u128> {
        let mut bytes = [0; 16];
        // SAFETY: the pointer is to a local of the size that the driver writes.
        unsafe { call!(self.api, cuDeviceGetUuid_v2(&mut bytes, self.device)) }.ok()?;
        Some(u128::from_be_bytes(bytes))
    }

    fn as_peer(&self) -> Peer {
        Peer(self.device)
    }

    fn is_reachable_from(&self, peer: Peer) -> Result<bool> {
        let mut can = 0;
        // SAFETY: the pointer is to a local.
        unsafe { call!(self.api, cuDeviceCanAccessPeer(&mut can, peer.0, self.device)) }?;
        Ok(can != 0)
    }

    fn enable_peer(&self, peer: Peer) -> Result<()> {
        if peer == self.as_peer() {
            return Ok(());
        }
        let _relaxed = self.relax();
        let mut context = 0;
        // SAFETY: the pointer is to a local. The peer is open, so its context is retained for good already.
        unsafe { call!(self.api, cuDevicePrimaryCtxRetain(&mut context, peer.0)) }?;
        let _entered = self.enter_context(context)?;
        // SAFETY: both contexts are retained.
        match unsafe { (self.api.cuCtxEnablePeerAccess)(self.context, 0) } {
            api::PEER_ALREADY_ENABLED => Ok(()),
            status => self.api.check("cuCtxEnablePeerAccess", status),
        }
    }

    fn reserve(&self, len: u64) -> Result<Range> {
        let _relaxed = self.relax();
        let mut at = 0;
        // SAFETY: the pointer is to a local.
        unsafe { call_in_context!(self, cuMemAddressReserve(&mut at, len as usize, self.page as usize, 0, 0)) }?;
        Ok(Range::new(at, len))
    }

    unsafe fn unreserve(&self, range: Range) -> Result<()> {
        let _relaxed = self.relax();
        // SAFETY: the caller's contract.
        unsafe { call_even_after_reset!(self, cuMemAddressFree(range.at, range.len() as usize)) }
    }

    fn create(&self, len: u64, shareable: bool) -> Result<Handle> {
        let _relaxed = self.relax();
        if shareable {
            self.create_with(len, self.shared()?)
        } else {
            self.create_with(len, &Properties::on(self.device))
        }
    }

    /// On the GPU's own NUMA node, which is the fastest to copy to. Newer drivers can use any other once that is full.
    fn create_on_host(&self, len: u64) -> Result<Handle> {
        let (_relaxed, node) = (self.relax(), self.api.attribute(self.device, api::ATTRIBUTE_HOST_NUMA_ID));
        let too_old =
            || Error::Unavailable("the driver cannot map host pages: install one for CUDA 12.2 or later".into());
        // A machine with no nodes says -1.
        let near = self.create_with(len, &Properties::on_host(Some(node.ok_or_else(too_old)?.max(0))));
        near.or_else(|error| self.create_with(len, &Properties::on_host(None)).map_err(|_| error))
    }

    unsafe fn release(&self, handle: &Handle) -> Result<()> {
        let _relaxed = self.relax();
        // SAFETY: the caller's contract.
        unsafe { call_even_after_reset!(self, cuMemRelease(handle.id)) }
    }

    unsafe fn map(&self, at: u64, handle: &Handle) -> Result<()> {
        let _relaxed = self.relax();
        // SAFETY: the caller's contract.
        unsafe { call_in_context!(self, cuMemMap(at, handle.len as usize, 0, handle.id, 0)) }
    }

    fn grant(&self, range: Range, peers: &[Peer]) -> Result<()> {
        let _relaxed = self.relax();
        let mut devices: Vec<_> = peers.iter().map(|peer| peer.0).chain([self.device]).collect();
        devices.sort_unstable();
        devices.dedup();
        let access: Vec<_> = devices.into_iter().map(Access::read_write).collect();
        // SAFETY: the pointer is to that many descriptors.
        unsafe { call_in_context!(self, cuMemSetAccess(range.at, range.len() as usize, access.as_ptr(), access.len())) }
    }

    unsafe fn unmap(&self, range: Range) -> Result<()> {
        let _relaxed = self.relax();
        // SAFETY: the caller's contract.
        unsafe { call_even_after_reset!(self, cuMemUnmap(range.at, range.len() as usize)) }
    }

    fn can_export(&self) -> Result<bool> {
        self.shared().map(Properties::is_exportable)
    }

    fn export(&self, handle: &Handle) -> Result<ExportedHandle> {
        let (_relaxed, mut raw) = (self.relax(), -1);
        // SAFETY: the pointer is to a local, and on success the descriptor there is new and ours.
        let file = unsafe {
            call_in_context!(
                self,
                cuMemExportToShareableHandle(&mut raw, handle.id, api::HANDLE_IS_FILE_DESCRIPTOR, 0)
            )?;
            libc::fcntl(raw, libc::F_SETFD, libc::FD_CLOEXEC);
            // The driver's call may block, and so cannot be made under the lock that a fork takes.
            Descriptor::open(|| raw)
        };
        let file = file.map_err(|_| Error::system("cuMemExportToShareableHandle", libc::EBADF))?;
        Ok(ExportedHandle { file, offset: 0, len: handle.len })
    }

    fn import(&self, ExportedHandle { file, len, .. }: ExportedHandle) -> Result<Handle> {
        let (_relaxed, raw, mut id) = (self.relax(), file.raw() as usize, 0);
        // SAFETY: the pointer is to a local. The driver takes the descriptor by value, and does not keep it.
        unsafe {
            call_in_context!(self, cuMemImportFromShareableHandle(&mut id, raw, api::HANDLE_IS_FILE_DESCRIPTOR))
        }?;
        Ok(Handle { id, len })
    }

    fn create_stream(&self) -> Result<RawStream> {
        let _relaxed = self.relax();
        let mut stream = 0;
        // SAFETY: the pointer is to a local.
        unsafe { call_in_context!(self, cuStreamCreate(&mut stream, api::STREAM_NON_BLOCKING)) }?;
        Ok(RawStream(stream))
    }

    unsafe fn destroy_stream(&self, stream: RawStream) -> Result<()> {
        let _relaxed = self.relax();
        // SAFETY: the caller's contract.
        unsafe { call_in_context!(self, cuStreamDestroy_v2(stream.0)) }
    }

    fn identify(&self, stream: RawStream) -> Result<StreamId> {
        let (mut capture, mut id) = (0, 0);
        // SAFETY: a `RawStream` is alive, and the pointers are to locals.
        unsafe {
            // First, because asking a capturing stream for its id ends the capture.
            call_on_stream!(self, stream, cuStreamIsCapturing(stream.0, &mut capture))?;
            if capture != 0 {
                return Err(Error::capturing());
            }
            // The call before has looked for a reset.
            if stream.is_default() || (self.api.cuStreamGetId)(stream.0, &mut id) != api::SUCCESS {
                call_in_context!(self, cuStreamGetId(stream.0, &mut id))?;
            }
        }
        Ok(StreamId(id))
    }

    /// A pool that cannot record a fence waits for the primary context instead, which would miss such a stream's work.
    fn check_stream(&self, stream: RawStream) -> Result<()> {
        if stream.is_default() {
            return Ok(());
        }
        let event = self.create_event()?;
        match self.record(&event, stream).and(self.destroy_event(event)) {
            Err(Error::Driver(error)) if error.code == api::INVALID_HANDLE => Err(Error::InvalidArgument(format!(
                "the stream is not in the primary context of GPU {}: create it with that context current",
                self.device
            ))),
            recorded => recorded,
        }
    }

    fn capture_of(&self, stream: RawStream) -> Result<Option<CaptureId>> {
        Ok(self.capture(stream)?.map(|(id, _)| id))
    }

    fn give_to_graph(&self, stream: RawStream, holder: Arc<()>) -> Result<()> {
        self.retain_in_graph(stream, holder)
    }

    /// The legacy stream and the blocking ones also wait for each other's work. CUDA promises that an event counts
    /// that work, but not that a query does.
    fn is_idle(&self, stream: RawStream) -> Result<bool> {
        let _relaxed = self.check_legacy(stream).map(|()| self.relax())?;
        let mut flags = 0;
        // SAFETY: a `RawStream` is alive, and the pointer is to a local.
        unsafe {
            match call_on_stream!(self, stream, cuStreamQuery(stream.0)) {
                Err(Error::Driver(error)) if error.code == api::NOT_READY => return Ok(false),
                answer => answer?,
            }
            if !stream.is_default() {
                call_on_stream!(self, stream, cuStreamGetFlags(stream.0, &mut flags))?;
            }
        }
        if flags & api::STREAM_NON_BLOCKING != 0 { Ok(true) } else { self.passes_soon(stream) }
    }

    fn create_event(&self) -> Result<Event> {
        let mut event = 0;
        // SAFETY: the pointer is to a local.
        unsafe { call_in_context!(self, cuEventCreate(&mut event, api::EVENT_DISABLE_TIMING)) }?;
        Ok(Event(event))
    }

    fn destroy_event(&self, event: Event) -> Result<()> {
        // SAFETY: the event is consumed, and the driver lets queued work outlive it.
        unsafe { call_in_context!(self, cuEventDestroy_v2(event.0)) }
    }

    fn record(&self, event: &Event, stream: RawStream) -> Result<()> {
        self.check_legacy(stream)?;
        // SAFETY: an `Event` and a `RawStream` are alive.
        unsafe { call_on_stream!(self, stream, cuEventRecord(event.0, stream.0)) }
    }

    fn record_device(&self, event: &Event) -> Result<()> {
        let too_old = || Error::Unavailable("the driver is older than CUDA 12.5".into());
        let (record, _entered) = (self.api.cuCtxRecordEvent.ok_or_else(too_old)?, self.enter()?);
        // SAFETY: an `Event` is alive, and the context is retained.
        self.api.check("cuCtxRecordEvent", unsafe { record(self.context, event.0) })
    }

    fn can_record_device(&self) -> bool {
        self.api.cuCtxRecordEvent.is_some()
    }

    fn has_passed(&self, event: &Event) -> Result<bool> {
        let _relaxed = self.relax();
        self.check_context()?;
        // SAFETY: an `Event` is alive.
        let query = || unsafe { (self.api.cuEventQuery)(event.0) };
        let status = match query() {
            api::INVALID_CONTEXT => self.enter().map(|_entered| query())?,
            status => status,
        };
        if status == api::NOT_READY { Ok(false) } else { self.api.check("cuEventQuery", status).map(|()| true) }
    }

    fn wait(&self, stream: RawStream, event: &Event) -> Result<()> {
        self.check_legacy(stream)?;
        // SAFETY: an `Event` and a `RawStream` are alive.
        unsafe { call_on_stream!(self, stream, cuStreamWaitEvent(stream.0, event.0, 0)) }
    }

    fn synchronize(&self, what: Await<'_>) -> Result<()> {
        let _relaxed = self.relax();
        // SAFETY: an `Event` and a `RawStream` are alive.
        unsafe {
            match what {
                Await::Event(event) => call_in_context!(self, cuEventSynchronize(event.0)),
                Await::Stream(stream) => {
                    self.check_legacy(stream)?;
                    call_in_context!(self, cuStreamSynchronize(stream.0))
                }
                Await::Device => call_in_context!(self, cuCtxSynchronize()),
                Await::AsFree => {
                    let mut at = 0;
                    call_in_context!(self, cuMemAlloc_v2(&mut at, 1))?;
                    call_in_context!(self, cuMemFree_v2(at))
                }
            }
        }
    }

    unsafe fn submit(&self, work: Work<'_>, stream: RawStream) -> Result<()> {
        let _relaxed = self.check_legacy(stream).map(|()| self.relax())?;
        let (to, from, len, borrows) = match work {
            Work::Fill { to, byte } if self.is_pageable(to.at) => {
                self.synchronize(Await::Stream(stream))?;
                // SAFETY: this is host memory, which the caller vouches for, and the stream has finished with it.
                unsafe { std::ptr::write_bytes(to.at as *mut u8, byte, to.len() as usize) };
                return Ok(());
            }
            Work::Fill { to, byte } => {
                // SAFETY: the caller's contract.
                return unsafe { call_in_context!(self, cuMemsetD8Async(to.at, byte, to.len() as usize, stream.0)) };
            }
            Work::Write { to, from } => (to, from.as_ptr() as u64, from.len(), true),
            Work::Read { to, from } => (to.as_mut_ptr() as u64, from, to.len(), true),
            Work::Copy { to, from } => (to, from.at, from.len() as usize, false),
        };
        // The driver may stage pageable memory during the call, ahead of the stream.
        let pageable = self.is_pageable(to) || self.is_pageable(from);
        if pageable {
            self.synchronize(Await::Stream(stream))?;
        }
        // SAFETY: the caller vouches for the device addresses. The host memory is borrowed until the
        // stream has finished with it.
        unsafe { call_in_context!(self, cuMemcpyAsync(to, from, len, stream.0)) }?;
        if borrows || pageable { self.synchronize(Await::Stream(stream)) } else { Ok(()) }
    }
}
