//! Relocating: how tightly blocks pack, what a pass may copy, and what must stay as it was.

use ebbpool::adaptor::Tracking;
use ebbpool::{Block, Error, Pool, Release, Resource, Stream};

use crate::rig::{Dice, Filled, Kind, Rig, relocate};
use crate::{GIB, KIB, MIB};

cases!(on [sim, host, cuda]:
    survivors_pack_tightly,
    alignment_is_kept,
    blocks_that_are_not_handed_over_stay,
    a_block_of_another_pool_is_refused_and_nothing_moves,
    a_block_in_an_alias_can_move,
    blocks_leave_sparse_chunks,
    tracked_blocks_keep_their_labels,
);
cases!(on [sim, cuda]: every_block_is_ready_for_the_stream_whether_it_moved_or_not);

/// Relocates until a pass copies nothing, checking each pass. Returns what each of the others copied.
#[track_caller]
fn pack(pool: &Pool, blocks: &mut [Filled], budget: u64, stream: &Stream) -> Vec<u64> {
    let (live, mut passes) = (pool.stats().live_bytes, Vec::new());
    loop {
        let (before, held) = (addresses(blocks), pool.stats().held_bytes);
        let pass = relocate(pool, blocks, budget, stream).unwrap();
        let moved = blocks.iter().zip(before).filter(|(filled, old)| filled.block.address() != *old);
        let sizes: Vec<_> = moved.map(|(filled, _)| filled.block.size()).collect();
        assert_eq!((pass.moved_blocks, pass.copied_bytes), (sizes.len() as u64, sizes.iter().sum()));
        assert_eq!(
            (pass.held_bytes, pass.released_bytes),
            (pool.stats().held_bytes, held.saturating_sub(pass.held_bytes))
        );
        let copied = passes.iter().sum::<u64>() + pass.copied_bytes;
        assert!(pass.copied_bytes <= budget && copied <= 3 * live, "{copied} copied of {live}: {pass:?}");
        pool.check();
        if pass.copied_bytes == 0 {
            assert_eq!(relocate(pool, blocks, budget, stream).unwrap().copied_bytes, 0);
            assert_eq!(pool.stats().live_bytes, live);
            return passes;
        }
        passes.push(pass.copied_bytes);
    }
}

fn addresses(blocks: &[Filled]) -> Vec<u64> {
    blocks.iter().map(|filled| filled.block.address()).collect()
}

#[track_caller]
fn assert_tight(pool: &Pool, rounding: u64, case: impl std::fmt::Debug) {
    let (live, held) = (pool.stats().live_bytes, pool.stats().held_bytes);
    assert!(held <= live + live / 50 + 4 * MIB + rounding, "{case:?}: {held} held for {live} live");
}

fn survivors_pack_tightly(rig: &Rig) {
    // The host really copies.
    let scale = if rig.simulator().is_some() { 8 } else { 1 };
    for (largest, total) in [(MIB, 128 * MIB), (16 * MIB, 512 * MIB), (256 * MIB, 2 * GIB)] {
        for budget in [largest, 4 * largest, u64::MAX].into_iter().take(scale) {
            let (pool, stream) = (rig.quiet_pool(), rig.stream());
            let mut kept = rig.survivors(&pool, total * scale as u64, largest, &stream);
            pack(&pool, &mut kept, budget, &stream);
            assert_tight(&pool, 0, (largest, budget));
            assert!(!kept.is_empty() && rig.all_intact(&kept, &stream), "{largest}, {budget}");
            rig.free_all(&pool, kept, &stream);
            assert_eq!(pool.trim(0).unwrap().held_bytes, 0);
        }
    }
}

fn alignment_is_kept(rig: &Rig) {
    let (pool, stream) = (rig.quiet_pool(), rig.stream());
    let aligns = [256, 4 * KIB, 64 * KIB, 2 * MIB, 4 * MIB, 512];
    pool.free(pool.allocate(256 * MIB, &stream).unwrap(), &stream).unwrap();
    let pair = |&align: &u64| {
        let block = pool.allocate_aligned(2 * MIB + 256, align, &stream).unwrap();
        (rig.fill(block, &stream), rig.filled(&pool, 32 * MIB, &stream))
    };
    let (mut kept, freed): (Vec<_>, Vec<_>) = aligns.iter().map(pair).unzip();
    rig.free_all(&pool, freed, &stream);
    assert!(pack(&pool, &mut kept, u64::MAX, &stream).iter().sum::<u64>() > 5 * MIB);
    assert_eq!(addresses(&kept).iter().zip(aligns).find(|&(address, align)| address % align != 0), None);
    assert!(rig.all_intact(&kept, &stream));
}

fn blocks_that_are_not_handed_over_stay(rig: &Rig) {
    let (pool, stream) = (rig.quiet_pool(), rig.stream());
    let mut kept = rig.sparse(&pool, 8, &stream);
    assert_eq!(pack(&pool, &mut kept[1..], u64::MAX, &stream), [21 * MIB]);
    assert_eq!(pool.stats().held_bytes, 32 * MIB, "they fit beside the one that stays");
    assert!(rig.all_intact(&kept, &stream));
}

fn a_block_of_another_pool_is_refused_and_nothing_moves(rig: &Rig) {
    let (pool, other, stream) = (rig.quiet_pool(), rig.pool(), rig.stream());
    let mut kept = rig.sparse(&pool, 2, &stream);
    kept.push(rig.filled(&other, MIB, &stream));
    let before = addresses(&kept);
    assert!(matches!(relocate(&pool, &mut kept, u64::MAX, &stream), Err(Error::InvalidArgument(_))));
    assert_eq!(addresses(&kept), before);
    assert_eq!(pool.relocate([&mut Block::empty()], u64::MAX, &stream).unwrap().moved_blocks, 0);
}

fn a_block_in_an_alias_can_move(rig: &Rig) {
    let (pool, stream) = (rig.pool_within(64 * MIB), rig.stream());
    let [freed, others] = rig.stripes(&pool, 21, 3 * MIB, &stream);
    rig.free_all(&pool, freed, &stream);
    let mut aliased = [rig.filled(&pool, 5 * MIB + 512 * KIB, &stream), rig.filled(&pool, 5 * MIB, &stream)];
    assert!(pool.stats().pages_moved > 0);
    rig.free_all(&pool, others, &stream);
    assert!(!pack(&pool, &mut aliased, u64::MAX, &stream).is_empty());
    assert!(rig.all_intact(&aliased, &stream));
    assert!(rig.is_intact(&rig.filled(&pool, 50 * MIB, &stream), &stream));
}

fn blocks_leave_sparse_chunks(rig: &Rig) {
    let (pool, stream) = (rig.builder().legacy_ipc(true).release(Release::Never).build().unwrap(), rig.stream());
    let mut kept = rig.survivors(&pool, 512 * MIB, 4 * MIB, &stream);
    assert!(!pack(&pool, &mut kept, u64::MAX, &stream).is_empty());
    assert_tight(&pool, 0, "chunks");
    assert!(rig.all_intact(&kept, &stream));
}

fn tracked_blocks_keep_their_labels(rig: &Rig) {
    let (pool, stream) = (rig.quiet_pool(), rig.stream());
    let tracked = Tracking::new(pool.clone()).unwrap();
    let mut kept = rig.survivors(&tracked, 256 * MIB, 4 * MIB, &stream);
    tracked.label(&kept[0].block, "first").unwrap();
    let blocks = kept.iter_mut().map(|filled| &mut filled.block);
    assert!(tracked.relocating(blocks, |real| pool.relocate(real, u64::MAX, &stream)).unwrap().moved_blocks > 0);
    let listed = tracked.live_blocks();
    assert_eq!(listed.iter().map(|live| live.address).collect::<Vec<_>>(), addresses(&kept));
    assert_eq!(listed[0].label.as_deref(), Some("first"));
    assert!(rig.all_intact(&kept, &stream));
    rig.free_all(&tracked, kept, &stream);
    assert_eq!((tracked.leak_report(), tracked.trim(0).unwrap().held_bytes), (None, 0));
}

fn every_block_is_ready_for_the_stream_whether_it_moved_or_not(rig: &Rig) {
    for (kinds, budget) in Kind::pairs().zip([0, u64::MAX, 0].into_iter().cycle()) {
        let (pool, a, b) = (rig.quiet_pool(), rig.stream_of(kinds.0), rig.stream_of(kinds.1));
        let previous = pool.allocate(32 * MIB, &a).unwrap();
        rig.delay(&a);
        rig.free_busy(&pool, previous, &a);
        // Nobody has used it, so there is no work on it for the caller to order.
        let mut block = pool.allocate(3 * MIB, &a).unwrap();
        assert_eq!(pool.relocate([&mut block], budget, &b).unwrap().moved_blocks, budget.min(1));
        assert!(rig.is_intact(&rig.fill(block, &b), &b), "{kinds:?}");
    }
}

#[test]
fn survivors_of_many_shapes_pack_tightly() {
    let mut dice = Dice(7);
    for _ in 0..100 {
        let (largest, chunked) = (MIB + dice.size(28), dice.below(3) == 0);
        let (total, budget) = ((20 + dice.below(200)) * largest, largest + 256 + dice.size(32));
        Rig::sim(|rig| {
            let (pool, stream) = (rig.builder().legacy_ipc(chunked).build().unwrap(), rig.stream());
            let mut kept = rig.survivors(&pool, total, largest, &stream);
            let passes = pack(&pool, &mut kept, budget, &stream).len() as u64;
            // Each pass takes a chunk of its own for each class of size, in whole pages.
            assert_tight(&pool, if chunked { passes * 4 * MIB } else { 0 }, (largest, total, budget, chunked));
            assert!(rig.all_intact(&kept, &stream));
        });
    }
}

#[test]
fn a_block_that_spans_two_pages_comes_to_rest() {
    let mut dice = Dice(1);
    for _ in 0..200 {
        Rig::sim(|rig| {
            let (pool, stream) = (rig.pool_within(32 * MIB), rig.stream());
            pool.free(pool.allocate(8 * MIB, &stream).unwrap(), &stream).unwrap();
            let mut kept: Vec<_> = (0..4).map(|_| rig.filled(&pool, MIB + dice.below(MIB), &stream)).collect();
            while kept.len() > 1 {
                rig.free_all(&pool, [kept.swap_remove(dice.below(kept.len() as u64) as usize)], &stream);
                pack(&pool, &mut kept, 2 * MIB + dice.below(2 * MIB), &stream);
            }
            assert!(rig.all_intact(&kept, &stream));
        });
    }
}

#[test]
fn a_block_larger_than_the_budget_is_reported_as_skipped() {
    Rig::sim(|rig| {
        let (pool, stream) = (rig.pool(), rig.stream());
        let pass = relocate(&pool, &mut rig.sparse(&pool, 4, &stream), 3 * MIB - 1, &stream).unwrap();
        assert_eq!((pass.copied_bytes, pass.skipped_bytes, pass.held_bytes), (0, 12 * MIB, 128 * MIB));
    });
}

#[test]
fn a_full_device_packs_into_the_holes_that_it_has() {
    for (largest, chunked) in [(MIB, false), (4 * MIB, false), (16 * MIB, false), (4 * MIB, true)] {
        Rig::sim(|rig| {
            let (pool, stream) = (rig.builder().legacy_ipc(chunked).build().unwrap(), rig.stream());
            pool.free(pool.allocate(if chunked { GIB / 4 } else { GIB }, &stream).unwrap(), &stream).unwrap();
            let mut kept = rig.survivors(&pool, GIB, largest, &stream);
            let before = pool.trim(0).unwrap().held_bytes;
            let _crowd = rig.crowd(0);
            pack(&pool, &mut kept, 32 * MIB, &stream);
            assert!(pool.stats().held_bytes < before / 2, "{largest}, {chunked}: {before}, {:?}", pool.stats());
            assert!(rig.all_intact(&kept, &stream));
        });
    }
}

#[test]
fn a_pool_at_its_limit_packs_without_going_past_it() {
    Rig::sim(|rig| {
        let (pool, stream) = (rig.pool_within(64 * MIB), rig.stream());
        let [freed, mut kept] = rig.stripes(&pool, 64, MIB, &stream);
        rig.free_all(&pool, freed, &stream);
        assert_eq!(pool.trim(0).unwrap().held_bytes, 64 * MIB);
        pack(&pool, &mut kept, 8 * MIB, &stream);
        assert_tight(&pool, 0, "at the limit");
        assert!(pool.stats().peak_held_bytes == 64 * MIB && rig.all_intact(&kept, &stream));
    });
}
