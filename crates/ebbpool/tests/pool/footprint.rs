//! By default a long block is put together from scattered free memory, rather than grow the pool past peak demand.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use ebbpool::sim::{Call, Outcome};
use ebbpool::{Pool, Stream};

use crate::rig::{Filled, Kind, Rig, out_of_memory};
use crate::{GIB, MIB};

cases!(on [sim, host, cuda]:
    a_long_block_is_made_of_holes_and_a_trim_still_returns_everything,
    a_short_block_grows_the_pool,
    a_slack_a_soft_limit_or_a_low_limit_lets_the_pool_grow_instead,
    holes_that_a_busy_stream_left_are_used_only_after_its_work,
);

/// Leaves `count` holes of `size` between as many live blocks, and returns those.
fn holes(rig: &Rig, pool: &Pool, count: usize, size: u64, stream: &Stream) -> Vec<Filled> {
    let [freed, kept] = rig.stripes(pool, 2 * count, size, stream);
    rig.free_all(pool, freed, stream);
    kept
}

fn a_long_block_is_made_of_holes_and_a_trim_still_returns_everything(rig: &Rig) {
    let (pool, stream) = (rig.pool(), rig.stream());
    let mut kept = holes(rig, &pool, 4, 64 * MIB, &stream);
    kept.push(rig.filled(&pool, 256 * MIB, &stream));
    let stats = pool.stats();
    assert!(stats.pages_moved > 0 && stats.held_bytes <= (512 + 11 + 64) * MIB, "{stats:?}");
    assert!(rig.all_intact(&kept, &stream));
    rig.free_all(&pool, kept, &stream);
    assert_eq!(pool.trim(0).unwrap().held_bytes, 0);
}

fn a_short_block_grows_the_pool(rig: &Rig) {
    for (size, moves) in [(16 * MIB - 256, false), (16 * MIB, true)] {
        let (pool, stream) = (rig.pool(), rig.stream());
        let mut kept = holes(rig, &pool, 16, 8 * MIB, &stream);
        kept.extend((0..8).map(|_| rig.filled(&pool, size, &stream)));
        assert_eq!(pool.stats().pages_moved > 0, moves, "{size}");
        assert!(rig.all_intact(&kept, &stream));
    }
}

fn a_slack_a_soft_limit_or_a_low_limit_lets_the_pool_grow_instead(rig: &Rig) {
    for builder in [rig.builder().slack(1.0), rig.builder().soft_limit(GIB), rig.builder().limit(GIB)] {
        let (pool, stream) = (builder.build().unwrap(), rig.stream());
        let _kept = (holes(rig, &pool, 4, 64 * MIB, &stream), rig.filled(&pool, 256 * MIB, &stream));
        assert_eq!((pool.stats().pages_moved, pool.stats().held_bytes), (0, 768 * MIB));
    }
}

fn holes_that_a_busy_stream_left_are_used_only_after_its_work(rig: &Rig) {
    for kind in Kind::ALL {
        let (pool, a, b) = (rig.pool(), rig.stream_of(kind), rig.stream());
        let [freed, kept] = rig.stripes(&pool, 16, 64 * MIB, &a);
        rig.finish_work();
        // For less long than the host waits before the pool grows.
        rig.lag(&a, 2_000_000);
        for filled in freed {
            rig.free_busy(&pool, filled.block, &a);
        }
        let moved = rig.filled(&pool, 512 * MIB, &b);
        let stats = pool.stats();
        assert!(stats.pages_moved > 0 && stats.held_bytes < 1536 * MIB, "{kind:?}: {stats:?}");
        assert!(rig.is_intact(&moved, &b) && rig.all_intact(&kept, &a), "{kind:?}");
    }
}

#[test]
fn a_request_that_the_device_is_too_short_for_takes_nothing() {
    Rig::sim_of(8 * GIB, |rig| {
        let (neighbour, pool, stream) = (rig.pool(), rig.pool(), rig.stream());
        let _taken = neighbour.allocate(3 * GIB, &stream).unwrap();
        out_of_memory(pool.allocate(6 * GIB, &stream));
        assert_eq!(pool.stats().peak_held_bytes, 0);
    });
}

#[test]
fn an_alias_that_the_driver_refuses_gives_way_to_growth() {
    for outcome in [Outcome::Fail, Outcome::DeviceFull] {
        Rig::sim(|rig| {
            let (pool, stream) = (rig.pool(), rig.stream());
            let mut kept = holes(rig, &pool, 4, 64 * MIB, &stream);
            // Growth maps each handle straight after creating it, and an alias creates none.
            let is_new = AtomicBool::new(false);
            rig.simulator().unwrap().intercept(move |call| {
                let is_growth = is_new.swap(call == Call::Create, Relaxed);
                if call == Call::Map && !is_growth { outcome } else { Outcome::Proceed }
            });
            kept.push(rig.filled(&pool, 256 * MIB, &stream));
            assert_eq!((pool.stats().pages_moved, pool.stats().held_bytes), (0, 768 * MIB));
            assert!(rig.all_intact(&kept, &stream));
        });
    }
}

#[test]
fn short_rounds_on_several_streams_get_warm_after_an_alias() {
    for count in [2, 4] {
        Rig::sim(|rig| {
            let (pool, streams) = (rig.pool(), Vec::from_iter((0..count).map(|_| rig.stream())));
            let mut kept = holes(rig, &pool, 4, 64 * MIB, &streams[0]);
            kept.push(rig.filled(&pool, 256 * MIB, &streams[0]));
            rig.free_all(&pool, kept, &streams[0]);
            streams[0].synchronize().unwrap();
            let rounds = || {
                for _ in 0..500 {
                    let blocks: Vec<_> = streams.iter().map(|on| (pool.allocate(256 * MIB, on).unwrap(), on)).collect();
                    blocks.into_iter().for_each(|(block, on)| pool.free(block, on).unwrap());
                }
                pool.stats().driver_calls
            };
            assert_eq!(rounds(), rounds(), "{count} streams");
            assert!(pool.stats().pages_moved > 0);
        });
    }
}
