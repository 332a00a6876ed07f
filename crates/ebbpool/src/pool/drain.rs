//! Bringing the central free list up to date, with no wait.

use super::state::State;
use crate::central::transfer;
use crate::policy::Class;
use crate::stream::Fence;

/// Takes in delayed frees and the memory of graphs that are gone, and acts on the fences that have passed.
pub(super) fn process(State { streams, free_list, graphs, retired, backing, .. }: &mut State) {
    streams.slots().iter().for_each(|&slot| transfer::drain_delayed_frees(streams, free_list, slot));
    graphs.reap(streams, free_list, false);
    free_list.poll();
    retired.unmap_passed(backing);
    let _ = backing.retry_queued();
}

/// As `process`, and then takes in every free range of every stream.
pub(super) fn flush_all(state: &mut State) {
    process(state);
    let State { streams, free_list, .. } = state;
    streams.each().for_each(|mut arena| _ = transfer::flush(&mut arena, free_list, &Class::ALL, 0, |_| true));
}

/// Takes in the memory of graphs that are gone, whatever fence that needs. Says whether there was any.
pub(super) fn reap_graphs(State { graphs, streams, free_list, .. }: &mut State) -> bool {
    graphs.reap(streams, free_list, true)
}

/// The fences of all the queued work that may use a range in the central free list, or a retired alias.
pub(super) fn fences(State { free_list, retired, .. }: &mut State) -> Vec<Fence> {
    free_list.batches().flat_map(|batch| batch.fences().iter()).chain(retired.fences()).cloned().collect()
}
