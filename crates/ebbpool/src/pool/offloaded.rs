//! Keeping memory that is off the device out of use, and releasing it once it is free.
//!
//! Invariant: no arena has a free range on host pages. While there are any, the gates send frees down the slow path. A
//! block that touches one goes to the central free list, which keeps that part from every request.

use super::state::{State, StateGuard};
use crate::base::{Result, range};
use crate::central::transfer;
use crate::policy::offload::Residence;
use crate::resource::{Block, Wait};
use crate::stream::OwnerId;

/// Restores the invariant after handles have come to the host or left it.
pub(super) fn follow(State { streams, free_list, backing, .. }: &mut State) {
    let ranges = backing.offloaded_ranges(&[Residence::Spilled, Residence::Suspended, Residence::Discarded]);
    streams.set_offloading(!ranges.is_empty());
    transfer::flush_segments(streams, free_list, &ranges, 0);
    free_list.set_offloaded(ranges, |range| backing.class_of(range));
}

/// Whether a live block is partly off the device, and so must not go back to its heap.
pub(super) fn touches(State { streams, free_list, backing, .. }: &State, block: &Block) -> bool {
    backing.offloaded() > 0 && {
        let ranges = streams.arenas().lock(block.owner.slot()).heap().primary_ranges(block);
        ranges.into_iter().any(|range| free_list.is_offloaded(range))
    }
}

/// Releases the host handles that are wholly free, and says whether more may be once a fence has passed.
pub(super) fn release_free(state: &mut State) -> bool {
    let State { streams, free_list, retired, backing, .. } = state;
    if backing.offloaded() == 0 {
        return false;
    }
    if free_list.has_pending_offloaded() {
        free_list.poll();
    }
    let free = backing.segments_in(free_list.ready().offloaded(streams.events().driver().device().page_size()));
    // SAFETY: they are ready, so their fences have passed. After an error they stay, for a later call.
    if let Some(broken) = (!free.is_empty()).then(|| unsafe { backing.release_offloaded(&free) }.ok()).flatten() {
        free_list.remove(&free, drop);
        retired.invalidate(broken, streams, backing);
        follow(state);
    }
    state.free_list.has_pending_offloaded()
}

/// As `release_free`, for a trim.
pub(super) fn trim(guard: &mut StateGuard<'_>, wait: Wait) -> Result<()> {
    if release_free(guard.parts()) && wait == Wait::Yes {
        let State { free_list, backing, .. } = guard.parts();
        let free = range::merged(backing.segments_in(free_list.all_offloaded()));
        let fences = free_list.each_fence_over(&free, OwnerId::NONE);
        guard.wait_for(&fences)?;
        release_free(guard.parts());
    }
    Ok(())
}
