//! A graph pool that a library uses outside captures.

use ebbpool::{Block, GraphPool, Result};

use crate::rig::{Rig, out_of_memory};
use crate::{GIB, Lane, MIB, library};

cases!(on [sim, cuda]:
    idle_memory_makes_room_for_a_longer_block_once_its_readers_are_done,
    memory_that_a_capture_may_have_used_stays,
);

fn allocate(lane: &Lane, private: &GraphPool, size: u64) -> Result<Block> {
    lane.client.allocate(size, 1, &lane.own, Some(private))
}

fn idle_memory_makes_room_for_a_longer_block_once_its_readers_are_done(rig: &Rig) {
    let (pool, reader) = (rig.pool_within(GIB), rig.stream());
    let ([lane], private) = (library(rig, &pool), pool.graph_pool().unwrap());
    let kept = rig.fill(allocate(&lane, &private, 10 * MIB).unwrap(), &lane.stream);
    for size in [600 * MIB, 700 * MIB, 800 * MIB] {
        let filled = rig.fill(allocate(&lane, &private, size).unwrap(), &lane.stream);
        reader.wait_for(&lane.stream).unwrap();
        rig.delay(&reader);
        rig.consume(&filled, &reader);
        lane.free(filled.block);
    }
    assert!(rig.is_intact(&kept, &lane.stream) && pool.stats().failed_allocations == 0);
    out_of_memory(allocate(&lane, &private, GIB));
    assert_eq!((pool.stats().live_bytes, pool.stats().failed_allocations), (10 * MIB, 1));
}

/// The graph reads the block and allocates nothing, so the graph pool hears nothing of it.
fn memory_that_a_capture_may_have_used_stays(rig: &Rig) {
    let pool = rig.pool_within(GIB);
    let ([lane], private) = (library(rig, &pool), pool.graph_pool().unwrap());
    let block = allocate(&lane, &private, 600 * MIB).unwrap();
    let (address, _graph) = (block.address(), rig.capture(&lane.stream, true, || ()));
    lane.free(block);
    out_of_memory(allocate(&lane, &private, 700 * MIB));
    assert_eq!(allocate(&lane, &private, 600 * MIB).unwrap().address(), address);
}
