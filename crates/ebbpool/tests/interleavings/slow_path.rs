//! Threads that take memory from each other. Between them they may fill the pool to its last page.

use ebbpool::{After, Error, Stream};
use shuttle::sync::mpsc;
use shuttle::thread;

use crate::world::{PAGE, below, explore, together};

#[test]
fn two_threads_allocate_at_the_limit() {
    explore(|world| {
        let pool = world.within(5).build().unwrap();
        together([&|| world.churn(&pool, 2, &world.stream()), &|| world.churn(&pool, 3, &world.stream())]);
        world.audit(&pool);
    });
}

#[test]
fn three_threads_allocate_at_the_limit_and_two_share_a_stream() {
    explore(|world| {
        let (pool, shared, own) = (world.within(5).build().unwrap(), world.stream(), world.stream());
        let sharer = || world.churn(&pool, 2, &shared);
        together([&sharer, &sharer, &|| world.churn(&pool, 1, &own)]);
        world.audit(&pool);
    });
}

#[test]
fn small_blocks_come_and_go_while_the_pool_is_looked_at() {
    explore(|world| {
        let pool = world.within(2).build().unwrap();
        let work = || {
            let stream = world.stream();
            (0..4).for_each(|_| world.free(&pool, world.take(&pool, 1000, &stream), &stream));
        };
        together([&work, &work, &|| {
            pool.check();
            let stats = pool.stats();
            assert!(stats.live_bytes <= 2000 && stats.live_bytes == 1000 * (stats.allocations - stats.frees));
        }]);
        world.audit(&pool);
    });
}

#[test]
fn blocks_are_freed_on_another_stream_while_their_own_allocates_and_ends() {
    explore(|world| {
        // One block is being made, one is in the channel, and one is being freed.
        let (pool, consumer) = (&world.within(3).build().unwrap(), &world.stream());
        thread::scope(|scope| {
            let (send, blocks) = mpsc::sync_channel(1);
            scope.spawn(move || {
                let producer = world.stream();
                for _ in 0..5 {
                    let filled = world.take(pool, PAGE, &producer);
                    consumer.wait_for(&producer).unwrap();
                    send.send(filled).unwrap();
                }
            });
            for filled in blocks {
                match below(4) {
                    0 => pool.free_after(world.finish(filled, consumer), consumer, After::Device).unwrap(),
                    _ => world.free(pool, filled, consumer),
                }
            }
        });
        world.audit(pool);
    });
}

#[test]
fn a_pool_over_a_pool_finds_room_while_chunks_come_and_go() {
    explore(|world| {
        let [inner, outer] = [[3, 3], [3, 64], [64, 3]][below(3) as usize];
        let upstream = world.within(inner).build().unwrap();
        let pool = if below(2) == 0 { world.within(outer) } else { world.releasing_within(outer) };
        let pool = pool.upstream(upstream.clone()).build().unwrap();
        // Chunks cannot move, so only requests of one size are sure to fit.
        let work = || world.churn(&pool, 1, &world.stream());
        together([&work, &work, &work, &|| _ = pool.trim(0).unwrap()]);
        world.audit(&pool);
        world.drain(&upstream);
    });
}

#[test]
fn a_lower_limit_refuses_only_what_is_above_it() {
    explore(|world| {
        let (pool, a, b) = (world.within(4).build().unwrap(), world.stream(), world.stream());
        world.churn(&pool, 4, &a);
        together([&|| world.churn(&pool, 1, &a), &|| world.churn(&pool, 1, &b), &|| {
            pool.set_limit(Some((2 * PAGE).into())).unwrap();
            pool.check();
        }]);
        world.audit(&pool);
        assert!(matches!(pool.allocate(3 * PAGE, &a), Err(Error::OutOfMemory(_))));
    });
}

#[test]
fn a_higher_limit_serves_the_next_request() {
    explore(|world| {
        let pool = world.within(2).build().unwrap();
        together([&|| world.churn(&pool, 2, &world.stream()), &|| {
            pool.set_limit(Some((4 * PAGE).into())).unwrap();
            world.churn(&pool, 2, &world.stream());
        }]);
        assert!(pool.stats().peak_held_bytes <= 4 * PAGE);
        world.audit(&pool);
    });
}

#[test]
fn a_shared_buffer_is_freed_once_and_after_the_reads_of_both_threads() {
    explore(|world| {
        let pool = &world.within(3).build().unwrap();
        let stream = || Stream::new(&world.device).unwrap();
        let shared = pool.zeroed::<u8>(PAGE as usize, &stream()).unwrap().into_shared();
        let was_last = thread::scope(|scope| {
            let threads = [shared.clone(), shared].map(|shared| {
                scope.spawn(move || {
                    let (reader, other) = (stream(), stream());
                    let copy = pool.allocate(PAGE, &reader).unwrap();
                    // SAFETY: simulated memory cannot be corrupted.
                    unsafe { reader.copy(copy.address(), shared.address_on(&reader).unwrap(), PAGE) }.unwrap();
                    pool.free(copy, &reader).unwrap();
                    let was_last = shared.free().unwrap();
                    world.churn(pool, 1 + u64::from(was_last), &other);
                    was_last
                })
            });
            threads.map(|thread| thread.join().unwrap())
        });
        assert_ne!(was_last[0], was_last[1]);
        world.drain(pool);
    });
}
