//! Compacting: only the pages that live blocks touch stay, and no address or byte changes.

use ebbpool::{Compacted, Release};

use crate::rig::{Kind, Rig, compact};
use crate::{GIB, MIB};

cases!(on [sim, host, cuda]:
    exactly_the_touched_pages_stay,
    the_report_counts_the_copied_and_the_released_pages,
    a_block_in_an_alias_keeps_its_address_and_contents,
    chunks_are_only_trimmed,
);

fn figures(report: Compacted) -> [u64; 4] {
    [report.released_bytes, report.held_bytes, report.copied_bytes, report.skipped_bytes]
}

fn exactly_the_touched_pages_stay(rig: &Rig) {
    for (kind, largest) in Kind::ALL.into_iter().zip([4 * MIB, 8 * MIB, 16 * MIB, 64 * MIB]) {
        let (pool, a, b) = (rig.quiet_pool(), rig.stream_of(kind), rig.stream());
        let total = GIB.min(128 * largest);
        pool.free(pool.allocate(total, &a).unwrap(), &a).unwrap();
        let mut kept = rig.survivors(&pool, total, largest, &a);
        kept.extend(rig.survivors(&pool, total / 2, largest / 2, &b));
        let (touched, before) = (pool.touched_bytes(), pool.stats().held_bytes);
        let report = compact(&pool).unwrap();
        assert_eq!(figures(report), [before - touched, touched, report.copied_bytes, 0], "{kind:?}");
        assert!(report.copied_bytes > 0 && pool.stats().held_bytes == touched, "{kind:?}: {report:?}");
        assert_eq!(figures(compact(&pool).unwrap()), [0, touched, 0, 0]);
        pool.check();

        kept.extend(rig.survivors(&pool, total, largest, &b));
        assert!(rig.all_intact(&kept, &b), "{kind:?}");
        rig.free_all(&pool, kept, &b);
        assert_eq!(pool.trim(0).unwrap().held_bytes, 0);
    }
}

fn the_report_counts_the_copied_and_the_released_pages(rig: &Rig) {
    let (pool, stream) = (rig.quiet_pool(), rig.stream());
    let kept = rig.sparse(&pool, 4, &stream);
    assert_eq!(figures(compact(&pool).unwrap()), [112 * MIB, 16 * MIB, 16 * MIB, 0]);
    assert_eq!((pool.stats().peak_held_bytes, pool.stats().released_bytes), (132 * MIB, 112 * MIB));
    assert!(rig.all_intact(&kept, &stream));
}

fn a_block_in_an_alias_keeps_its_address_and_contents(rig: &Rig) {
    // The slack makes it remap, and is wide enough for handles of several pages.
    let (pool, stream) = (rig.builder().slack(0.1).release(Release::Never).build().unwrap(), rig.stream());
    pool.free(pool.allocate(1536 * MIB, &stream).unwrap(), &stream).unwrap();
    let [freed, mut others] = rig.stripes(&pool, 10, 149 * MIB, &stream);
    rig.free_all(&pool, freed, &stream);
    let aliased = rig.filled(&pool, 501 * MIB, &stream);
    assert!(pool.stats().pages_moved > 0);
    let neighbour = others.swap_remove(2);
    rig.free_all(&pool, others, &stream);
    let report = compact(&pool).unwrap();
    assert!(report.copied_bytes > 0 && report.held_bytes == pool.touched_bytes(), "{report:?}");
    let kept = [aliased, neighbour, rig.filled(&pool, 700 * MIB, &stream)];
    assert!(rig.all_intact(&kept, &stream));
    rig.free_all(&pool, kept, &stream);
    assert!(rig.is_intact(&rig.filled(&pool, 1400 * MIB, &stream), &stream));
}

fn chunks_are_only_trimmed(rig: &Rig) {
    let (pool, stream) = (rig.builder().legacy_ipc(true).release(Release::Never).build().unwrap(), rig.stream());
    let kept = rig.sparse(&pool, 2, &stream);
    rig.free_busy(&pool, pool.allocate(100 * MIB, &stream).unwrap(), &stream);
    assert_eq!(figures(compact(&pool).unwrap()), [100 * MIB, 64 * MIB, 0, 0]);
    assert!(rig.all_intact(&kept, &stream));
}

#[test]
fn a_full_device_skips_handles_and_room_for_one_is_enough_for_all() {
    Rig::sim(|rig| {
        let (pool, stream) = (rig.pool(), rig.stream());
        let kept = rig.sparse(&pool, 4, &stream);
        let crowd = rig.crowd(2 * MIB);
        assert_eq!(figures(compact(&pool).unwrap()), [0, 128 * MIB, 0, 112 * MIB]);
        assert!(rig.all_intact(&kept, &stream));
        drop(crowd);
        let _crowd = rig.crowd(4 * MIB);
        assert_eq!(figures(compact(&pool).unwrap()), [112 * MIB, 16 * MIB, 16 * MIB, 0]);
        assert!(rig.all_intact(&kept, &stream));
    });
}

#[test]
fn a_split_never_goes_past_the_limit() {
    Rig::sim(|rig| {
        // Handles are 8 MiB under this limit.
        let (pool, stream) = (rig.pool_within(32 * GIB), rig.stream());
        let kept = rig.sparse(&pool, 4, &stream);
        let holes = [(); 4].map(|()| rig.filled(&pool, 25 * MIB, &stream));
        let rest = pool.allocate(32 * GIB - 124 * MIB, &stream).unwrap();
        let skipped = 32 * GIB - pool.touched_bytes();
        assert!(skipped > 0);
        assert_eq!(figures(compact(&pool).unwrap()), [0, 32 * GIB, 0, skipped]);
        pool.free(rest, &stream).unwrap();
        assert_eq!(compact(&pool).unwrap().held_bytes, pool.touched_bytes());
        assert_eq!(pool.stats().peak_held_bytes, 32 * GIB);
        assert!(rig.all_intact(&kept, &stream) && rig.all_intact(&holes, &stream));
    });
}
