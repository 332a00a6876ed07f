//! A few surviving blocks must not pin most of the device.

use ebbpool::{Block, Pool, Release, Stream};

use crate::rig::{Dice, Rig, out_of_memory};
use crate::{GIB, KIB, MIB};

/// The smallest device that gets the usual handles.
const CAPACITY: u64 = 32 * GIB;

/// Allocates `total` bytes in blocks whose sizes `size` gives.
fn fill(pool: &Pool, total: u64, stream: &Stream, mut size: impl FnMut() -> u64) -> Vec<Block> {
    let (mut blocks, mut sum) = (Vec::new(), 0);
    while sum < total {
        blocks.push(pool.allocate(size(), stream).unwrap());
        sum += blocks.last().unwrap().size();
    }
    blocks
}

fn free_unless(pool: &Pool, blocks: Vec<Block>, stream: &Stream, mut survives: impl FnMut() -> bool) {
    blocks.into_iter().filter(|_| !survives()).for_each(|block| pool.free(block, stream).unwrap());
}

#[test]
fn large_blocks_fill_the_device_around_survivors_of_any_size() {
    for (least, most, percent) in [(600 * KIB, 4 * MIB, 15), (2 * MIB, 16 * MIB, 30), (16 * MIB, 64 * MIB, 15)] {
        Rig::sim_of(CAPACITY, |rig| {
            let (pool, stream, mut dice, total) = (rig.pool(), rig.stream(), Dice(most), CAPACITY / 8 * 7);
            free_unless(&pool, fill(&pool, total, &stream, || 256 * MIB), &stream, || false);
            let middle = fill(&pool, total, &stream, || least + dice.below(most - least));
            free_unless(&pool, middle, &stream, || dice.below(100) < percent);
            while pool.allocate(256 * MIB, &stream).is_ok() {}
            assert!(pool.stats().live_bytes >= CAPACITY / 5 * 4, "up to {most}: {:?}", pool.stats());
        });
    }
}

#[test]
fn small_blocks_do_not_settle_on_the_handles_that_a_huge_one_left() {
    Rig::sim_of(CAPACITY, |rig| {
        let (pool, stream, mut count) = (rig.pool(), rig.stream(), 0..);
        pool.free(pool.allocate(28 * GIB, &stream).unwrap(), &stream).unwrap();
        free_unless(&pool, fill(&pool, 28 * GIB, &stream, || MIB), &stream, || count.next().unwrap() % 32 == 0);
        assert_eq!(pool.trim(0).unwrap().held_bytes, 28 * GIB / 16, "each pins one page");
    });
}

#[test]
fn on_a_full_device_the_longest_handles_make_room_for_pages() {
    Rig::sim_of(CAPACITY, |rig| {
        let (pool, stream, mut count) = (rig.pool(), rig.stream(), 0..);
        let first = fill(&pool, 5 * GIB, &stream, || GIB);
        let _others = rig.crowd(0);
        free_unless(&pool, first, &stream, || false);
        free_unless(&pool, fill(&pool, 4 * GIB, &stream, || MIB), &stream, || count.next().unwrap() % 128 == 0);
        fill(&pool, 4 * GIB, &stream, || GIB);
    });
}

#[test]
fn handles_that_are_to_be_kept_are_not_exchanged_for_pages() {
    Rig::sim_of(CAPACITY, |rig| {
        for builder in [rig.builder().release(Release::Never), rig.builder().initial_size(8 * GIB)] {
            let (pool, stream) = (builder.build().unwrap(), rig.stream());
            free_unless(&pool, fill(&pool, 8 * GIB + 64 * MIB, &stream, || 64 * MIB), &stream, || false);
            for _ in 0..8192 {
                let _ = pool.allocate(MIB, &stream).unwrap();
                assert!(pool.stats().held_bytes >= 8 * GIB);
            }
        }
    });
}

#[test]
fn the_error_names_the_device_its_other_users_and_what_would_help() {
    Rig::sim_of(CAPACITY, |rig| {
        let (pool, stream, mut count) = (rig.pool(), rig.stream(), 0..);
        let _others = rig.crowd(2 * GIB);
        free_unless(&pool, fill(&pool, GIB, &stream, || MIB), &stream, || count.next().unwrap() % 2 == 0);
        let message = |size| out_of_memory(pool.allocate(size, &stream)).to_string();
        let scattered = message(1200 * MIB);
        let device = "has 32.00 GiB, of which other processes, and this one outside the pool, use 30.00 GiB. ";
        assert!(scattered.contains(device) && scattered.contains("live blocks are scattered"), "{scattered}");
        assert!(message(3 * GIB).ends_with("stop other users of the device"));
    });
}
