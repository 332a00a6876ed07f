//! A capture that is announced just as another thread is about to record a fence, or to wait for the device.

use ebbpool::{After, Pool, Resource, Stream, source};
use shuttle::thread;

use crate::world::{PAGE, World, below, explore, together};

/// Captures a graph on a stream whose freed memory others want, and launches it.
pub fn capture(world: &World, pool: &Pool) {
    let stream = Stream::new(&world.device).unwrap();
    world.free(pool, world.take(pool, PAGE, &stream), &stream);
    let announcement = world.device.announce_capture().unwrap();
    world.sim.begin_capture(&stream).unwrap();
    let block = pool.allocate(PAGE, &stream).unwrap();
    // SAFETY: simulated memory cannot be corrupted.
    unsafe { stream.fill(block.address(), PAGE, 1) }.unwrap();
    pool.free(block, &stream).unwrap();
    let graph = world.sim.end_capture(&stream).unwrap();
    drop(announcement);
    graph.launch(&stream).unwrap();
    stream.synchronize().unwrap();
}

// During a capture, what a stream frees serves no other. So these pools have room for every block at once.

#[test]
fn a_capture_begins_beside_allocations_frees_and_a_trim() {
    explore(|world| {
        let pool = world.within(16).build().unwrap();
        let work = || {
            let stream = world.stream();
            world.churn(&pool, 2, &stream);
            let block = world.finish(world.take(&pool, PAGE, &stream), &stream);
            match below(3) {
                0 => pool.free_where_allocated(block).unwrap(),
                1 => pool.free_after(block, &stream, After::Streams(&[])).unwrap(),
                _ => pool.free_after(block, &stream, After::Device).unwrap(),
            }
        };
        together([&|| capture(world, &pool), &work, &|| _ = pool.trim(0).unwrap()]);
        world.drain(&pool);
    });
}

#[test]
fn two_captures_overlap_beside_the_release_thread() {
    explore(|world| {
        let pool = world.releasing_within(16).legacy_ipc(below(3) == 0).build().unwrap();
        together([&|| capture(world, &pool), &|| capture(world, &pool)]);
        world.drain(&pool);
    });
}

#[test]
fn another_pool_is_made_and_dropped_as_a_capture_begins() {
    explore(|world| {
        let pool = world.within(16).build().unwrap();
        thread::scope(|scope| {
            scope.spawn(|| capture(world, &pool));
            let (other, stream) = (world.within(16).legacy_ipc(below(3) == 0).build().unwrap(), world.stream());
            world.free(&other, world.take(&other, PAGE, &stream), &stream);
            let _live = (below(2) == 0).then(|| world.take(&other, PAGE, &stream));
            drop(other);
        });
        world.drain(&pool);
    });
}

/// An announcement that may begin and end inside one call of another thread.
fn brief_capture(world: &World) {
    let (stream, _announcement) = (Stream::new(&world.device).unwrap(), world.device.announce_capture().unwrap());
    world.sim.begin_capture(&stream).unwrap();
    world.sim.end_capture(&stream).unwrap();
}

#[test]
fn a_trim_succeeds_when_a_capture_comes_and_goes_as_it_returns_a_chunk() {
    explore(|world| {
        let (pool, stream) = (world.within(1).legacy_ipc(true).build().unwrap(), world.stream());
        let trim = || {
            world.free(&pool, world.take(&pool, PAGE, &stream), &stream);
            pool.trim(0).unwrap();
        };
        together([&trim, &|| (0..3).for_each(|_| brief_capture(world))]);
        world.audit(&pool);
    });
}

#[test]
fn what_is_dropped_with_a_live_block_as_captures_come_and_go_gives_it_back() {
    explore(|world| {
        let resource: Box<dyn Resource> = match below(4) {
            0 => Box::new(source::Cuda::new(&world.device).unwrap()),
            1 => Box::new(world.within(1).legacy_ipc(true).build().unwrap()),
            2 => Box::new(world.within(1).upstream(world.within(1).build().unwrap()).build().unwrap()),
            _ => Box::new(world.within(1).build().unwrap()),
        };
        let stream = world.stream();
        let _live = world.fill(resource.allocate(PAGE, &stream).unwrap(), &stream);
        thread::scope(|scope| {
            scope.spawn(move || drop(resource));
            (0..2).for_each(|_| brief_capture(world));
        });
    });
}
