//! CUDA graphs: announcing captures, and the memory that graphs share.

use std::ffi::c_void;
use std::mem::MaybeUninit;

use ebbpool::{Announcement, GraphPool, Resource};
use rustc_hash::FxHashMap;

use crate::captures::Notice;
use crate::entry::given;
use crate::globals::locked;
use crate::memory::hand_out;
use crate::pools::ebbpool_pool;
use crate::status::{Failure, Result, ebbpool_status};
use crate::streams::ebbpool_stream;

/// Names memory of one pool that several CUDA graphs share: what one frees during its capture, the next may use on the
/// same stream. So they must be launched one at a time. A graph that shares nothing needs none: `ebbpool_allocate` on a
/// capturing stream makes one for it.
pub type ebbpool_graph_pool = u64;

#[derive(Default)]
pub(crate) struct Graphs {
    announcements: Vec<(Announcement, Notice)>,
    pools: FxHashMap<ebbpool_graph_pool, GraphPool>,
    made: u64,
}

pub(crate) fn graph_pool_of(pool: &ebbpool_pool, name: ebbpool_graph_pool) -> Result<GraphPool> {
    let found = locked(&pool.graphs).pools.get(&name).cloned();
    found.ok_or_else(|| Failure::invalid(format!("this pool has no graph pool {name}, or has released it")))
}

/// Announces that a stream of the pool's device is about to capture a graph. Call it before the capture begins, and
/// `ebbpool_end_announcement` after it has ended. Announcements are counted.
///
/// Meanwhile attached streams may capture too, and no pool does anything on any thread that could end the capture. So
/// calls are slower, no hook runs, and what a stream frees serves only that stream until the end. A stream that is not
/// attached may capture with no announcement, if it is non-blocking and nothing meanwhile waits for the whole device.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ebbpool_announce_capture(pool: Option<&ebbpool_pool>) -> ebbpool_status {
    entry!(ebbpool_announce_capture(pool) {
        let pool = ebbpool_pool::usable(pool)?;
        let (notice, announcement) = (Notice::give(), pool.pool.device().announce_capture()?);
        locked(&pool.graphs).announcements.push((announcement, notice));
        Ok(())
    })
}

/// Ends one announcement that was made with this pool.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ebbpool_end_announcement(pool: Option<&ebbpool_pool>) -> ebbpool_status {
    entry!(ebbpool_end_announcement(pool) {
        let announcement = locked(&ebbpool_pool::usable(pool)?.graphs).announcements.pop();
        announcement.map(drop).ok_or_else(|| Failure::invalid("no capture has been announced with this pool".into()))
    })
}

/// Makes a graph pool, with no memory yet.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ebbpool_graph_pool_create(
    pool: Option<&ebbpool_pool>,
    out: Option<&mut MaybeUninit<ebbpool_graph_pool>>,
) -> ebbpool_status {
    entry!(ebbpool_graph_pool_create(pool, out) {
        let (pool, out) = (ebbpool_pool::usable(pool)?, given(out, "out")?);
        let (new, graphs) = (pool.pool.graph_pool()?, &mut *locked(&pool.graphs));
        graphs.made += 1;
        graphs.pools.insert(*out.write(graphs.made), new);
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
        let pool = given(pool, "pool")?;
        if !pool.is_inherited() {
            graph_pool_of(pool, graph_pool)?;
            locked(&pool.graphs).pools.remove(&graph_pool);
        }
        Ok(())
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
        let (pool, out) = (ebbpool_pool::usable(pool)?, given(out, "out")?);
        // SAFETY: the caller's promise.
        let stream = unsafe { pool.streams.get(stream) };
        out.write(hand_out(pool, size, &stream, graph_pool_of(pool, graph_pool)?.allocate(size as u64, &stream))?);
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
        let pool = ebbpool_pool::usable(pool)?;
        // SAFETY: the caller's promise.
        let stream = unsafe { pool.streams.get(stream) };
        let block = graph_pool_of(pool, graph_pool)?.allocate_at(pointer as u64, size as u64, &stream);
        hand_out(pool, size, &stream, block).map(drop)
    })
}
