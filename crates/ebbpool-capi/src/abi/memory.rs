//! Allocating and freeing bare pointers.

use std::ffi::c_void;
use std::mem::MaybeUninit;

use ebbpool::{After, Stream};

use crate::abi::entry::{entry, non_null, streams_at, usable};
use crate::runtime::pool::ebbpool_pool;
use crate::runtime::status::{Failure, Result, ebbpool_status};
use crate::runtime::streams::ebbpool_stream;

const ALIGN: usize = 256;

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
        let (pool, out) = (non_null(pool, "pool")?, non_null(out, "out")?);
        // SAFETY: the caller's contract.
        if let Some(on) = unsafe { pool.streams().cached(stream) }
            && pool.log().is_none()
            && let Some(block) = pool.core().try_allocate(size as u64, on)
        {
            out.write(block.address() as *mut c_void);
            pool.register(block, None);
            return Ok(());
        }
        // SAFETY: the caller's contract.
        out.write(unsafe { allocate_slow(pool, size, ALIGN, stream) }?);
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
        let (pool, out) = (non_null(pool, "pool")?, non_null(out, "out")?);
        // SAFETY: the caller's contract.
        out.write(unsafe { allocate_slow(pool, size, align, stream) }?);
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
        let pool = non_null(pool, "pool")?;
        pool.free_with(pointer, None, #[inline(always)] |block| pool.core().free_where_allocated(block))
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
        let pool = non_null(pool, "pool")?;
        // SAFETY: the caller's contract.
        match unsafe { pool.streams().cached(stream) } {
            Some(on) => pool.free_with(pointer, Some(stream), #[inline(always)] |block| pool.core().free(block, on)),
            // SAFETY: the caller's contract.
            None => unsafe { free_on_uncached(pool, pointer, stream) },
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
        let pool = non_null(pool, "pool")?;
        if count == 0 {
            return Err(Failure::invalid("`count` is 0: list at least the stream that allocated the pointer".into()));
        }
        // SAFETY: the caller's contract.
        let streams = unsafe { streams_at(streams, count) }?;
        pool.free_with(pointer, None, |block| {
            // SAFETY: the caller's contract.
            let all: Vec<_> = streams.iter().map(|&one| unsafe { pool.streams().get(one) }.into_owned()).collect();
            pool.core().free_after(block, &all[0], After::Streams(&all[1..]))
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
        let pool = non_null(pool, "pool")?;
        // SAFETY: the default stream is always alive.
        let stream = unsafe { pool.streams().get(std::ptr::null_mut()) };
        pool.free_with(pointer, None, |block| pool.core().free_after(block, &stream, After::Device))
    })
}

/// Finds the live block in the pool's pages that has the byte at `pointer`, whoever allocated it. Its `size` is rounded up,
/// and is 0 if there is none. What a graph pool has counts as live. This looks at each block, and so is slow.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ebbpool_find_block(
    pool: Option<&ebbpool_pool>,
    pointer: *const c_void,
    start: Option<&mut MaybeUninit<*mut c_void>>,
    size: Option<&mut MaybeUninit<usize>>,
) -> ebbpool_status {
    entry!(ebbpool_find_block(pool, pointer, start, size) {
        let (pool, start, size) = (usable(pool)?, non_null(start, "start")?, non_null(size, "size")?);
        let block = pool.core().find_block(pointer as u64).unwrap_or_default();
        start.write(block.start as *mut c_void);
        size.write((block.end - block.start) as usize);
        Ok(())
    })
}

/// # Safety
/// `stream` is alive.
#[inline(never)]
unsafe fn allocate_slow(pool: &ebbpool_pool, size: usize, align: usize, stream: ebbpool_stream) -> Result<*mut c_void> {
    let allocate = |on: &Stream| {
        pool.finish_allocation(size, on, pool.core().allocate_aligned(size as u64, align as u64, on), None)
    };
    // SAFETY: the caller's contract.
    unsafe { usable(Some(pool))?.streams().with(stream, allocate) }
}

/// # Safety
/// `stream` is alive.
#[inline(never)]
unsafe fn free_on_uncached(pool: &ebbpool_pool, pointer: *mut c_void, stream: ebbpool_stream) -> Result<()> {
    // SAFETY: the caller's contract.
    pool.free_with(pointer, Some(stream), |block| unsafe {
        pool.streams().with(stream, |on| pool.core().free(block, on))
    })
}
