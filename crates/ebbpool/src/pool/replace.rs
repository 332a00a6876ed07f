//! Replacing handles that have live memory, for a compaction, a suspend or a resume.

use super::state::State;
use crate::base::{Result, range};
use crate::driver::RawStream;
use crate::policy::offload::Replacement;

/// As [`Backing::replace`](crate::backing::Backing::replace), whose contract it has. The pages that go must be in the
/// central free list.
pub(super) unsafe fn replace(state: &mut State, plan: &[Replacement], stream: RawStream) -> Result<()> {
    let State { streams, free_list, retired, backing, demand, .. } = state;
    if !plan.is_empty() {
        // SAFETY: the caller's contract.
        let broken = unsafe { backing.replace(plan, stream) }?;
        let kept = range::merged(plan.iter().flat_map(|one| &one.new).map(|new| new.0));
        free_list.remove(&plan.iter().flat_map(|one| range::parts_outside(one.old, &kept)).collect::<Vec<_>>(), drop);
        retired.invalidate(broken, streams, backing);
        demand.lower_to(backing.held());
    }
    Ok(())
}
