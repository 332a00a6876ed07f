//! Patterns of sizes that defeat pools made of chunks.

use std::iter::successors;

use crate::rig::{Rig, overlap, span};
use crate::{GIB, KIB, MIB};

cases!(on [sim, host, cuda]:
    memory_grown_at_different_times_merges,
    ever_larger_blocks_fit_in_two_percent_above_peak_live,
    small_blocks_do_not_pin_large_ones,
    a_large_block_is_made_of_what_two_busy_streams_freed,
);

fn memory_grown_at_different_times_merges(rig: &Rig) {
    let (pool, stream) = (rig.pool_within(GIB), rig.stream());
    let halves = [(); 2].map(|()| pool.allocate(400 * MIB, &stream).unwrap());
    let freed = halves.map(|block| rig.free_busy(&pool, block, &stream));
    let whole = rig.filled(&pool, 900 * MIB, &stream);
    assert!(freed.iter().all(|half| overlap(half, &span(&whole.block))));
    assert!(rig.is_intact(&whole, &stream));
}

fn ever_larger_blocks_fit_in_two_percent_above_peak_live(rig: &Rig) {
    let sizes: Vec<_> = successors(Some(100 * MIB), |size| Some(size + size / 50).filter(|&s| s <= 2 * GIB)).collect();
    let peak_live: u64 = sizes.iter().rev().take(2).sum();
    let (pool, stream) = (rig.pool_within(peak_live + peak_live / 50), rig.stream());
    let mut last = rig.filled(&pool, sizes[0], &stream);
    for &size in &sizes[1..] {
        let next = rig.filled(&pool, size, &stream);
        rig.consume(&last, &stream);
        pool.free(std::mem::replace(&mut last, next).block, &stream).unwrap();
    }
    assert!(rig.is_intact(&last, &stream));
    assert_eq!(pool.stats().peak_live_bytes, peak_live);
}

fn small_blocks_do_not_pin_large_ones(rig: &Rig) {
    let (pool, stream) = (rig.pool_within(12 * GIB), rig.stream());
    pool.free(pool.allocate(11 * GIB, &stream).unwrap(), &stream).unwrap();
    let (large, small): (Vec<_>, Vec<_>) =
        (0..100).map(|_| (pool.allocate(100 * MIB, &stream).unwrap(), rig.filled(&pool, KIB, &stream))).unzip();
    large.into_iter().for_each(|block| pool.free(block, &stream).unwrap());
    let huge = rig.filled(&pool, 10 * GIB, &stream);
    assert!(small.iter().chain([&huge]).all(|filled| rig.is_intact(filled, &stream)));
}

fn a_large_block_is_made_of_what_two_busy_streams_freed(rig: &Rig) {
    // Only one is stalled at a time, so that the wait for it cannot hide a missing wait for the other.
    for stalled in 0..2 {
        let (pool, streams, c) = (rig.pool_within(GIB), [rig.stream(), rig.stream()], rig.stream());
        let blocks = streams.each_ref().map(|stream| pool.allocate(400 * MIB, stream).unwrap());
        let stall = rig.stall(&streams[stalled]);
        for (block, stream) in blocks.into_iter().zip(&streams) {
            rig.free_busy(&pool, block, stream);
        }
        let whole = rig.filled(&pool, 900 * MIB, &c);
        drop(stall);
        assert!(pool.stats().peak_held_bytes <= GIB, "so it took memory from both");
        assert!(rig.is_intact(&whole, &c));
    }
}
