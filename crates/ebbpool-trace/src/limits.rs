//! The bounds on input. Reading stops with an error as soon as one is passed, except for those on details.

/// The longest line, with the blank lines before it. The header, too, must come within this many
/// bytes of the start.
pub const LINE_BYTES: usize = 64 << 10;

/// The longest stretch of blank rows and repeated headers, and of NULs at the end of a log.
pub const FILLER_BYTES: usize = 16 << 20;

/// The most columns in a row.
pub const COLUMNS: usize = 1024;

/// The most bytes in a log, after decompression.
pub const LOG_BYTES: u64 = 8 << 30;

/// The most memory that an xz file may ask its decoder for. `xz -9` needs 65 MiB.
pub const XZ_MEMORY_BYTES: u32 = 256 << 20;

/// The most rows in a log, and the most operations. An allocation counts with its free, whether or not that comes.
pub const OPS: usize = 100_000_000;

/// The most streams in a log.
pub const STREAMS: usize = 4096;

/// The most devices in a log.
pub const DEVICES: usize = 1024;

/// The most bytes in a pickle, after decompression.
pub const PICKLE_BYTES: u64 = 2 << 30;

/// The most memory for a pickle's data.
pub const PICKLE_MEMORY_BYTES: usize = 1 << 30;

/// The most memory for a pickle's data, for each byte read so far. The first 4 MiB count as read from the start.
pub const PICKLE_MEMORY_PER_BYTE: u64 = 8;

/// The most lists, tuples and dicts of several items that a pickle may have open, one inside another.
pub const PICKLE_NESTING: usize = 64;

/// The most values on a pickle's stack. Python puts at most 2,000 there for each open list or dict.
pub const PICKLE_STACK: usize = 1 << 20;

/// The most opcodes in a row that make no dict.
pub const PICKLE_OPCODES_PER_DICT: usize = 1 << 20;

/// The longest string or number in a pickle.
pub const PICKLE_TEXT_BYTES: usize = 16 << 20;

/// The most keys in a snapshot, segment, block or event.
pub const PICKLE_KEYS: usize = 256;

/// The most text before the snapshot in a viewer's page.
pub const PAGE_TEXT_BYTES: u64 = 16 << 20;

/// The longest event in a profiler trace, and the most JSON before the first and after the last.
pub const EVENT_BYTES: usize = 16 << 20;

/// The most memory events of GPUs in a profiler trace.
pub const PROFILE_MEMORY_EVENTS: usize = 20_000_000;

/// The most operators and Python calls that the details take from a profiler trace. Later ones are in no site.
pub const OPERATORS: usize = 30_000_000;

/// The most distinct sites in the details. The rest share one, which says so.
pub const SITES: usize = 100_000;

/// The most distinct frames in the details. The rest share one, which says so.
pub const FRAMES: usize = 100_000;

/// The most frames of a site in the details. The innermost are kept.
pub const SITE_FRAMES: usize = 512;

/// The most bytes that the details keep of a name. Three dots stand for the rest.
pub const NAME_BYTES: usize = 1024;

/// The most failures in the details. The statistics count them all.
pub const FAILURES: usize = 100_000;

/// The largest `N` in `random:N:MAXMIB`.
pub const WORKLOAD_ALLOCATIONS: u64 = 10_000_000;

/// The largest `MAXMIB` in a workload's name: one TiB.
pub const WORKLOAD_MIB: u64 = 1 << 20;
