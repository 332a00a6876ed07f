//! What a pool tells its user.

use std::time::Duration;

/// A pool's statistics at one moment.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Stats {
    /// The sizes asked for, of the blocks not yet freed.
    pub live_bytes: u64,
    /// The most that has been live. Exact on one stream. Streams share no counter, so on several it is an
    /// upper bound: at least the true peak, and at most what the pool has had pages for.
    pub peak_live_bytes: u64,
    /// The memory taken from the device, or from upstream.
    pub held_bytes: u64,
    /// The most that has been held.
    pub peak_held_bytes: u64,
    /// All the memory that has been given back, on request or not.
    pub released_bytes: u64,
    /// What libraries on the pool have from other allocators. It counts against the limit, and is in no other figure here.
    pub external_bytes: u64,
    /// The host memory that has the contents of what is [suspended](crate::Pool::suspend). It is not held.
    pub suspended_bytes: u64,
    /// The pages that a suspend has discarded, and that have no memory of their own until a resume.
    pub discarded_bytes: u64,
    /// The host memory that requests have, as the device had [none for them](crate::PoolBuilder::spill). It is not held.
    pub spilled_bytes: u64,
    /// The most that has been spilled.
    pub peak_spilled_bytes: u64,
    /// The host memory that is ready for the next suspend.
    pub spare_host_bytes: u64,
    /// Whether the pool takes chunks from an upstream, and so has no pages to move. It chooses that by itself on a
    /// device without virtual memory management.
    pub chunked: bool,
    /// Blocks allocated, other than empty ones.
    pub allocations: u64,
    /// Blocks freed, other than empty ones.
    pub frees: u64,
    /// Allocations that ended in an out-of-memory error.
    pub failed_allocations: u64,
    /// Pages mapped at a fresh address so that scattered memory could serve one request.
    pub pages_moved: u64,
    /// How often the pool has run its [collectors](crate::Pool::on_collect).
    pub collections: u64,
    /// Those of `collections` that were early: no request was about to fail.
    pub early_collections: u64,
    /// The time that `collections` took.
    pub collection_time: Duration,
    /// The time that `early_collections` took.
    pub early_collection_time: Duration,
    /// Calls that the pool has made to the driver on the program's threads, of every kind. A call to an
    /// upstream counts as one.
    pub driver_calls: u64,
    /// Those of `driver_calls` that were about streams and events, not memory.
    pub fence_calls: u64,
    /// Calls to the driver by the release thread.
    pub background_calls: u64,
    /// The host memory that the pool uses to keep track: its vectors exactly, and its trees by estimate.
    pub bookkeeping_bytes: u64,
}

/// A client's statistics at one moment.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct ClientStats {
    /// The rounded sizes of its live blocks, all the memory of its graphs, and its external memory.
    pub live_bytes: u64,
    /// What the pool holds, less what is live or cached for others, and its external memory.
    pub held_bytes: u64,
    /// The most that `held_bytes` has been.
    pub peak_held_bytes: u64,
    /// Its own limit, if it has one.
    pub limit_bytes: Option<u64>,
    /// How often one of its requests found no room, and so waited for the device or ran the hooks.
    pub retries: u64,
}

/// A stretch of memory that is held for a client.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct ClientRange {
    /// Where it starts.
    pub address: u64,
    /// Its length.
    pub size: u64,
    /// What it is.
    pub state: RangeState,
}

/// What a [`ClientRange`] is.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum RangeState {
    /// Whole segments that are free, which a trim would release.
    Idle,
    /// Free, in a segment that is not wholly so.
    Pinned,
    /// Freed, and waiting for another stream that used it.
    Pending,
    /// In the graph pool of this id, live or not.
    Graph(u32),
}

/// What [`Pool::compact`](crate::Pool::compact) did.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Compacted {
    /// What left the pool, or the stack under it.
    pub released_bytes: u64,
    /// What is still held.
    pub held_bytes: u64,
    /// The bytes of the pages that were copied.
    pub copied_bytes: u64,
    /// Free pages that are still held, as the rest of their handles could not be copied, or had no room to.
    pub skipped_bytes: u64,
}

/// What [`Pool::suspend`](crate::Pool::suspend) did, and what it had to leave.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Suspended {
    /// The bytes of the pages that were copied to the host.
    pub copied_bytes: u64,
    /// The blocks that will come back as zeros.
    pub discarded_bytes: u64,
    /// What is still held on the device.
    pub held_bytes: u64,
    /// Live bytes that stay, as their handles are exported or [registered](crate::Pool::mark_registered).
    pub shared_bytes: u64,
    /// Live bytes that stay, as they share a page with what was not selected, or a handle that could not be split.
    pub skipped_bytes: u64,
    /// What libraries on the pool have from other allocators, such as PyTorch from NCCL's. It stays too.
    pub external_bytes: u64,
}

/// What [`Pool::resume`](crate::Pool::resume) did.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Resumed {
    /// The bytes of the pages that came to the device.
    pub restored_bytes: u64,
    /// The discarded blocks that were filled with zeros.
    pub zeroed_bytes: u64,
    /// What is held now.
    pub held_bytes: u64,
    /// What is still spilled.
    pub spilled_bytes: u64,
}

/// What one pass of [`Pool::relocate`](crate::Pool::relocate) did.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Relocated {
    /// How many blocks have a new address.
    pub moved_blocks: u64,
    /// Their sizes. At 0, another pass like this one would do nothing.
    pub copied_bytes: u64,
    /// The blocks that were worth moving, but past the budget, or with no room to go to.
    pub skipped_bytes: u64,
    /// By how much less is held than before.
    pub released_bytes: u64,
    /// What is still held.
    pub held_bytes: u64,
}

/// A pool's memory at one moment, from [`Pool::layout`](crate::Pool::layout).
#[derive(Debug, Clone, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Layout {
    /// The addresses of each handle or chunk, ascending. One goes back only whole.
    pub units: Vec<std::ops::Range<u64>>,
    /// Ascending. They cover the units exactly.
    pub spans: Vec<Span>,
}

/// A stretch of held memory that is all in one state.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub struct Span {
    /// Where it starts.
    pub address: u64,
    /// Its length, a multiple of 256.
    pub size: u64,
    /// What it is.
    pub state: SpanState,
    /// The raw value of the stream whose arena it is in, if the pool knows that.
    pub stream: Option<usize>,
}

/// What a [`Span`] is.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum SpanState {
    /// The block at this address. One whose pages were moved has several spans, and an address outside them all.
    Live(u64),
    /// Ready for its stream, or for any if it has none.
    Free,
    /// Freed, behind a fence that the pool has not yet seen pass.
    Pending,
}
