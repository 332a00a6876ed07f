//! Moving free pages: work that is queued on their old addresses, and the life of the new ones.

use ebbpool::Pool;

use crate::MIB;
use crate::rig::{Dice, Kind, Rig, out_of_memory, span};

cases!(on [sim, host, cuda]:
    moved_pages_are_used_only_after_the_work_on_their_old_addresses,
    old_addresses_are_used_only_after_the_work_on_the_moved_pages,
    a_moved_block_outlives_its_stream,
    a_moved_block_is_aligned_on_request,
    a_page_that_gave_both_ends_of_a_block_is_never_handed_out_twice,
);

const LIMIT: u64 = 64 * MIB;

fn moved_pages_are_used_only_after_the_work_on_their_old_addresses(rig: &Rig) {
    for kinds in Kind::pairs() {
        let (pool, a, b) = (rig.pool_within(LIMIT), rig.stream_of(kinds.0), rig.stream_of(kinds.1));
        let [freed, kept] = rig.stripes(&pool, 8, LIMIT / 8, &a);
        let stall = rig.stall(&a);
        for filled in freed {
            rig.free_busy(&pool, filled.block, &a);
        }
        let moved = rig.filled(&pool, LIMIT / 2, &b);
        drop(stall);
        assert!(pool.stats().pages_moved > 0, "{kinds:?}");
        assert!(rig.is_intact(&moved, &b) && kept.iter().all(|filled| rig.is_intact(filled, &a)), "{kinds:?}");
    }
}

fn old_addresses_are_used_only_after_the_work_on_the_moved_pages(rig: &Rig) {
    for kind in Kind::ALL {
        let (pool, a, b) = (rig.pool_within(LIMIT), rig.stream_of(kind), rig.stream());
        let [freed, _kept] = rig.stripes(&pool, 8, LIMIT / 8, &a);
        freed.into_iter().for_each(|filled| pool.free(filled.block, &a).unwrap());
        let moved = pool.allocate(LIMIT / 2, &a).unwrap();
        let stall = rig.stall(&a);
        rig.free_busy(&pool, moved, &a);
        // The stream's end must not unmap the addresses that its kernel has yet to write to.
        drop(a);
        let again = [(); 4].map(|()| rig.filled(&pool, LIMIT / 8, &b));
        drop(stall);
        let stats = pool.stats();
        assert!(stats.pages_moved > 0 && stats.live_bytes == stats.held_bytes, "{kind:?}: {stats:?}");
        assert!(again.iter().all(|filled| rig.is_intact(filled, &b)), "{kind:?}");
    }
}

fn a_moved_block_outlives_its_stream(rig: &Rig) {
    for kind in Kind::ALL {
        let (pool, a, b) = (rig.pool_within(LIMIT), rig.stream_of(kind), rig.stream());
        let [freed, _kept] = rig.stripes(&pool, 8, LIMIT / 8, &a);
        freed.into_iter().for_each(|filled| pool.free(filled.block, &a).unwrap());
        let moved = rig.filled(&pool, LIMIT / 2, &a);
        assert!(pool.stats().pages_moved > 0);
        b.wait_for(&a).unwrap();
        drop(a);
        assert!(rig.is_intact(&moved, &b), "{kind:?}");
        pool.free(moved.block, &b).unwrap();
        assert!(rig.is_intact(&rig.filled(&pool, LIMIT / 2, &b), &b), "{kind:?}");
    }
}

fn a_moved_block_is_aligned_on_request(rig: &Rig) {
    let (pool, stream) = (rig.pool_within(LIMIT), rig.stream());
    let [freed, _kept] = rig.stripes(&pool, 8, LIMIT / 8, &stream);
    freed.into_iter().for_each(|filled| pool.free(filled.block, &stream).unwrap());
    for align in [512, 16 * MIB, 1024 * MIB] {
        let moved = rig.fill(pool.allocate_aligned(LIMIT / 2, align, &stream).unwrap(), &stream);
        assert_eq!(moved.block.address() % align, 0);
        assert!(pool.stats().pages_moved > 0 && rig.is_intact(&moved, &stream));
        pool.free(moved.block, &stream).unwrap();
    }
}

/// A live block in the middle of a page leaves one free range that ends in that page and another that starts
/// there. A block made of both has the page mapped at its start and at its end.
fn a_page_that_gave_both_ends_of_a_block_is_never_handed_out_twice(rig: &Rig) {
    const HALF: u64 = MIB / 2;
    let (pool, stream) =
        (Pool::builder(&rig.device).limit(10 * MIB).initial_size(10 * MIB).build().unwrap(), rig.stream());
    let [below, middle, above] = [9 * HALF, 2 * HALF, 9 * HALF].map(|size| pool.allocate(size, &stream).unwrap());
    assert_eq!((span(&below).end, span(&middle).end), (middle.address(), above.address()));
    [below, above].into_iter().for_each(|block| pool.free(block, &stream).unwrap());
    let around = rig.filled(&pool, 18 * HALF, &stream);
    assert!(pool.stats().pages_moved > 0 && rig.is_intact(&around, &stream));

    [around.block, middle].into_iter().for_each(|block| pool.free(block, &stream).unwrap());
    out_of_memory(pool.allocate(11 * MIB, &stream));
    pool.check();
}

#[test]
fn a_long_life_at_the_limit_uses_a_bounded_number_of_addresses() {
    Rig::sim(|rig| {
        let (pool, stream, sim) = (rig.pool_within(LIMIT), rig.stream(), rig.simulator().unwrap());
        let (mut dice, mut live) = (Dice(7), Vec::new());
        let mut after = |steps| {
            for _ in 0..steps {
                match pool.allocate(MIB + dice.below(16 * MIB), &stream) {
                    Ok(block) => live.push(block),
                    Err(_) => {
                        rig.free_busy(&pool, live.swap_remove(dice.below(live.len() as u64) as usize), &stream);
                    }
                }
            }
            (pool.stats(), sim.usage())
        };
        let ((early, early_usage), (late, late_usage)) = (after(4_000), after(16_000));
        assert!(late.pages_moved > 3 * early.pages_moved, "{early:?} {late:?}");
        assert!(late_usage.mappings < 2 * early_usage.mappings, "{early_usage:?} {late_usage:?}");
        assert!(late_usage.reserved_bytes < 2 * early_usage.reserved_bytes, "{early_usage:?} {late_usage:?}");
        assert!(late.bookkeeping_bytes < 2 * early.bookkeeping_bytes, "{early:?} {late:?}");
    });
}
