//! Counted buffers: making references, handing their memory to others, and freeing them.

use std::ffi::c_void;
use std::mem::MaybeUninit;

use crate::abi::blocking::{as_closure, ebbpool_blocking};
use crate::abi::entry::{entry, non_null, usable, write_optional, write_versioned};
use crate::abi::user_data::{UserData, ebbpool_destructor};
use crate::runtime::buffers::buffers;
use crate::runtime::pool::ebbpool_pool;
use crate::runtime::records::ebbpool_buffer_info;
use crate::runtime::status::{Failure, ebbpool_status};
use crate::runtime::streams::ebbpool_stream;

/// One reference to counted memory, which returns with the last of them. A value is never used again, so a freed one
/// always gives `EBBPOOL_USE_AFTER_FREE`, and never someone else's data. 0 is no buffer.
///
/// A buffer knows the streams that it is used on. Each use waits for those before it that it conflicts with, and the
/// memory is reused only after them all. For a stream that is not attached, those are waits for the whole device.
pub type ebbpool_buffer = u64;

/// Addresses are below this.
const ADDRESS_LIMIT: usize = 1 << 57;

/// Allocates `size` bytes for work on `stream`, with one reference.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ebbpool_buffer_create(
    pool: Option<&ebbpool_pool>,
    size: usize,
    stream: ebbpool_stream,
    out: Option<&mut MaybeUninit<ebbpool_buffer>>,
) -> ebbpool_status {
    entry!(ebbpool_buffer_create(pool, size, stream, out) {
        let (pool, out) = (usable(pool)?, non_null(out, "out")?);
        // SAFETY: the caller's contract.
        out.write(unsafe { buffers().create(pool, size, stream, as_closure(None)) }?);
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
        let (pool, out) = (usable(pool)?, non_null(out, "out")?);
        // SAFETY: the caller's contract.
        out.write(unsafe { buffers().create(pool, size, stream, as_closure(blocking)) }?);
        Ok(())
    })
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
        let owner = Box::new(UserData::new(user, done));
        let (pool, out) = (usable(pool)?, non_null(out, "out")?);
        if (pointer.is_null() && size > 0) || (pointer as usize).saturating_add(size) >= ADDRESS_LIMIT {
            return Err(Failure::invalid(format!("there cannot be {size} bytes at {pointer:p}")));
        }
        // SAFETY: the caller's contract.
        let stream = unsafe { pool.streams().get(stream) };
        out.write(buffers().wrap(pool, pointer as u64, size, &stream, owner)?);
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
        let out = non_null(out, "out")?;
        out.write(buffers().insert(buffers().view(buffer, offset, size)?));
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
        buffers().free(buffer, unsafe { as_closure(None) }).map(|went_back| write_optional(returned, went_back))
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
        // SAFETY: the caller's contract.
        buffers().free(buffer, unsafe { as_closure(blocking) }).map(|went_back| write_optional(returned, went_back))
    })
}

/// Says what a live buffer is. With `out` NULL, it only checks that it is live.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ebbpool_buffer_describe(
    buffer: ebbpool_buffer,
    out: *mut ebbpool_buffer_info,
    size: usize,
) -> ebbpool_status {
    entry!(ebbpool_buffer_describe(buffer, out, size) {
        let reference = buffers().get(buffer)?;
        let info = ebbpool_buffer_info { address: reference.address(), size: reference.len() as u64 };
        // SAFETY: the caller's contract.
        unsafe { write_versioned(out, size, info) };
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
        buffers().with(buffer, |reference, pool| {
            // SAFETY: the caller's contract.
            let stream = unsafe { pool.streams().get(stream) };
            let address = if write { reference.address_mut_on(&stream) } else { reference.address_on(&stream) }?;
            write_optional(out, address as *mut c_void);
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
        buffers().with(buffer, |reference, pool| {
            // SAFETY: the caller's contract.
            let address = reference.export(Some(&*unsafe { pool.streams().get(stream) }))?;
            write_optional(out, if any_stream { reference.export(None)? } else { address } as *mut c_void);
            Ok(())
        })
    })
}
