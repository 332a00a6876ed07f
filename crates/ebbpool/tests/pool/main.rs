//! The pool, through its public interface.
//!
//! A case that ends in `::cuda` is skipped where there is no GPU. With `EBBPOOL_TEST_GPU=required` it fails instead.

#[macro_use]
mod rig;

mod adaptors;
mod chunks;
mod compact;
mod compose;
mod conformance;
mod detection;
mod failures;
mod fast_path;
mod footprint;
mod limits;
mod many_streams;
mod misuse;
mod model;
mod moves;
mod peers;
mod pinning;
mod properties;
mod release;
mod release_failures;
mod release_threads;
mod relocate;
mod repeats;
mod scenarios;
mod soft_limit;
mod sources;
mod spill;
mod statistics;
mod streams;
mod suspend;
mod threads;
mod trim;

const KIB: u64 = 1 << 10;
const MIB: u64 = 1 << 20;
const GIB: u64 = 1 << 30;
