//! Memory on its way back to the driver, and the release thread, beside the program's own calls.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use ebbpool::{Pool, Release, Stream};
use shuttle::thread;

use crate::world::{PAGE, World, below, explore, together};

/// One thread needs an alias, another frees the pages between its pieces and takes them again, and a third does `beside`.
fn remap(world: &World, pool: &Pool, beside: &(dyn Fn() + Sync)) -> u64 {
    let (a, b) = (world.stream(), world.stream());
    let between = world.scatter(pool, &b);
    thread::scope(|scope| {
        scope.spawn(|| (0..2).for_each(|_| world.free(pool, world.take(pool, 2 * PAGE, &a), &a)));
        scope.spawn(|| {
            between.into_iter().for_each(|filled| world.free(pool, filled, &b));
            world.free(pool, world.take(pool, 2 * PAGE, &b), &b);
        });
        scope.spawn(beside);
    });
    pool.stats().pages_moved
}

#[test]
fn trims_run_beside_allocations_and_an_alias() {
    static MOVED: AtomicU64 = AtomicU64::new(0);
    explore(|world| {
        let pool = world.within(4).build().unwrap();
        let trim = || _ = if below(2) == 0 { pool.trim(0) } else { pool.try_trim(0) }.unwrap();
        MOVED.fetch_add(remap(world, &pool, &|| (0..2).for_each(|_| trim())), Relaxed);
        world.audit(&pool);
    });
    assert!(MOVED.load(Relaxed) > 0);
}

#[test]
fn the_release_thread_runs_beside_allocations_and_an_alias() {
    static MOVED: AtomicU64 = AtomicU64::new(0);
    explore(|world| {
        let pool = world.releasing_within(4).build().unwrap();
        MOVED.fetch_add(remap(world, &pool, &|| pool.check()), Relaxed);
        world.await_release();
        world.audit(&pool);
    });
    assert!(MOVED.load(Relaxed) > 0);
}

#[test]
fn two_trims_each_return_only_when_the_memory_is_back() {
    explore(|world| {
        let (pool, stream) = (world.within(4).build().unwrap(), world.stream());
        world.churn(&pool, 4, &stream);
        let trim = || assert_eq!((pool.trim(0).unwrap().held_bytes, world.sim.usage().held_bytes), (0, 0));
        together([&trim, &trim]);
        world.audit(&pool);
    });
}

#[test]
fn the_release_thread_wakes_for_memory_taken_just_as_it_goes_to_sleep() {
    explore(|world| {
        // In the other modes a free may do the release itself.
        let (pool, stream) = (world.within(2).release(Release::Auto).build().unwrap(), world.stream());
        for _ in 0..6 {
            world.free(&pool, world.take(&pool, PAGE, &stream), &stream);
            world.await_release();
        }
        world.audit(&pool);
    });
}

#[test]
fn streams_end_while_the_release_thread_takes_their_memory() {
    explore(|world| {
        let pool = world.releasing_within(2).build().unwrap();
        let work = || (0..2).for_each(|_| world.churn(&pool, 1, &world.stream()));
        together([&work, &work]);
        world.await_release();
        world.audit(&pool);
    });
}

#[test]
fn a_pool_and_its_stream_are_dropped_while_the_release_thread_runs_or_sleeps() {
    explore(|world| {
        let mut pool = world.releasing_within(2);
        if below(3) == 0 {
            pool = pool.upstream(world.within(2).release(Release::Auto).build().unwrap());
        }
        let (pool, stream) = (pool.build().unwrap(), Stream::new(&world.device).unwrap());
        (0..below(3)).for_each(|_| world.free(&pool, world.take(&pool, PAGE, &stream), &stream));
        let _live = (below(3) == 0).then(|| world.take(&pool, PAGE, &stream));
        thread::scope(|scope| {
            scope.spawn(move || drop(stream));
            scope.spawn(move || drop(pool));
        });
    });
}
