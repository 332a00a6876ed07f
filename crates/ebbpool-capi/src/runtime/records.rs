//! The structures that calls fill in. They grow only at their ends, and each call is told the size of the caller's.

use ebbpool::internal::ClientStats;
use ebbpool::{Compacted, OutOfMemory, Resumed, Stats, Suspended, Trimmed};

/// In a field of bytes: there is none, or it is not known.
pub const EBBPOOL_NONE: u64 = 0xFFFF_FFFF_FFFF_FFFF;

/// A pool's statistics at one moment.
#[repr(C)]
#[derive(Debug, Clone, Copy, Default)]
pub struct ebbpool_stats {
    /// The sizes asked for, of what has not been freed.
    pub live_bytes: u64,
    /// Exact on one stream, and an upper bound on several.
    pub peak_live_bytes: u64,
    /// The memory taken from the device.
    pub held_bytes: u64,
    /// The most that has been held.
    pub peak_held_bytes: u64,
    /// All that has been given back, on request or not.
    pub released_bytes: u64,
    /// Allocations, other than empty ones.
    pub allocations: u64,
    /// Frees, other than empty ones.
    pub frees: u64,
    /// Allocations that ended in `EBBPOOL_OUT_OF_MEMORY`.
    pub failed_allocations: u64,
    /// Pages mapped at a fresh address so that scattered memory could serve one request.
    pub pages_moved: u64,
    /// Calls to the driver on the program's threads.
    pub driver_calls: u64,
    /// How often the pool has run its collectors.
    pub collections: u64,
    /// Those of `collections` that were early.
    pub early_collections: u64,
    /// The time that `collections` took.
    pub collection_ns: u64,
    /// The time that `early_collections` took.
    pub early_collection_ns: u64,
    /// 1 if the pool takes chunks from an upstream, and 0 if it has pages.
    pub chunked: u64,
    /// What clients have from other allocators. It counts against the limit, and is in no other field.
    pub external_bytes: u64,
    /// The host memory that has the contents of what is suspended. It is not held.
    pub suspended_bytes: u64,
    /// The pages that a suspend has discarded, which have no memory until a resume.
    pub discarded_bytes: u64,
    /// The host memory that requests have, as the device had none. It is not held.
    pub spilled_bytes: u64,
    /// The most that has been spilled.
    pub peak_spilled_bytes: u64,
    /// The host memory that is ready for the next suspend.
    pub spare_host_bytes: u64,
}

impl From<Stats> for ebbpool_stats {
    fn from(stats: Stats) -> Self {
        Self {
            live_bytes: stats.live_bytes,
            peak_live_bytes: stats.peak_live_bytes,
            held_bytes: stats.held_bytes,
            peak_held_bytes: stats.peak_held_bytes,
            released_bytes: stats.released_bytes,
            allocations: stats.allocations,
            frees: stats.frees,
            failed_allocations: stats.failed_allocations,
            pages_moved: stats.pages_moved,
            driver_calls: stats.driver_calls,
            collections: stats.collections,
            early_collections: stats.early_collections,
            collection_ns: stats.collection_time.as_nanos() as u64,
            early_collection_ns: stats.early_collection_time.as_nanos() as u64,
            chunked: stats.chunked.into(),
            external_bytes: stats.external_bytes,
            suspended_bytes: stats.suspended_bytes,
            discarded_bytes: stats.discarded_bytes,
            spilled_bytes: stats.spilled_bytes,
            peak_spilled_bytes: stats.peak_spilled_bytes,
            spare_host_bytes: stats.spare_host_bytes,
        }
    }
}

/// A client's statistics at one moment.
#[repr(C)]
#[derive(Debug, Clone, Copy, Default)]
pub struct ebbpool_client_stats {
    /// The rounded sizes of what it has not freed, all the memory of its graphs, and its external memory.
    pub live_bytes: u64,
    /// What the pool holds, less what is live or cached for others, and its external memory.
    pub held_bytes: u64,
    /// The most that has been.
    pub peak_held_bytes: u64,
    /// Its own limit, or `EBBPOOL_NONE`.
    pub limit_bytes: u64,
    /// How often one of its requests found no room, and so waited for the device or ran the hooks.
    pub retries: u64,
}

impl From<ClientStats> for ebbpool_client_stats {
    fn from(ClientStats { live_bytes, held_bytes, peak_held_bytes, limit_bytes, retries }: ClientStats) -> Self {
        Self { live_bytes, held_bytes, peak_held_bytes, limit_bytes: limit_bytes.unwrap_or(EBBPOOL_NONE), retries }
    }
}

/// What a trim did, and what it had to leave.
#[repr(C)]
#[derive(Debug, Clone, Copy, Default)]
pub struct ebbpool_trimmed {
    /// What went back.
    pub released_bytes: u64,
    /// What is still held.
    pub held_bytes: u64,
    /// Held bytes that are free, but share physical memory with live ones.
    pub pinned_bytes: u64,
    /// Held bytes that are wholly free, but that queued work may still use.
    pub pending_bytes: u64,
}

impl From<Trimmed> for ebbpool_trimmed {
    fn from(Trimmed { released_bytes, held_bytes, pinned_bytes, pending_bytes, .. }: Trimmed) -> Self {
        Self { released_bytes, held_bytes, pinned_bytes, pending_bytes }
    }
}

/// What a compaction did.
#[repr(C)]
#[derive(Debug, Clone, Copy, Default)]
pub struct ebbpool_compacted {
    /// What went back.
    pub released_bytes: u64,
    /// What is still held.
    pub held_bytes: u64,
    /// The bytes of the pages that were copied.
    pub copied_bytes: u64,
    /// Free pages that are still held, as the live ones beside them could not be copied.
    pub skipped_bytes: u64,
}

impl From<Compacted> for ebbpool_compacted {
    fn from(Compacted { released_bytes, held_bytes, copied_bytes, skipped_bytes, .. }: Compacted) -> Self {
        Self { released_bytes, held_bytes, copied_bytes, skipped_bytes }
    }
}

/// What a suspend did, and what it had to leave.
#[repr(C)]
#[derive(Debug, Clone, Copy, Default)]
pub struct ebbpool_suspended {
    /// The bytes of the pages that were copied to the host.
    pub copied_bytes: u64,
    /// The allocations that will come back as zeros.
    pub discarded_bytes: u64,
    /// What is still held on the device.
    pub held_bytes: u64,
    /// Live bytes that stay, as their physical memory is shared with another process, or registered.
    pub shared_bytes: u64,
    /// Live bytes that stay, as they share a page with others, or had no room to be parted from them.
    pub skipped_bytes: u64,
    /// What libraries have from other allocators, such as NCCL's. It stays too.
    pub external_bytes: u64,
}

impl From<Suspended> for ebbpool_suspended {
    fn from(report: Suspended) -> Self {
        let Suspended {
            copied_bytes, discarded_bytes, held_bytes, shared_bytes, skipped_bytes, external_bytes, ..
        } = report;
        Self { copied_bytes, discarded_bytes, held_bytes, shared_bytes, skipped_bytes, external_bytes }
    }
}

/// What a resume did.
#[repr(C)]
#[derive(Debug, Clone, Copy, Default)]
pub struct ebbpool_resumed {
    /// The bytes of the pages that came to the device.
    pub restored_bytes: u64,
    /// The discarded allocations that were filled with zeros.
    pub zeroed_bytes: u64,
    /// What is held now.
    pub held_bytes: u64,
    /// What is still spilled.
    pub spilled_bytes: u64,
}

impl From<Resumed> for ebbpool_resumed {
    fn from(report: Resumed) -> Self {
        let Resumed { restored_bytes, zeroed_bytes, held_bytes, spilled_bytes, .. } = report;
        Self { restored_bytes, zeroed_bytes, held_bytes, spilled_bytes }
    }
}

/// The state of the pool and the device when a request could not be met.
#[repr(C)]
#[derive(Debug, Clone, Copy, Default)]
pub struct ebbpool_out_of_memory {
    /// The size asked for.
    pub requested_bytes: u64,
    /// What has not been freed.
    pub live_bytes: u64,
    /// What the pool holds.
    pub held_bytes: u64,
    /// The pool's limit, or `EBBPOOL_NONE`.
    pub limit_bytes: u64,
    /// Held bytes that are free, but share physical memory with live ones.
    pub pinned_bytes: u64,
    /// What the driver has left, or `EBBPOOL_NONE`.
    pub device_free_bytes: u64,
}

impl From<&OutOfMemory> for ebbpool_out_of_memory {
    fn from(oom: &OutOfMemory) -> Self {
        Self {
            requested_bytes: oom.requested_bytes,
            live_bytes: oom.live_bytes,
            held_bytes: oom.held_bytes,
            limit_bytes: oom.limit_bytes.unwrap_or(EBBPOOL_NONE),
            pinned_bytes: oom.pinned_bytes,
            device_free_bytes: oom.device_free_bytes.unwrap_or(EBBPOOL_NONE),
        }
    }
}

/// What a pool is.
#[repr(C)]
#[derive(Debug, Clone, Copy, Default)]
pub struct ebbpool_pool_info {
    /// 1 if its memory is a GPU's, and 0 on the host backend.
    pub on_gpu: u64,
    /// The number of the GPU.
    pub device: u64,
    /// 1 if tracking is on.
    pub tracking: u64,
    /// The limit, or `EBBPOOL_NONE`.
    pub limit_bytes: u64,
    /// The size of the device.
    pub device_total_bytes: u64,
}

/// What a buffer is.
#[repr(C)]
#[derive(Debug, Clone, Copy, Default)]
pub struct ebbpool_buffer_info {
    /// Where it starts. Get it from `ebbpool_buffer_use` or `ebbpool_buffer_export` before you use the memory.
    pub address: u64,
    /// Its bytes.
    pub size: u64,
}
