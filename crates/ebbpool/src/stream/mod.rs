//! Streams, and what a pool may assume about each kind.

mod contents;

use std::any::Any;
use std::fmt;
use std::mem::ManuallyDrop;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Weak};

use crate::backend::{Await, RawStream};
use crate::device::Device;
use crate::error::{Error, Result};
use crate::fork::Process;
use crate::lock::locked;
use crate::lock::sync::Mutex;
use crate::order::{ClientId, Slot, Tenant};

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
pub(crate) struct Owner {
    pub client: ClientId,
    pub reuse: Reuse,
}

impl Owner {
    /// The callers of the pool's own interface.
    pub const POOL: Self = Self { client: ClientId::NONE, reuse: Reuse::OnStream };

    #[inline(always)]
    pub fn is_client(self) -> bool {
        self.client != ClientId::NONE
    }
}

/// A queue of work on a device. Clones name the same stream, and any thread may use one.
///
/// | made by | the stream is | a warm allocate or free |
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
    /// Unique in the process. Pools match it before they take the warm path.
    pub(crate) key: u64,
    /// Where pools keep its arena. A raw stream has none of its own.
    pub(crate) slot: usize,
    raw: RawStream,
    device: Device,
    known: Option<Arc<Known>>,
    pub(crate) owner: Owner,
}

/// A stream whose end we will hear of.
pub(crate) struct Known {
    raw: RawStream,
    /// The device, if the stream is ours to destroy.
    owner: Option<Device>,
    pub fencing: Fencing,
    slot: Slot,
    process: Process,
    landlords: Mutex<Vec<Weak<dyn Landlord>>>,
    /// What keeps it alive, if safe code of another library has it too, and so may start a capture on it.
    keeper: Option<Keeper>,
}

type Keeper = Arc<dyn Any + Send + Sync>;

/// Something that keeps state for a stream, and must let go of it before the stream ends.
pub(crate) trait Landlord: Send + Sync {
    fn vacate(&self, slot: usize);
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
        Self::known(device, device.driver().create_stream()?, fencing, Some(device.clone()), None)
    }

    /// Uses an existing `CUstream` or `cudaStream_t` at full speed. Dropping the last clone detaches it.
    /// The per-thread default stream cannot be attached, nor can one of a context that you have created.
    ///
    /// # Safety
    /// `raw` must be a stream of `device`. Pools record events on it at any time and from any thread, so
    /// until it is detached it must not be destroyed, and may capture a graph only if that is
    /// [announced](Device::announce_capture).
    pub unsafe fn attach(device: &Device, raw: usize, fencing: Fencing) -> Result<Self> {
        // SAFETY: the caller's promise.
        unsafe { Self::attach_kept(device, raw, fencing, None) }
    }

    /// # Safety
    /// As for `attach`, except that a stream with a `keeper` may capture.
    pub(crate) unsafe fn attach_kept(
        device: &Device,
        raw: usize,
        fencing: Fencing,
        keeper: Option<Keeper>,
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
        Self::known(device, raw, fencing, None, keeper)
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
        // SAFETY: the caller's promise. The copy of `device` is never dropped, and does not outlive it.
        work(&ManuallyDrop::new(unsafe { Self::raw_on(std::ptr::read(device), RawStream::new(raw)) }))
    }

    #[inline(always)]
    fn raw_on(device: Device, raw: RawStream) -> Self {
        Self { key: Self::RAW_KEY, slot: usize::MAX, raw, device, known: None, owner: Owner::POOL }
    }

    /// A stream of a client, which no pool records on or makes wait. One that is `lasting` needs no driver call.
    ///
    /// # Safety
    /// As for `raw`. A `lasting` one must not be destroyed before its last clone is dropped.
    pub(crate) unsafe fn of_client(device: &Device, raw: usize, owner: Owner, lasting: bool) -> Result<Self> {
        // SAFETY: the caller's promise.
        let raw = unsafe { RawStream::new(raw) };
        let lasting = lasting && raw.value() != RawStream::PER_THREAD;
        let stream = if lasting {
            Self::known(device, raw, Fencing::Lazy, None, None)?
        } else {
            Self::raw_on(device.clone(), raw)
        };
        Ok(Self { owner, ..stream })
    }

    /// The legacy default stream, as a raw one.
    pub(crate) fn legacy(device: &Device) -> Self {
        // SAFETY: it always exists.
        unsafe { Self::raw(device, 0) }
    }

    /// Ends our use of the stream now, unless another clone or a [`Buffer`](crate::Buffer) still has it.
    pub fn try_detach(mut self) -> Result<(), Self> {
        match self.known.take().map(Arc::try_unwrap) {
            Some(Err(known)) => Err(Self { known: Some(known), ..self }),
            _ => Ok(()),
        }
    }

    /// Drops it, but for the part that may block: that is left to the caller, if this was the last clone.
    #[inline]
    pub(crate) fn into_last(self) -> Option<Known> {
        Arc::into_inner(self.known?)
    }

    fn known(
        device: &Device,
        raw: RawStream,
        fencing: Fencing,
        owner: Option<Device>,
        keeper: Option<Keeper>,
    ) -> Result<Self> {
        static NEXT_KEY: AtomicU64 = AtomicU64::new(Stream::RAW_KEY + 1);
        let known = Arc::new(Known {
            raw,
            owner,
            fencing,
            slot: Slot::new(),
            process: device.process(),
            landlords: Mutex::default(),
            keeper,
        });
        let slot = check_slot(&known.slot)?;
        let key = NEXT_KEY.fetch_add(1, Relaxed);
        Ok(Self { key, slot, raw, device: device.clone(), known: Some(known), owner: Owner::POOL })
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

    pub(crate) fn keeper(&self) -> Option<&Keeper> {
        self.known.as_ref()?.keeper.as_ref()
    }

    /// Work that a graph has captured could run again after its memory is freed.
    pub(crate) fn refuse_capture(&self) -> Result<()> {
        let may_capture = self.keeper().is_some() || self.device.captures().is_announced();
        if may_capture && self.device.driver().capture_of(self.raw)?.is_some() {
            return Err(Error::capturing());
        }
        Ok(())
    }

    pub(crate) fn driver_stream(&self) -> RawStream {
        self.raw
    }

    /// Whether its value names the same stream for as long as this clone lives.
    pub(crate) fn is_lasting(&self) -> bool {
        self.known.is_some() || self.raw.is_legacy()
    }

    /// 0 and 1 are one stream.
    pub(crate) fn has_value_of(&self, other: &Self) -> bool {
        self.as_raw().max(1) == other.as_raw().max(1)
    }

    pub(crate) fn lifetime(&self) -> Option<&Known> {
        self.known.as_deref()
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

/// The slot's index, if a tenant can hold it.
pub(crate) fn check_slot(slot: &Slot) -> Result<usize> {
    let too_many = || Error::Unavailable(format!("more than {} streams are in use at once: drop some", Tenant::SLOTS));
    Some(slot.index()).filter(|&index| index < Tenant::SLOTS).ok_or_else(too_many)
}

impl Known {
    pub fn add_landlord(&self, landlord: Weak<dyn Landlord>) {
        let mut landlords = locked(&self.landlords);
        landlords.retain(|landlord| landlord.strong_count() > 0);
        landlords.push(landlord);
    }
}

impl Drop for Known {
    fn drop(&mut self) {
        if !self.process.is_current() {
            return std::mem::forget(self.keeper.take());
        }
        let landlords = std::mem::take(&mut *locked(&self.landlords));
        landlords.iter().filter_map(Weak::upgrade).for_each(|landlord| landlord.vacate(self.slot.index()));
        if let Some(device) = &self.owner {
            // SAFETY: we created it, this is its last clone, and every pool has let go of it.
            let _ = unsafe { device.driver().destroy_stream(self.raw) };
        }
    }
}

impl fmt::Debug for Stream {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let fencing = self.lifetime().map(|known| known.fencing);
        f.debug_struct("Stream").field("raw", &(self.as_raw() as *const ())).field("fencing", &fencing).finish()
    }
}
