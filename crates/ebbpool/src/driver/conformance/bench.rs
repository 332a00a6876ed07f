//! What a row works with. It notes all that the driver hands out, and gives that back however the row ends.

use std::ops::Deref;
use std::ptr::null_mut;
use std::sync::{Arc, Mutex};

use ::cudarc::driver::sys::{self, CUresult, CUstreamCaptureMode};

use super::contexts::in_primary;
use crate::base::{Error, Range, Result, locked};
use crate::driver::{Await, Device, Driver, DriverPool, Event, Handle, Kind, RawStream, Work};
use crate::sim::Sim;
use crate::stream::Stream;

pub const LEGACY: RawStream = RawStream(0);
pub const PER_THREAD: RawStream = RawStream(RawStream::PER_THREAD);

/// A driver, with safe forms of its unsafe calls. A row may break their promises only where the driver checks them.
pub(super) struct Bench {
    pub device: Device,
    sim: Option<Sim>,
    pub page: u64,
    pub first: RawStream,
    pub second: RawStream,
    pub event: Event,
    taken: Mutex<Taken>,
}

#[derive(Default)]
struct Taken {
    captures: Vec<RawStream>,
    reservations: Vec<Range>,
    handles: Vec<Arc<Handle>>,
    mappings: Vec<Range>,
    allocations: Vec<(Kind, Range)>,
    pool: Option<usize>,
    pooled: Vec<(usize, Range)>,
}

impl Deref for Bench {
    type Target = dyn Driver;

    fn deref(&self) -> &Self::Target {
        self.device.driver()
    }
}

fn status(call: &'static str, result: CUresult) -> Result<()> {
    result.result().map_err(|_| Error::driver(call, result as i32, format!("{result:?}")))
}

impl Bench {
    pub fn new(device: &Device, sim: Option<&Sim>) -> Self {
        let driver = device.driver();
        let ([first, second], event) =
            ([(); 2].map(|()| driver.create_stream().unwrap()), driver.create_event().unwrap());
        Self {
            device: device.clone(),
            sim: sim.cloned(),
            page: device.page_size(),
            first,
            second,
            event,
            taken: Mutex::default(),
        }
    }

    pub fn reserve(&self, len: u64) -> Result<Range> {
        (**self).reserve(len).inspect(|&range| locked(&self.taken).reservations.push(range))
    }

    pub fn unreserve(&self, range: Range) -> Result<()> {
        // SAFETY: no work uses the addresses.
        unsafe { (**self).unreserve(range) }?;
        locked(&self.taken).reservations.retain(|other| other.overlap(range).is_none());
        Ok(())
    }

    pub fn create(&self, len: u64, shareable: bool) -> Result<Arc<Handle>> {
        (**self).create(len, shareable).map(Arc::new).inspect(|handle| locked(&self.taken).handles.push(handle.clone()))
    }

    pub fn release(&self, handle: Arc<Handle>) -> Result<()> {
        // SAFETY: the handle is live, and is forgotten here.
        unsafe { (**self).release(&handle) }?;
        locked(&self.taken).handles.retain(|other| other.id != handle.id);
        Ok(())
    }

    pub fn map(&self, at: u64, handle: &Handle) -> Result<()> {
        // SAFETY: the handle is live, and the host backend is given only reserved addresses.
        unsafe { (**self).map(at, handle) }.map(|()| locked(&self.taken).mappings.push(Range::new(at, handle.len)))
    }

    pub fn unmap(&self, range: Range) -> Result<()> {
        // SAFETY: no work uses the addresses.
        unsafe { (**self).unmap(range) }?;
        locked(&self.taken).mappings.retain(|&other| other.overlap(range) != Some(other));
        Ok(())
    }

    /// `count` pages, from `first` pages after `at`.
    pub fn pages(&self, at: u64, first: u64, count: u64) -> Range {
        Range::new(at + first * self.page, count * self.page)
    }

    pub fn handle(&self, pages: u64) -> Arc<Handle> {
        self.create(pages * self.page, false).unwrap()
    }

    /// The start of 8 reserved pages, with a handle mapped at each (first page, count).
    pub fn mapped(&self, handles: &[(u64, u64)]) -> u64 {
        let at = self.reserve(8 * self.page).unwrap().at;
        handles.iter().for_each(|&(first, count)| self.map(at + first * self.page, &self.handle(count)).unwrap());
        at
    }

    /// A page that work may use.
    pub fn usable(&self) -> Range {
        let range = self.pages(self.mapped(&[(0, 1)]), 0, 1);
        self.grant(range, &[]).map(|()| range).unwrap()
    }

    pub fn allocate(&self, kind: Kind, len: u64) -> Result<Range> {
        let range = (**self).allocate(kind, len)?;
        locked(&self.taken).allocations.extend((len > 0).then_some((kind, range)));
        Ok(range)
    }

    pub fn free(&self, kind: Kind, range: Range) -> Result<()> {
        // SAFETY: no work uses it, and it is forgotten here.
        unsafe { (**self).free(kind, range) }?;
        locked(&self.taken).allocations.retain(|(_, other)| other.overlap(range).is_none());
        Ok(())
    }

    /// The row's one pool of the driver's.
    pub fn pool(&self) -> DriverPool {
        DriverPool(*locked(&self.taken).pool.get_or_insert_with(|| self.create_pool().unwrap().0))
    }

    pub fn destroy_pool(&self) -> Result<()> {
        // SAFETY: it is forgotten here, and the driver lets allocations outlive it.
        unsafe { (**self).destroy_pool(&self.pool()) }.map(|()| locked(&self.taken).pool = None)
    }

    pub fn allocate_on(&self, len: u64, stream: RawStream) -> Result<Range> {
        let pool = self.pool();
        let range = self.allocate_from(&pool, len, stream)?;
        locked(&self.taken).pooled.extend((len > 0).then_some((pool.0, range)));
        Ok(range)
    }

    pub fn free_on(&self, range: Range, stream: RawStream) -> Result<()> {
        // SAFETY: no work uses it, and it is forgotten here.
        unsafe { self.free_to(&self.pool(), range, stream) }?;
        locked(&self.taken).pooled.retain(|&(_, other)| other != range);
        Ok(())
    }

    pub fn submit(&self, work: Work<'_>, stream: RawStream) -> Result<()> {
        // SAFETY: rows queue work only on usable memory, which stays until the device has finished.
        unsafe { (**self).submit(work, stream) }
    }

    pub fn fill(&self, to: Range, stream: RawStream) -> Result<()> {
        self.submit(Work::Fill { to, byte: 7 }, stream)
    }

    /// Begins a capture in the driver's default mode, which is the strictest.
    pub fn begin(&self, stream: RawStream) -> Result<()> {
        match &self.sim {
            Some(sim) => sim.begin_capture(&self.public(stream)),
            None => in_primary(|| {
                let mode = CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_GLOBAL;
                // SAFETY: the stream is alive.
                status("cuStreamBeginCapture", unsafe { sys::cuStreamBeginCapture_v2(stream.0 as _, mode) })
            }),
        }
        .map(|()| locked(&self.taken).captures.push(stream))
    }

    /// Ends every capture, and drops its graph. Fails if any was lost.
    pub fn end_captures(&self) -> Result<()> {
        let end = |stream: RawStream| match &self.sim {
            Some(sim) => sim.end_capture(&self.public(stream)).map(drop),
            // SAFETY: the stream is alive, the pointer is to a local, and the graph is ours.
            None => in_primary(|| unsafe {
                let mut graph = null_mut();
                status("cuStreamEndCapture", sys::cuStreamEndCapture(stream.0 as _, &mut graph))?;
                status("cuGraphDestroy", sys::cuGraphDestroy(graph))
            }),
        };
        let captures = std::mem::take(&mut locked(&self.taken).captures);
        let ended: Vec<_> = captures.into_iter().map(end).collect();
        ended.into_iter().collect()
    }

    fn public(&self, stream: RawStream) -> Stream {
        // SAFETY: a `RawStream` is alive.
        unsafe { Stream::raw(&self.device, stream.0) }
    }
}

impl Drop for Bench {
    fn drop(&mut self) {
        let _ = (self.end_captures(), self.synchronize(Await::Device));
        let (driver, taken) = (self.device.driver(), std::mem::take(&mut *locked(&self.taken)));
        // SAFETY: all of it is live and ours, and the device has finished. `sim` shows what is left over.
        unsafe {
            taken.mappings.into_iter().for_each(|range| drop(driver.unmap(range)));
            taken.handles.into_iter().for_each(|handle| drop(driver.release(&handle)));
            taken.reservations.into_iter().for_each(|range| drop(driver.unreserve(range)));
            taken.allocations.into_iter().for_each(|(kind, range)| drop(driver.free(kind, range)));
            taken
                .pooled
                .into_iter()
                .for_each(|(pool, range)| drop(driver.free_to(&DriverPool(pool), range, self.first)));
            let _ = driver.synchronize(Await::Device);
            let _ = taken.pool.map(|pool| driver.destroy_pool(&DriverPool(pool)));
            let _ = [self.first, self.second].map(|stream| driver.destroy_stream(stream));
        }
        let _ = driver.destroy_event(Event(self.event.0));
    }
}
