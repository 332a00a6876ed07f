//! The ladder of hooks before an out-of-memory error.

use std::sync::{Arc, Mutex};
use std::thread;

use ebbpool::{Collection, Pool};

use crate::MIB;
use crate::garbage::Garbage;
use crate::rig::{Kind, Rig, out_of_memory};

cases!(on [sim, host, cuda]:
    the_ladder_is_climbed_in_order_and_only_as_far_as_needed,
    pending_frees_and_moves_come_before_any_hook,
    garbage_of_twenty_times_the_limit_completes_and_eager_frees_need_no_collection,
    a_hook_may_use_the_pool_from_any_thread_and_runs_no_other,
    a_hook_that_allocates_does_not_start_the_ladder_again,
    a_panic_in_a_hook_stops_neither_the_ladder_nor_the_next,
    threads_that_make_garbage_never_fail_though_finalizers_allocate,
    no_collector_is_asked_for_more_than_the_limit,
);

const LIMIT: u64 = 16 * MIB;

fn pool_with_no_early_collections(rig: &Rig) -> Pool {
    Pool::builder(&rig.device).limit(LIMIT).pressure(1.0).build().unwrap()
}

fn the_ladder_is_climbed_in_order_and_only_as_far_as_needed(rig: &Rig) {
    const LADDER: [&str; 4] = ["Quick", "Full", "first", "second"];
    for helps in 1..=5 {
        let (pool, s) = (pool_with_no_early_collections(rig), &rig.stream());
        let state = Arc::new(Mutex::new((Vec::new(), Some(pool.buffer::<u8>(LIMIT as usize, s).unwrap()))));
        let weak = Arc::downgrade(&state);
        let step = move |name: String| {
            let state = weak.upgrade().unwrap();
            let (steps, held) = &mut *state.lock().unwrap();
            steps.push(name);
            held.take_if(|_| steps.len() == helps);
        };
        for name in ["first", "second"] {
            let step = step.clone();
            pool.on_out_of_memory(move |lack| (lack.requested_bytes == MIB).then(|| step(name.into())).unwrap())
                .unwrap();
        }
        pool.on_collect(move |collection| step(format!("{collection:?}"))).unwrap();
        assert_eq!(pool.buffer::<u8>(MIB as usize, s).is_ok(), helps <= 4);
        assert_eq!(state.lock().unwrap().0, LADDER[..helps.min(4)]);
        let stats = pool.stats();
        assert_eq!((stats.failed_allocations, stats.collections), (u64::from(helps > 4), helps.min(2) as u64));
    }
}

fn pending_frees_and_moves_come_before_any_hook(rig: &Rig) {
    let (pool, a, b) = (pool_with_no_early_collections(rig), &rig.stream(), &rig.stream());
    let _garbage = Garbage::new(&pool, |_| true);
    let [freed, _kept] = rig.stripes(&pool, 4, LIMIT / 4, a);
    let stall = rig.stall(a);
    freed.into_iter().for_each(|filled| _ = rig.free_busy(&pool, filled.block, a));
    let _moved = rig.filled(&pool, LIMIT / 2, b);
    drop(stall);
    assert!(pool.stats().pages_moved > 0 && pool.stats().collections == 0);
}

fn garbage_of_twenty_times_the_limit_completes_and_eager_frees_need_no_collection(rig: &Rig) {
    let (pool, s) = (rig.pool_within(LIMIT), rig.stream_of(Kind::Raw));
    let garbage = Garbage::new(&pool, |collection| collection == Collection::Full);
    for _ in 0..80 {
        pool.zeroed::<u8>(LIMIT as usize / 4, &s).unwrap().free().unwrap();
        std::mem::forget(pool.scope().unwrap().zeroed::<u8>(LIMIT as usize / 4, &s).unwrap());
    }
    assert_eq!((pool.stats().collections, pool.stats().peak_live_bytes), (0, LIMIT / 4));
    (0..80).for_each(|_| garbage.make(LIMIT / 4, &s).unwrap());
    let stats = pool.stats();
    assert_eq!((stats.collections - stats.early_collections, stats.failed_allocations), (2 * 19, 0));
}

fn a_hook_may_use_the_pool_from_any_thread_and_runs_no_other(rig: &Rig) {
    let (pool, s) = (rig.pool_within(LIMIT), rig.stream());
    let (inner, stream, finished) = (pool.clone(), s.clone(), Arc::new(Mutex::new(Vec::new())));
    let log = finished.clone();
    let garbage = Garbage::new(&pool, move |collection| {
        let use_every_lock = || {
            inner.check();
            inner.trim(0).unwrap();
            assert!(inner.remove_hook(inner.on_out_of_memory(|_| {}).unwrap()));
        };
        use_every_lock();
        thread::scope(|threads| threads.spawn(use_every_lock).join().unwrap());
        out_of_memory(inner.allocate(LIMIT, &stream));
        log.lock().unwrap().push(collection);
        collection == Collection::Full
    });
    garbage.make(LIMIT / 2, &s).unwrap();
    garbage.make(LIMIT, &s).unwrap();
    assert_eq!(*finished.lock().unwrap(), [Collection::Early, Collection::Quick, Collection::Full]);
}

fn a_hook_that_allocates_does_not_start_the_ladder_again(rig: &Rig) {
    let (pool, s) = (pool_with_no_early_collections(rig), rig.stream());
    let (inner, stream) = (pool.clone(), s.clone());
    let garbage = Garbage::new(&pool, move |_| (0..3).any(|_| inner.buffer::<u8>(8, &stream).is_err()));
    garbage.make(LIMIT / 2, &s).unwrap();
    out_of_memory(garbage.make(LIMIT, &s));
    let stats = pool.stats();
    assert_eq!((stats.collections, stats.allocations, stats.failed_allocations), (2, 7, 1));
}

fn a_panic_in_a_hook_stops_neither_the_ladder_nor_the_next(rig: &Rig) {
    let (pool, s) = (pool_with_no_early_collections(rig), &rig.stream());
    let panics = pool.on_collect(|_| panic!("on purpose")).unwrap();
    pool.on_out_of_memory(|_| panic!("on purpose")).unwrap();
    let garbage = Garbage::new(&pool, |collection| collection == Collection::Full);
    (0..3).for_each(|_| garbage.make(LIMIT, s).unwrap());
    let _all = pool.allocate(LIMIT, s).unwrap();
    out_of_memory(pool.allocate(1, s));
    assert!(pool.remove_hook(panics) && !pool.remove_hook(panics));
}

fn threads_that_make_garbage_never_fail_though_finalizers_allocate(rig: &Rig) {
    let (pool, finalizers) = (rig.pool_within(4 * LIMIT), rig.stream());
    let inner = pool.clone();
    let garbage = Garbage::new(&pool, |collection| collection != Collection::Quick);
    let _allocates = Garbage::new(&pool, move |_| inner.buffer::<u8>(8, &finalizers).is_ok());
    let streams = [Kind::Owned, Kind::Owned, Kind::EveryFree, Kind::Raw].map(|kind| rig.stream_of(kind));
    thread::scope(|threads| {
        for stream in &streams {
            threads.spawn(|| (0..400).for_each(|_| garbage.make(2 * MIB, stream).unwrap()));
        }
    });
    assert!(pool.stats().collections >= 49);
    pool.check();
}

fn no_collector_is_asked_for_more_than_the_limit(rig: &Rig) {
    let (pool, s) = (pool_with_no_early_collections(rig), &rig.stream());
    let garbage = Garbage::new(&pool, |_| true);
    for size in [LIMIT + 1, u64::MAX] {
        out_of_memory(garbage.make(size, s));
    }
    assert_eq!((pool.stats().collections, pool.stats().failed_allocations), (0, 2));
}
