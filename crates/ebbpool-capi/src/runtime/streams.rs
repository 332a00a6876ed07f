//! Finding a stream by the value that C names it with. An attached one is nearly always found with no lock.

use std::borrow::Cow;
use std::ffi::c_void;
use std::sync::Mutex;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicPtr, AtomicUsize};

use ebbpool::internal::ProcessLocal;
use ebbpool::{Device, Fencing, Stream};
use rustc_hash::FxHashMap;

use crate::runtime::lock::locked;
use crate::runtime::status::{Failure, Result};

/// A `cudaStream_t` or a `CUstream`. NULL is the legacy default stream, whatever the program was compiled with: for the
/// per-thread one, pass `cudaStreamPerThread`.
///
/// Any stream will do. The default one, and those that are attached or were created here, are many times faster.
pub type ebbpool_stream = *mut c_void;

const CACHE_SLOTS: usize = 1024;
/// The cache is set-associative: a stream is in one of this many slots, or else is looked up under the lock.
const WAYS: usize = 4;
const VACANT: usize = 0;

/// A copy of one entry of the table. It is read with no lock, and written only under the table's.
#[derive(Default)]
struct CacheSlot {
    value: AtomicUsize,
    stream: AtomicPtr<Stream>,
}

struct Attached {
    stream: Box<Stream>,
    count: usize,
    is_ours: bool,
}

/// The attached streams of one device, or of one client.
pub struct StreamTable {
    default: Stream,
    cache: [CacheSlot; CACHE_SLOTS],
    /// How many of the table's streams are not in the cache.
    overflow_count: AtomicUsize,
    table: Mutex<FxHashMap<usize, Attached>>,
}

impl StreamTable {
    /// The table that all pools on `device` share.
    pub fn of(device: &Device) -> Result<&'static Self> {
        static TABLES: ProcessLocal<Mutex<Vec<&'static StreamTable>>> = ProcessLocal::new();
        let mut all = locked(TABLES.get());
        if let Some(streams) = all.iter().find(|streams| streams.device() == device) {
            return Ok(streams);
        }
        // SAFETY: the legacy default stream is never destroyed, and cannot capture.
        let streams = Box::leak(Box::new(Self::with_default(unsafe { Stream::attach(device, 0, Fencing::Lazy) }?)));
        all.push(streams);
        Ok(streams)
    }

    pub fn with_default(default: Stream) -> Self {
        let (overflow_count, table) = Default::default();
        Self { default, cache: std::array::from_fn(|_| CacheSlot::default()), overflow_count, table }
    }

    #[inline(always)]
    pub fn device(&self) -> &Device {
        self.default.device()
    }

    /// # Safety
    /// `stream` must stay alive, and must not be detached, until the result is dropped.
    pub unsafe fn get(&self, stream: ebbpool_stream) -> Cow<'_, Stream> {
        // SAFETY: the caller's contract.
        unsafe { self.cached(stream).map_or_else(|| Cow::Owned(self.get_uncached(stream as usize)), Cow::Borrowed) }
    }

    /// As `get`, but for a stream that is not attached it takes no reference to the device.
    ///
    /// # Safety
    /// As for `get`.
    #[inline(always)]
    pub unsafe fn with<T>(&self, stream: ebbpool_stream, work: impl FnOnce(&Stream) -> T) -> T {
        // SAFETY: the caller's contract.
        unsafe {
            if self.cached(stream).is_none() && self.overflow_count.load(Relaxed) == 0 {
                return Stream::with_raw(self.device(), stream as usize, work);
            }
            work(&self.get(stream))
        }
    }

    /// The stream, if it can be found with no lock.
    ///
    /// # Safety
    /// As for `get`.
    #[inline(always)]
    pub unsafe fn cached(&self, stream: ebbpool_stream) -> Option<&Stream> {
        let value = stream as usize;
        if value <= 1 {
            return Some(&self.default);
        }
        let slot = self.set(value).iter().find(|slot| slot.value.load(Acquire) == value)?;
        // SAFETY: it is in its box until it is detached.
        Some(unsafe { &*slot.stream.load(Relaxed) })
    }

    unsafe fn get_uncached(&self, value: usize) -> Stream {
        // SAFETY: the caller's contract.
        self.overflowed(value).unwrap_or_else(|| unsafe { Stream::raw(self.device(), value) })
    }

    /// The stream, if it is attached. Only for a table from which none is ever released.
    pub fn attached(&self, value: usize) -> Option<Stream> {
        // SAFETY: it is never detached.
        unsafe { self.cached(value as ebbpool_stream) }.cloned().or_else(|| self.overflowed(value))
    }

    fn overflowed(&self, value: usize) -> Option<Stream> {
        let attached = || locked(&self.table).get(&value).map(|attached| (*attached.stream).clone());
        (self.overflow_count.load(Relaxed) > 0).then(attached).flatten()
    }

    /// Adds a reference to a stream of the caller's. The first time, `make` attaches it.
    pub fn attach(&self, value: usize, make: impl FnOnce() -> ebbpool::Result<Stream>) -> Result<()> {
        let mut table = locked(&self.table);
        if let Some(attached) = table.get_mut(&value) {
            attached.count += 1;
        } else if value > 1 {
            self.add(&mut table, make()?, false);
        }
        Ok(())
    }

    #[inline(always)]
    fn set(&self, value: usize) -> &[CacheSlot] {
        let hash = value.wrapping_mul(0x9E37_79B9_7F4A_7C15) >> 32;
        &self.cache[hash % (CACHE_SLOTS / WAYS) * WAYS..][..WAYS]
    }

    fn add(&self, table: &mut FxHashMap<usize, Attached>, stream: Stream, is_ours: bool) {
        let (value, stream) = (stream.as_raw(), Box::new(stream));
        let attached = table.entry(value).insert_entry(Attached { stream, count: 1, is_ours }).into_mut();
        match self.set(value).iter().find(|slot| slot.value.load(Relaxed) == VACANT) {
            Some(slot) => {
                slot.stream.store(&raw mut *attached.stream, Relaxed);
                slot.value.store(value, Release);
            }
            None => _ = self.overflow_count.fetch_add(1, Relaxed),
        }
    }

    pub fn create(&self, fencing: Fencing) -> Result<usize> {
        // On the host backend any value can be attached, so a new stream's may be taken. Each try has another.
        let mut taken = Vec::new();
        loop {
            let stream = Stream::with_fencing(self.device(), fencing)?;
            let (value, mut table) = (stream.as_raw(), locked(&self.table));
            if !table.contains_key(&value) {
                self.add(&mut table, stream, true);
                return Ok(value);
            }
            taken.push(stream);
        }
    }

    /// Drops a reference. Buffers may keep a stream that was created here alive after the last, but not the caller's.
    pub fn release(&self, value: usize) -> Result<()> {
        let mut table = locked(&self.table);
        let unknown = || Failure::invalid(format!("the stream {value:#x} is not attached, and was not created here"));
        let attached = table.get_mut(&value).ok_or_else(unknown)?;
        attached.count -= 1;
        let Some(Attached { stream, is_ours, .. }) = (attached.count == 0).then(|| table.remove(&value)).flatten()
        else {
            return Ok(());
        };
        match self.set(value).iter().find(|slot| slot.value.load(Relaxed) == value) {
            Some(slot) => slot.value.store(VACANT, Release),
            None => _ = self.overflow_count.fetch_sub(1, Relaxed),
        }
        match stream.try_detach() {
            Err(stream) if !is_ours => {
                self.add(&mut table, stream, is_ours);
                Err(Failure::invalid(format!("live buffers have used the stream {value:#x}: free them first")))
            }
            _ => Ok(()),
        }
    }
}
