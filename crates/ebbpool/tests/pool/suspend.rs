//! Suspending and resuming: live memory leaves the device and comes back, and no address or kept byte changes.

use ebbpool::sim::Call;
use ebbpool::{Error, Pool, Release, Resource, Selection, Stream};

use crate::rig::faults::{WAYS_TO_FAIL, for_each_call, with_failure};
use crate::rig::{Dice, Filled, Kind, Rig, compact, out_of_memory, relocate, resume, suspend};
use crate::{GIB, KIB, MIB};

cases!(on [sim, host, cuda]:
    only_live_pages_go_to_the_host_and_all_come_back,
    frees_and_allocations_work_meanwhile,
    a_block_in_an_alias_leaves_and_comes_back,
    tags_go_and_come_apart_and_discarded_memory_is_zeros,
    a_resume_with_no_room_brings_nothing_and_can_be_retried,
    registered_memory_stays,
    a_block_that_is_partly_registered_is_not_discarded,
    prepared_and_kept_host_memory_serves_the_next_suspend,
);

fn all() -> Selection {
    Selection::all()
}

fn only(tag: &str) -> Selection {
    Selection::tags([tag])
}

fn tagged(rig: &Rig, pool: &Pool, tag: &str, size: u64, stream: &Stream) -> Filled {
    let _scope = pool.tag(tag).unwrap();
    rig.filled(pool, size, stream)
}

fn is_zeros(filled: &Filled, stream: &Stream) -> bool {
    let mut bytes = vec![1; filled.block.size() as usize];
    // SAFETY: the block is live, and its work is over.
    unsafe { stream.read(filled.block.address(), &mut bytes) }.unwrap();
    bytes == vec![0; bytes.len()]
}

fn only_live_pages_go_to_the_host_and_all_come_back(rig: &Rig) {
    for (kind, largest) in Kind::ALL.into_iter().zip([MIB, 4 * MIB, 16 * MIB, 32 * MIB]) {
        let (pool, stream) = (rig.quiet_pool(), rig.stream_of(kind));
        rig.grow(&pool, 8, &stream);
        let kept = rig.survivors(&pool, 32 * largest, largest, &stream);
        let (touched, live) = (pool.touched_bytes(), pool.stats().live_bytes);

        for copied in [touched, 0] {
            let (report, stats) = (suspend(&pool, &all()).unwrap(), pool.stats());
            assert_eq!((report.copied_bytes, report.held_bytes, report.skipped_bytes), (copied, 0, 0), "{kind:?}");
            assert_eq!((stats.suspended_bytes, stats.held_bytes, stats.live_bytes), (touched, 0, live));
        }
        rig.simulator().inspect(|sim| assert_eq!((sim.usage().held_bytes, sim.usage().host_bytes), (0, touched)));
        assert!(touched > 0 && rig.all_intact(&kept, &stream));
        let kept: Vec<_> = kept.into_iter().map(|filled| rig.fill(filled.block, &stream)).collect();

        for restored in [touched, 0] {
            assert_eq!(resume(&pool, &all()).unwrap().restored_bytes, restored);
            assert_eq!((pool.stats().suspended_bytes, pool.stats().held_bytes), (0, touched));
        }
        rig.simulator().inspect(|sim| assert_eq!(sim.usage().host_bytes, 0));
        pool.check();
        assert!(rig.all_intact(&kept, &stream), "{kind:?}");
    }
}

fn frees_and_allocations_work_meanwhile(rig: &Rig) {
    let (pool, a, b) = (rig.pool_within(64 * MIB), rig.stream(), rig.stream());
    let [first, second, small, other] = [30 * MIB, 30 * MIB, KIB, KIB].map(|size| rig.filled(&pool, size, &a));
    suspend(&pool, &all()).unwrap();
    rig.free_all(&pool, [first], &a);
    rig.free_all(&pool, [small], &b);
    assert_eq!((pool.trim(0).unwrap().held_bytes, pool.stats().suspended_bytes), (0, 32 * MIB));

    let new = [KIB, 62 * MIB].map(|size| rig.filled(&pool, size, &a));
    assert_eq!((pool.stats().held_bytes, pool.stats().peak_live_bytes > 92 * MIB), (64 * MIB, true));
    pool.check();
    assert!(rig.all_intact(&new, &a));
    rig.free_all(&pool, new, &a);
    resume(&pool, &all()).unwrap();
    assert!(rig.all_intact(&[second, other], &a));
}

fn a_block_in_an_alias_leaves_and_comes_back(rig: &Rig) {
    let (pool, stream) = (rig.pool_within(64 * MIB), rig.stream());
    let [freed, mut kept] = rig.stripes(&pool, 8, 8 * MIB, &stream);
    rig.free_all(&pool, freed, &stream);
    kept.push(rig.filled(&pool, 27 * MIB, &stream));
    assert!(pool.stats().pages_moved > 0);
    assert_eq!(suspend(&pool, &all()).unwrap().held_bytes, 0);
    assert!(rig.all_intact(&kept, &stream));
    assert_eq!(resume(&pool, &all()).unwrap().held_bytes, 60 * MIB);
    assert!(rig.all_intact(&kept, &stream));
    rig.free_all(&pool, kept, &stream);
    assert!(rig.is_intact(&rig.filled(&pool, 64 * MIB, &stream), &stream));
}

/// Three blocks side by side on large handles, which share a page at each border.
fn neighbours(rig: &Rig, pool: &Pool, stream: &Stream) -> [Filled; 3] {
    rig.grow(pool, 2, stream);
    let weights = tagged(rig, pool, "weights", 11 * MIB, stream);
    [weights, tagged(rig, pool, "cache", 30 * MIB, stream), rig.filled(pool, 9 * MIB, stream)]
}

fn tags_go_and_come_apart_and_discarded_memory_is_zeros(rig: &Rig) {
    let (pool, stream) = (rig.quiet_pool(), rig.stream());
    let [weights, cache, plain] = neighbours(rig, &pool, &stream);
    let places =
        || [pool.stats().held_bytes, pool.stats().suspended_bytes, pool.stats().discarded_bytes].map(|n| n / MIB);

    let report = suspend(&pool, &only("weights")).unwrap();
    assert_eq!((report.copied_bytes, report.skipped_bytes, places()[1]), (10 * MIB, MIB, 10));
    assert_eq!(suspend(&pool, &all().discard(["cache"])).unwrap().discarded_bytes, 30 * MIB);
    assert_eq!(places(), [0, 22, 28]);
    let cache = rig.fill(cache.block, &stream);
    let late = tagged(rig, &pool, "cache", 4 * MIB, &stream);

    assert_eq!((resume(&pool, &only("weights")).unwrap().zeroed_bytes, places()), (0, [16, 10, 28]));
    assert_eq!((resume(&pool, &only("cache")).unwrap().zeroed_bytes, places()), (30 * MIB, [46, 8, 0]));
    assert!(is_zeros(&cache, &stream));
    let cache = rig.fill(cache.block, &stream);
    assert_eq!((resume(&pool, &all()).unwrap().zeroed_bytes, places()), (0, [54, 0, 0]));
    assert!(rig.all_intact(&[weights, cache, plain, late], &stream));
}

fn a_resume_with_no_room_brings_nothing_and_can_be_retried(rig: &Rig) {
    let (pool, stream) = (rig.pool_within(32 * MIB), rig.stream());
    let kept = [(); 3].map(|()| rig.filled(&pool, 8 * MIB, &stream));
    suspend(&pool, &all()).unwrap();
    let rival = pool.allocate(10 * MIB, &stream).unwrap();
    assert_eq!(out_of_memory(resume(&pool, &all())).requested_bytes, 24 * MIB);
    assert_eq!((pool.stats().suspended_bytes, pool.stats().held_bytes), (24 * MIB, 10 * MIB));
    rig.free_busy(&pool, rival, &stream);
    assert_eq!(resume(&pool, &all()).unwrap().held_bytes, 24 * MIB);
    assert!(rig.all_intact(&kept, &stream));
}

fn registered_memory_stays(rig: &Rig) {
    let (pool, stream) = (rig.quiet_pool(), rig.stream());
    let mut kept = rig.sparse(&pool, 1, &stream);
    kept.push(rig.filled(&pool, 64 * MIB, &stream));
    let at = kept[0].block.address();
    assert!(matches!(pool.mark_registered(at, 64 * GIB), Err(Error::InvalidArgument(_))));
    pool.mark_registered(at, 3 * MIB).unwrap();
    let report = suspend(&pool, &all()).unwrap();
    assert!(report.held_bytes == 32 * MIB && report.shared_bytes >= 3 * MIB && report.copied_bytes > 0, "{report:?}");
    assert_eq!(compact(&pool).unwrap().copied_bytes, 0);

    pool.unmark_registered(at).unwrap();
    assert!(pool.unmark_registered(at).is_err());
    assert_eq!(suspend(&pool, &all()).unwrap().held_bytes, 0);
    assert!(pool.mark_registered(at, 1).unwrap_err().to_string().contains("resume"));
    assert!(rig.all_intact(&kept, &stream));
}

fn a_block_that_is_partly_registered_is_not_discarded(rig: &Rig) {
    let (pool, stream) = (rig.quiet_pool(), rig.stream());
    let cache = tagged(rig, &pool, "cache", 96 * MIB, &stream);
    pool.mark_registered(cache.block.address(), MIB).unwrap();
    let report = suspend(&pool, &all().discard(["cache"])).unwrap();
    assert!(report.discarded_bytes == 0 && report.copied_bytes + report.held_bytes == 96 * MIB, "{report:?}");
    resume(&pool, &all()).unwrap();
    assert!(rig.is_intact(&cache, &stream));
}

fn prepared_and_kept_host_memory_serves_the_next_suspend(rig: &Rig) {
    for keeps in [false, true] {
        let pool = rig.builder().keep_host_memory(keeps).release(Release::Never).build().unwrap();
        let (stream, spare) = (rig.stream(), || pool.stats().spare_host_bytes / MIB);
        let mut kept = rig.sparse(&pool, 3, &stream);
        pool.prepare_suspend(&all()).unwrap();
        pool.prepare_suspend(&all()).unwrap();
        resume(&pool, &all()).unwrap();
        assert_eq!(spare(), 12);
        rig.simulator().inspect(|sim| sim.set_host_memory(12 * MIB));
        assert_eq!((suspend(&pool, &all()).unwrap().held_bytes, spare()), (0, 0));
        resume(&pool, &all()).unwrap();
        assert_eq!(spare(), if keeps { 12 } else { 0 });

        // Spare handles of the wrong length make way.
        rig.simulator().inspect(|sim| sim.set_host_memory(GIB));
        rig.free_all(&pool, kept.drain(..), &stream);
        stream.synchronize().unwrap();
        pool.try_trim(0).unwrap();
        let large = rig.filled(&pool, 32 * MIB, &stream);
        assert_eq!((suspend(&pool, &all()).unwrap().copied_bytes, spare()), (32 * MIB, 0));
        assert!(rig.is_intact(&large, &stream));

        resume(&pool, &all()).unwrap();
        rig.free_all(&pool, [large], &stream);
        pool.trim(0).unwrap();
        assert_eq!(spare(), 0);
    }
}

#[test]
fn too_little_host_memory_is_an_error_before_anything_is_lost() {
    Rig::sim(|rig| {
        let (pool, stream, sim) = (rig.pool(), rig.stream(), rig.simulator().unwrap());
        let kept = [tagged(rig, &pool, "cache", GIB, &stream), rig.filled(&pool, GIB, &stream)];
        sim.set_host_memory(GIB);
        for outcome in [suspend(&pool, &all().discard(["cache"])).map(drop), pool.prepare_suspend(&all())] {
            let error = out_of_memory(outcome);
            assert_eq!((error.host_free_bytes, error.live_bytes, sim.usage().host_bytes), (Some(GIB), 2 * GIB, 0));
            assert!(error.to_string().starts_with("out of host memory"), "{error}");
        }
        assert!(resume(&pool, &all()).unwrap().zeroed_bytes == 0 && rig.all_intact(&kept, &stream));
    });
}

#[test]
fn a_host_that_fills_up_meanwhile_stops_it_with_room_to_spare() {
    Rig::sim(|rig| {
        let (pool, stream, sim) = (rig.pool(), rig.stream(), rig.simulator().unwrap());
        let (kept, other) = (rig.filled(&pool, GIB, &stream), sim.clone());
        sim.intercept(move |call| {
            (call == Call::Create).then(|| other.set_host_memory(GIB + 8 * MIB));
            ebbpool::sim::Outcome::Proceed
        });
        out_of_memory(suspend(&pool, &all()));
        sim.intercept(|_| ebbpool::sim::Outcome::Proceed);
        assert!(sim.usage().host_bytes == 0 && rig.is_intact(&kept, &stream));
    });
}

#[test]
fn on_a_full_device_whole_handles_make_room_for_the_split_ones() {
    Rig::sim(|rig| {
        let (pool, stream) = (rig.quiet_pool(), rig.stream());
        rig.grow(&pool, 2, &stream);
        let kept = [tagged(rig, &pool, "weights", 40 * MIB, &stream), rig.filled(&pool, 24 * MIB, &stream)];
        let crowd = rig.crowd(0);
        assert_eq!(suspend(&pool, &only("weights")).unwrap().held_bytes, 24 * MIB);
        let _second = rig.crowd(38 * MIB);
        out_of_memory(resume(&pool, &all()));
        drop(crowd);
        assert!(resume(&pool, &all()).unwrap().restored_bytes == 40 * MIB && rig.all_intact(&kept, &stream));
    });
}

#[test]
fn a_tag_is_the_innermost_of_its_own_thread_and_ends_with_its_block() {
    Rig::sim(|rig| {
        let (pool, stream, sim) = (rig.quiet_pool(), rig.stream(), rig.simulator().unwrap());
        let outer = pool.tag("cache").unwrap();
        let inner = tagged(rig, &pool, "weights", KIB, &stream);
        let block = std::thread::scope(|scope| scope.spawn(|| pool.allocate(KIB, &stream).unwrap()).join().unwrap());
        let (mut moved, freed) = (rig.sparse(&pool, 2, &stream), pool.allocate(KIB, &stream).unwrap());
        drop(outer);
        let address = rig.free_busy(&pool, freed, &stream).start;
        let reused = rig.fill(pool.try_allocate(KIB, &stream).expect("the fast path is back"), &stream);
        assert!(
            reused.block.address() == address && relocate(&pool, &mut moved, GIB, &stream).unwrap().moved_blocks > 0
        );

        let kept = [inner, rig.fill(block, &stream), reused];
        assert_eq!(suspend(&pool, &all().discard(["cache"])).unwrap().discarded_bytes, 6 * MIB);
        resume(&pool, &all()).unwrap();
        assert!(rig.all_intact(&kept, &stream) && moved.iter().all(|one| is_zeros(one, &stream)));
        assert_eq!(sim.usage().host_bytes, 0);
    });
}

#[test]
fn a_graph_runs_while_its_memory_is_suspended_and_that_is_never_discarded() {
    Rig::sim(|rig| {
        let (pool, stream, sim) = (rig.pool(), rig.stream(), rig.simulator().unwrap());
        let (graph_pool, scope) = (pool.graph_pool().unwrap(), pool.tag("graphs").unwrap());
        let constant = rig.filled(&graph_pool, 4 * MIB, &stream);
        let announcement = rig.device.announce_capture().unwrap();
        sim.begin_capture(&stream).unwrap();
        let output = rig.filled(&graph_pool, 8 * MIB, &stream);
        for refused in [suspend(&pool, &all()).map(drop), resume(&pool, &all()).map(drop)] {
            assert!(matches!(refused, Err(Error::Unavailable(why)) if why.contains("capture")));
        }
        let graph = sim.end_capture(&stream).unwrap();
        drop((announcement, scope));

        let report = suspend(&pool, &Selection::tags([""; 0]).discard(["graphs"])).unwrap();
        assert_eq!((report.copied_bytes, report.discarded_bytes, report.held_bytes), (12 * MIB, 0, 0));
        graph.launch(&stream).unwrap();
        resume(&pool, &all()).unwrap();
        let blocks = [constant, output];
        assert!(rig.all_intact(&blocks, &stream));
        blocks.into_iter().for_each(|filled| graph_pool.free(filled.block, &stream).unwrap());
    });
}

#[test]
fn what_is_freed_meanwhile_goes_back_unasked() {
    Rig::sim(|rig| {
        let (pool, stream) = (rig.pool(), rig.stream());
        let [_kept, freed] = [GIB, 32 * MIB].map(|size| rig.filled(&pool, size, &stream));
        suspend(&pool, &all()).unwrap();
        rig.free_all(&pool, [freed, rig.filled(&pool, 512 * MIB, &stream)], &stream);
        rig.finish_work();
        rig.advance(60.0);
        assert_eq!((pool.stats().held_bytes, pool.stats().suspended_bytes), (0, GIB));
    });
}

#[test]
fn other_threads_may_allocate_and_free_during_the_calls() {
    Rig::sim(|rig| {
        let (pool, stream, other) = (rig.pool(), rig.stream(), rig.stream());
        let kept = rig.sparse(&pool, 2, &stream);
        drop(pool.tag("cache"));
        std::thread::scope(|scope| {
            let churn = scope.spawn(|| {
                let (mut dice, mut live) = (Dice(1), Vec::new());
                for _ in 0..3000 {
                    let _scope = (dice.below(2) == 0).then(|| pool.tag("cache").unwrap());
                    live.push(pool.allocate(dice.size(23), &other).unwrap());
                    (live.len() > 8).then(|| pool.free(live.swap_remove(dice.below(8) as usize), &other).unwrap());
                }
            });
            while !churn.is_finished() {
                suspend(&pool, &all().discard(["cache"])).unwrap();
                pool.check();
                resume(&pool, &all()).unwrap();
            }
        });
        assert!(pool.stats().discarded_bytes == 0 && rig.all_intact(&kept, &stream));
    });
}

#[test]
fn unknown_tags_and_chunks_are_refused() {
    Rig::sim(|rig| {
        let pool = rig.pool();
        drop(pool.tag("cache").unwrap());
        let message = suspend(&pool, &all().discard(["cahce"])).unwrap_err().to_string();
        assert!(message.contains("\"cahce\"") && message.contains("\"cache\""), "{message}");
        let chunked = rig.builder().legacy_ipc(true);
        assert!(matches!(suspend(&chunked.clone().build().unwrap(), &all()), Err(Error::Unavailable(_))));
        assert!(matches!(chunked.spill(GIB).build(), Err(Error::InvalidArgument(_))));
    });
}

/// After a failure all is where it was. The heap has an alias, a handle to split, and more than one batch.
fn each_call_fails(resumes: bool, expected: &[Call]) {
    for (count, outcome) in WAYS_TO_FAIL {
        for_each_call(expected, |rig, nth| {
            let (pool, stream) = (rig.builder().keep_host_memory(count == 2).build().unwrap(), rig.stream());
            let [weights, cache, plain] = neighbours(rig, &pool, &stream);
            let mut kept = vec![weights, plain];
            let [hole, large] = [128 * MIB, 256 * MIB].map(|size| tagged(rig, &pool, "weights", size, &stream));
            rig.free_all(&pool, [hole], &stream);
            kept.extend([large, tagged(rig, &pool, "weights", 200 * MIB, &stream)]);
            assert!(pool.stats().pages_moved > 0);
            let selection = only("weights").discard(["cache"]);
            resumes.then(|| suspend(&pool, &selection).unwrap());

            let before = pool.stats().suspended_bytes;
            let (result, failed) =
                with_failure(rig.simulator().unwrap(), nth..nth + count, outcome, || match resumes {
                    true => resume(&pool, &all()).map(drop),
                    false => suspend(&pool, &selection).map(drop),
                });
            pool.try_trim(u64::MAX).unwrap();
            pool.check();
            assert!(rig.all_intact(&kept, &stream) && (failed.is_some() || result.is_ok()));
            let is_discarded = resumes || result.is_ok();
            // Only the zeros come after the pages, and the next call fills them in.
            let only_zeros_are_missing = resumes && pool.stats().suspended_bytes == 0;
            assert!(result.is_ok() || only_zeros_are_missing || pool.stats().suspended_bytes == before, "{failed:?}");

            resume(&pool, &all()).unwrap();
            assert!(rig.all_intact(&kept, &stream));
            assert_eq!(rig.is_intact(&cache, &stream), !is_discarded, "{failed:?}");
            failed
        });
    }
}

const MOVING: [Call; 8] =
    [Call::Create, Call::Map, Call::Grant, Call::Submit, Call::Record, Call::Synchronize, Call::Unmap, Call::Release];

#[test]
fn every_call_of_a_suspend_may_fail() {
    each_call_fails(false, &MOVING);
}

#[test]
fn every_call_of_a_resume_may_fail() {
    each_call_fails(true, &MOVING);
}
