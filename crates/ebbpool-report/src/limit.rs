//! What ebbpool needs for a trace: a limit that can be relied on, and what it holds with none.
//!
//! Where blocks land depends on the limit, the pass, the timing of the streams and the addresses that the driver gives. So
//! a limit that completes once may fail on the next pass, and so may a larger one. The limit given is the most that any
//! replay needed, with a margin.
//!
//! The replays have a budget of work, so a long trace gets a fixed few passes, and the result is the same on any machine.

use std::ops::RangeInclusive;

use ebbpool_trace::{Action, Trace};

use crate::Result;
use crate::sim_replay::{PAGE, Script, SimReplay};

/// The passes of each replay that looks for the limit. The second is the first that starts with a used pool.
const SEARCH_PASSES: RangeInclusive<u64> = 2..=16;

/// How many limits are then tried, from that one up, and the passes under each.
const TRIALS: u64 = 8;
const TRIAL_PASSES: RangeInclusive<u64> = 2..=8;

/// The work that the search may do, and the trials again, in operations of one stream.
const BUDGET: u64 = 4_000_000;

/// Near the limit a request looks at every stream, and this many cost as much as an operation.
const STREAMS_PER_OP: u64 = 8;

/// What the search that ends in a driver call costs.
const OPS_PER_DRIVER_CALL: u64 = 40;

/// The margin is this part of what a replay needed above its live bytes.
const MARGIN_DIVISOR: u64 = 2;

/// On more streams, the need varies far more with their timing. So the search takes each variant, and the margin is whole.
const FEW_STREAMS: usize = 4;

/// The margin for the timing and addresses that no replay tries: a partly used page at each end of a block.
const PLACEMENT_MARGIN: u64 = 2 * PAGE;

#[derive(Default)]
pub struct Needs {
    pub limit: Option<u64>,
    /// In one pass with no limit.
    pub peak_held: Option<u64>,
}

/// One replay, of several passes.
struct Outcome {
    /// What its limit rose to, and the same with the margin.
    reached: u64,
    safe: u64,
    floor: u64,
    work: u64,
}

/// Both are `None` if the trace does not fit on the simulated device.
pub fn needs(script: &Script) -> Result<Needs> {
    let mut unlimited = SimReplay::new(script, None)?;
    if !unlimited.pass()? {
        return Ok(Needs::default());
    }
    let peak_held = unlimited.pool.stats().peak_held_bytes;
    drop(unlimited);
    Ok(Needs { limit: reliable_limit(script)?, peak_held: Some(peak_held) })
}

fn reliable_limit(script: &Script) -> Result<Option<u64>> {
    let variants = script.variants();
    let scripts = Vec::from_iter([script].into_iter().chain(&variants));
    let (mut limit, mut floor) = (0, 0);
    let searched = if has_many_streams(script) { &scripts } else { &scripts[..1] };
    for script in searched {
        let budget = BUDGET / searched.len() as u64;
        let Some(search) = replay(script, script.least_limit(), SEARCH_PASSES, budget)? else { return Ok(None) };
        (limit, floor) = (limit.max(search.safe), floor.max(search.floor));
    }
    limit += if can_strand_pages(script.trace) { PLACEMENT_MARGIN } else { 0 };
    let stride = ((limit - floor) / TRIALS).max(1).next_multiple_of(PAGE);
    let (mut trial, mut work) = (0, 0);
    // The limit itself is always tried, also after it has had to rise.
    while trial == 0 || trial < TRIALS && work <= BUDGET {
        let tried = limit + trial * stride;
        trial += 1;
        for script in &scripts {
            let Some(outcome) = replay(script, tried, TRIAL_PASSES, BUDGET / TRIALS)? else { return Ok(None) };
            work += outcome.work;
            if outcome.reached > tried {
                (limit, trial) = (limit.max(outcome.safe), 0);
            }
        }
    }
    Ok(Some(limit))
}

fn has_many_streams(script: &Script) -> bool {
    script.trace.figures().streams > FEW_STREAMS
}

/// Whether it matters where blocks land: pages pass between blocks or streams, and some are only partly used.
fn can_strand_pages(trace: &Trace) -> bool {
    let mut after_a_free = trace.ops().iter().skip_while(|op| op.action == Action::Allocate);
    let is_reused = trace.figures().streams > 1 || after_a_free.any(|op| op.action == Action::Allocate);
    is_reused && trace.figures().peak_live_bytes > PAGE && trace.ops().iter().any(|op| !op.size.is_multiple_of(PAGE))
}

/// Makes the least of `passes`, and more while `budget` lasts.
fn replay(script: &Script, limit: u64, passes: RangeInclusive<u64>, budget: u64) -> Result<Option<Outcome>> {
    let (mut sim_replay, mut work) = (SimReplay::new(script, Some(limit))?, 0);
    let pass_work = script.trace.ops().len() as u64 * (1 + script.trace.figures().streams as u64 / STREAMS_PER_OP);
    for pass in 1..=*passes.end() {
        if !sim_replay.pass()? {
            return Ok(None);
        }
        work = pass * pass_work + sim_replay.pool.stats().driver_calls * OPS_PER_DRIVER_CALL;
        if pass >= *passes.start() && work > budget {
            break;
        }
    }
    let (reached, floor) = (sim_replay.limit(), sim_replay.floor());
    let divisor = if has_many_streams(script) { 1 } else { MARGIN_DIVISOR };
    let safe = reached + ((reached - floor) / divisor).next_multiple_of(PAGE);
    Ok(Some(Outcome { reached, safe, floor, work }))
}
