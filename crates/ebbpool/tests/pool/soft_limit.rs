//! The settings that make a pool hold less than it could: the soft limit, immediate release and headroom.

use ebbpool::{Error, Release, Size, source};

use crate::rig::{Kind, Rig};
use crate::{GIB, KIB, MIB};

cases!(on [sim, host, cuda]:
    above_the_soft_limit_a_free_returns_memory_at_once,
    immediate_release_holds_only_what_is_live,
    settings_that_contradict_each_other_are_refused,
);

fn above_the_soft_limit_a_free_returns_memory_at_once(rig: &Rig) {
    for chunked in [false, true] {
        let (pool, stream) = (rig.builder().soft_limit(128 * MIB).legacy_ipc(chunked).build().unwrap(), rig.stream());
        let blocks = [(); 4].map(|()| pool.allocate(64 * MIB, &stream).unwrap());
        stream.synchronize().unwrap();
        let held = blocks.map(|block| {
            pool.free(block, &stream).unwrap();
            // It waits for the release thread, which may have got there first, and releases nothing.
            pool.trim(u64::MAX).unwrap().held_bytes / MIB
        });
        assert_eq!(held, [192, 128, 128, 128], "chunked: {chunked}");
        let calls = pool.stats().driver_calls;
        pool.free(pool.allocate(64 * MIB, &stream).unwrap(), &stream).unwrap();
        assert_eq!(pool.stats().driver_calls, calls, "under it, the pool is warm again");
    }
}

fn immediate_release_holds_only_what_is_live(rig: &Rig) {
    let (pool, stream) = (rig.builder().release(Release::Immediate).build().unwrap(), rig.stream());
    let held = || pool.trim(u64::MAX).unwrap().held_bytes;
    for size in [KIB, MIB, 100 * MIB] {
        let [first, second] = [(); 2].map(|()| pool.allocate(size, &stream).unwrap());
        pool.free(first, &stream).unwrap();
        assert_eq!(held(), size.next_multiple_of(2 * MIB));
        pool.free(second, &stream).unwrap();
        assert_eq!(held(), 0);
    }
}

fn settings_that_contradict_each_other_are_refused(rig: &Rig) {
    let elsewhere = source::Cuda::new(&ebbpool::sim::Sim::new(GIB).device()).unwrap();
    let contradictions = [
        (rig.builder().soft_limit(GIB).release(Release::Never), "release is turned off"),
        (rig.builder().soft_limit(GIB).initial_size(2 * GIB), "above the soft limit"),
        (rig.builder().legacy_ipc(true).upstream(rig.pool()), "only one of the two"),
        (rig.builder().upstream(elsewhere), "another device"),
        (rig.builder().headroom(Size::Share(f64::NAN)), "NaN"),
        (rig.builder().soft_limit(Size::Share(-1.0)), "-1"),
    ];
    for (builder, reason) in contradictions {
        let refused = builder.build().unwrap_err();
        assert!(matches!(&refused, Error::InvalidArgument(why) if why.contains(reason)), "{refused}");
    }
}

#[test]
fn above_the_soft_limit_busy_memory_goes_soon_after_its_work() {
    for kinds in Kind::pairs() {
        Rig::sim(|rig| {
            let pool = rig.builder().soft_limit(32 * MIB).build().unwrap();
            let (a, b) = (rig.stream_of(kinds.0), rig.stream_of(kinds.1));
            let [own, other] = [(); 2].map(|()| pool.allocate(64 * MIB, &a).unwrap());
            rig.advance(0.1);
            rig.free_busy(&pool, own, &a);
            rig.free_busy(&pool, other, &b);
            rig.advance(0.1);
            assert_eq!(pool.stats().held_bytes, 128 * MIB);
            rig.simulator().unwrap().run();
            rig.advance(0.02);
            assert_eq!(pool.stats().held_bytes, 32 * MIB, "{kinds:?}");
        });
    }
}

#[test]
fn pages_move_before_the_headroom_is_taken_and_it_is_taken_before_failing() {
    for (headroom, free_bytes) in [(0, 128 * MIB), (200 * MIB, 256 * MIB)] {
        Rig::sim_of(GIB, |rig| {
            // With so much slack, only the headroom can make pages move.
            let (pool, stream) = (rig.builder().headroom(headroom).slack(9.0).build().unwrap(), rig.stream());
            let [freed, mut kept] = rig.stripes(&pool, 12, 64 * MIB, &stream);
            rig.free_all(&pool, freed, &stream);
            kept.push(rig.filled(&pool, 128 * MIB, &stream));
            assert_eq!(rig.device.memory().unwrap().free_bytes, free_bytes);
            assert_eq!(pool.stats().pages_moved > 0, headroom > 0);
            kept.push(rig.filled(&pool, 512 * MIB, &stream));
            assert!(pool.stats().live_bytes == GIB && rig.all_intact(&kept, &stream));
        });
    }
}
