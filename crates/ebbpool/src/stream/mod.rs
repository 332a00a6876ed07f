//! Streams, what a pool may assume about each kind, and the fences that order memory between them.

mod events;
mod fence;
pub(crate) mod identity;
mod owner;
mod slot;
mod timeline;

use std::any::Any;
use std::fmt;
use std::iter::successors;
use std::mem::ManuallyDrop;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Weak};

pub(crate) use events::EventPool;
pub(crate) use fence::{Fence, Fences};
pub(crate) use identity::{Activity, Identity, Running};
pub(crate) use owner::{ClientId, OwnerId};
pub(crate) use slot::Slot;
pub(crate) use timeline::{FenceSource, Timeline};

use crate::base::{Error, Mutex, Process, Range, Result, locked};
use crate::driver::{Await, Device, RawStream, Work};

/// When a stream's frees get the fence that lets other streams reuse the memory.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Fencing {
    /// When another stream wants the memory. A free makes no driver call, but the fence also covers work
    /// queued after the free.
    #[default]
    Lazy,
    /// At every free, which is much slower. Choose it for a stream whose work waits for other streams in
    /// ways that the driver cannot see, as collectives and spinning kernels do: a lazy fence behind such
    /// work could deadlock the stream that it waits for. Others then wait only for what was queued before the
    /// free, and take the oldest frees first. That holds for up to 1,024 frees that the device has not reached,
    /// of blocks that are allocated and freed on this stream.
    EveryFree,
}

/// When a client's freed block may serve its own stream again. Any other gets it only after all the device's work so far.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Reuse {
    /// At once, as in PyTorch's and CuPy's caches.
    OnStream,
    /// After that work too, as after `cudaFree`.
    AfterDevice,
}

/// Whose a stream's arena is.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Caller {
    pub client: ClientId,
    pub reuse: Reuse,
}

impl Caller {
    /// The callers of the pool's own interface.
    pub const POOL: Self = Self { client: ClientId::NONE, reuse: Reuse::OnStream };

    #[inline(always)]
    pub fn is_client(self) -> bool {
        self.client != ClientId::NONE
    }
}

/// A queue of work on a device. Clones name the same stream, and any thread may use one.
///
/// | made by | the stream is | an allocation or free from cached memory |
/// |---|---|---|
/// | [`new`](Self::new) | ours, and destroyed with the last clone | makes no driver call |
/// | [`attach`](Self::attach) | yours, and outlives the last clone | makes no driver call |
/// | [`raw`](Self::raw) | anyone's, and may go at any time | asks its id; a free records an event |
///
/// ```
/// use ebbpool::{Device, Pool, Stream};
///
/// let device = Device::auto(0)?;
/// let (pool, producer, consumer) = (Pool::new(&device)?, Stream::new(&device)?, Stream::new(&device)?);
/// let block = pool.allocate(4096, &producer)?;
/// // Launch a kernel on `producer.as_raw()` that writes it.
/// consumer.wait_for(&producer)?;
/// // Launch one on `consumer.as_raw()` that reads it.
/// pool.free(block, &consumer)?;
/// # Ok::<(), ebbpool::Error>(())
/// ```
#[derive(Clone)]
pub struct Stream {
    /// Unique in the process. Pools match it before they take the fast path.
    key: u64,
    /// Where pools keep its arena. A raw stream has none of its own.
    slot: usize,
    raw: RawStream,
    device: Device,
    registration: Option<Arc<Registration>>,
    caller: Caller,
}

/// A stream whose end we will hear of.
pub(crate) struct Registration {
    raw: RawStream,
    /// The device, if the stream is ours to destroy.
    created_on: Option<Device>,
    fencing: Fencing,
    slot: Slot,
    process: Process,
    listeners: Mutex<Vec<Weak<dyn StreamDropListener>>>,
    /// What keeps it alive, if safe code of another library has it too, and so may start a capture on it.
    keep_alive: Option<KeepAlive>,
}

type KeepAlive = Arc<dyn Any + Send + Sync>;

/// Something that keeps state for a stream, and must let go of it before the stream ends.
pub(crate) trait StreamDropListener: Send + Sync {
    fn stream_dropped(&self, slot: usize);
}

impl Stream {
    /// A key that no stream has.
    pub(crate) const NO_KEY: u64 = 0;
    const RAW_KEY: u64 = 1;

    /// A new stream with lazy fences. It does not synchronize with the default stream.
    pub fn new(device: &Device) -> Result<Self> {
        Self::with_fencing(device, Fencing::Lazy)
    }

    /// A new stream that is fenced as `fencing` says.
    pub fn with_fencing(device: &Device, fencing: Fencing) -> Result<Self> {
        device.process().check()?;
        Self::register(device, device.driver().create_stream()?, fencing, Some(device.clone()), None)
    }

    /// Uses an existing `CUstream` or `cudaStream_t` at full speed. Dropping the last clone detaches it.
    /// The per-thread default stream cannot be attached, nor can one of a context that you have created.
    ///
    /// # Safety
    /// `raw` must be a stream of `device`. Pools record events on it at any time and from any thread, so
    /// until it is detached it must not be destroyed, and may capture a graph only if that is
    /// [announced](Device::announce_capture).
    pub unsafe fn attach(device: &Device, raw: usize, fencing: Fencing) -> Result<Self> {
        // SAFETY: the caller's contract.
        unsafe { Self::attach_kept(device, raw, fencing, None) }
    }

    /// # Safety
    /// As for `attach`, except that a stream with a `keep_alive` may capture.
    pub(crate) unsafe fn attach_kept(
        device: &Device,
        raw: usize,
        fencing: Fencing,
        keep_alive: Option<KeepAlive>,
    ) -> Result<Self> {
        if raw == RawStream::PER_THREAD {
            let why = "the per-thread default stream differs from thread to thread: use it as a raw stream";
            return Err(Error::InvalidArgument(why.into()));
        }
        // SAFETY: the caller keeps it alive for as long as we hold it.
        let raw = unsafe { RawStream::new(raw) };
        device.process().check()?;
        // An announced capture may have reached it already.
        if !device.captures().is_announced() {
            device.driver().identify(raw)?;
            device.driver().check_stream(raw)?;
        }
        Self::register(device, raw, fencing, None, keep_alive)
    }

    /// Names whichever stream has the value `raw` at the time of each call. That stream is touched only
    /// during those calls, so it may be destroyed with work pending, and its value reused. 0 and 1 are the
    /// legacy default stream, and 2 is the calling thread's own.
    ///
    /// # Safety
    /// During each call that is given the result, `raw` must be a stream of `device`.
    pub unsafe fn raw(device: &Device, raw: usize) -> Self {
        // SAFETY: it is used only in those calls.
        Self::raw_on(device.clone(), unsafe { RawStream::new(raw) })
    }

    /// Lends a [`raw`](Self::raw) stream that takes no count of the device, for which threads would compete. For the C
    /// interface, and not part of this crate's.
    ///
    /// # Safety
    /// As for `raw`.
    #[doc(hidden)]
    #[inline(always)]
    pub unsafe fn with_raw<T>(device: &Device, raw: usize, work: impl FnOnce(&Self) -> T) -> T {
        // SAFETY: the caller's contract. The copy of `device` is never dropped, and does not outlive it.
        work(&ManuallyDrop::new(unsafe { Self::raw_on(std::ptr::read(device), RawStream::new(raw)) }))
    }

    #[inline(always)]
    fn raw_on(device: Device, raw: RawStream) -> Self {
        Self { key: Self::RAW_KEY, slot: usize::MAX, raw, device, registration: None, caller: Caller::POOL }
    }

    /// A stream of a client, which no pool records on or makes wait. One that is `stable` needs no driver call.
    ///
    /// # Safety
    /// As for `raw`. A `stable` one must not be destroyed before its last clone is dropped.
    pub(crate) unsafe fn of_client(device: &Device, raw: usize, caller: Caller, stable: bool) -> Result<Self> {
        // SAFETY: the caller's contract.
        let raw = unsafe { RawStream::new(raw) };
        let stable = stable && raw.value() != RawStream::PER_THREAD;
        let stream = if stable {
            Self::register(device, raw, Fencing::Lazy, None, None)?
        } else {
            Self::raw_on(device.clone(), raw)
        };
        Ok(Self { caller, ..stream })
    }

    /// The legacy default stream, as a raw one.
    pub(crate) fn legacy(device: &Device) -> Self {
        // SAFETY: it always exists.
        unsafe { Self::raw(device, 0) }
    }

    /// Ends our use of the stream now, unless another clone or a [`Buffer`](crate::Buffer) still has it.
    pub fn try_detach(mut self) -> Result<(), Self> {
        match self.registration.take().map(Arc::try_unwrap) {
            Some(Err(registration)) => Err(Self { registration: Some(registration), ..self }),
            _ => Ok(()),
        }
    }

    /// Drops it, but for the part that may block: that is left to the caller, if this was the last clone.
    #[inline]
    pub(crate) fn into_last(self) -> Option<Registration> {
        Arc::into_inner(self.registration?)
    }

    fn register(
        device: &Device,
        raw: RawStream,
        fencing: Fencing,
        created_on: Option<Device>,
        keep_alive: Option<KeepAlive>,
    ) -> Result<Self> {
        static NEXT_KEY: AtomicU64 = AtomicU64::new(Stream::RAW_KEY + 1);
        let registration = Arc::new(Registration {
            raw,
            created_on,
            fencing,
            slot: Slot::new(),
            process: device.process(),
            listeners: Mutex::default(),
            keep_alive,
        });
        let slot = registration.slot.checked_index()?;
        let key = NEXT_KEY.fetch_add(1, Relaxed);
        Ok(Self { key, slot, raw, device: device.clone(), registration: Some(registration), caller: Caller::POOL })
    }

    /// The `CUstream`, to launch kernels on. Unless it is raw, do not destroy it, and
    /// [announce](Device::announce_capture) any capture on it.
    pub fn as_raw(&self) -> usize {
        self.raw.value()
    }

    /// The device that it belongs to.
    pub fn device(&self) -> &Device {
        &self.device
    }

    /// Blocks until all the work queued so far has run.
    pub fn synchronize(&self) -> Result<()> {
        self.device.process().check()?;
        self.device.driver().synchronize(Await::Stream(self.raw))
    }

    /// Makes later work on this stream run after all that is queued on `other` so far. Does not block.
    ///
    /// If `other` is capturing a graph, this stream joins the capture. A capturing stream can wait for nothing outside it.
    pub fn wait_for(&self, other: &Self) -> Result<()> {
        if !self.device.captures().is_announced() {
            return self.wait_outside_captures(other);
        }
        other.check_device(&self.device)?;
        match self.device.driver().capture_of(self.raw)? {
            Some(own) if self.device.driver().capture_of(other.raw)? != Some(own) => Err(Error::capturing()),
            _ => self.wait_through_event(other),
        }
    }

    /// As `wait_for`, for a wait that the caller has not asked for, and which must draw no stream into a capture.
    pub(crate) fn wait_outside_captures(&self, other: &Self) -> Result<()> {
        other.check_device(&self.device)?;
        self.refuse_capture().and(other.refuse_capture())?;
        self.wait_through_event(other)
    }

    fn wait_through_event(&self, other: &Self) -> Result<()> {
        let driver = self.device.driver();
        let event = driver.create_event()?;
        let waited = driver.record(&event, other.raw).and_then(|()| driver.wait(self.raw, &event));
        waited.and(driver.destroy_event(event))
    }

    /// Makes later work on this stream run after all that is queued on the device so far. With an older driver, it
    /// blocks until then.
    pub(crate) fn wait_for_device(&self) -> Result<()> {
        self.device.process().check()?;
        let driver = self.device.driver();
        let event = driver.create_event()?;
        let waited = self.device.captures().outside(|| match driver.record_device(&event) {
            Err(Error::Unavailable(_)) => driver.synchronize(Await::Device),
            recorded => recorded.and_then(|()| driver.wait(self.raw, &event)),
        });
        waited.and(driver.destroy_event(event))
    }

    pub(crate) fn keep_alive(&self) -> Option<&KeepAlive> {
        self.registration.as_ref()?.keep_alive.as_ref()
    }

    /// Work that a graph has captured could run again after its memory is freed.
    pub(crate) fn refuse_capture(&self) -> Result<()> {
        let may_capture = self.keep_alive().is_some() || self.device.captures().is_announced();
        if may_capture && self.device.driver().capture_of(self.raw)?.is_some() {
            return Err(Error::capturing());
        }
        Ok(())
    }

    #[inline(always)]
    pub(crate) fn key(&self) -> u64 {
        self.key
    }

    #[inline(always)]
    pub(crate) fn slot(&self) -> usize {
        self.slot
    }

    pub(crate) fn caller(&self) -> Caller {
        self.caller
    }

    pub(crate) fn driver_stream(&self) -> RawStream {
        self.raw
    }

    /// Whether its value names the same stream for as long as this clone lives.
    pub(crate) fn is_stable(&self) -> bool {
        self.registration.is_some() || self.raw.is_legacy()
    }

    /// 0 and 1 are one stream.
    pub(crate) fn has_value_of(&self, other: &Self) -> bool {
        self.as_raw().max(1) == other.as_raw().max(1)
    }

    pub(crate) fn registration(&self) -> Option<&Registration> {
        self.registration.as_deref()
    }

    #[inline(always)]
    pub(crate) fn check_device(&self, device: &Device) -> Result<()> {
        if self.device == *device { device.process().check() } else { Err(self.foreign_to(device)) }
    }

    #[cold]
    fn foreign_to(&self, device: &Device) -> Error {
        let (mine, wanted) = (self.device.name(), device.name());
        Error::InvalidArgument(format!("the stream belongs to another device ({mine}) than this one ({wanted})"))
    }
}

/// Fills and copies, for programs with no kernels of their own.
impl Stream {
    /// Queues the setting of `len` bytes to `pattern`, repeated. May wait for the stream, unless its bytes are all alike.
    ///
    /// # Safety
    /// As for [`fill`](Self::fill).
    pub unsafe fn fill_with(&self, address: u64, len: u64, pattern: &[u8]) -> Result<()> {
        /// What is sent from the host. The rest is copied from that, twice as much each time.
        const SEED: usize = 16 << 10;
        if !len.is_multiple_of(pattern.len() as u64) {
            let why = format!("{len} bytes are not a whole number of patterns of {}", pattern.len());
            return Err(Error::InvalidArgument(why));
        }
        // SAFETY: the caller's contract. Each copy is from the part that is done to the part after it.
        unsafe {
            if len == 0 || pattern.iter().all(|&byte| byte == pattern[0]) {
                return self.fill(address, len, pattern.first().copied().unwrap_or(0));
            }
            let seed = pattern.repeat(SEED.min(len as usize).div_ceil(pattern.len()));
            self.write(address, &seed)?;
            let mut done = successors(Some(seed.len() as u64), |done| Some(2 * done)).take_while(|&done| done < len);
            done.try_for_each(|done| self.copy(address + done, address, done.min(len - done)))
        }
    }

    /// Queues the setting of `len` bytes to `byte`.
    ///
    /// # Safety
    /// The bytes must be in a block that is live on this stream, and no unordered work may use them.
    pub unsafe fn fill(&self, address: u64, len: u64, byte: u8) -> Result<()> {
        // SAFETY: the caller's contract.
        unsafe { self.submit(len, Work::Fill { to: Range::new(address, len), byte }) }
    }

    /// Copies `bytes` to the device, in stream order. May wait for the stream.
    ///
    /// # Safety
    /// As for [`fill`](Self::fill).
    pub unsafe fn write(&self, address: u64, bytes: &[u8]) -> Result<()> {
        // SAFETY: the caller's contract.
        unsafe { self.submit(bytes.len() as u64, Work::Write { to: address, from: bytes }) }
    }

    /// Copies from the device into `bytes`, in stream order. Waits for the stream.
    ///
    /// # Safety
    /// As for [`fill`](Self::fill).
    pub unsafe fn read(&self, address: u64, bytes: &mut [u8]) -> Result<()> {
        // SAFETY: the caller's contract.
        unsafe { self.submit(bytes.len() as u64, Work::Read { to: bytes, from: address }) }
    }

    /// Queues the copying of `len` bytes from the address `from` to the address `to`. May wait for the stream
    /// if host memory is involved. Sides that overlap are an error.
    ///
    /// # Safety
    /// As for [`fill`](Self::fill), on both sides, except that other work may read `from`.
    pub unsafe fn copy(&self, to: u64, from: u64, len: u64) -> Result<()> {
        if to.abs_diff(from) < len {
            let why = format!("a copy of {len} bytes from {from:#x} to {to:#x} overlaps itself: use a third block");
            return Err(Error::InvalidArgument(why));
        }
        // SAFETY: the caller's contract.
        unsafe { self.submit(len, Work::Copy { to, from: Range::new(from, len) }) }
    }

    unsafe fn submit(&self, len: u64, work: Work<'_>) -> Result<()> {
        self.device.process().check()?;
        // SAFETY: the caller's contract. An empty block has no address, so the driver must not see it.
        if len == 0 { Ok(()) } else { unsafe { self.device.driver().submit(work, self.raw) } }
    }
}

impl Registration {
    pub fn fencing(&self) -> Fencing {
        self.fencing
    }

    pub fn add_listener(&self, listener: Weak<dyn StreamDropListener>) {
        let mut listeners = locked(&self.listeners);
        listeners.retain(|listener| listener.strong_count() > 0);
        listeners.push(listener);
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        if !self.process.is_current() {
            return std::mem::forget(self.keep_alive.take());
        }
        let listeners = std::mem::take(&mut *locked(&self.listeners));
        listeners.iter().filter_map(Weak::upgrade).for_each(|listener| listener.stream_dropped(self.slot.index()));
        if let Some(device) = &self.created_on {
            // SAFETY: we created it, this is its last clone, and every pool has let go of it.
            let _ = unsafe { device.driver().destroy_stream(self.raw) };
        }
    }
}

impl fmt::Debug for Stream {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let fencing = self.registration().map(|registration| registration.fencing);
        f.debug_struct("Stream").field("raw", &(self.as_raw() as *const ())).field("fencing", &fencing).finish()
    }
}
