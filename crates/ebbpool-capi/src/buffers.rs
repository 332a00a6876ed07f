//! Counted buffers: making references, handing their memory to others, and freeing them.

use std::ffi::c_void;
use std::mem::MaybeUninit;
use std::sync::{Arc, PoisonError};

use ebbpool::Buffer;

use crate::blocking::{ebbpool_blocking, run_blocking};
use crate::entry::{given, offer, report};
use crate::globals::globals;
use crate::hooks::ebbpool_destructor;
use crate::pools::ebbpool_pool;
use crate::references::{Origin, Reference, is_wrapped, pool_of};
use crate::reports::ebbpool_buffer_info;
use crate::status::{Failure, Result, ebbpool_status};
use crate::streams::ebbpool_stream;
use crate::user_data::UserData;

/// One reference to counted memory, which returns with the last of them. A value is never used again, so a freed one
/// always gives `EBBPOOL_USE_AFTER_FREE`, and never someone else's data. 0 is no buffer.
///
/// A buffer knows the streams that it is used on. Each use waits for those before it that it conflicts with, and the
/// memory is reused only after them all. For a stream that is not attached, those are waits for the whole device.
pub type ebbpool_buffer = u64;

/// Addresses are below this.
const ADDRESS_LIMIT: usize = 1 << 57;

/// Runs `work` on a live reference, while the pool is not being compacted.
pub(crate) fn with_buffer<T>(buffer: u64, work: impl FnOnce(&Reference, &ebbpool_pool) -> Result<T>) -> Result<T> {
    let reference = globals().references.get(buffer)?;
    let _shared = pool_of(&reference).uses.read().unwrap_or_else(PoisonError::into_inner);
    work(&reference, pool_of(&reference))
}

/// Allocates `size` bytes for work on `stream`, with one reference.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ebbpool_buffer_create(
    pool: Option<&ebbpool_pool>,
    size: usize,
    stream: ebbpool_stream,
    out: Option<&mut MaybeUninit<ebbpool_buffer>>,
) -> ebbpool_status {
    entry!(ebbpool_buffer_create(pool, size, stream, out) {
        let (pool, out) = (ebbpool_pool::usable(pool)?, given(out, "out")?);
        // SAFETY: the caller's promise.
        out.write(unsafe { create(pool, size, stream, None) }?);
        Ok(())
    })
}

/// As `ebbpool_buffer_create`, with whatever may block done through `blocking`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ebbpool_buffer_create_with(
    pool: Option<&ebbpool_pool>,
    size: usize,
    stream: ebbpool_stream,
    blocking: ebbpool_blocking,
    out: Option<&mut MaybeUninit<ebbpool_buffer>>,
) -> ebbpool_status {
    entry!(ebbpool_buffer_create_with(pool, size, stream, blocking, out) {
        let (pool, out) = (ebbpool_pool::usable(pool)?, given(out, "out")?);
        // SAFETY: the caller's promise.
        out.write(unsafe { create(pool, size, stream, blocking) }?);
        Ok(())
    })
}

/// # Safety
/// `stream` is alive, and `blocking` does as its type says.
unsafe fn create(pool: &ebbpool_pool, size: usize, stream: ebbpool_stream, blocking: ebbpool_blocking) -> Result<u64> {
    let origin = || Origin { pool: pool.share(), wrapped: None };
    // SAFETY: the caller's promise, and an origin counts its pool and frees to it.
    let warm = unsafe {
        pool.streams
            .seated(stream)
            .filter(|_| pool.log.is_none())
            .and_then(|on| Reference::at_once(&pool.pool, size, on, origin))
    };
    // SAFETY: the caller's promise.
    let in_general = || Ok(Buffer::new(origin(), size, &*unsafe { pool.streams.get(stream) })?.into_shared());
    // SAFETY: the caller's promise.
    let reference = warm.map_or_else(|| unsafe { run_blocking(blocking, in_general) }, Ok)?;
    Ok(globals().references.add(reference))
}

/// Makes a reference to `size` bytes of yours on the pool's device, which are ready for work on `stream`.
///
/// They are never freed here. `done`, unless it is NULL, gets `user` when the last reference has gone, or when this
/// call fails. Fills and copies of this memory wait for their stream, so none is still queued then.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ebbpool_buffer_wrap(
    pool: Option<&ebbpool_pool>,
    pointer: *mut c_void,
    size: usize,
    stream: ebbpool_stream,
    done: ebbpool_destructor,
    user: *mut c_void,
    out: Option<&mut MaybeUninit<ebbpool_buffer>>,
) -> ebbpool_status {
    entry!(ebbpool_buffer_wrap(pool, pointer, size, stream, done, user, out) {
        let wrapped = Some((pointer as u64, UserData::new(user, done)));
        let (pool, out) = (ebbpool_pool::usable(pool)?, given(out, "out")?);
        if (pointer.is_null() && size > 0) || (pointer as usize).saturating_add(size) >= ADDRESS_LIMIT {
            return Err(Failure::invalid(format!("there cannot be {size} bytes at {pointer:p}")));
        }
        // SAFETY: the caller's promise.
        let stream = unsafe { pool.streams.get(stream) };
        let buffer = Buffer::new(Origin { pool: pool.share(), wrapped }, size, &stream)?;
        out.write(globals().references.add(buffer.into_shared()));
        Ok(())
    })
}

/// Makes another reference, to `size` bytes of `buffer` from `offset` on.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ebbpool_buffer_view(
    buffer: ebbpool_buffer,
    offset: usize,
    size: usize,
    out: Option<&mut MaybeUninit<ebbpool_buffer>>,
) -> ebbpool_status {
    entry!(ebbpool_buffer_view(buffer, offset, size, out) {
        let (references, out) = (&globals().references, given(out, "out")?);
        out.write(references.add(references.get(buffer)?.view(offset..offset.saturating_add(size))?));
        Ok(())
    })
}

/// Kills one reference. `returned`, unless it is NULL, says whether that put the memory back in the pool. It waits for
/// no stream, and a second free, or a free of 0, does nothing.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ebbpool_buffer_free(
    buffer: ebbpool_buffer,
    returned: Option<&mut MaybeUninit<bool>>,
) -> ebbpool_status {
    entry!(ebbpool_buffer_free(buffer, returned) {
        // SAFETY: NULL is always allowed.
        unsafe { free(buffer, None) }.map(|went_back| offer(returned, went_back))
    })
}

/// As `ebbpool_buffer_free`, with whatever may block done through `blocking`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ebbpool_buffer_free_with(
    buffer: ebbpool_buffer,
    blocking: ebbpool_blocking,
    returned: Option<&mut MaybeUninit<bool>>,
) -> ebbpool_status {
    entry!(ebbpool_buffer_free_with(buffer, blocking, returned) {
        // SAFETY: the caller's promise.
        unsafe { free(buffer, blocking) }.map(|went_back| offer(returned, went_back))
    })
}

/// # Safety
/// `blocking` does as its type says.
unsafe fn free(handle: u64, blocking: ebbpool_blocking) -> Result<bool> {
    let references = &globals().references;
    let Some(reference) = references.remove(handle)? else { return Ok(false) };
    let (is_ours, tracking) = (!is_wrapped(&reference), pool_of(&reference).info.tracking == 1);
    if tracking || !is_ours || pool_of(&reference).log.is_some() {
        let in_general = || {
            tracking.then(|| references.track(handle));
            Ok(reference.free()? && is_ours)
        };
        // SAFETY: the caller's promise.
        return unsafe { run_blocking(blocking, in_general) };
    }
    let Some(buffer) = reference.into_last() else { return Ok(false) };
    let freed = buffer.free_at_once(|origin| &origin.pool.pool);
    match freed.map(|(origin, stream)| (stream, Arc::into_inner(origin.pool))) {
        Ok((None, None)) => Ok(true),
        // SAFETY: the caller's promise. The end of a stream or of a pool may block too.
        rest => unsafe { run_blocking(blocking, || Ok(rest.map(drop).or_else(Buffer::free).map(|()| true)?)) },
    }
}

/// Says what a live buffer is. With `out` NULL, it only checks that it is live.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ebbpool_buffer_describe(
    buffer: ebbpool_buffer,
    out: *mut ebbpool_buffer_info,
    size: usize,
) -> ebbpool_status {
    entry!(ebbpool_buffer_describe(buffer, out, size) {
        let reference = globals().references.get(buffer)?;
        let info = ebbpool_buffer_info { address: reference.address(), size: reference.len() as u64 };
        // SAFETY: the caller's promise.
        unsafe { report(out, size, info) };
        Ok(())
    })
}

/// The buffer's address, for kernels on `stream` that read it, or `write` it too. Queue them before its next use on
/// another stream, and before its free.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ebbpool_buffer_use(
    buffer: ebbpool_buffer,
    stream: ebbpool_stream,
    write: bool,
    out: Option<&mut MaybeUninit<*mut c_void>>,
) -> ebbpool_status {
    entry!(ebbpool_buffer_use(buffer, stream, write, out) {
        with_buffer(buffer, |reference, pool| {
            // SAFETY: the caller's promise.
            let stream = unsafe { pool.streams.get(stream) };
            let address = if write { reference.address_mut_on(&stream) } else { reference.address_on(&stream) }?;
            offer(out, address as *mut c_void);
            Ok(())
        })
    })
}

/// The buffer's address, for another library to use on `stream` whenever it likes, for as long as a reference lives.
/// With `any_stream` it may also use others, which must first wait for `stream`. From now on every use, and the free,
/// waits for that stream, or for the whole device.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ebbpool_buffer_export(
    buffer: ebbpool_buffer,
    stream: ebbpool_stream,
    any_stream: bool,
    out: Option<&mut MaybeUninit<*mut c_void>>,
) -> ebbpool_status {
    entry!(ebbpool_buffer_export(buffer, stream, any_stream, out) {
        with_buffer(buffer, |reference, pool| {
            // SAFETY: the caller's promise.
            let address = reference.export(Some(&*unsafe { pool.streams.get(stream) }))?;
            offer(out, if any_stream { reference.export(None)? } else { address } as *mut c_void);
            Ok(())
        })
    })
}
