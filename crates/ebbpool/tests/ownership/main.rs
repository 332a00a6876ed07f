//! Buffers, scopes, late frees, hooks and fork, through the public interface.
//!
//! A case that ends in `::cuda` is skipped where there is no GPU. With `EBBPOOL_TEST_GPU=required` it fails instead.

#[macro_use]
#[path = "../pool/rig/mod.rs"]
#[allow(dead_code, unused_imports, reason = "the pool's tests use the rest")]
mod rig;

#[path = "../process/fork.rs"]
mod fork;

mod buffers;
mod compaction;
mod fenced_frees;
mod garbage;
mod hooks;
mod model;
mod ordering;
mod pressure;
mod processes;
mod scopes;
mod shared;
#[cfg(feature = "cudarc")]
mod with_cudarc;

use ebbpool::{Error, Result};

const KIB: u64 = 1 << 10;
const MIB: u64 = 1 << 20;
const GIB: u64 = 1 << 30;

/// The bytes of a buffer that fills a pool of [`ROOM`], so that the next must have the same memory.
const ALL: usize = ROOM as usize;
const ROOM: u64 = 4 * MIB;

#[track_caller]
fn assert_invalid<T: std::fmt::Debug>(result: Result<T>, cause: &str) {
    assert!(matches!(&result, Err(Error::InvalidArgument(why)) if why.contains(cause)), "{result:?}");
}

#[track_caller]
fn assert_all(bytes: Result<Vec<u8>>, byte: u8) {
    let bytes = bytes.unwrap();
    assert!(!bytes.is_empty() && bytes == vec![byte; bytes.len()], "not all {byte}: they start with {}", bytes[0]);
}
