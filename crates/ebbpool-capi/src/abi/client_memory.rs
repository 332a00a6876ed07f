//! What a client has beside its live blocks: memory from other allocators, and the free memory that is held for it.

use std::ffi::c_void;

use ebbpool::internal::{ClientRange, RangeState};

use crate::abi::clients::ebbpool_client;
use crate::abi::entry::{entry, non_null, usable};
use crate::abi::graphs::ebbpool_graph_pool;
use crate::runtime::pool::ebbpool_pool;
use crate::runtime::status::ebbpool_status;

/// A range's `state`: whole handles or chunks that are free, which a trim would release.
pub const EBBPOOL_RANGE_IDLE: u64 = 0;
/// Free, but sharing physical memory with something else.
pub const EBBPOOL_RANGE_PINNED: u64 = 1;
/// Freed, and waiting for another stream that used it.
pub const EBBPOOL_RANGE_PENDING: u64 = 2;
/// In a graph pool, live or not.
pub const EBBPOOL_RANGE_GRAPH: u64 = 3;

/// A stretch of memory that is held for a client.
#[repr(C)]
pub struct ebbpool_range {
    /// Where it starts.
    pub address: u64,
    /// Its length.
    pub size: u64,
    /// One of `EBBPOOL_RANGE_*`.
    pub state: u64,
    /// Its graph pool, if it has one whose name has not been given up, and else 0.
    pub graph_pool: ebbpool_graph_pool,
}

/// Is shown one range, with no lock held. It must not throw or longjmp out.
pub type ebbpool_range_visitor = Option<unsafe extern "C" fn(range: *const ebbpool_range, user: *mut c_void)>;

/// Counts `bytes` that the client is about to take from another allocator against its own limit and the pool's. It trims
/// the pool if that makes room, and gives `EBBPOOL_OUT_OF_MEMORY` if there is none.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ebbpool_client_add_external(
    pool: Option<&ebbpool_pool>,
    client: ebbpool_client,
    bytes: u64,
) -> ebbpool_status {
    entry!(ebbpool_client_add_external(pool, client, bytes) {
        Ok(usable(pool)?.clients().get(client)?.core().add_external(bytes)?)
    })
}

/// Takes back `bytes` of what `ebbpool_client_add_external` has counted.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ebbpool_client_remove_external(
    pool: Option<&ebbpool_pool>,
    client: ebbpool_client,
    bytes: u64,
) -> ebbpool_status {
    entry!(ebbpool_client_remove_external(pool, client, bytes) {
        Ok(usable(pool)?.clients().get(client)?.core().remove_external(bytes)?)
    })
}

/// Shows `visitor` what is held for the client, other than its live blocks outside graph pools, in no order. With
/// `only_pending` it is much quicker.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ebbpool_client_visit_ranges(
    pool: Option<&ebbpool_pool>,
    client: ebbpool_client,
    only_pending: bool,
    visitor: ebbpool_range_visitor,
    user: *mut c_void,
) -> ebbpool_status {
    entry!(ebbpool_client_visit_ranges(pool, client, only_pending, visitor, user) {
        let (pool, visitor) = (usable(pool)?, non_null(visitor, "visitor")?);
        let client = pool.clients().get(client)?.core();
        for ClientRange { address, size, state } in if only_pending { client.pending_ranges() } else { client.ranges() } {
            let (state, graph_pool) = match state {
                RangeState::Idle => (EBBPOOL_RANGE_IDLE, 0),
                RangeState::Pinned => (EBBPOOL_RANGE_PINNED, 0),
                RangeState::Pending => (EBBPOOL_RANGE_PENDING, 0),
                RangeState::Graph(id) => (EBBPOOL_RANGE_GRAPH, pool.graphs().number_of(id)),
            };
            // SAFETY: the caller's contract.
            unsafe { visitor(&ebbpool_range { address, size, state, graph_pool }, user) };
        }
        Ok(())
    })
}
