//! Hooks that call back into the pool, on two threads that both run out of memory.

use std::sync::Arc;
use std::sync::atomic::{AtomicI32, Ordering::Relaxed};

use ebbpool::Stream;
use shuttle::sync::Mutex;

use crate::world::{PAGE, below, explore, together};

#[test]
fn hooks_free_allocate_and_trim_while_another_thread_needs_them() {
    explore(|world| {
        let (pool, stream) = (world.within(3).build().unwrap(), Stream::new(&world.device).unwrap());
        let dead = || world.finish(world.take(&pool, PAGE, &stream), &stream);
        // The pool swallows a hook's panic, so the runs that have not ended are counted.
        let (garbage, unfinished) = (Arc::new(Mutex::new(vec![dead(), dead(), dead()])), Arc::new(AtomicI32::new(0)));
        let hook = {
            let (pool, garbage, unfinished) = (pool.clone(), garbage.clone(), unfinished.clone());
            move || {
                unfinished.fetch_add(1, Relaxed);
                // Held to the end, so that at most one hook has a block, and none returns before the garbage is free.
                let mut garbage = garbage.lock().unwrap();
                garbage.drain(..).for_each(|block| pool.free_where_allocated(block).unwrap());
                pool.free(pool.allocate(PAGE, &stream).unwrap(), &stream).unwrap();
                pool.try_trim(0).unwrap();
                unfinished.fetch_sub(1, Relaxed);
            }
        };
        let id = if below(2) == 0 { pool.on_collect(move |_| hook()) } else { pool.on_out_of_memory(move |_| hook()) };
        let work = || world.churn(&pool, 1, &world.stream());
        together([&work, &work]);
        assert!(pool.remove_hook(id.unwrap()));
        assert_eq!((garbage.lock().unwrap().len(), unfinished.load(Relaxed)), (0, 0));
        assert_eq!(pool.stats().failed_allocations, 0);
        world.drain(&pool);
    });
}
