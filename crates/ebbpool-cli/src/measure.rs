//! Replays a trace in passes, and takes the pool's statistics.
//!
//! A pass is the input's own operations. Freeing what it leaves live is neither timed nor counted.

use std::time::{Duration, Instant};

use ebbpool::adaptor::Tracking;
use ebbpool::{Error, Stream};
use ebbpool_trace::Trace;
use serde::Serialize;

use crate::failure::Result;
use crate::progress::Progress;
use crate::replayer::{Replayer, Watcher};
use crate::settings::{Settings, Stack};
use crate::target::Target;

pub const DEFAULT_PASSES: u32 = 5;

/// What to replay, and where.
pub struct Plan<'a> {
    pub target: &'a Target,
    pub streams: &'a [Stream],
    pub trace: &'a Trace,
    pub passes: u32,
    pub settings: Settings,
}

/// The field names are JSON keys that scripts rely on. The warm ones need a second pass.
#[derive(Serialize)]
pub struct Measurement {
    /// Fewer than were planned if one ran out of memory.
    pub passes: usize,
    pub failed: u64,
    pub peak_live_bytes: u64,
    pub end_live_bytes: u64,
    pub peak_held_bytes: u64,
    pub end_held_bytes: u64,
    pub end_touched_bytes: u64,
    pub driver_held_bytes: Option<u64>,
    pub first_pass_ms: f64,
    pub warm_ns_per_op: Option<f64>,
    pub driver_calls_first_pass: u64,
    pub driver_calls_warm: Option<u64>,
    pub fence_calls_warm: Option<u64>,
    pub pages_moved: u64,
    pub released_bytes: u64,
    pub then_ms: Option<f64>,
    pub chunked: bool,
    #[serde(skip)]
    pub first_failure: Option<Error>,
}

struct Pass {
    time: Duration,
    driver_calls: u64,
    fence_calls: u64,
}

impl Plan<'_> {
    /// Runs it on a pool of its own.
    pub fn measure(&self, watcher: impl Watcher, progress: &Progress) -> Result<Measurement> {
        let free_before = self.target.driver_free_bytes()?;
        let pool = self.settings.pool.build(&self.target.device).map_err(|error| error.cause)?;
        if self.settings.track {
            self.measure_on(&Tracking::new(pool)?, free_before, watcher, progress)
        } else {
            self.measure_on(&pool, free_before, watcher, progress)
        }
    }

    fn measure_on(
        &self,
        stack: &impl Stack,
        free_before: Option<u64>,
        watcher: impl Watcher,
        progress: &Progress,
    ) -> Result<Measurement> {
        let pool = stack.pool();
        let mut replayer = Replayer::new(stack, self.streams, self.trace, watcher);
        let mut passes = Vec::new();
        loop {
            let before = pool.stats();
            let time = replayer.time(self.trace.ops(), progress)?;
            let after = pool.stats();
            passes.push(Pass {
                time,
                driver_calls: after.driver_calls - before.driver_calls,
                fence_calls: after.fence_calls - before.fence_calls,
            });
            if passes.len() >= self.passes as usize || replayer.tally.failed > 0 {
                break;
            }
            replayer.free_leftovers()?;
        }

        let start = Instant::now();
        let then = self.settings.then.map(|then| then.run(stack, &mut replayer.blocks, self.streams)).transpose()?;
        let then_ms = then.map(|()| milliseconds(start.elapsed()));

        let (stats, tally) = (pool.stats(), replayer.tally.clone());
        let (first, warm) = (&passes[0], &passes[1..]);
        let free_after = self.target.driver_free_bytes()?;
        let measurement = Measurement {
            passes: passes.len(),
            failed: tally.failed,
            peak_live_bytes: tally.peak_live_bytes,
            end_live_bytes: tally.live_bytes,
            peak_held_bytes: stats.peak_held_bytes,
            end_held_bytes: stats.held_bytes,
            end_touched_bytes: pool.touched_bytes(),
            driver_held_bytes: free_before.zip(free_after).map(|(before, after)| before.saturating_sub(after)),
            first_pass_ms: milliseconds(first.time),
            warm_ns_per_op: median(warm.iter().map(|pass| pass.time))
                .and_then(|time| ns_per_op(time, self.trace.ops().len())),
            driver_calls_first_pass: first.driver_calls,
            driver_calls_warm: warm.last().map(|pass| pass.driver_calls),
            fence_calls_warm: warm.last().map(|pass| pass.fence_calls),
            pages_moved: stats.pages_moved,
            released_bytes: stats.released_bytes,
            then_ms,
            chunked: stats.chunked,
            first_failure: tally.first_failure,
        };
        replayer.finish()?;
        Ok(measurement)
    }
}

/// Of an even number of times, the mean of the middle two.
pub fn median(times: impl IntoIterator<Item = Duration>) -> Option<Duration> {
    let mut times: Vec<_> = times.into_iter().collect();
    times.sort_unstable();
    let upper = *times.get(times.len() / 2)?;
    Some((times[(times.len() - 1) / 2] + upper) / 2)
}

pub fn milliseconds(time: Duration) -> f64 {
    time.as_nanos() as f64 / 1e6
}

pub fn ns_per_op(time: Duration, ops: usize) -> Option<f64> {
    (ops > 0).then(|| time.as_nanos() as f64 / ops as f64)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_median_of_an_even_count_lies_between_the_middle_two() {
        let of = |seconds: &[u64]| median(seconds.iter().copied().map(Duration::from_secs));
        assert_eq!(of(&[]), None);
        assert_eq!(of(&[9, 1, 2]), Some(Duration::from_secs(2)));
        assert_eq!(of(&[90, 2, 1, 4]), Some(Duration::from_secs(3)));
    }
}
