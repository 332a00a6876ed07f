//! CUDA graphs: announcing captures, and the memory that graphs share.

use std::ffi::c_void;
use std::mem::MaybeUninit;

use ebbpool::Resource;

use crate::abi::entry::{entry, non_null, usable};
use crate::runtime::pool::ebbpool_pool;
use crate::runtime::status::ebbpool_status;
use crate::runtime::streams::ebbpool_stream;

/// Names memory of one pool that several CUDA graphs share: what one frees during its capture, the next may use on the
/// same stream. So they must be launched one at a time. A graph that shares nothing needs none: `ebbpool_allocate` on a
/// capturing stream makes one for it.
pub type ebbpool_graph_pool = u64;

/// Announces that a stream of the pool's device is about to capture a graph. Call it before the capture begins, and
/// `ebbpool_end_announcement` after it has ended. Announcements are counted.
///
/// Meanwhile attached streams may capture too, and no pool does anything on any thread that could end the capture. So
/// calls are slower, no hook runs, and what a stream frees serves only that stream until the end. A stream that is not
/// attached may capture with no announcement, if it is non-blocking and nothing meanwhile waits for the whole device.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ebbpool_announce_capture(pool: Option<&ebbpool_pool>) -> ebbpool_status {
    entry!(ebbpool_announce_capture(pool) {
        let pool = usable(pool)?;
        pool.graphs().announce(pool.core().device())
    })
}

/// Ends one announcement that was made with this pool.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ebbpool_end_announcement(pool: Option<&ebbpool_pool>) -> ebbpool_status {
    entry!(ebbpool_end_announcement(pool) {
        usable(pool)?.graphs().end_announcement()
    })
}

/// Makes a graph pool, with no memory yet.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ebbpool_graph_pool_create(
    pool: Option<&ebbpool_pool>,
    out: Option<&mut MaybeUninit<ebbpool_graph_pool>>,
) -> ebbpool_status {
    entry!(ebbpool_graph_pool_create(pool, out) {
        let (pool, out) = (usable(pool)?, non_null(out, "out")?);
        out.write(pool.graphs().insert(pool.core().graph_pool()?));
        Ok(())
    })
}

/// Gives up the name. The memory stays at its addresses until its pointers are freed and its graphs destroyed too.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ebbpool_graph_pool_release(
    pool: Option<&ebbpool_pool>,
    graph_pool: ebbpool_graph_pool,
) -> ebbpool_status {
    entry!(ebbpool_graph_pool_release(pool, graph_pool) {
        let pool = non_null(pool, "pool")?;
        if pool.is_inherited() { Ok(()) } else { pool.graphs().remove(graph_pool) }
    })
}

/// As `ebbpool_allocate`, in a graph pool. `stream` must be capturing, or else be attached. Free it as any pointer.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ebbpool_graph_allocate(
    pool: Option<&ebbpool_pool>,
    graph_pool: ebbpool_graph_pool,
    size: usize,
    stream: ebbpool_stream,
    out: Option<&mut MaybeUninit<*mut c_void>>,
) -> ebbpool_status {
    entry!(ebbpool_graph_allocate(pool, graph_pool, size, stream, out) {
        let (pool, out) = (usable(pool)?, non_null(out, "out")?);
        // SAFETY: the caller's contract.
        let stream = unsafe { pool.streams().get(stream) };
        let outcome = pool.graphs().get(graph_pool)?.allocate(size as u64, &stream);
        out.write(pool.finish_allocation(size, &stream, outcome, None)?);
        Ok(())
    })
}

/// Makes `size` bytes at `pointer` live again, to go back to an earlier state. They must be free memory of this graph pool.
/// Ordering their new use after their last is up to you.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ebbpool_graph_allocate_at(
    pool: Option<&ebbpool_pool>,
    graph_pool: ebbpool_graph_pool,
    pointer: *mut c_void,
    size: usize,
    stream: ebbpool_stream,
) -> ebbpool_status {
    entry!(ebbpool_graph_allocate_at(pool, graph_pool, pointer, size, stream) {
        let pool = usable(pool)?;
        // SAFETY: the caller's contract.
        let stream = unsafe { pool.streams().get(stream) };
        let block = pool.graphs().get(graph_pool)?.allocate_at(pointer as u64, size as u64, &stream);
        pool.finish_allocation(size, &stream, block, None).map(drop)
    })
}
