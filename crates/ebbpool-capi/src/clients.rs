//! Standing in for a library's own allocator.

use std::ffi::{CStr, CString, c_char, c_void};
use std::mem::MaybeUninit;
use std::sync::{Mutex, OnceLock};

use ebbpool::internal::{Client, Reuse};
use ebbpool::{After, Stream};

use crate::entry::{given, report};
use crate::globals::locked;
use crate::graphs::{ebbpool_graph_pool, graph_pool_of};
use crate::memory::{free_with, hand_out, streams_at};
use crate::pools::ebbpool_pool;
use crate::reports::{EBBPOOL_NONE, ebbpool_client_stats};
use crate::status::{EBBPOOL_UNAVAILABLE, Failure, Result, ebbpool_status};
use crate::streams::{Streams, ebbpool_stream};

/// Names a library that uses a pool in place of its own allocator, and whose programs count on what that one does.
///
/// Its blocks are aligned to 512 bytes, their sizes are rounded up to that, and a new one has no unfinished work on another
/// stream. None of its streams is ever made to wait. A freed block serves the stream that allocated it at once. Anyone else
/// gets it only after all the work that was queued on the device before the free, on whichever stream.
///
/// Unless `ebbpool_watch_captures` has been called, that happens only in a trim, or when a request would otherwise fail.
/// The host then waits as `cudaFree` does, which ends no capture.
pub type ebbpool_client = u32;

/// In `flags`: even the stream that allocated a block gets it again only after all that work, as after `cudaFree`.
pub const EBBPOOL_REUSE_AFTER_DEVICE: u32 = 1;

const MOST_CLIENTS: usize = 64;

struct Opened {
    name: CString,
    client: Client,
    streams: Streams,
}

/// An entry never changes or goes, so finding one takes no lock.
pub(crate) struct Clients {
    opened: [OnceLock<Box<Opened>>; MOST_CLIENTS],
    opening: Mutex<()>,
}

impl Clients {
    pub fn new() -> Self {
        Self { opened: [const { OnceLock::new() }; MOST_CLIENTS], opening: Mutex::default() }
    }

    #[inline(always)]
    fn get(&self, client: ebbpool_client) -> Result<&Opened> {
        let opened = self.opened.get(client as usize).and_then(OnceLock::get);
        opened.map(Box::as_ref).ok_or_else(|| unknown(client))
    }

    fn find(&self, name: &CStr) -> Option<ebbpool_client> {
        self.opened.iter().map_while(OnceLock::get).position(|opened| *opened.name == *name).map(|index| index as _)
    }

    fn open(&self, pool: &ebbpool_pool, name: &CStr, reuse: Reuse) -> Result<ebbpool_client> {
        let _opening = locked(&self.opening);
        if let Some(client) = self.find(name) {
            return Ok(client);
        }
        let full = || Failure::new(EBBPOOL_UNAVAILABLE, format!("the pool has {MOST_CLIENTS} clients: reuse a name"));
        let index = self.opened.iter().position(|cell| cell.get().is_none()).ok_or_else(full)?;
        let client = pool.pool.client(reuse)?;
        // SAFETY: the legacy default stream is never destroyed.
        let streams = Streams::with_default(unsafe { client.attach(0) }?);
        self.opened[index].get_or_init(|| Box::new(Opened { name: name.into(), client, streams }));
        Ok(index as _)
    }
}

#[cold]
fn unknown(client: ebbpool_client) -> Failure {
    Failure::invalid(format!("this pool has no client {client}"))
}

impl Opened {
    /// # Safety
    /// `stream` is alive while the result is used.
    unsafe fn stream(&self, stream: ebbpool_stream) -> Result<Stream> {
        // SAFETY: the caller's promise.
        Ok(self.streams.attached(stream as usize).map_or_else(|| unsafe { self.client.raw(stream as usize) }, Ok)?)
    }
}

/// Gives the pool's client of this `name`, and makes it on first use, with these `flags`. It lasts as long as the pool.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ebbpool_client_open(
    pool: Option<&ebbpool_pool>,
    name: *const c_char,
    flags: u32,
    out: Option<&mut MaybeUninit<ebbpool_client>>,
) -> ebbpool_status {
    entry!(ebbpool_client_open(pool, name, flags, out) {
        let (pool, out) = (ebbpool_pool::usable(pool)?, given(out, "out")?);
        // SAFETY: the caller's promise.
        let name = given((!name.is_null()).then(|| unsafe { CStr::from_ptr(name) }), "name")?;
        let reuse = match flags {
            0 => Reuse::OnStream,
            EBBPOOL_REUSE_AFTER_DEVICE => Reuse::AfterDevice,
            _ => return Err(Failure::invalid(format!("{flags:#x} is not 0 or EBBPOOL_REUSE_AFTER_DEVICE"))),
        };
        out.write(pool.clients.find(name).map_or_else(|| pool.clients.open(pool, name, reuse), Ok)?);
        Ok(())
    })
}

/// Promises that `stream` outlives the pool, so that the client's allocations on it need not ask the driver for its id.
/// Unless captures are watched, announce those in which it allocates. Attaching it again does nothing.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ebbpool_client_attach(
    pool: Option<&ebbpool_pool>,
    client: ebbpool_client,
    stream: ebbpool_stream,
) -> ebbpool_status {
    entry!(ebbpool_client_attach(pool, client, stream) {
        let Opened { client, streams, .. } = ebbpool_pool::usable(pool)?.clients.get(client)?;
        // SAFETY: the caller's promise.
        streams.attach(stream as usize, || unsafe { client.attach(stream as usize) })
    })
}

/// Allocates `size` bytes for work on `stream`, at a multiple of 512 and of `align`, a power of two. It takes them from
/// `graph_pool`, unless that is 0. Size 0 gives NULL. Free the pointer with `ebbpool_client_free`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ebbpool_client_allocate(
    pool: Option<&ebbpool_pool>,
    client: ebbpool_client,
    size: usize,
    align: usize,
    stream: ebbpool_stream,
    graph_pool: ebbpool_graph_pool,
    out: Option<&mut MaybeUninit<*mut c_void>>,
) -> ebbpool_status {
    entry!(ebbpool_client_allocate(pool, client, size, align, stream, graph_pool, out) {
        let (pool, out) = (given(pool, "pool")?, given(out, "out")?);
        let opened = pool.clients.get(client)?;
        // SAFETY: the caller's promise.
        if let Some(stream) = unsafe { opened.streams.seated(stream) }
            && graph_pool == 0
            && pool.log.is_none()
            && let Some(block) = opened.client.allocate_warm(size as u64, align as u64, stream)
        {
            out.write(block.address() as *mut c_void);
            pool.pointers.insert(block);
            return Ok(());
        }
        let pool = ebbpool_pool::usable(Some(pool))?;
        let graph_pool = (graph_pool != 0).then(|| graph_pool_of(pool, graph_pool)).transpose()?;
        // SAFETY: the caller's promise.
        let stream = unsafe { opened.stream(stream) }?;
        let outcome = opened.client.allocate(size as u64, align as u64, &stream, graph_pool.as_ref());
        out.write(hand_out(pool, size, &stream, outcome)?);
        Ok(())
    })
}

/// As `ebbpool_graph_allocate_at`, for a client.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ebbpool_client_allocate_at(
    pool: Option<&ebbpool_pool>,
    client: ebbpool_client,
    pointer: *mut c_void,
    size: usize,
    stream: ebbpool_stream,
    graph_pool: ebbpool_graph_pool,
) -> ebbpool_status {
    entry!(ebbpool_client_allocate_at(pool, client, pointer, size, stream, graph_pool) {
        let pool = ebbpool_pool::usable(pool)?;
        let (opened, graph_pool) = (pool.clients.get(client)?, graph_pool_of(pool, graph_pool)?);
        // SAFETY: the caller's promise.
        let stream = unsafe { opened.stream(stream) }?;
        hand_out(pool, size, &stream, opened.client.allocate_at(pointer as u64, size as u64, &stream, &graph_pool)).map(drop)
    })
}

/// Frees a pointer of the client, on any thread, and ignores NULL. The stream that allocated it may be gone. That stream
/// gets it again only after the work now queued on each of `count` other `streams`, which may be 0.
///
/// The memory stays with a graph that this thread is capturing, or that its own stream or one of those may be in.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ebbpool_client_free(
    pool: Option<&ebbpool_pool>,
    client: ebbpool_client,
    pointer: *mut c_void,
    streams: *const ebbpool_stream,
    count: usize,
) -> ebbpool_status {
    entry!(ebbpool_client_free(pool, client, pointer, streams, count) {
        let pool = given(pool, "pool")?;
        let client = &pool.clients.get(client)?.client;
        if count == 0 {
            return free_with(pool, pointer, None, #[inline(always)] |block| client.free(block, After::Streams(&[])));
        }
        // SAFETY: the caller's promise.
        let others = unsafe { streams_at(streams, count)?.iter().map(|&stream| Stream::raw(client.device(), stream as usize)) };
        let others: Vec<_> = others.collect();
        free_with(pool, pointer, None, |block| client.free(block, After::Streams(&others)))
    })
}

/// As `ebbpool_client_free`, but even its own stream gets it again only after all the work now queued on the device.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ebbpool_client_free_after_device(
    pool: Option<&ebbpool_pool>,
    client: ebbpool_client,
    pointer: *mut c_void,
) -> ebbpool_status {
    entry!(ebbpool_client_free_after_device(pool, client, pointer) {
        let pool = given(pool, "pool")?;
        let client = &pool.clients.get(client)?.client;
        free_with(pool, pointer, None, |block| client.free(block, After::Device))
    })
}

/// Waits for the whole device if the client has freed anything since it last did this, and trims the pool to nothing.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ebbpool_client_trim(pool: Option<&ebbpool_pool>, client: ebbpool_client) -> ebbpool_status {
    entry!(ebbpool_client_trim(pool, client) {
        Ok(ebbpool_pool::usable(pool)?.clients.get(client)?.client.trim().map(drop)?)
    })
}

/// Bounds what is live and held for the client. `EBBPOOL_NONE` lifts that. The pool's own limit holds too, and nobody
/// else's request is affected.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ebbpool_client_set_limit(
    pool: Option<&ebbpool_pool>,
    client: ebbpool_client,
    bytes: u64,
) -> ebbpool_status {
    entry!(ebbpool_client_set_limit(pool, client, bytes) {
        Ok(ebbpool_pool::usable(pool)?.clients.get(client)?.client.set_limit((bytes != EBBPOOL_NONE).then_some(bytes))?)
    })
}

/// The client's figures now.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ebbpool_client_get_stats(
    pool: Option<&ebbpool_pool>,
    client: ebbpool_client,
    out: *mut ebbpool_client_stats,
    size: usize,
) -> ebbpool_status {
    entry!(ebbpool_client_get_stats(pool, client, out, size) {
        let stats = ebbpool_pool::usable(pool)?.clients.get(client)?.client.stats();
        // SAFETY: the caller's promise.
        unsafe { report(out, size, stats.into()) };
        Ok(())
    })
}

/// Lowers the client's `peak_held_bytes` to what is held for it now.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ebbpool_client_reset_peak(
    pool: Option<&ebbpool_pool>,
    client: ebbpool_client,
) -> ebbpool_status {
    entry!(ebbpool_client_reset_peak(pool, client) {
        ebbpool_pool::usable(pool)?.clients.get(client).map(|opened| opened.client.reset_peak())
    })
}
