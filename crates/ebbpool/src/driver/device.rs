//! Devices: choosing a backend, and what is known of it.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;

use crate::base::{Bytes, Clock, Error, PerProcess, Process, Result, clock};
use crate::driver::cuda::{self, Cuda};
use crate::driver::host::{self, Host};
use crate::driver::{Await, Captures, Driver, Memory, Peer};

/// The kind of memory behind a [`Device`].
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub enum Backend {
    /// An NVIDIA GPU.
    Cuda,
    /// Operating-system pages. Streams run their work at once.
    Host,
    /// A [simulated device](crate::sim).
    Sim,
}

impl fmt::Display for Backend {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Cuda => "cuda",
            Self::Host => "host",
            Self::Sim => "sim",
        })
    }
}

/// Where pools and streams live. Clones are cheap, and opening a device twice gives equal values.
#[derive(Clone)]
pub struct Device(Arc<Opened>);

struct Opened {
    driver: Arc<dyn Driver>,
    backend: Backend,
    name: String,
    page: u64,
    capacity: u64,
    total: u64,
    clock: Clock,
    process: Process,
    captures: Arc<Captures>,
}

impl Device {
    /// The GPU that the driver numbers `ordinal`, through its primary context.
    ///
    /// A reset of that context, as by `cudaDeviceReset`, ends the device's pools and streams: calls that need the driver
    /// fail, and they can still be dropped. This then gives a new device, which is not equal to the old.
    pub fn cuda(ordinal: u32) -> Result<Self> {
        open_once(Backend::Cuda, ordinal, || {
            let cuda = Cuda::open(ordinal)?;
            clock::stop_tasks_at_exit();
            let ((name, page), total) = (cuda.name_and_page(), cuda.memory()?.total_bytes);
            Ok(Self::new(Arc::new(cuda), Backend::Cuda, name, page, [total; 2], Clock::Real, Captures::of_gpu(ordinal)))
        })
    }

    /// This machine's own memory. Pages take none of it until they are touched, so a pool here may hold
    /// 256 GiB even where there is less.
    pub fn host() -> Result<Self> {
        open_once(Backend::Host, 0, || {
            let host = Host::open()?;
            let (sizes, captures) = ([host.capacity(), host.memory()?.total_bytes], Arc::<Captures>::default());
            // It has no graphs, so there is no capture to miss.
            captures.watch();
            Ok(Self::new(Arc::new(host), Backend::Host, "host memory".into(), host::PAGE, sizes, Clock::Real, captures))
        })
    }

    /// GPU `ordinal`, or the host in place of GPU 0 on a machine with none. A GPU that is there but cannot
    /// be used is an error.
    pub fn auto(ordinal: u32) -> Result<Self> {
        if ordinal == 0 && cuda::is_absent() { Self::host() } else { Self::cuda(ordinal) }
    }

    pub(crate) fn new(
        driver: Arc<dyn Driver>,
        backend: Backend,
        name: String,
        page: u64,
        [capacity, total]: [u64; 2],
        clock: Clock,
        captures: Arc<Captures>,
    ) -> Self {
        let process = Process::current();
        Self(Arc::new(Opened { driver, backend, name, page, capacity, total, clock, process, captures }))
    }

    /// Which backend this is.
    pub fn backend(&self) -> Backend {
        self.0.backend
    }

    /// A name for people, such as the GPU's model.
    pub fn name(&self) -> &str {
        &self.0.name
    }

    /// The unit in which memory is mapped: 2 MiB on current GPUs and on the other backends.
    pub fn page_size(&self) -> u64 {
        self.0.page
    }

    /// The driver's own numbers, which count every user of the device.
    pub fn memory(&self) -> Result<Memory> {
        self.process().check()?;
        self.driver().memory()
    }

    /// Whether it was opened before a `fork`, and this is the child. Its pools and buffers then ignore frees, and
    /// refuse all else. A child can open the host backend anew, but not a GPU that its parent has used.
    #[inline]
    pub fn is_inherited(&self) -> bool {
        !self.process().is_current()
    }

    /// Whether its context has been reset. For the C interface, and not part of this crate's.
    #[doc(hidden)]
    pub fn was_reset(&self) -> bool {
        !self.is_inherited() && self.driver().was_reset()
    }

    /// Tells every pool on this device that a graph capture is about to begin. Drop the result once it has ended.
    ///
    /// Meanwhile attached streams may capture too, and no pool does anything on any thread that could end the capture. So
    /// calls are slower, no hook runs, and what a stream frees serves only that stream until the end.
    ///
    /// A raw stream may capture with no announcement, if it is non-blocking and nothing meanwhile needs the whole device: as
    /// [`After::Device`](crate::After::Device) does on another stream, or compacting, or dropping a pool.
    pub fn announce_capture(&self) -> Result<Announcement> {
        self.process().check()?;
        self.captures().count(true);
        Ok(Announcement(self.clone()))
    }

    /// Whether some other GPU cannot be given access to the memory of GPU `ordinal`. For the C interface, and not part of
    /// this crate's.
    #[doc(hidden)]
    pub fn has_isolated_peer(ordinal: u32) -> bool {
        cuda::has_isolated_peer(ordinal)
    }

    /// The number of the GPU whose context is current on this thread, or 0 if none is.
    pub fn current_ordinal() -> u32 {
        cuda::current_ordinal().unwrap_or(0)
    }

    #[inline]
    pub(crate) fn process(&self) -> Process {
        self.0.process
    }

    /// Who has its memory, for an error of a pool that holds `held` bytes. The host backend's numbers would mislead.
    pub(crate) fn describe_use(&self, memory: Memory, held: u64) -> Option<String> {
        let which = match self.backend() {
            Backend::Cuda => format!("GPU {} ({})", self.driver().as_peer().0, self.name()),
            Backend::Sim => format!("The {}", self.name()),
            Backend::Host => return None,
        };
        let (total, outside) =
            (Bytes(memory.total_bytes), Bytes(memory.total_bytes.saturating_sub(memory.free_bytes + held)));
        Some(format!("{which} has {total}, of which other processes, and this one outside the pool, use {outside}."))
    }

    pub(crate) fn total_bytes(&self) -> u64 {
        self.0.total
    }

    /// The most that a pool could ever hold here.
    pub(crate) fn capacity(&self) -> u64 {
        self.0.capacity
    }

    /// Whether it has virtual memory management. Without that, memory comes only in whole allocations.
    pub(crate) fn has_pages(&self) -> bool {
        self.driver().has_pages()
    }

    /// What this device's driver calls `peer`, which must be able to use this device's memory.
    pub(crate) fn peer_id(&self, peer: &Self) -> Result<Peer> {
        self.process().check().and(peer.process().check())?;
        let (id, theirs, mine) = (peer.driver().as_peer(), peer.name(), self.name());
        if peer.backend() != self.backend() {
            let (theirs, mine) = (peer.backend(), self.backend());
            return Err(Error::InvalidArgument(format!("a {theirs} device cannot be the peer of a {mine} device")));
        }
        if peer == self || self.driver().is_reachable_from(id)? {
            return Ok(id);
        }
        Err(Error::Unavailable(format!(
            "the peer ({theirs}) cannot access the memory of this device ({mine}): copy between them instead"
        )))
    }

    #[inline]
    pub(crate) fn captures(&self) -> &Captures {
        &self.0.captures
    }

    /// Waits for all its work, unless a capture is announced.
    pub(crate) fn synchronize(&self) -> Result<()> {
        self.captures().outside(|| self.driver().synchronize(Await::Device))
    }

    pub(crate) fn clock(&self) -> &Clock {
        &self.0.clock
    }

    pub(crate) fn driver(&self) -> &(dyn Driver + 'static) {
        &*self.0.driver
    }
}

fn open_once(backend: Backend, ordinal: u32, open: impl FnOnce() -> Result<Device>) -> Result<Device> {
    static OPENED: PerProcess<BTreeMap<(Backend, u32), Device>> = PerProcess::new();
    let mut opened = OPENED.lock();
    match opened.get(&(backend, ordinal)) {
        Some(device) if !device.driver().was_reset() => Ok(device.clone()),
        _ => open().inspect(|device| drop(opened.insert((backend, ordinal), device.clone()))),
    }
}

impl PartialEq for Device {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl Eq for Device {}

impl fmt::Debug for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Device").field("backend", &self.0.backend).field("name", &self.0.name).finish()
    }
}

/// Lets any stream of a device capture a graph, until it is dropped. See [`Device::announce_capture`].
#[must_use = "the announcement ends when it is dropped"]
pub struct Announcement(Device);

impl Drop for Announcement {
    fn drop(&mut self) {
        if !self.0.is_inherited() {
            self.0.captures().count(false);
        }
    }
}

impl fmt::Debug for Announcement {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Announcement").field(&self.0).finish()
    }
}
