//! Allocating and freeing bare pointers.

use std::ffi::c_void;
use std::mem::MaybeUninit;

use ebbpool::{After, Block, FreeError, Stream};

use crate::entry::given;
use crate::globals::locked;
use crate::log::PoolLog;
use crate::pools::ebbpool_pool;
use crate::status::{Failure, Result, ebbpool_status};
use crate::streams::ebbpool_stream;

const ALIGN: usize = 256;

type Freed = std::result::Result<(), FreeError>;

/// Allocates `size` bytes, aligned to 256, for work on `stream`. Size 0 gives NULL, and takes nothing.
///
/// The memory's last owner may still have work queued on `stream`, so another stream must wait for this one before it
/// first uses the memory.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ebbpool_allocate(
    pool: Option<&ebbpool_pool>,
    size: usize,
    stream: ebbpool_stream,
    out: Option<&mut MaybeUninit<*mut c_void>>,
) -> ebbpool_status {
    entry!(ebbpool_allocate(pool, size, stream, out) {
        let (pool, out) = (given(pool, "pool")?, given(out, "out")?);
        // SAFETY: the caller's promise.
        if let Some(stream) = unsafe { pool.streams.seated(stream) }
            && pool.log.is_none()
            && let Some(block) = pool.pool.allocate_warm(size as u64, stream)
        {
            out.write(block.address() as *mut c_void);
            pool.pointers.insert(block);
            return Ok(());
        }
        // SAFETY: the caller's promise.
        out.write(unsafe { allocate_in_general(pool, size, ALIGN, stream) }?);
        Ok(())
    })
}

/// As `ebbpool_allocate`, at a multiple of `align`: a power of two, up to 1 GiB.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ebbpool_allocate_aligned(
    pool: Option<&ebbpool_pool>,
    size: usize,
    align: usize,
    stream: ebbpool_stream,
    out: Option<&mut MaybeUninit<*mut c_void>>,
) -> ebbpool_status {
    entry!(ebbpool_allocate_aligned(pool, size, align, stream, out) {
        let (pool, out) = (given(pool, "pool")?, given(out, "out")?);
        // SAFETY: the caller's promise.
        out.write(unsafe { allocate_in_general(pool, size, align, stream) }?);
        Ok(())
    })
}

/// Frees `pointer` after the work now queued on the stream that allocated it. If that stream is not attached, it is
/// after all the work now queued on the device, which is slower than `ebbpool_free_on`. It does not wait, and ignores
/// NULL.
///
/// A foreign pointer is an error. So is a second free, until the address is handed out again.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ebbpool_free(pool: Option<&ebbpool_pool>, pointer: *mut c_void) -> ebbpool_status {
    entry!(ebbpool_free(pool, pointer) {
        let pool = given(pool, "pool")?;
        free_with(pool, pointer, None, #[inline(always)] |block| pool.pool.free_where_allocated(block))
    })
}

/// As `ebbpool_free`, after the work now queued on `stream`. Work on the memory on any other stream must already be
/// ordered before this point.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ebbpool_free_on(
    pool: Option<&ebbpool_pool>,
    pointer: *mut c_void,
    stream: ebbpool_stream,
) -> ebbpool_status {
    entry!(ebbpool_free_on(pool, pointer, stream) {
        let pool = given(pool, "pool")?;
        // SAFETY: the caller's promise.
        match unsafe { pool.streams.seated(stream) } {
            Some(on) => free_with(pool, pointer, Some(stream), #[inline(always)] |block| pool.pool.free(block, on)),
            // SAFETY: the caller's promise.
            None => unsafe { free_unseated(pool, pointer, stream) },
        }
    })
}

/// As `ebbpool_free`, after the work now queued on each of `count` streams, which must be at least 1. List the one that
/// allocated it too. No stream is made to wait: the memory is set aside until all of them have passed this point.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ebbpool_free_after(
    pool: Option<&ebbpool_pool>,
    pointer: *mut c_void,
    streams: *const ebbpool_stream,
    count: usize,
) -> ebbpool_status {
    entry!(ebbpool_free_after(pool, pointer, streams, count) {
        let pool = given(pool, "pool")?;
        if count == 0 {
            return Err(Failure::invalid("`count` is 0: list at least the stream that allocated the pointer".into()));
        }
        // SAFETY: the caller's promise.
        let streams = unsafe { streams_at(streams, count) }?;
        free_any(pool, pointer, None, &|block| {
            // SAFETY: the caller's promise.
            let all: Vec<_> = streams.iter().map(|&stream| unsafe { pool.streams.get(stream) }.into_owned()).collect();
            pool.pool.free_after(block, &all[0], After::Streams(&all[1..]))
        })
    })
}

/// As `ebbpool_free`, after all the work now queued on the device.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ebbpool_free_after_device(
    pool: Option<&ebbpool_pool>,
    pointer: *mut c_void,
) -> ebbpool_status {
    entry!(ebbpool_free_after_device(pool, pointer) {
        let pool = given(pool, "pool")?;
        // SAFETY: the default stream is always alive.
        let stream = unsafe { pool.streams.get(std::ptr::null_mut()) };
        free_any(pool, pointer, None, &|block| pool.pool.free_after(block, &stream, After::Device))
    })
}

/// # Safety
/// `streams` is null, or has `count` entries.
pub(crate) unsafe fn streams_at<'a>(streams: *const ebbpool_stream, count: usize) -> Result<&'a [ebbpool_stream]> {
    // SAFETY: the caller's promise.
    given((!streams.is_null()).then(|| unsafe { std::slice::from_raw_parts(streams, count) }), "streams")
}

/// # Safety
/// `stream` is alive.
#[inline(never)]
unsafe fn allocate_in_general(
    pool: &ebbpool_pool,
    size: usize,
    align: usize,
    stream: ebbpool_stream,
) -> Result<*mut c_void> {
    let allocate = |on: &Stream| hand_out(pool, size, on, pool.pool.allocate_aligned(size as u64, align as u64, on));
    // SAFETY: the caller's promise.
    unsafe { ebbpool_pool::usable(Some(pool))?.streams.with(stream, allocate) }
}

/// # Safety
/// `stream` is alive.
#[inline(never)]
unsafe fn free_unseated(pool: &ebbpool_pool, pointer: *mut c_void, stream: ebbpool_stream) -> Result<()> {
    // SAFETY: the caller's promise.
    free_with(pool, pointer, Some(stream), |block| unsafe { pool.streams.with(stream, |on| pool.pool.free(block, on)) })
}

/// Logs the `outcome` of a request for `size` bytes, and lists its block, so that any of the free functions takes it.
#[inline(always)]
pub(crate) fn hand_out(
    pool: &ebbpool_pool,
    size: usize,
    stream: &Stream,
    outcome: ebbpool::Result<Block>,
) -> Result<*mut c_void> {
    // A client's block may be longer, and its free will say so.
    pool.log_allocation(&outcome, outcome.as_ref().map_or(size as u64, Block::size), stream);
    let block = outcome?;
    let address = block.address();
    match &pool.log {
        _ if size == 0 => {}
        Some(log) => _ = locked(&log.pointers).insert(address, (block, stream.as_raw())),
        None => pool.pointers.insert(block),
    }
    Ok(address as *mut c_void)
}

/// A block leaves the table before it is freed, as another thread may then get its address. `on` is the stream to log
/// the free on, unless that is the one that allocated it.
#[inline(always)]
pub(crate) fn free_with(
    pool: &ebbpool_pool,
    pointer: *mut c_void,
    on: Option<ebbpool_stream>,
    free: impl Fn(Block) -> Freed,
) -> Result<()> {
    if !pool.is_inherited()
        && let Some(block) = pool.pointers.remove_mine(pointer as u64)
    {
        return free(block).map_err(|failed| relist(pool, failed));
    }
    free_any(pool, pointer, on, &free)
}

#[inline(never)]
fn free_any(
    pool: &ebbpool_pool,
    pointer: *mut c_void,
    on: Option<ebbpool_stream>,
    free: &dyn Fn(Block) -> Freed,
) -> Result<()> {
    if pointer.is_null() || pool.is_inherited() {
        return Ok(());
    }
    if let Some(log) = &pool.log {
        return free_logged(log, pointer, on, free);
    }
    free(pool.pointers.remove(pointer as u64).ok_or_else(|| not_live(pointer))?).map_err(|failed| relist(pool, failed))
}

fn free_logged(
    log: &PoolLog,
    pointer: *mut c_void,
    on: Option<ebbpool_stream>,
    free: &dyn Fn(Block) -> Freed,
) -> Result<()> {
    let (block, home) = locked(&log.pointers).remove(&(pointer as u64)).ok_or_else(|| not_live(pointer))?;
    log.rows.free(block, on.map_or(home, |on| on as usize), free).map_err(|failed| {
        let failure = failed.error().clone().into();
        locked(&log.pointers).insert(pointer as u64, (failed.into_block(), home));
        failure
    })
}

#[cold]
fn relist(pool: &ebbpool_pool, failed: FreeError) -> Failure {
    let failure = failed.error().clone().into();
    pool.pointers.insert(failed.into_block());
    failure
}

#[cold]
fn not_live(pointer: *mut c_void) -> Failure {
    Failure::invalid(format!(
        "{pointer:p} is not a live pointer of this pool: it was freed already, came from elsewhere, points inside an \
         allocation, or belongs to a buffer"
    ))
}
