//! The statistics that a pool reports, against the test's own count.

use crate::rig::{Dice, Kind, Rig};
use crate::{KIB, MIB};

cases!(on [sim, host, cuda]:
    the_figures_are_exact_on_one_stream,
    peak_live_on_several_streams_lies_between_the_truth_and_peak_held,
    empty_blocks_are_not_counted,
    peaks_start_again_from_the_present,
    touched_bytes_are_the_pages_under_live_blocks,
);
cases!(on [sim]: a_live_block_costs_at_most_64_bytes_of_bookkeeping);

/// Allocates and frees at random on streams of `kinds`, and compares the figures at each step.
fn churn(rig: &Rig, kinds: &[Kind], peak_is_right: impl Fn(u64, &ebbpool::Stats) -> bool) {
    let (pool, streams) = (rig.pool(), Vec::from_iter(kinds.iter().map(|&kind| rig.stream_of(kind))));
    let (mut dice, mut blocks) = (Dice(3), Vec::new());
    let (mut live, mut peak, mut allocations, mut frees) = (0, 0, 0, 0);
    for step in 0..1000 {
        let stream = &streams[dice.below(streams.len() as u64) as usize];
        if dice.below(60) >= blocks.len() as u64 {
            let size = dice.size(25);
            blocks.push(pool.allocate(size, stream).unwrap());
            (live, peak, allocations) = (live + size, peak.max(live + size), allocations + 1);
        } else {
            let block = blocks.swap_remove(dice.below(blocks.len() as u64) as usize);
            (live, frees) = (live - block.size(), frees + 1);
            pool.free(block, stream).unwrap();
        }
        // Not at every step, or a peak that is only brought up to date by asking would pass.
        if step % 37 == 0 {
            let stats = pool.stats();
            assert_eq!((stats.live_bytes, stats.allocations, stats.frees), (live, allocations, frees));
            assert!(live <= stats.held_bytes && stats.held_bytes <= stats.peak_held_bytes, "{stats:?}");
            assert!(peak_is_right(peak, &stats), "the true peak is {peak}: {stats:?}");
        }
    }
    drop(streams);
    let stats = pool.stats();
    assert_eq!((stats.live_bytes, stats.allocations, stats.frees), (live, allocations, frees));
    assert!(peak_is_right(peak, &stats), "with the streams gone, the true peak is {peak}: {stats:?}");
}

fn the_figures_are_exact_on_one_stream(rig: &Rig) {
    for kind in Kind::ALL {
        churn(rig, &[kind], |peak, stats| stats.peak_live_bytes == peak);
    }
}

fn peak_live_on_several_streams_lies_between_the_truth_and_peak_held(rig: &Rig) {
    churn(rig, &Kind::ALL, |peak, stats| (peak..=stats.peak_held_bytes).contains(&stats.peak_live_bytes));
}

fn empty_blocks_are_not_counted(rig: &Rig) {
    let (pool, stream) = (rig.pool(), rig.stream());
    let before = pool.stats();
    pool.free(pool.allocate(0, &stream).unwrap(), &stream).unwrap();
    assert_eq!(pool.stats(), before);
}

fn touched_bytes_are_the_pages_under_live_blocks(rig: &Rig) {
    let (pool, stream, page) = (rig.pool(), rig.stream(), rig.device.page_size());
    let [freed, kept] = rig.stripes(&pool, 10, 7 * MIB + KIB, &stream);
    freed.into_iter().for_each(|filled| pool.free(filled.block, &stream).unwrap());
    let pages = |block: &ebbpool::Block| (block.address() + block.size()).div_ceil(page) - block.address() / page;
    assert_eq!(pool.touched_bytes(), page * kept.iter().map(|filled| pages(&filled.block)).sum::<u64>());
}

fn a_live_block_costs_at_most_64_bytes_of_bookkeeping(rig: &Rig) {
    const BLOCKS: u64 = 100_000;
    let (pool, stream, mut dice) = (rig.pool(), rig.stream(), Dice(5));
    let mut live: Vec<_> = (0..BLOCKS).map(|_| pool.allocate(1 + dice.below(64 * KIB), &stream).unwrap()).collect();
    for _ in 0..BLOCKS {
        pool.free(live.swap_remove(dice.below(BLOCKS) as usize), &stream).unwrap();
        live.push(pool.allocate(1 + dice.below(64 * KIB), &stream).unwrap());
    }
    let bytes = pool.stats().bookkeeping_bytes;
    assert!((8 * BLOCKS..=64 * BLOCKS).contains(&bytes), "{bytes} bytes for {BLOCKS} blocks");
}

fn peaks_start_again_from_the_present(rig: &Rig) {
    let (pool, stream) = (rig.quiet_pool(), rig.stream());
    let burst = |size, stream: &ebbpool::Stream| pool.free(pool.allocate(size, stream).unwrap(), stream).unwrap();
    let _live = pool.allocate(KIB, &stream).unwrap();
    burst(64 * MIB, &stream);
    burst(128 * MIB, &rig.stream());
    let held = pool.trim(0).unwrap().held_bytes;
    pool.reset_peaks();
    assert_eq!((pool.stats().peak_live_bytes, pool.stats().peak_held_bytes), (KIB, held));
    burst(8 * MIB, &stream);
    assert_eq!((pool.stats().peak_live_bytes, pool.stats().peak_held_bytes), (8 * MIB + KIB, held + 8 * MIB));
    pool.reset_peaks();
    burst(KIB, &stream);
    assert_eq!(pool.stats().peak_live_bytes, 2 * KIB);
}
