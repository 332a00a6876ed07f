//! Warm passes with a setting on and off. They take turns, so that a noisy machine slows all alike.

use std::fs::File;
use std::time::{Duration, Instant};

use ebbpool::adaptor::Tracking;
use ebbpool::{Block, Device, Pool, Release, Resource, Stream};
use ebbpool_trace::{Action, ReadOptions, Trace, Workload};
use serde_json::{Value, json};

use crate::Result;

/// Two pools with the same settings differ by a few percent, by where their tables lie in the host's memory.
const PAIRS: usize = 4;
/// For each pair: the time between two looks of the release thread.
const SPAN: Duration = Duration::from_millis(500);
const WARM_UP_PASSES: usize = 3;

struct Replay {
    trace: Trace,
    streams: Vec<Stream>,
    blocks: Vec<Option<(Block, usize)>>,
}

impl Replay {
    /// Nanoseconds an operation. Freeing what the pass leaves is not timed.
    #[inline(never)]
    fn pass(&mut self, resource: &impl Resource) -> Result<f64> {
        let start = Instant::now();
        for op in self.trace.ops() {
            let (slot, stream) = (&mut self.blocks[op.slot as usize], usize::from(op.stream));
            match (op.action, slot.take()) {
                (Action::Free, Some((block, _))) => resource.free(block, &self.streams[stream])?,
                _ => *slot = Some((resource.allocate(op.size, &self.streams[stream])?, stream)),
            }
        }
        let time = start.elapsed();
        for (block, stream) in self.blocks.iter_mut().filter_map(Option::take) {
            resource.free(block, &self.streams[stream])?;
        }
        Ok(time.as_nanos() as f64 / self.trace.ops().len() as f64)
    }

    /// Rounds of `a`, `b`, `b`, `a`, so that neither has the warmer cache. Returns the mean of each for each round.
    fn rounds(&mut self, a: &impl Resource, b: &impl Resource, span: Duration) -> Result<Vec<[f64; 2]>> {
        let (start, mut rounds) = (Instant::now(), Vec::new());
        while start.elapsed() < span || rounds.len() < 3 {
            let times = [self.pass(a)?, self.pass(b)?, self.pass(b)?, self.pass(a)?];
            rounds.push([(times[0] + times[3]) / 2.0, (times[1] + times[2]) / 2.0]);
        }
        Ok(rounds)
    }
}

pub fn measure(device: &Device, input: &str) -> Result<Value> {
    let trace = match input.parse::<Workload>() {
        Ok(workload) => workload.generate(),
        Err(_) => ebbpool_trace::read(File::open(input)?, &ReadOptions::default())?,
    };
    let streams = (0..trace.figures().streams).map(|_| Stream::new(device)).collect::<ebbpool::Result<_>>()?;
    let mut replay = Replay { blocks: (0..trace.slots()).map(|_| None).collect(), trace, streams };
    let (mut release, mut tracking, mut released, mut grown) = (Vec::new(), Vec::new(), 0, [0; 2]);
    for pair in 0..PAIRS {
        let mut pools = [Release::Auto, Release::Never];
        pools.rotate_left(pair % 2);
        let mut pools = pools.map(|release| Pool::builder(device).release(release).build());
        pools.rotate_left(pair % 2);
        let [on, off] = pools;
        let (on, off) = (on?, off?);
        for _ in 0..WARM_UP_PASSES {
            replay.pass(&on)?;
            replay.pass(&off)?;
        }
        let taken = |pool: &Pool| pool.stats().held_bytes + pool.stats().released_bytes;
        let before = [&on, &off].map(taken);
        release.extend(replay.rounds(&on, &off, SPAN)?);
        grown = [grown[0].max(taken(&on) - before[0]), grown[1].max(taken(&off) - before[1])];
        released += on.stats().released_bytes;
        tracking.extend(replay.rounds(&Tracking::new(on.clone())?, &on, SPAN / 16)?);
    }
    let total = |side: usize| release.iter().map(|round| round[side]).sum::<f64>();
    Ok(json!({
        "rounds": release.len(),
        "warm_ns_per_op": median(release.iter().map(|round| round[0])),
        "release_median_ratio": median(release.iter().map(|[on, off]| on / off)),
        "release_total_ratio": total(0) / total(1),
        "released_bytes": released,
        "grown_bytes": grown[0],
        "grown_bytes_when_off": grown[1],
        "tracking_ratio": median(tracking.iter().map(|[on, off]| on / off)),
    }))
}

fn median(values: impl Iterator<Item = f64>) -> f64 {
    let mut values: Vec<_> = values.collect();
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}
