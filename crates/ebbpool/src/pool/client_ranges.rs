//! What is held for one client beside its live blocks, which a library's own memory snapshots show.

use super::reports::{ClientRange, RangeState};
use super::state::State;
use crate::base::{Range, range};
use crate::central::Batch;
use crate::resource::ADDRESS_MASK;
use crate::stream::{ClientId, Fence};

pub(super) fn all(state: &mut State, client: ClientId) -> Vec<ClientRange> {
    let State { streams, free_list, graphs, backing, .. } = state;
    let (mut free, mut ranges) = (Vec::from_iter(free_list.ready().ranges(0)), Vec::new());
    streams.each_of(client).for_each(|mut arena| free.extend(arena.heap().free_ranges(0)));
    for batch in free_list.batches().skip(1) {
        if is_in_use(batch, client) {
            ranges.extend(batch.ranges(0).map(in_state(RangeState::Pending)));
        } else if batch.fences().iter().any(|fence| fence.owner().client() == client) {
            free.extend(batch.ranges(0));
        }
    }
    let free = range::merged(free);
    let idle = range::merged(backing.segments_in(free.iter().copied()));
    ranges.extend(free.iter().flat_map(|&run| range::parts_outside(run, &idle)).map(in_state(RangeState::Pinned)));
    ranges.extend(idle.into_iter().map(in_state(RangeState::Idle)));
    let own = graphs.blocks().filter(|(_, block)| block.owner.client() == client);
    ranges.extend(own.map(|(id, block)| in_state(RangeState::Graph(id))(Range::new(block.address(), block.size()))));
    ranges
}

pub(super) fn pending(State { free_list, .. }: &mut State, client: ClientId) -> Vec<ClientRange> {
    let in_use = free_list.batches().filter(|batch| is_in_use(batch, client));
    in_use.flat_map(|batch| batch.ranges(0)).map(in_state(RangeState::Pending)).collect()
}

/// Whether it waits for a stream that `client` named at the free. An arena's own fence only guards a hand-over.
fn is_in_use(batch: &Batch, client: ClientId) -> bool {
    let is_named = |fence: &&Fence| fence.owner().client() == client && !fence.owner().is_client_arena();
    !batch.fences().iter().filter(is_named).all(Fence::poll)
}

fn in_state(state: RangeState) -> impl Fn(Range) -> ClientRange {
    move |range| ClientRange { address: range.at & ADDRESS_MASK, size: range.len(), state }
}
