//! Warm passes with a setting on and off. They take turns, so that a noisy machine slows all alike.

use std::time::{Duration, Instant};

use ebbpool::adaptor::Tracking;
use ebbpool::{Pool, Release, Resource};
use ebbpool_cli::internal::Target;
use serde_json::{Value, json};

use crate::Result;
use crate::input::Input;

/// Two pools with the same settings differ by a few percent, by where their tables lie in the host's memory.
const PAIRS: usize = 4;
/// For each pair: the time between two looks of the release thread.
const SPAN: Duration = Duration::from_millis(500);
const WARM_UP_PASSES: usize = 3;

/// Rounds of `a`, `b`, `b`, `a`, so that neither has the warmer cache. Returns the mean of each for each round.
fn rounds(input: &Input, a: &impl Resource, b: &impl Resource, span: Duration) -> Result<Vec<[f64; 2]>> {
    let (mut a, mut b) = (input.replayer(a), input.replayer(b));
    let (start, mut rounds) = (Instant::now(), Vec::new());
    while start.elapsed() < span || rounds.len() < 3 {
        let times = [input.pass(&mut a)?, input.pass(&mut b)?, input.pass(&mut b)?, input.pass(&mut a)?];
        rounds.push([(times[0] + times[3]) / 2.0, (times[1] + times[2]) / 2.0]);
    }
    Ok(rounds)
}

pub fn measure(target: &Target, name: &str) -> Result<Value> {
    let (device, input) = (&target.device, Input::open(target, name)?);
    let (mut release, mut tracking, mut released, mut grown) = (Vec::new(), Vec::new(), 0, [0; 2]);
    for pair in 0..PAIRS {
        let mut pools = [Release::Auto, Release::Never];
        pools.rotate_left(pair % 2);
        let mut pools = pools.map(|release| Pool::builder(device).release(release).build());
        pools.rotate_left(pair % 2);
        let [on, off] = pools;
        let (on, off) = (on?, off?);
        for _ in 0..WARM_UP_PASSES {
            input.pass(&mut input.replayer(&on))?;
            input.pass(&mut input.replayer(&off))?;
        }
        let taken = |pool: &Pool| pool.stats().held_bytes + pool.stats().released_bytes;
        let before = [&on, &off].map(taken);
        release.extend(rounds(&input, &on, &off, SPAN)?);
        grown = [grown[0].max(taken(&on) - before[0]), grown[1].max(taken(&off) - before[1])];
        released += on.stats().released_bytes;
        tracking.extend(rounds(&input, &Tracking::new(on.clone())?, &on, SPAN / 16)?);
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
