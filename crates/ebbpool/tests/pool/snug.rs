//! By default a long block is put together from scattered free memory, rather than grow the pool past peak demand.

use ebbpool::{Pool, Stream};

use crate::rig::{Filled, Kind, Rig};
use crate::{GIB, MIB};

cases!(on [sim, host, cuda]:
    a_long_block_is_made_of_holes_and_a_trim_still_returns_everything,
    a_short_block_grows_the_pool,
    a_slack_or_a_low_limit_lets_the_pool_grow_instead,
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

fn a_slack_or_a_low_limit_lets_the_pool_grow_instead(rig: &Rig) {
    for builder in [rig.builder().slack(1.0), rig.builder().limit(GIB)] {
        let (pool, stream) = (builder.build().unwrap(), rig.stream());
        let _kept = (holes(rig, &pool, 4, 64 * MIB, &stream), rig.filled(&pool, 256 * MIB, &stream));
        assert_eq!((pool.stats().pages_moved, pool.stats().held_bytes), (0, 768 * MIB));
    }
}

fn holes_that_a_busy_stream_left_are_used_only_after_its_work(rig: &Rig) {
    for kind in Kind::ALL {
        let (pool, a, b) = (rig.pool(), rig.stream_of(kind), rig.stream());
        let [freed, kept] = rig.stripes(&pool, 16, 64 * MIB, &a);
        let stall = rig.stall(&a);
        for filled in freed {
            rig.free_busy(&pool, filled.block, &a);
        }
        let moved = rig.filled(&pool, 512 * MIB, &b);
        drop(stall);
        let stats = pool.stats();
        assert!(stats.pages_moved > 0 && stats.held_bytes < 1536 * MIB, "{kind:?}: {stats:?}");
        assert!(rig.is_intact(&moved, &b) && rig.all_intact(&kept, &a), "{kind:?}");
    }
}
