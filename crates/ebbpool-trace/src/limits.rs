//! The bounds on input. Reading stops with an error as soon as one is passed.

/// The longest line, with the blank lines before it. The header, too, must come within this many
/// bytes of the start.
pub const LINE_BYTES: usize = 64 << 10;

/// The most columns in a row.
pub const COLUMNS: usize = 1024;

/// The most bytes in a log, after decompression.
pub const LOG_BYTES: u64 = 8 << 30;

/// The most memory that an xz file may ask its decoder for. `xz -9` needs 65 MiB.
pub const XZ_MEMORY_BYTES: u32 = 256 << 20;

/// The most allocations and frees in a log.
pub const OPS: usize = 100_000_000;

/// The most streams in a log.
pub const STREAMS: usize = 4096;

/// The largest `N` in `random:N:MAXMIB`.
pub const WORKLOAD_ALLOCATIONS: u64 = 10_000_000;

/// The largest `MAXMIB` in a workload's name: one TiB.
pub const WORKLOAD_MIB: u64 = 1 << 20;
