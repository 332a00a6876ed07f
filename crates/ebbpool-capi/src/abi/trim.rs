//! Giving a pool's memory back on request.

use crate::abi::entry::{entry, usable, write_versioned};
use crate::runtime::buffers::buffers;
use crate::runtime::pool::ebbpool_pool;
use crate::runtime::records::{ebbpool_compacted, ebbpool_trimmed};
use crate::runtime::status::ebbpool_status;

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
        let pool = usable(pool)?.core();
        let trimmed = if wait { pool.trim(keep) } else { pool.try_trim(keep) }?;
        // SAFETY: the caller's contract.
        unsafe { write_versioned(out, size, trimmed.into()) };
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
        let pool = usable(pool)?;
        // SAFETY: the caller's contract.
        unsafe { write_versioned(out, size, buffers().compact(pool, force)?.into()) };
        Ok(())
    })
}
