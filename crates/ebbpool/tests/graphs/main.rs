//! Allocating and freeing in and beside graph captures, through the public interface.
//!
//! A case that ends in `::cuda` is skipped where there is no GPU. With `EBBPOOL_TEST_GPU=required` it fails instead.

#[macro_use]
#[path = "../pool/rig/mod.rs"]
#[allow(dead_code, unused_imports, reason = "the pool's tests use the rest")]
mod rig;

mod beside;
mod failures;
mod inside;
mod lifetime;
mod model;
mod sharing;
mod simulator;

use std::time::Duration;

use ebbpool::{Error, Pool, Result, Stream};
use rig::{Kind, Rig};

const KIB: u64 = 1 << 10;
const MIB: u64 = 1 << 20;
const GIB: u64 = 1 << 30;

/// A kind of stream, and whether its captures are announced.
type Way = (Kind, bool);

const ANNOUNCED: Way = (Kind::Owned, true);
const UNANNOUNCED: Way = (Kind::Raw, false);
const WAYS: [Way; 5] = [ANNOUNCED, (Kind::EveryFree, true), (Kind::Attached, true), (Kind::Raw, true), UNANNOUNCED];

/// Overwrites all the memory that the pool will give out, and releases all that it can.
fn churn(rig: &Rig, pool: &Pool, stream: &Stream) {
    let blocks = [KIB, 300 * KIB, MIB, 2 * MIB, 4 * MIB, 9 * MIB].map(|size| rig.filled(pool, size, stream));
    rig.free_all(pool, blocks, stream);
    pool.trim(0).unwrap();
    pool.check();
}

/// What is held after the device's work and a trim.
fn held(rig: &Rig, pool: &Pool) -> u64 {
    rig.run_all();
    pool.trim(0).unwrap().held_bytes
}

/// A real driver lets go of a graph's memory on a thread of its own, some time after the graph is gone.
#[track_caller]
fn assert_all_returns(rig: &Rig, pool: &Pool) {
    let tries = if rig.simulator().is_some() { 1 } else { 2000 };
    let pause = || std::thread::sleep(Duration::from_millis(1));
    assert!((0..tries).inspect(|_| pause()).any(|_| held(rig, pool) == 0), "{:?}", pool.stats());
    assert_eq!(pool.stats().live_bytes, 0);
    pool.check();
}

#[track_caller]
fn assert_unavailable<T: std::fmt::Debug>(result: Result<T>) {
    assert!(matches!(&result, Err(Error::Unavailable(why)) if why.contains("capture")), "{result:?}");
}
