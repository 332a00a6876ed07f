//! Standing in for a library's own allocator.

use std::ffi::{c_char, c_void};
use std::mem::{MaybeUninit, transmute};

use ebbpool::internal::Reuse;
use ebbpool::{After, Block, Stream};

use crate::abi::blocking::{ebbpool_blocking, through};
use crate::abi::entry::{entry, non_null, streams_at, string, usable, write_versioned};
use crate::abi::graphs::ebbpool_graph_pool;
use crate::runtime::clients::ClientEntry;
use crate::runtime::pool::ebbpool_pool;
use crate::runtime::records::{EBBPOOL_NONE, ebbpool_client_stats};
use crate::runtime::status::{Failure, Result, ebbpool_status};
use crate::runtime::streams::ebbpool_stream;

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

/// In `flags`: the library's own allocator runs no garbage collector. So after a full collection that has freed nothing,
/// its requests fail without another for a while, and a search for the largest size that fits stays quick.
pub const EBBPOOL_SPARE_COLLECTIONS: u32 = 2;

/// A block that the caller keeps track of, which spares the pool a table lookup at each call. It may be moved, and must be
/// freed only once. With `unlisted` at 0, it stands for any pointer of the client.
#[repr(C)]
pub struct ebbpool_block {
    /// Its address, or NULL if it is empty.
    pub pointer: *mut c_void,
    /// Whether `state` is the only record of it.
    pub unlisted: bool,
    /// The pool's.
    pub state: [u64; 4],
}

/// Takes the block that only `kept` has a record of, if there is one.
///
/// # Safety
/// If `kept` is unlisted, it is as `ebbpool_client_allocate_block` wrote it, and no copy of it has been used.
#[inline(always)]
unsafe fn take_unlisted(kept: &mut ebbpool_block) -> Option<Block> {
    // SAFETY: the caller's contract.
    std::mem::take(&mut kept.unlisted).then(|| unsafe { transmute::<[u64; 4], Block>(kept.state) })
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
        let (pool, out) = (usable(pool)?, non_null(out, "out")?);
        // SAFETY: the caller's contract.
        let name = unsafe { string(name, "name") }?;
        if flags & !(EBBPOOL_REUSE_AFTER_DEVICE | EBBPOOL_SPARE_COLLECTIONS) != 0 {
            let known = "EBBPOOL_REUSE_AFTER_DEVICE and EBBPOOL_SPARE_COLLECTIONS";
            return Err(Failure::invalid(format!("{flags:#x} has other flags than {known}")));
        }
        let reuse = if flags & EBBPOOL_REUSE_AFTER_DEVICE == 0 { Reuse::OnStream } else { Reuse::AfterDevice };
        let client = *out.write(pool.clients().open(pool.core(), name, reuse)?);
        if flags & EBBPOOL_SPARE_COLLECTIONS != 0 {
            pool.clients().get(client)?.core().spare_collections();
        }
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
        // SAFETY: the caller's contract.
        unsafe { usable(pool)?.clients().get(client)?.attach(stream) }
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
        let (pool, out) = (non_null(pool, "pool")?, non_null(out, "out")?);
        let opened = pool.clients().get(client)?;
        // SAFETY: the caller's contract.
        if graph_pool == 0 && let Some(block) = unsafe { try_allocate(pool, opened, size, align, stream) } {
            out.write(block.address() as *mut c_void);
            pool.register(block, None);
            return Ok(());
        }
        // SAFETY: the caller's contract.
        out.write(unsafe { allocate_slow(pool, opened, (size, align), stream, graph_pool) }?);
        Ok(())
    })
}

/// # Safety
/// `stream` is alive.
#[inline(never)]
unsafe fn allocate_slow(
    pool: &ebbpool_pool,
    client: &ClientEntry,
    (size, align): (usize, usize),
    stream: ebbpool_stream,
    graph_pool: ebbpool_graph_pool,
) -> Result<*mut c_void> {
    let pool = usable(Some(pool))?;
    let graph_pool = (graph_pool != 0).then(|| pool.graphs().get(graph_pool)).transpose()?;
    // SAFETY: the caller's contract.
    let stream = unsafe { client.stream(stream) }?;
    let outcome = client.core().allocate(size as u64, align as u64, &stream, graph_pool.as_ref());
    pool.finish_allocation(size, &stream, outcome, Some(client.name()))
}

/// The fast path. A pool with a log has none.
///
/// # Safety
/// `stream` is alive.
#[inline(always)]
unsafe fn try_allocate(
    pool: &ebbpool_pool,
    client: &ClientEntry,
    size: usize,
    align: usize,
    stream: ebbpool_stream,
) -> Option<Block> {
    // SAFETY: the caller's contract.
    let on = unsafe { client.streams().cached(stream) }.filter(|_| pool.log().is_none())?;
    client.core().try_allocate(size as u64, align as u64, on)
}

/// As `ebbpool_client_allocate`, and faster, with whatever may block done through `blocking`. Free the result with
/// `ebbpool_client_free_block`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ebbpool_client_allocate_block(
    pool: Option<&ebbpool_pool>,
    client: ebbpool_client,
    size: usize,
    stream: ebbpool_stream,
    graph_pool: ebbpool_graph_pool,
    blocking: ebbpool_blocking,
    out: Option<&mut MaybeUninit<ebbpool_block>>,
) -> ebbpool_status {
    // SAFETY: the caller's contract. A block is four words with no padding, and has no destructor.
    entry!(ebbpool_client_allocate_block(pool, client, size, stream, graph_pool, blocking, out) { unsafe {
        let (pool, out) = (non_null(pool, "pool")?, non_null(out, "out")?);
        let client = pool.clients().get(client)?;
        if graph_pool == 0 && let Some(block) = try_allocate(pool, client, size, 1, stream) {
            let pointer = block.address() as *mut c_void;
            out.write(ebbpool_block { pointer, unlisted: true, state: transmute::<Block, [u64; 4]>(block) });
            return Ok(());
        }
        let pointer = through(blocking, move || allocate_slow(pool, client, (size, 1), stream, graph_pool))?;
        out.write(ebbpool_block { pointer, unlisted: false, state: [0; 4] });
        Ok(())
    }})
}

/// Frees `block` as `ebbpool_client_free` does with no other streams, with whatever may block done through `blocking`. If
/// that fails, the block is still live, and otherwise it becomes empty.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ebbpool_client_free_block(
    pool: Option<&ebbpool_pool>,
    client: ebbpool_client,
    block: Option<&mut ebbpool_block>,
    blocking: ebbpool_blocking,
) -> ebbpool_status {
    // SAFETY: the caller's contract.
    entry!(ebbpool_client_free_block(pool, client, block, blocking) { unsafe {
        let (pool, kept) = (non_null(pool, "pool")?, non_null(block, "block")?);
        let (client, pointer) = (pool.clients().get(client)?.core(), kept.pointer);
        let free = move |block| client.free(block, After::Streams(&[]));
        match take_unlisted(kept).map(|block| client.try_free(block)) {
            Some(None) => {}
            Some(Some(block)) => through(blocking, move || free(block)).map_err(|failed| {
                // It is as it was, even if this is not its pool.
                kept.unlisted = true;
                failed.error().clone()
            })?,
            None => through(blocking, move || pool.free_with(pointer, None, free))?,
        }
        kept.pointer = std::ptr::null_mut();
        Ok(())
    }})
}

/// Enters `block` in the pool's table, so that the client's functions that take a pointer accept it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ebbpool_client_list_block(
    pool: Option<&ebbpool_pool>,
    block: Option<&mut ebbpool_block>,
) -> ebbpool_status {
    entry!(ebbpool_client_list_block(pool, block) {
        let (pool, kept) = (usable(pool)?, non_null(block, "block")?);
        // SAFETY: the caller's contract.
        unsafe { take_unlisted(kept) }.into_iter().for_each(|block| pool.register(block, None));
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
        let pool = usable(pool)?;
        let (opened, graph_pool) = (pool.clients().get(client)?, pool.graphs().get(graph_pool)?);
        // SAFETY: the caller's contract.
        let stream = unsafe { opened.stream(stream) }?;
        let outcome = opened.core().allocate_at(pointer as u64, size as u64, &stream, &graph_pool);
        pool.finish_allocation(size, &stream, outcome, Some(opened.name())).map(drop)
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
        let pool = non_null(pool, "pool")?;
        let client = pool.clients().get(client)?.core();
        if count == 0 {
            return pool.free_with(pointer, None, #[inline(always)] |block| client.free(block, After::Streams(&[])));
        }
        // SAFETY: the caller's contract.
        let others = unsafe { streams_at(streams, count)?.iter().map(|&stream| Stream::raw(client.device(), stream as usize)) };
        let others: Vec<_> = others.collect();
        pool.free_with(pointer, None, |block| client.free(block, After::Streams(&others)))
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
        let pool = non_null(pool, "pool")?;
        let client = pool.clients().get(client)?.core();
        pool.free_with(pointer, None, |block| client.free(block, After::Device))
    })
}

/// Waits for the whole device if the client has freed anything since it last did this, and trims the pool to nothing.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ebbpool_client_trim(pool: Option<&ebbpool_pool>, client: ebbpool_client) -> ebbpool_status {
    entry!(ebbpool_client_trim(pool, client) {
        Ok(usable(pool)?.clients().get(client)?.core().trim().map(drop)?)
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
        Ok(usable(pool)?.clients().get(client)?.core().set_limit((bytes != EBBPOOL_NONE).then_some(bytes))?)
    })
}

/// The client's statistics now.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ebbpool_client_get_stats(
    pool: Option<&ebbpool_pool>,
    client: ebbpool_client,
    out: *mut ebbpool_client_stats,
    size: usize,
) -> ebbpool_status {
    entry!(ebbpool_client_get_stats(pool, client, out, size) {
        let stats = usable(pool)?.clients().get(client)?.core().stats();
        // SAFETY: the caller's contract.
        unsafe { write_versioned(out, size, stats.into()) };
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
        usable(pool)?.clients().get(client).map(|opened| opened.core().reset_peak())
    })
}
