//! Filling and copying counted buffers.

use std::ffi::c_void;
use std::slice;

use ebbpool::Stream;

use crate::abi::buffers::ebbpool_buffer;
use crate::abi::entry::{entry, null};
use crate::runtime::buffers::{Reference, buffers, is_wrapped, pool_of};
use crate::runtime::status::{Failure, Result, ebbpool_status};
use crate::runtime::streams::ebbpool_stream;

/// Runs `work` on `size` bytes of `buffer` from `offset` on.
///
/// # Safety
/// `stream` is alive.
unsafe fn on_part(
    (buffer, offset, size): (ebbpool_buffer, usize, usize),
    stream: ebbpool_stream,
    work: impl FnOnce(&Reference, &Stream) -> Result<()>,
) -> Result<()> {
    buffers().with(buffer, |reference, pool| {
        // SAFETY: the caller's contract.
        let stream = unsafe { pool.streams().get(stream) };
        let done = work(&reference.view(offset..offset.saturating_add(size))?, &stream);
        // The owner of wrapped memory may reuse it once the buffer is gone. So wait, even after a failure.
        done.and(if is_wrapped(reference) { stream.synchronize().map_err(Failure::from) } else { Ok(()) })
    })
}

/// `pointer`, or one that a slice of no bytes may have.
fn host(pointer: *const c_void, size: usize, name: &str) -> Result<*mut u8> {
    match (pointer.is_null(), size) {
        (_, 0) => Ok(std::ptr::dangling_mut()),
        (true, _) => Err(null(name)),
        _ => Ok(pointer.cast_mut().cast()),
    }
}

/// Copies `size` bytes from the host into `buffer` at `offset`, and is done with them on return. May wait for `stream`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ebbpool_buffer_write(
    buffer: ebbpool_buffer,
    offset: usize,
    from: *const c_void,
    size: usize,
    stream: ebbpool_stream,
) -> ebbpool_status {
    entry!(ebbpool_buffer_write(buffer, offset, from, size, stream) {
        // SAFETY: the caller's contract. The part is live, and the stream is behind its other users.
        unsafe {
            on_part((buffer, offset, size), stream, |part, stream| {
                let from = slice::from_raw_parts(host(from, size, "from")?, size);
                Ok(stream.write(part.address_mut_on(stream)?, from)?)
            })
        }
    })
}

/// Copies `size` bytes of `buffer` from `offset` on to the host. Waits for `stream`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ebbpool_buffer_read(
    buffer: ebbpool_buffer,
    offset: usize,
    to: *mut c_void,
    size: usize,
    stream: ebbpool_stream,
) -> ebbpool_status {
    entry!(ebbpool_buffer_read(buffer, offset, to, size, stream) {
        // SAFETY: the caller's contract.
        unsafe {
            on_part((buffer, offset, size), stream, |part, stream| {
                Ok(part.copy_to_host(slice::from_raw_parts_mut(host(to, size, "to")?, size), stream)?)
            })
        }
    })
}

/// Queues the setting of `size` bytes of `buffer`, from `offset` on, to the `pattern_size` bytes of `pattern`,
/// repeated.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ebbpool_buffer_fill(
    buffer: ebbpool_buffer,
    offset: usize,
    size: usize,
    pattern: *const c_void,
    pattern_size: usize,
    stream: ebbpool_stream,
) -> ebbpool_status {
    entry!(ebbpool_buffer_fill(buffer, offset, size, pattern, pattern_size, stream) {
        // SAFETY: as in `ebbpool_buffer_write`.
        unsafe {
            on_part((buffer, offset, size), stream, |part, stream| {
                let pattern = slice::from_raw_parts(host(pattern, pattern_size, "pattern")?, pattern_size);
                Ok(stream.fill_with(part.address_mut_on(stream)?, size as u64, pattern)?)
            })
        }
    })
}

/// Queues a copy of `size` bytes between buffers on one device. The two parts must not overlap.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ebbpool_buffer_copy(
    to: ebbpool_buffer,
    to_offset: usize,
    from: ebbpool_buffer,
    from_offset: usize,
    size: usize,
    stream: ebbpool_stream,
) -> ebbpool_status {
    entry!(ebbpool_buffer_copy(to, to_offset, from, from_offset, size, stream) {
        let (to, from) = (buffers().view(to, to_offset, size)?, buffers().view(from, from_offset, size)?);
        // Each lock is taken once, and in address order, or a waiting compaction could deadlock with this.
        let mut pools = vec![pool_of(&to), pool_of(&from)];
        pools.sort_by_key(|&pool| std::ptr::from_ref(pool));
        pools.dedup_by_key(|pool| std::ptr::from_ref(*pool));
        let _shared: Vec<_> = pools.iter().map(|pool| pool.buffer_lock().read()).collect();
        // SAFETY: the caller's contract. Both parts are live, and the stream is behind their other users.
        unsafe {
            let stream = pool_of(&to).streams().get(stream);
            let source = from.address_on(&stream)?;
            stream.copy(to.address_mut_on(&stream)?, source, size as u64)?;
            Ok(if is_wrapped(&to) || is_wrapped(&from) { stream.synchronize() } else { Ok(()) }?)
        }
    })
}
