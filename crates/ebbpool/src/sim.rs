//! A deterministic device for tests, of the pool and of programs that use it.
//!
//! Work queued on its streams ([`Stream::fill`], [`Stream::write`]) does not run until something waits for
//! it, as if every kernel were slow. It reports each use of unmapped memory, and each use that is not ordered
//! after the last use of the same bytes, unless both only read.
//!
//! The whole allocations of the [sources](crate::source) lie side by side, and work that spans two is reported.
//! Pinned and system memory come from a host of 256 GiB, and all other kinds from the device.
//!
//! ```
//! use ebbpool::{Pool, Stream, sim::Sim};
//!
//! let sim = Sim::new(1 << 30);
//! let pool = Pool::new(&sim.device())?;
//! let (a, b) = (Stream::new(&sim.device())?, Stream::new(&sim.device())?);
//! let block = pool.allocate(1024, &a)?;
//! // SAFETY: simulated memory cannot be corrupted. On a GPU, the second fill would race with the first.
//! unsafe {
//!     a.fill(block.address(), 1024, 1)?;
//!     b.fill(block.address(), 1024, 2)?;
//! }
//! assert_eq!(sim.violations().len(), 1);
//! # Ok::<(), ebbpool::Error>(())
//! ```

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicI32, Ordering::Relaxed};
use std::time::Duration;

use crate::base::{Clock, ManualClock, Mutex, Result, locked};
pub use crate::driver::sim::{Call, Outcome, Violation};
use crate::driver::sim::{Capture, Machine, SimDriver, Step};
use crate::driver::{Backend, Device, Peer};
use crate::stream::Stream;

const PAGE: u64 = 2 << 20;

/// A simulated device, and the controls that a real one lacks.
#[derive(Clone)]
pub struct Sim {
    driver: Arc<SimDriver>,
    device: Device,
    clock: Arc<ManualClock>,
}

impl Sim {
    /// A device with `capacity` bytes of memory, in pages of 2 MiB.
    pub fn new(capacity: u64) -> Self {
        Self::open(capacity, PAGE, true, Arc::default())
    }

    #[cfg(test)]
    pub(crate) fn with_page(capacity: u64, page: u64) -> Self {
        Self::open(capacity, page, true, Arc::default())
    }

    /// A device that has no virtual memory management, as some virtual GPUs do not.
    pub fn without_pages(capacity: u64) -> Self {
        Self::open(capacity, PAGE, false, Arc::default())
    }

    /// Another device like this one, which may be given access to its memory and to that of its other peers.
    /// Devices that were made apart may not.
    pub fn new_peer(&self, capacity: u64) -> Self {
        Self::open(capacity, self.device.page_size(), self.driver.has_pages, self.driver.family.clone())
    }

    fn open(capacity: u64, page: u64, has_pages: bool, family: Arc<Mutex<Vec<Peer>>>) -> Self {
        static NEXT_ID: AtomicI32 = AtomicI32::new(0);
        let id = Peer(NEXT_ID.fetch_add(1, Relaxed));
        locked(&family).push(id);
        let (machine, interceptor) = (Mutex::new(Machine::new(page)), Mutex::new(None));
        let driver =
            Arc::new(SimDriver { capacity, has_pages, is_old: false.into(), id, family, machine, interceptor });
        let (name, clock) = ("simulated device".into(), Arc::new(ManualClock::default()));
        let device = Device::new(
            driver.clone(),
            Backend::Sim,
            name,
            page,
            [capacity; 2],
            Clock::Manual(clock.clone()),
            Arc::default(),
        );
        Self { driver, device, clock }
    }

    /// From now on it has no events on the whole device, as drivers before CUDA 12.5 do not.
    #[doc(hidden)]
    pub fn use_old_driver(&self) {
        self.driver.is_old.store(true, Relaxed);
    }

    /// From now on every capture on it is announced, as it is on a GPU whose driver is watched.
    #[doc(hidden)]
    pub fn watch_captures(&self) {
        self.device.captures().watch();
    }

    /// From now on its host has `bytes` of memory in all.
    pub fn set_host_memory(&self, bytes: u64) {
        locked(&self.driver.machine).memory.host_capacity = bytes;
    }

    /// The device, to make pools and streams on.
    pub fn device(&self) -> Device {
        self.device.clone()
    }

    /// Whether `peer` has been given access to this device's memory at `address`.
    pub fn can_access(&self, peer: &Self, address: u64) -> bool {
        let other = Some(peer.driver.id).filter(|&id| id != self.driver.id);
        locked(&self.driver.machine).memory.is_open_to(other, address)
    }

    /// Everything that would have gone wrong on a real device so far.
    pub fn violations(&self) -> Vec<Violation> {
        locked(&self.driver.machine).violations.clone()
    }

    /// What has been taken from the device and not given back.
    pub fn usage(&self) -> Usage {
        let machine = locked(&self.driver.machine);
        Usage {
            held_bytes: machine.memory.held,
            host_bytes: machine.memory.held_on_host,
            allocations: machine.memory.allocations.by_address.len(),
            driver_pools: machine.pools.len(),
            handles: machine.memory.handles.len(),
            shareable_handles: machine.memory.shareable.len(),
            mappings: machine.memory.mappings.len(),
            reserved_bytes: machine.memory.reservations.iter().map(|(at, end)| end - at).sum(),
            events: machine.events.len(),
            streams: machine.streams.len(),
        }
    }

    /// Runs all queued work that is not behind a gate. The host learns of it only by asking.
    pub fn run(&self) {
        let mut machine = locked(&self.driver.machine);
        for stream in machine.queues.streams() {
            let record = machine.queues.record(stream);
            machine.run(&record);
        }
    }

    /// Lets `time` pass. Pools on this device have no release thread: its work is done here, on the calling
    /// thread. No queued work runs.
    pub fn advance(&self, time: Duration) {
        self.clock.advance(time);
    }

    /// Stalls `stream` at this point until the gate is dropped, as a kernel would that waits for the host.
    /// A thread that waits for work behind a closed gate gets an error and a [`Violation::Deadlock`].
    pub fn gate(&self, stream: &Stream) -> Result<Gate> {
        let mut machine = locked(&self.driver.machine);
        let (stream, id) = (machine.stream(stream.as_raw())?, machine.next_serial());
        machine.queues.closed_gates.insert(id);
        machine.queues.push(stream, Step::Gate(id));
        Ok(Gate { driver: self.driver.clone(), id })
    }

    /// Runs `interceptor` before every later driver call, on the calling thread, to count it, delay it or
    /// make it fail. It replaces any earlier one, and must not call into a pool.
    pub fn intercept(&self, interceptor: impl Fn(Call) -> Outcome + Send + Sync + 'static) {
        *locked(&self.driver.interceptor) = Some(Arc::new(interceptor));
    }

    /// Captures the fills and copies of `stream` from now on, and of each stream that [waits](Stream::wait_for) for
    /// one in the capture. A call that would end a real capture is a [`CaptureEnded`](Violation::CaptureEnded).
    pub fn begin_capture(&self, stream: &Stream) -> Result<()> {
        stream.check_device(&self.device)?;
        let captures = self.device.captures();
        captures.are_watched().then(|| captures.begin(stream.driver_stream()));
        let begun = locked(&self.driver.machine).begin_capture(stream.as_raw());
        begun.inspect_err(|_| _ = captures.end(stream.as_raw()))
    }

    /// Ends the capture that `stream` began. It must have waited for the work of the others in it.
    pub fn end_capture(&self, stream: &Stream) -> Result<Graph> {
        stream.check_device(&self.device)?;
        let captured = locked(&self.driver.machine).end_capture(stream.as_raw());
        self.device.captures().end(stream.as_raw());
        Ok(Graph { sim: self.clone(), captured: Mutex::new(Some(captured?)) })
    }
}

impl fmt::Debug for Sim {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Sim").field(&self.usage()).finish()
    }
}

/// Holds a simulated stream up until it is dropped.
#[must_use = "the gate opens when it is dropped"]
pub struct Gate {
    driver: Arc<SimDriver>,
    id: u64,
}

impl Drop for Gate {
    fn drop(&mut self) {
        locked(&self.driver.machine).queues.closed_gates.remove(&self.id);
    }
}

impl fmt::Debug for Gate {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Gate").field(&self.id).finish()
    }
}

/// What a simulated device has handed out. The default is nothing.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Usage {
    /// Bytes of the device's memory, in handles and in whole allocations.
    pub held_bytes: u64,
    /// Bytes of pinned and system memory, and of handles on the host.
    pub host_bytes: u64,
    /// Whole allocations of every kind, with those that the driver's pools keep for reuse.
    pub allocations: usize,
    /// The driver's own stream-ordered pools.
    pub driver_pools: usize,
    /// Handles of physical memory.
    pub handles: usize,
    /// The handles that were created for export and RDMA.
    pub shareable_handles: usize,
    /// Mappings of handles.
    pub mappings: usize,
    /// Bytes of address space.
    pub reserved_bytes: u64,
    /// Events.
    pub events: usize,
    /// Streams, other than the default ones.
    pub streams: usize,
}

/// A captured graph, ready to launch. Once it is dropped and its launches have run, it lets go of its memory.
pub struct Graph {
    sim: Sim,
    /// Taken only by the drop. Locked after the machine.
    captured: Mutex<Option<Capture>>,
}

impl Graph {
    /// Queues its work on `stream`, on whatever is mapped at its addresses now.
    pub fn launch(&self, stream: &Stream) -> Result<()> {
        stream.check_device(&self.sim.device)?;
        let mut machine = locked(&self.sim.driver.machine);
        locked(&self.captured).iter_mut().try_for_each(|captured| machine.launch(captured, stream.as_raw()))
    }
}

impl Drop for Graph {
    fn drop(&mut self) {
        let captured = locked(&self.captured).take();
        captured.into_iter().for_each(|captured| locked(&self.sim.driver.machine).destroy_graph(captured));
    }
}

impl fmt::Debug for Graph {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Graph").finish_non_exhaustive()
    }
}
