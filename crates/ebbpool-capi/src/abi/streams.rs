//! Creating, attaching and releasing streams.

use std::mem::MaybeUninit;

use ebbpool::{Fencing, Stream};

use crate::abi::entry::{entry, non_null, usable};
use crate::runtime::pool::ebbpool_pool;
use crate::runtime::status::{Failure, Result, ebbpool_status};
use crate::runtime::streams::ebbpool_stream;

/// In `flags`: record a fence at every free. That is slower, and is for a stream whose work waits for other streams in
/// ways that the driver cannot see, as NCCL's does.
pub const EBBPOOL_FENCE_EVERY_FREE: u32 = 1;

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
        let (streams, out) = (usable(pool)?.streams(), non_null(out, "out")?);
        out.write(streams.create(fencing(flags)?)? as ebbpool_stream);
        Ok(())
    })
}

/// Makes a stream of yours fast, for all pools on this one's device. They record events on it at any time and from any
/// thread, so until `ebbpool_stream_release` it must not be destroyed, and may capture a graph only after
/// `ebbpool_announce_capture`.
///
/// Attaching it again adds a reference, and keeps the first flags.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ebbpool_stream_attach(
    pool: Option<&ebbpool_pool>,
    stream: ebbpool_stream,
    flags: u32,
) -> ebbpool_status {
    entry!(ebbpool_stream_attach(pool, stream, flags) {
        let (streams, value, fencing) = (usable(pool)?.streams(), stream as usize, fencing(flags)?);
        // SAFETY: the caller's contract.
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
        let pool = non_null(pool, "pool")?;
        if pool.is_inherited() || stream as usize <= 1 { Ok(()) } else { pool.streams().release(stream as usize) }
    })
}

/// Blocks until all the work queued on `stream` so far has run.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ebbpool_stream_synchronize(
    pool: Option<&ebbpool_pool>,
    stream: ebbpool_stream,
) -> ebbpool_status {
    entry!(ebbpool_stream_synchronize(pool, stream) {
        // SAFETY: the caller's contract.
        Ok(unsafe { usable(pool)?.streams().get(stream) }.synchronize()?)
    })
}
