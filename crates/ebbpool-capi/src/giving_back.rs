//! Giving a pool's memory back on request.

use std::sync::PoisonError;

use crate::entry::report;
use crate::globals::globals;
use crate::pools::ebbpool_pool;
use crate::reports::{ebbpool_compacted, ebbpool_trimmed};
use crate::status::ebbpool_status;

/// Returns wholly free memory until at most `keep` bytes are held. With `wait`, it waits for the streams that freed
/// that memory, and without, it leaves what queued work may still use. `out` may be NULL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ebbpool_trim(
    pool: Option<&ebbpool_pool>,
    keep: u64,
    wait: bool,
    out: *mut ebbpool_trimmed,
    size: usize,
) -> ebbpool_status {
    entry!(ebbpool_trim(pool, keep, wait, out, size) {
        let pool = &ebbpool_pool::usable(pool)?.pool;
        let trimmed = if wait { pool.trim(keep) } else { pool.try_trim(keep) }?;
        // SAFETY: the caller's promise.
        unsafe { report(out, size, trimmed.into()) };
        Ok(())
    })
}

/// Waits for the device, trims, and splits partly used physical memory so that less is held. No address changes, but
/// live pages are copied and briefly unmapped. `out` may be NULL.
///
/// Without `force`, it copies only buffers that were never exported, and other threads' calls on them wait. With it, it
/// copies any live memory: nothing may start to use the pool's memory until it returns, and none may be registered with
/// NCCL or for RDMA. Either way, work on an address from `ebbpool_buffer_use` must be queued before it begins.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ebbpool_compact(
    pool: Option<&ebbpool_pool>,
    force: bool,
    out: *mut ebbpool_compacted,
    size: usize,
) -> ebbpool_status {
    entry!(ebbpool_compact(pool, force, out, size) {
        let pool = ebbpool_pool::usable(pool)?;
        let alone = pool.uses.write().unwrap_or_else(PoisonError::into_inner);
        let mut buffers = globals().references.of(pool);
        buffers.retain(|buffer| !buffer.is_empty() && !buffer.is_exported());
        let blocks: Vec<_> = buffers.iter().map(|buffer| (buffer.address(), buffer.len() as u64)).collect();
        // SAFETY: the caller's promise with `force`. Without, these buffers are kept live and out of use.
        let compacted = unsafe { if force { pool.pool.compact() } else { pool.pool.compact_only(&blocks) } };
        drop(alone);
        // SAFETY: the caller's promise.
        unsafe { report(out, size, compacted?.into()) };
        Ok(())
    })
}
