//! What ebbpool needs for a trace: the smallest limit that completes, and what it holds with none.

use ebbpool_trace::Trace;

use crate::Result;
use crate::sim_replay::{MOST_BYTES, PAGE, SimReplay, least_limit};

/// As many as `ebbpool replay` makes by default, so that it confirms the limit.
const PASSES: usize = 5;

/// A long trace gets fewer passes.
const OPS_A_TRIAL: usize = 5_000_000;

/// A limit that completes, where one page less does not. `None` for a trace too large to replay.
pub fn smallest(trace: &Trace) -> Result<Option<u64>> {
    if trace.figures().peak_live_bytes > MOST_BYTES {
        return Ok(None);
    }
    let pages = first_true(least_limit(trace) / PAGE, 2 * MOST_BYTES / PAGE, |pages| completes(trace, pages * PAGE))?;
    Ok(pages.map(|pages| pages * PAGE))
}

/// The most that a pool with the default settings holds in one pass.
pub fn peak_held(trace: &Trace) -> Result<Option<u64>> {
    let mut sim_replay = SimReplay::new(trace, None)?;
    Ok(sim_replay.complete(trace.ops())?.then(|| sim_replay.pool.stats().peak_held_bytes))
}

fn completes(trace: &Trace, limit: u64) -> Result<bool> {
    let mut sim_replay = SimReplay::new(trace, Some(limit))?;
    for _ in 0..(OPS_A_TRIAL / trace.ops().len().max(1)).clamp(1, PASSES) {
        sim_replay.free_all()?;
        if !sim_replay.complete(trace.ops())? {
            return Ok(false);
        }
    }
    Ok(true)
}

/// Gallops up from `least`, as the answer is usually close, and then bisects.
fn first_true(least: u64, most: u64, mut test: impl FnMut(u64) -> Result<bool>) -> Result<Option<u64>> {
    let (mut low, mut high, mut stride) = (least, least, 1);
    while !test(high)? {
        if high >= most {
            return Ok(None);
        }
        (low, high, stride) = (high + 1, most.min(high + stride), 2 * stride);
    }
    while low < high {
        let middle = low.midpoint(high);
        if test(middle)? { high = middle } else { low = middle + 1 }
    }
    Ok(Some(high))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_search_finds_every_threshold_and_gives_up_past_the_most() {
        for threshold in 0..140 {
            let found = first_true(7, 100, |n| Ok(n >= threshold)).unwrap();
            assert_eq!(found, (threshold <= 100).then_some(threshold.max(7)));
        }
    }
}
