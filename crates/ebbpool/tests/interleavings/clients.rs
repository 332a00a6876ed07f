//! Libraries whose freed blocks are still being read on a stream that the pool has never seen.

use ebbpool::internal::Reuse;
use ebbpool::{After, Pool, Stream};

use crate::captures::capture;
use crate::world::{PAGE, World, below, explore, together};

/// Has at most two pages live.
fn library(world: &World, pool: &Pool) {
    let client = pool.client([Reuse::OnStream, Reuse::AfterDevice][below(2) as usize]).unwrap();
    let [home, reader] = [(); 2].map(|()| Stream::new(&world.device).unwrap());
    // SAFETY: `home` is dropped after it.
    let own = unsafe { if below(2) == 0 { client.attach(home.as_raw()) } else { client.raw(home.as_raw()) } }.unwrap();
    for _ in 0..3 {
        home.wait_for(&reader).unwrap();
        let filled = world.fill(client.allocate((1 + below(2)) * PAGE, 1, &own, None).unwrap(), &home);
        reader.wait_for(&home).unwrap();
        let recorded = &std::slice::from_ref(&reader)[..usize::from(below(3) == 0)];
        client.free(world.finish(filled, &reader), After::Streams(recorded)).unwrap();
    }
    if below(3) == 0 {
        client.trim().unwrap();
    }
}

#[test]
fn two_libraries_hand_memory_over_at_the_limit_beside_the_release_thread() {
    explore(|world| {
        (below(3) > 0).then(|| world.sim.watch_captures());
        let pool = world.releasing_within(5).build().unwrap();
        let work = || library(world, &pool);
        together([&work, &work, &|| world.churn(&pool, 1, &world.stream())]);
        world.audit(&pool);
    });
}

#[test]
fn a_capture_begins_beside_a_global_fence() {
    explore(|world| {
        world.sim.watch_captures();
        let pool = world.releasing_within(32).build().unwrap();
        together([&|| capture(world, &pool), &|| library(world, &pool), &|| _ = pool.trim(0).unwrap()]);
        world.drain(&pool);
    });
}
