//! The simulated device behind the backend trait. Each call first goes past the test's interceptor.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use super::machine::Machine;
use super::{Call, Outcome};
use crate::base::{Error, Mutex, MutexGuard, Range, Result, locked};
use crate::driver::{Await, CaptureId, Driver, Event, Handle, Memory, Peer, RawStream, StreamId, Work};

/// The codes of `CUDA_ERROR_OUT_OF_MEMORY` and `CUDA_ERROR_UNKNOWN`.
const OUT_OF_MEMORY: i32 = 2;
const UNKNOWN: i32 = 999;

pub(crate) type Interceptor = Arc<dyn Fn(Call) -> Outcome + Send + Sync>;

pub(crate) struct SimDriver {
    pub capacity: u64,
    pub has_pages: bool,
    /// Whether it lacks events on the whole device, as drivers before CUDA 12.5 do.
    pub is_old: AtomicBool,
    pub id: Peer,
    /// The devices that can reach each other's memory, this one among them.
    pub family: Arc<Mutex<Vec<Peer>>>,
    pub machine: Mutex<Machine>,
    pub interceptor: Mutex<Option<Interceptor>>,
}

impl SimDriver {
    pub fn enter(&self, call: Call) -> Result<MutexGuard<'_, Machine>> {
        let interceptor = locked(&self.interceptor).clone();
        match interceptor.map_or(Outcome::Proceed, |intercept| intercept(call)) {
            Outcome::Proceed => Ok(locked(&self.machine)),
            Outcome::Fail => Err(Error::driver("a simulated call", UNKNOWN, format!("{call:?} was made to fail"))),
            Outcome::DeviceFull => Err(full()),
        }
    }

    /// As `enter`, for a call that needs virtual memory management.
    fn enter_paged(&self, call: Call) -> Result<MutexGuard<'_, Machine>> {
        let mut machine = self.enter(call)?;
        if self.has_pages { Ok(machine) } else { Err(machine.refuse("the device has no virtual memory management")) }
    }

    /// As `enter`, for a call that opens memory to `peers`.
    fn enter_with(&self, call: Call, peers: &[Peer]) -> Result<MutexGuard<'_, Machine>> {
        let mut machine = self.enter(call)?;
        let related = peers.iter().all(|peer| locked(&self.family).contains(peer));
        if related { Ok(machine) } else { Err(machine.refuse("the peer cannot reach this device")) }
    }
}

pub(crate) fn full() -> Error {
    Error::device_full("a simulated call", OUT_OF_MEMORY)
}

impl Driver for SimDriver {
    fn memory(&self) -> Result<Memory> {
        let held = self.enter(Call::Memory)?.memory.held;
        Ok(Memory { free_bytes: self.capacity.saturating_sub(held), total_bytes: self.capacity })
    }

    fn has_pages(&self) -> bool {
        self.has_pages
    }

    fn as_peer(&self) -> Peer {
        self.id
    }

    fn is_reachable_from(&self, peer: Peer) -> Result<bool> {
        Ok(locked(&self.family).contains(&peer))
    }

    fn enable_peer(&self, peer: Peer) -> Result<()> {
        self.enter_with(Call::EnablePeer, &[peer])?.memory.enabled_peers.push(peer);
        Ok(())
    }

    fn reserve(&self, len: u64) -> Result<Range> {
        let mut machine = self.enter_paged(Call::Reserve)?;
        machine.memory.whole_pages(len).map_err(|why| machine.refuse(why))?;
        machine.memory.reserve(len).ok_or_else(full)
    }

    unsafe fn unreserve(&self, range: Range) -> Result<()> {
        let mut machine = self.enter(Call::Unreserve)?;
        machine.memory.unreserve(range).map_err(|why| machine.refuse(why))
    }

    fn create(&self, len: u64, shareable: bool) -> Result<Handle> {
        let mut machine = self.enter_paged(Call::Create)?;
        machine.memory.whole_pages(len).map_err(|why| machine.refuse(why))?;
        let room = self.capacity.saturating_sub(machine.memory.held);
        if len > room { Err(full()) } else { Ok(machine.memory.create(len, shareable)) }
    }

    fn create_on_host(&self, len: u64) -> Result<Handle> {
        let mut machine = self.enter_paged(Call::Create)?;
        machine.memory.whole_pages(len).map_err(|why| machine.refuse(why))?;
        if len > machine.memory.host_room() { Err(full()) } else { Ok(machine.memory.create_on_host(len)) }
    }

    fn host_memory(&self) -> Option<u64> {
        Some(locked(&self.machine).memory.host_room())
    }

    unsafe fn release(&self, handle: &Handle) -> Result<()> {
        let mut machine = self.enter(Call::Release)?;
        machine.memory.release(handle).map_err(|why| machine.refuse(why))
    }

    unsafe fn map(&self, at: u64, handle: &Handle) -> Result<()> {
        let mut machine = self.enter_paged(Call::Map)?;
        machine.memory.map(at, handle).map_err(|why| machine.refuse(why))
    }

    fn grant(&self, range: Range, peers: &[Peer]) -> Result<()> {
        let mut machine = self.enter_with(Call::Grant, peers)?;
        machine.memory.grant(range, peers).map_err(|why| machine.refuse(why))
    }

    unsafe fn unmap(&self, range: Range) -> Result<()> {
        self.enter(Call::Unmap)?.unmap(range)
    }

    fn create_stream(&self) -> Result<RawStream> {
        Ok(RawStream(self.enter(Call::CreateStream)?.create_stream()))
    }

    unsafe fn destroy_stream(&self, stream: RawStream) -> Result<()> {
        self.enter(Call::DestroyStream)?.destroy_stream(stream.0)
    }

    fn identify(&self, stream: RawStream) -> Result<StreamId> {
        let mut machine = self.enter(Call::Identify)?;
        let stream = machine.stream(stream.0)?;
        machine.captures.of(stream).map_or(Ok(StreamId(stream)), |_| Err(Error::capturing()))
    }

    fn capture_of(&self, stream: RawStream) -> Result<Option<CaptureId>> {
        let mut machine = self.enter(Call::Identify)?;
        if stream.is_legacy() {
            return Ok(None);
        }
        let stream = machine.stream(stream.0)?;
        let is_lost = |id| machine.captures.has_failed(id);
        Ok(machine.captures.of(stream).map(|id| if is_lost(id) { CaptureId::LOST } else { CaptureId(id) }))
    }

    fn give_to_graph(&self, stream: RawStream, holder: Arc<()>) -> Result<()> {
        let mut machine = self.enter(Call::GiveToGraph)?;
        let stream = machine.stream(stream.0)?;
        if machine.captures.give(stream, holder) { Ok(()) } else { Err(machine.refuse("the stream is not capturing")) }
    }

    fn is_idle(&self, stream: RawStream) -> Result<bool> {
        let mut machine = self.enter(Call::Query)?;
        let stream = machine.running_stream(stream.0, "the host asks about a capturing stream")?;
        let record = machine.queues.record(stream);
        Ok(machine.poll(&record))
    }

    fn create_event(&self) -> Result<Event> {
        let mut machine = self.enter(Call::CreateEvent)?;
        let event = machine.next_serial() as usize;
        machine.events.insert(event, None);
        Ok(Event(event))
    }

    fn destroy_event(&self, event: Event) -> Result<()> {
        let mut machine = self.enter(Call::DestroyEvent)?;
        machine.captures.forget(event.0);
        machine.events.remove(&event.0).map(drop).ok_or_else(|| machine.refuse("the event is unknown"))
    }

    fn record(&self, event: &Event, stream: RawStream) -> Result<()> {
        let mut machine = self.enter(Call::Record)?;
        machine.event(event.0)?;
        let stream = machine.open_stream(stream.0)?;
        let record = (!machine.captures.record(event.0, stream)).then(|| machine.queues.record(stream));
        machine.events.insert(event.0, record);
        Ok(())
    }

    fn record_device(&self, event: &Event) -> Result<()> {
        /// A queue that no stream has, which waits for all the others.
        const ALL: u64 = u64::MAX / 2;
        if !self.can_record_device() {
            return Err(Error::Unavailable("the driver is older than CUDA 12.5".into()));
        }
        let mut machine = self.enter(Call::Record)?;
        machine.event(event.0)?;
        machine.forbid_captures("an event is recorded on the whole device")?;
        machine.captures.forget(event.0);
        for stream in machine.queues.streams().into_iter().filter(|&stream| stream != ALL) {
            let record = machine.queues.record(stream);
            machine.queues.wait(ALL, &record);
        }
        let record = machine.queues.record(ALL);
        machine.events.insert(event.0, Some(record));
        Ok(())
    }

    fn can_record_device(&self) -> bool {
        !self.is_old.load(Relaxed)
    }

    /// Only a closed gate takes longer than any timeout.
    fn passes_within(&self, event: &Event, _: Duration) -> Result<bool> {
        let mut machine = self.enter(Call::Query)?;
        Ok(machine.running_event(event.0)?.is_none_or(|record| {
            machine.run(&record);
            machine.poll(&record)
        }))
    }

    fn has_passed(&self, event: &Event) -> Result<bool> {
        let mut machine = self.enter(Call::Query)?;
        Ok(machine.running_event(event.0)?.is_none_or(|record| machine.poll(&record)))
    }

    fn wait(&self, stream: RawStream, event: &Event) -> Result<()> {
        let mut machine = self.enter(Call::Wait)?;
        let stream = machine.open_stream(stream.0)?;
        let record = machine.event(event.0)?;
        if !machine.capture_wait(stream, event.0)?
            && let Some(record) = record
        {
            machine.queues.wait(stream, &record);
        }
        Ok(())
    }

    fn synchronize(&self, what: Await<'_>) -> Result<()> {
        let mut machine = self.enter(Call::Synchronize)?;
        let streams = match what {
            Await::Event(event) => {
                return machine.running_event(event.0)?.map_or(Ok(()), |record| machine.synchronize(&record));
            }
            Await::Stream(stream) => vec![machine.running_stream(stream.0, "the host waits for a capturing stream")?],
            Await::Device => {
                machine.forbid_captures("the host waits for the whole device")?;
                machine.queues.streams()
            }
            Await::AsFree => machine.queues.streams(),
        };
        streams.into_iter().try_for_each(|stream| {
            let record = machine.queues.record(stream);
            machine.synchronize(&record)
        })
    }

    unsafe fn submit(&self, work: Work<'_>, stream: RawStream) -> Result<()> {
        let mut machine = self.enter(Call::Submit)?;
        let stream = machine.open_stream(stream.0)?;
        machine.submit_or_capture(work, stream)
    }
}
