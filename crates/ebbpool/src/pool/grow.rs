//! Adding memory to the pool. It goes to the central free list.

use super::binding;
use super::state::{State, StateGuard};
use crate::backing::GrowthPlan;
use crate::base::{Range, Result};
use crate::central::Batch;
use crate::stream::Running;

/// Grows by `plan`, and returns the new range, or `None` if there is no memory. For an upstream it lets go of the lock.
///
/// A chunk is taken `on` a stream, and listed behind a fence there. With none, the host waits for the chunk's last user. The
/// host also waits for a client's chunk, as an upstream cannot order work on a client's stream.
pub(super) fn grow(guard: &mut StateGuard<'_>, plan: GrowthPlan, on: Option<Running<'_>>) -> Result<Option<Range>> {
    let mut growth = guard.parts().backing.begin_growth(plan)?;
    let on = on.filter(|on| growth.calls_upstream() && !on.stream.caller().is_client());
    match growth.calls_upstream() {
        true => guard.in_flight(|| growth.run(on.map(|on| on.stream))),
        false => growth.run(None),
    }
    let Some(range) = guard.parts().backing.commit_growth(growth)? else { return Ok(None) };
    let fenced = on.map_or(Ok(None), |on| Ok(binding::bind(guard, on)?.fence_now(on.stream.driver_stream())));
    let State { streams, free_list, .. } = guard.parts();
    free_list.add(Batch::of(fenced.clone().unwrap_or_else(|_| Some(streams.fence_device())), plan.class, range));
    fenced.map(|_| Some(range))
}
