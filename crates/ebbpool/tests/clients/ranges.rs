//! What a library is shown of the memory that is held for it.

use ebbpool::After;
use ebbpool::internal::{ClientRange, RangeState};

use crate::rig::{Dice, Rig};
use crate::{MIB, library};

cases!(on [sim]:
    they_and_the_live_blocks_add_up_to_what_is_held_for_it,
    a_block_is_pending_until_the_stream_that_used_it_is_done,
);

fn bytes(ranges: &[ClientRange], wanted: impl Fn(RangeState) -> bool) -> u64 {
    ranges.iter().filter(|range| wanted(range.state)).map(|range| range.size).sum()
}

fn they_and_the_live_blocks_add_up_to_what_is_held_for_it(rig: &Rig) {
    let (pool, mut dice, mut live) = (rig.quiet_pool(), Dice(5), Vec::new());
    let (lanes, [other], private) = (library::<2>(rig, &pool), library(rig, &pool), pool.graph_pool().unwrap());
    let client = &lanes[0].client;
    let _kept = (other.allocate(50 * MIB).unwrap(), client.allocate(MIB, 1, &lanes[0].own, Some(&private)).unwrap());
    for _ in 0..500 {
        let lane = &lanes[dice.below(2) as usize];
        live.push(lane.allocate(dice.size(27)).unwrap());
        if dice.below(100) < 90 {
            lane.free(live.swap_remove(dice.below(live.len() as u64) as usize));
        }
        let (ranges, own) = (client.ranges(), live.iter().map(ebbpool::Block::size).sum::<u64>());
        assert_eq!(bytes(&ranges, |_| true) + own, client.stats().held_bytes);
        assert_eq!(bytes(&ranges, |state| state == RangeState::Graph(private.id())), 2 * MIB);
    }
    live.drain(1..).for_each(|block| lanes[0].free(block));
    let idle = bytes(&client.ranges(), |state| state == RangeState::Idle);
    assert!(idle > 0 && client.trim().unwrap().released_bytes >= idle);
    assert_eq!(bytes(&client.ranges(), |state| state == RangeState::Idle), 0);
}

fn a_block_is_pending_until_the_stream_that_used_it_is_done(rig: &Rig) {
    let (pool, reader) = (rig.quiet_pool(), rig.stream());
    let [lane] = library(rig, &pool);
    let (block, stall) = (lane.allocate(3 * MIB).unwrap(), rig.stall(&reader));
    let pending = ClientRange { address: block.address(), size: 3 * MIB, state: RangeState::Pending };
    lane.client.free(block, After::Streams(std::slice::from_ref(&reader))).unwrap();
    assert!(lane.client.pending_ranges() == [pending] && lane.client.ranges().contains(&pending));
    drop(stall);
    rig.finish_work();
    assert_eq!(lane.client.pending_ranges(), []);
}
