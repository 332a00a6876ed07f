//! Every number that trades time for memory, with its reason. A `DIVISOR` stands for one part in that many.
//!
//! *Demand* is the most that has been live at once since memory was last released.

use std::time::Duration;

const MIB: u64 = 1 << 20;

// Size classes

/// Smaller blocks have fast bins. For larger ones, those would raise a model's held memory by a fifth.
pub const FAST_BIN_BYTES: u64 = MIB / 2;
/// How many freed blocks stay unmerged in an arena's fast bins. This many merge in under a microsecond.
pub const FAST_BIN_BLOCKS: u32 = 64;
/// Shorter free ranges are many and of little use, so only a pool that is short looks at them.
pub const FRAGMENT_BYTES: u64 = MIB / 2;
/// Smaller blocks are kept together, on handles of one page, so that they pin no large handle. A model has little memory
/// in them. At twice this size, the two classes hold 1% more than one would.
pub const SMALL_BYTES: u64 = 2 * MIB;
/// A block under two handles long is *short*. If only some of many survive, each pins about one handle. So the large class
/// has no more of them than this part of the capacity has handles, and further ones join the small class.
pub const PINNABLE_DIVISOR: u64 = 2;
/// Up to this part above demand, the classes stay apart, as memory that changes class keeps changing back.
pub const SEPARATE_CLASSES_DIVISOR: u64 = 16;
/// It may change direction this often at once. After that the classes stay apart up to the no-wait limit, so that work
/// which repeats stays on the fast path.
pub const CLASS_REVERSAL_BURST: u64 = 2;
/// The allocations that earn one more change.
pub const CLASS_REVERSAL_COST: u64 = 1 << 13;
/// The small class grows freely up to this part of held memory. Past that, it takes the place of idle large handles.
pub const SMALL_CLASS_DIVISOR: u64 = 128;
/// A class uses the other's memory before the pool grows only if this part of held memory is idle there.
pub const OTHER_CLASS_DIVISOR: u64 = 8;
/// Large handles go in batches of this part of the small class, as each batch needs a fence.
pub const EXCHANGE_DIVISOR: u64 = 4;

// Growth

/// A driver call costs about the same for any handle, so large ones grow fast, and large copies run at full speed on
/// them. But a live block pins the whole of each that it touches.
pub const MAX_HANDLE_BYTES: u64 = 32 * MIB;
/// Mapping is most of what a short program on huge arrays spends in the pool, so those get handles of up to this length.
pub const HUGE_HANDLE_BYTES: u64 = 128 * MIB;
/// A block must have room for this many of them.
pub const HUGE_HANDLES_IN_BLOCK: u64 = 2;
/// They pin more, so only this part of the capacity may be made of them.
pub const HUGE_HANDLE_DIVISOR: u64 = 6;
/// Each hole between live blocks pins up to two handles. So the slack must have room for this many.
pub const HANDLES_IN_SLACK: f64 = 8.0;
/// A limit may leave only a few percent to spare, so it must have room for many more.
pub const HANDLES_IN_LIMIT: u64 = 4096;
/// A program is seldom fitted so closely to a whole device.
pub const HANDLES_IN_DEVICE: u64 = 1024;
/// A growth is rounded up to at most this part of held memory, and to no more than the request's own length. So a handle
/// is about as long as the block that it was made for, and one that survives pins little.
pub const GROWTH_DIVISOR: u64 = 32;
/// A chunk has room for this many blocks like the request, up to this part of held memory. Chunks never merge, so one
/// that holds a single block is of little use to the next size.
pub const CHUNK_BLOCKS: u64 = 16;
pub const CHUNK_DIVISOR: u64 = 8;
/// What an arena takes beyond the block that it needs, so that the next requests stay on the fast path.
pub const SMALL_REFILL_BYTES: u64 = 2 * MIB;
pub const REFILL_BLOCKS: u64 = 4;
/// Left free on the device by default, for libraries that allocate for themselves.
pub const DEFAULT_HEADROOM: f64 = 0.01;

// How far held memory may exceed demand

/// An excess this small is never worth a wait or a remapping.
pub const BASE_OVERHEAD_BYTES: u64 = 64 * MIB;
/// Past this part of demand, the pool remaps free pages rather than grow.
pub const TARGET_OVERHEAD_DIVISOR: u64 = 50;
/// The free ranges of different streams do not merge. So each after the first adds this, up to this part of demand.
pub const PER_STREAM_BYTES: u64 = 128 * MIB;
pub const PER_STREAM_DIVISOR: u64 = 8;
/// Up to this many tenths of demand, the pool grows rather than wait for a stream.
pub const NO_WAIT_OVERHEAD_TENTHS: u64 = 3;

// Waiting on the host

/// How long one request waits rather than grow the pool. It lets the device finish a few layers of a model, and is hardly
/// noticed where the fence is behind a message.
pub const BRIEF_WAIT: Duration = Duration::from_millis(5);
/// The same once the pool has grown by this further share of demand, as it does under a host that is far ahead of the
/// device. A client never waits so long: that would end the overlap that its own allocator gives it.
pub const LONGEST_WAIT: Duration = Duration::from_millis(100);
pub const LONGEST_WAIT_OVERHEAD: f64 = 0.3;
/// A wait for a global fence drains every stream. Only this many may come at once, so streams that need memory at the
/// same time soon get their own.
pub const GLOBAL_WAIT_BURST: u64 = 16;
/// The allocations that earn one more.
pub const GLOBAL_WAIT_COST: u64 = 512;

// Stealing from other streams

/// Less than this is not worth disturbing another stream for, unless the pool is short.
pub const MIN_STEAL_BYTES: u64 = 8 * MIB;
/// A steal takes as long as this many fast operations, and the victim may steal back. So it costs as many allocations.
pub const STEAL_COST: u64 = 128;
/// A stream that has spent this on steals grows instead, up to the no-wait limit.
pub const STEAL_BUDGET: u64 = 512;
/// Another thread's stream counts as idle after this many censuses for each stream. Fewer would mistake a thread that is
/// only queuing for the state lock.
pub const IDLE_CENSUSES_PER_STREAM: u64 = 2;
/// With more streams than this, choosing among them costs more than it saves. A steal then takes from all at once, and
/// the next requests find that memory in the central free list.
pub const FEW_STREAMS: usize = 16;
/// That is slow, so the pool first grows to this part above demand.
pub const MANY_STREAMS_DIVISOR: u64 = 4;
/// How often an empty arena checks for a chance to rebalance after a steal. Each check leaves the fast path.
pub const REBALANCE_CHECKS: u8 = 16;
/// The allocations for each stream between two rebalances. Streams steal again after one, and in short rounds would
/// never stop.
pub const REBALANCE_INTERVAL: u64 = 32;

// Remapping

/// A shorter block is not worth an alias, unless the pool is short, and nor is any whose handles are shorter than this.
pub const MIN_REMAP_BYTES: u64 = 16 * MIB;
pub const MIN_REMAP_HANDLE_BYTES: u64 = 8 * MIB;
/// A program that repeats itself needs a few aliases for each new peak. One whose sizes never repeat would need them for
/// ever, at a millisecond a GiB, and is better off growing. So there is a budget of aliases, which starts at this.
pub const REMAP_BURST: u64 = 16;
/// What each stream adds to the budget.
pub const REMAP_BURST_PER_STREAM: u64 = 8;
/// The allocations that earn one more alias.
pub const REMAP_COST: u64 = 1 << 14;
/// The budget resets when demand rises by this part.
pub const REMAP_RESET_DIVISOR: u64 = 16;
/// While work is queued the device does not wait for a mapping, so the budget is this many times as large.
pub const BUSY_REMAP_FACTOR: u64 = 4;
/// An arena keeps this many aliases with no block in them, over addresses of up to this many times held memory.
pub const IDLE_ALIASES: usize = 128;
pub const IDLE_ALIAS_SPAN: u64 = 16;
/// With this many of a stream's aliases waiting to be unmapped, its slow path waits for it to catch up.
pub const RETIRED_ALIASES: usize = 256;
/// Relocation leaves segments alone unless more than this part of them is wasted.
pub const DEFRAG_DIVISOR: u64 = 128;

// Events and arenas

/// Past this many fenced batches, a new one joins the last from the same streams, and so waits longer than it needs to.
pub const MAX_BATCHES: usize = 1024;
/// Unused events beyond this many are destroyed.
pub const SPARE_EVENTS: usize = 256;
/// Nobody tells us when a raw stream is destroyed, so only this many keep an arena.
pub const RAW_ARENAS: usize = 128;

// Releasing

/// The most segments in one release, which is the longest that a request may have to wait for one: about 2 ms.
pub const RELEASE_BATCH: usize = 32;
/// How often the background thread samples demand. Each sample briefly holds up every stream.
pub const TICK: Duration = Duration::from_millis(500);
/// How often it polls fences above the soft limit.
pub const POLL: Duration = Duration::from_millis(10);
/// After this many polls, it looks only at each tick.
pub const POLLS: u32 = 100;
/// The pool keeps the peak of demand in a window, which outlasts the pauses of a training loop and doubles on thrashing.
pub const SHORTEST_WINDOW: Duration = Duration::from_secs(10);
pub const LONGEST_WINDOW: Duration = Duration::from_secs(320);
/// Growth counts as thrashing if it takes back this part of a release, this soon. Later, it costs milliseconds in minutes.
pub const THRASHING_DIVISOR: u64 = 4;
pub const THRASHING_TIME: Duration = Duration::from_secs(120);
/// The window halves once a shorter one would have kept all but this part as much, for this many windows running.
pub const WINDOW_TOLERANCE_DIVISOR: u64 = 16;
pub const CALM_WINDOWS: u32 = 4;
/// Peaks wander, and keeping a little too much costs less than keeping a little too little.
pub const DEMAND_MARGIN: f64 = 1.125;
/// A tick releases this part of the excess and at least this much, so that a mistake is cheap to undo.
pub const RELEASE_DIVISOR: u64 = 8;
pub const MIN_RELEASE_BYTES: u64 = 64 * MIB;
/// With less than this part of the device free, others may need it, and the window is this many times shorter.
pub const LOW_MEMORY_DIVISOR: u64 = 20;
pub const LOW_MEMORY_SPEEDUP: u32 = 4;
/// A pool that has allocated nothing for this long is idle, and gives all its free memory to one that is about to fail.
/// A training loop's pauses are mostly shorter, and the other pool may have to wait this long.
pub const IDLE_TIME: Duration = Duration::from_millis(400);

// Host pages

/// Copies to or from the host go in batches of this much, about 5 ms each. One is swapped in while the next are copied.
pub const COPY_BATCH_BYTES: u64 = 256 * MIB;
/// The longest sink. Discarding takes a mapping for each, and all sinks together take under twice this of host memory.
pub const SINK_BYTES: u64 = 32 * MIB;
/// The host memory to leave free beside what is pinned: this much, and this part of that, for page tables and the program.
pub const HOST_HEADROOM_BYTES: u64 = 64 * MIB;
pub const HOST_HEADROOM_DIVISOR: u64 = 32;

// Garbage collectors

/// The share of the capacity at which they are first asked. The rest is room for garbage that a cheap collection misses.
pub const DEFAULT_PRESSURE: f64 = 0.75;
/// While pressure is high, it is checked again after this part of the capacity.
pub const GC_CHECK_DIVISOR: u64 = 64;
/// An early collection is followed by this many times its length with none, which keeps them within 5% of the time.
pub const GC_REST: u32 = 24;
/// One that frees less than this part of the capacity doubles the pause before the next, within these bounds.
pub const GC_LOW_YIELD_DIVISOR: u64 = 32;
pub const GC_SHORTEST_BACK_OFF: Duration = Duration::from_millis(1);
pub const GC_LONGEST_BACK_OFF: Duration = Duration::from_secs(10);
