//! The process around a pool: fork, exit, sharing, requests from outside, and a driver that is missing, old, reset, faulted or
//! short of memory.
//!
//! Each case has a process of its own. One that ends in `::standin` runs the CUDA backend on `libcuda.c`, which it
//! compiles with `cc`. One that ends in `::cuda` is skipped where there is no GPU. With `EBBPOOL_TEST_GPU=required` it
//! fails instead.

#[macro_use]
mod child;
mod driver;
mod fork;
mod peer;
mod program;

mod asking;
mod contexts;
mod control;
mod exits;
mod faults;
mod forks;
mod neighbours;
mod seccomp;
mod sharing;
mod starting;

use std::fmt::Debug;
use std::time::Duration;

use ebbpool::{Device, Pool, Result, Stream};

const MIB: u64 = 1 << 20;

fn gpu() -> (Device, Stream) {
    let device = Device::cuda(0).unwrap();
    (device.clone(), Stream::new(&device).unwrap())
}

#[track_caller]
fn assert_fails<T: Debug>(result: Result<T>, cause: &str) {
    assert!(matches!(&result, Err(error) if error.to_string().contains(cause)), "not {cause:?}: {result:?}");
}

/// The process's alarm ends a wait that is in vain.
fn wait_until(mut holds: impl FnMut() -> bool) {
    while !holds() {
        std::thread::sleep(Duration::from_millis(1));
    }
}

/// Waits for the release thread's next driver calls.
fn wait_for_release_thread(pool: &Pool) {
    let before = pool.stats().background_calls;
    wait_until(|| pool.stats().background_calls > before);
}
