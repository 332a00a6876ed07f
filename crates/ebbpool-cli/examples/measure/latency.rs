//! Warm operations, each timed alone, on a pool with the default settings and so with its release thread.

use std::hint::black_box;
use std::slice;
use std::time::{Duration, Instant};

use ebbpool::Pool;
use ebbpool_cli::internal::Target;
use serde_json::{Value, json};

use crate::Result;
use crate::input::Input;

const WARM_UP_PASSES: usize = 3;
/// The clock is timed for this many times less long, so that ten inputs give it as long as each of them had.
const CLOCK_SHARE: u32 = 10;
/// Times from here up are rare, and are kept one by one.
const COUNTED_NS: usize = 1 << 14;

/// Every time is kept exactly, in so little memory that keeping it does not push the pool out of the cache.
struct Times {
    /// By nanoseconds.
    counts: Vec<u64>,
    long: Vec<u64>,
}

impl Times {
    fn new() -> Self {
        Self { counts: vec![0; COUNTED_NS], long: Vec::new() }
    }

    #[inline(always)]
    fn time<T>(&mut self, work: impl FnOnce() -> T) -> T {
        let start = Instant::now();
        let result = work();
        let ns = start.elapsed().as_nanos() as u64;
        match self.counts.get_mut(ns as usize) {
            Some(count) => *count += 1,
            None => self.long.push(ns),
        }
        result
    }

    fn figures(mut self) -> Value {
        self.long.sort_unstable();
        let ascending = || (0..).zip(self.counts.iter().copied()).chain(self.long.iter().map(|&ns| (ns, 1)));
        let total: u64 = ascending().map(|(_, count)| count).sum();
        let at = |thousandths: u64| {
            let (rank, mut seen) = ((total * thousandths).div_ceil(1000), 0);
            ascending().find_map(|(ns, count)| {
                seen += count;
                (seen >= rank).then_some(ns)
            })
        };
        json!({ "timed": total, "median_ns": at(500), "p99_ns": at(990), "p999_ns": at(999), "max_ns": at(1000) })
    }
}

/// Passes are timed for `span`. Then calls with no operation in them are timed in the same way: that is what the clock
/// costs, and their longest time is what the machine does to any thread.
pub fn measure(target: &Target, name: &str, span: Duration) -> Result<Value> {
    let input = Input::open(target, name)?;
    let pool = Pool::new(&target.device)?;
    let mut replayer = input.replayer(&pool);
    for _ in 0..WARM_UP_PASSES {
        input.pass(&mut replayer)?;
    }
    let (mut times, mut clock, mut spent) = (Times::new(), Times::new(), Duration::ZERO);
    let before = pool.stats();
    loop {
        let start = Instant::now();
        for op in input.trace.ops() {
            times.time(|| replayer.run(slice::from_ref(op)))?;
        }
        spent += start.elapsed();
        replayer.free_leftovers()?;
        if spent >= span {
            break;
        }
    }
    let after = pool.stats();
    replayer.tally.require_no_failure()?;
    let start = Instant::now();
    while start.elapsed() < span / CLOCK_SHARE {
        clock.time(|| replayer.run(black_box(&[])))?;
    }
    let mut figures = times.figures();
    figures["seconds"] = spent.as_secs_f64().into();
    figures["driver_calls"] = (after.driver_calls - before.driver_calls).into();
    figures["fence_calls"] = (after.fence_calls - before.fence_calls).into();
    figures["clock"] = clock.figures();
    Ok(figures)
}
