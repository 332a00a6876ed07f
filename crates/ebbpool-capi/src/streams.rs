//! Streams, which C names by their own values. An attached one is found with no lock.

use std::borrow::Cow;
use std::ffi::c_void;
use std::mem::MaybeUninit;
use std::sync::Mutex;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicPtr, AtomicUsize};

use ebbpool::{Device, Fencing, Stream};
use rustc_hash::FxHashMap;

use crate::entry::given;
use crate::globals::locked;
use crate::pools::ebbpool_pool;
use crate::status::{Failure, Result, ebbpool_status};

/// A `cudaStream_t` or a `CUstream`. NULL is the legacy default stream, whatever the program was compiled with: for the
/// per-thread one, pass `cudaStreamPerThread`.
///
/// Any stream will do. The default one, and those that are attached or were created here, are many times faster.
pub type ebbpool_stream = *mut c_void;

/// In `flags`: record a fence at every free. That is slower, and is for a stream whose work waits for other streams in
/// ways that the driver cannot see, as NCCL's does.
pub const EBBPOOL_FENCE_EVERY_FREE: u32 = 1;

const SEATS: usize = 1024;
/// A stream sits in one of this many seats, or else is found under the lock.
const ROW: usize = 4;
const VACANT: usize = 0;

/// A copy of part of the table, which changes only under its lock.
#[derive(Default)]
struct Seat {
    value: AtomicUsize,
    stream: AtomicPtr<Stream>,
}

struct Attached {
    stream: Box<Stream>,
    count: usize,
    is_ours: bool,
}

/// The streams of one device.
pub(crate) struct Streams {
    default: Stream,
    seats: [Seat; SEATS],
    /// How many have no seat.
    standing: AtomicUsize,
    table: Mutex<FxHashMap<usize, Attached>>,
}

impl Streams {
    pub fn new(device: &Device) -> Result<Self> {
        // SAFETY: the legacy default stream is never destroyed, and cannot capture.
        Ok(Self::with_default(unsafe { Stream::attach(device, 0, Fencing::Lazy) }?))
    }

    pub fn with_default(default: Stream) -> Self {
        let (standing, table) = Default::default();
        Self { default, seats: std::array::from_fn(|_| Seat::default()), standing, table }
    }

    #[inline(always)]
    pub fn device(&self) -> &Device {
        self.default.device()
    }

    /// # Safety
    /// `stream` must stay alive, and must not be detached, until the result is dropped.
    pub unsafe fn get(&self, stream: ebbpool_stream) -> Cow<'_, Stream> {
        // SAFETY: the caller's promise.
        unsafe { self.seated(stream).map_or_else(|| Cow::Owned(self.get_unseated(stream as usize)), Cow::Borrowed) }
    }

    /// As `get`, with no count taken of a raw stream's device.
    ///
    /// # Safety
    /// As for `get`.
    #[inline(always)]
    pub unsafe fn with<T>(&self, stream: ebbpool_stream, work: impl FnOnce(&Stream) -> T) -> T {
        // SAFETY: the caller's promise.
        unsafe {
            if self.seated(stream).is_none() && self.standing.load(Relaxed) == 0 {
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
    pub unsafe fn seated(&self, stream: ebbpool_stream) -> Option<&Stream> {
        let value = stream as usize;
        if value <= 1 {
            return Some(&self.default);
        }
        let seat = self.row(value).iter().find(|seat| seat.value.load(Acquire) == value)?;
        // SAFETY: it is in its box until it is detached.
        Some(unsafe { &*seat.stream.load(Relaxed) })
    }

    unsafe fn get_unseated(&self, value: usize) -> Stream {
        // SAFETY: the caller's promise.
        self.standing(value).unwrap_or_else(|| unsafe { Stream::raw(self.device(), value) })
    }

    /// The stream, if it is attached. Only for a table from which none is ever released.
    pub fn attached(&self, value: usize) -> Option<Stream> {
        // SAFETY: it is never detached.
        unsafe { self.seated(value as ebbpool_stream) }.cloned().or_else(|| self.standing(value))
    }

    fn standing(&self, value: usize) -> Option<Stream> {
        let attached = || locked(&self.table).get(&value).map(|attached| (*attached.stream).clone());
        (self.standing.load(Relaxed) > 0).then(attached).flatten()
    }

    /// Adds a count of another's stream, which `make` gives the first time.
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
    fn row(&self, value: usize) -> &[Seat] {
        let hash = value.wrapping_mul(0x9E37_79B9_7F4A_7C15) >> 32;
        &self.seats[hash % (SEATS / ROW) * ROW..][..ROW]
    }

    fn add(&self, table: &mut FxHashMap<usize, Attached>, stream: Stream, is_ours: bool) {
        let (value, stream) = (stream.as_raw(), Box::new(stream));
        let attached = table.entry(value).insert_entry(Attached { stream, count: 1, is_ours }).into_mut();
        match self.row(value).iter().find(|seat| seat.value.load(Relaxed) == VACANT) {
            Some(seat) => {
                seat.stream.store(&raw mut *attached.stream, Relaxed);
                seat.value.store(value, Release);
            }
            None => _ = self.standing.fetch_add(1, Relaxed),
        }
    }

    fn create(&self, fencing: Fencing) -> Result<usize> {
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

    /// Gives up a count. A stream of our own may outlive its last, as buffers keep it, but another's may not.
    fn release(&self, value: usize) -> Result<()> {
        let mut table = locked(&self.table);
        let unknown = || Failure::invalid(format!("the stream {value:#x} is not attached, and was not created here"));
        let attached = table.get_mut(&value).ok_or_else(unknown)?;
        attached.count -= 1;
        let Some(Attached { stream, is_ours, .. }) = (attached.count == 0).then(|| table.remove(&value)).flatten()
        else {
            return Ok(());
        };
        match self.row(value).iter().find(|seat| seat.value.load(Relaxed) == value) {
            Some(seat) => seat.value.store(VACANT, Release),
            None => _ = self.standing.fetch_sub(1, Relaxed),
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

fn fencing(flags: u32) -> Result<Fencing> {
    match flags {
        0 => Ok(Fencing::Lazy),
        EBBPOOL_FENCE_EVERY_FREE => Ok(Fencing::EveryFree),
        _ => Err(Failure::invalid(format!("{flags:#x} is not 0 or EBBPOOL_FENCE_EVERY_FREE"))),
    }
}

/// Creates a stream for all pools on this one's device. It does not synchronize with the default stream, and may
/// capture a graph only after `ebbpool_announce_capture`. End it with `ebbpool_stream_release`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ebbpool_stream_create(
    pool: Option<&ebbpool_pool>,
    flags: u32,
    out: Option<&mut MaybeUninit<ebbpool_stream>>,
) -> ebbpool_status {
    entry!(ebbpool_stream_create(pool, flags, out) {
        let (streams, out) = (ebbpool_pool::usable(pool)?.streams, given(out, "out")?);
        out.write(streams.create(fencing(flags)?)? as ebbpool_stream);
        Ok(())
    })
}

/// Makes a stream of yours fast, for all pools on this one's device. They record events on it at any time and from any
/// thread, so until `ebbpool_stream_release` it must not be destroyed, and may capture a graph only after
/// `ebbpool_announce_capture`.
///
/// Attaching it again adds a count, and keeps the first flags.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ebbpool_stream_attach(
    pool: Option<&ebbpool_pool>,
    stream: ebbpool_stream,
    flags: u32,
) -> ebbpool_status {
    entry!(ebbpool_stream_attach(pool, stream, flags) {
        let (streams, value, fencing) = (ebbpool_pool::usable(pool)?.streams, stream as usize, fencing(flags)?);
        // SAFETY: the caller's promise.
        streams.attach(value, || unsafe { Stream::attach(streams.device(), value, fencing) })
    })
}

/// Undoes an attach or a create. No other call may be using the stream meanwhile.
///
/// A stream that was created here is destroyed once the buffers that have used it are gone. For an attached one, such a
/// buffer is an error, and the stream stays attached.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ebbpool_stream_release(pool: Option<&ebbpool_pool>, stream: ebbpool_stream) -> ebbpool_status {
    entry!(ebbpool_stream_release(pool, stream) {
        let pool = given(pool, "pool")?;
        if pool.is_inherited() || stream as usize <= 1 { Ok(()) } else { pool.streams.release(stream as usize) }
    })
}

/// Blocks until all the work queued on `stream` so far has run.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ebbpool_stream_synchronize(
    pool: Option<&ebbpool_pool>,
    stream: ebbpool_stream,
) -> ebbpool_status {
    entry!(ebbpool_stream_synchronize(pool, stream) {
        // SAFETY: the caller's promise.
        Ok(unsafe { ebbpool_pool::usable(pool)?.streams.get(stream) }.synchronize()?)
    })
}
