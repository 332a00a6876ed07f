//! What other streams, threads and pools do during a capture leaves it valid.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Mutex, mpsc};
use std::thread;
use std::time::Duration;

use ebbpool::sim::{Call, Outcome};
use ebbpool::{After, Block, Device, FreeError, Resource, Stream, Trimmed, Wait, source};

use crate::rig::{Kind, Rig, out_of_memory, overlap, span};
use crate::{ANNOUNCED, KIB, MIB, UNANNOUNCED, WAYS, assert_all_returns, assert_unavailable, churn, held};

cases!(on [sim, cuda]:
    another_thread_allocates_frees_and_trims_in_two_pools,
    captures_begin_and_end_while_another_thread_is_busy,
    memory_freed_during_a_capture_serves_other_streams_after_it,
    a_pool_that_is_made_during_a_capture_knows_of_it,
    chunks_go_back_only_after_the_capture,
    a_source_refuses_a_free_that_would_wait_for_the_device,
);
cases!(on [sim]:
    an_announcement_waits_for_a_fence_that_is_about_to_be_recorded,
    the_release_thread_leaves_a_capture_alone,
    a_pool_dropped_during_a_capture_closes_after_it,
    a_source_dropped_during_a_capture_closes_after_it,
    a_capture_that_comes_and_goes_as_a_chunk_is_returned_fails_no_trim_and_leaks_nothing,
    a_dead_graph_is_not_fenced_during_an_unannounced_capture,
    memory_that_has_no_fence_is_passed_over,
    announcements_are_counted,
);

fn another_thread_allocates_frees_and_trims_in_two_pools(rig: &Rig) {
    for (kind, announced) in WAYS {
        let (pools, stream, other) = ([rig.pool(), rig.pool()], rig.stream_of(kind), rig.stream());
        for pool in &pools {
            rig.free_busy(pool, pool.allocate(8 * MIB, &stream).unwrap(), &stream);
        }
        let (graph, results) = rig.capture(&stream, announced, || {
            pools.each_ref().map(|pool| {
                let result = rig.filled(pool, 3 * MIB, &stream);
                thread::scope(|scope| drop(scope.spawn(|| pools.iter().for_each(|pool| churn(rig, pool, &other)))));
                result
            })
        });
        graph.launch(&stream);
        assert!(rig.all_intact(&results, &stream));
    }
}

fn captures_begin_and_end_while_another_thread_is_busy(rig: &Rig) {
    for (kind, announced) in [ANNOUNCED, UNANNOUNCED] {
        let (pool, stream, other) = (rig.pool(), rig.stream_of(kind), rig.stream());
        thread::scope(|scope| {
            let (_busy, done) = mpsc::channel::<()>();
            let (pool, other) = (&pool, &other);
            scope.spawn(move || {
                while done.try_recv() == Err(mpsc::TryRecvError::Empty) {
                    rig.free_busy(pool, pool.allocate(3 * MIB, other).unwrap(), other);
                    pool.trim(0).unwrap();
                    thread::yield_now();
                }
            });
            let work = || rig.free_busy(pool, pool.allocate(2 * MIB, &stream).unwrap(), &stream);
            for _ in 0..20 {
                work();
                rig.capture(&stream, announced, work).0.launch(&stream);
            }
        });
        assert_all_returns(rig, &pool);
    }
}

fn an_announcement_waits_for_a_fence_that_is_about_to_be_recorded(rig: &Rig) {
    let (sim, pool, stream) = (rig.simulator().unwrap(), rig.quiet_pool(), rig.stream());
    rig.free_busy(&pool, pool.allocate(8 * MIB, &stream).unwrap(), &stream);
    let ((about_to, told), (began, heard)) = (mpsc::channel(), mpsc::channel::<()>());
    let (first, heard) = (AtomicBool::new(true), Mutex::new(heard));
    sim.intercept(move |call| {
        if call == Call::Record && first.swap(false, SeqCst) {
            about_to.send(()).unwrap();
            // A head start for a capture that wrongly does not wait.
            let _ = heard.lock().unwrap().recv_timeout(Duration::from_millis(100));
        }
        Outcome::Proceed
    });
    thread::scope(|scope| {
        let trim = scope.spawn(|| pool.trim(0).unwrap());
        told.recv().unwrap();
        let (_, trimmed) = rig.capture(&stream, true, || {
            drop(began);
            trim.join().unwrap()
        });
        assert_eq!(trimmed.held_bytes, 0);
    });
}

fn the_release_thread_leaves_a_capture_alone(rig: &Rig) {
    for ((kind, announced), chunked) in WAYS.into_iter().flat_map(|way| [(way, false), (way, true)]) {
        let (pool, stream) = (rig.builder().legacy_ipc(chunked).build().unwrap(), rig.stream_of(kind));
        let blocks = [(); 2].map(|()| rig.filled(&pool, 256 * MIB, &stream));
        rig.free_all(&pool, blocks, &stream);
        stream.synchronize().unwrap();
        let (graph, ()) = rig.capture(&stream, announced, || {
            rig.free_busy(&pool, pool.allocate(KIB, &stream).unwrap(), &stream);
            rig.advance(300.0);
        });
        graph.launch(&stream);
        drop(graph);
        assert_all_returns(rig, &pool);
    }
}

fn memory_freed_during_a_capture_serves_other_streams_after_it(rig: &Rig) {
    for kind in Kind::ALL {
        let (pool, stream, freer, taker) = (rig.pool_within(8 * MIB), rig.stream(), rig.stream_of(kind), rig.stream());
        let blocks = [(); 2].map(|()| pool.allocate(4 * MIB, &freer).unwrap());
        let (_graph, places) = rig.capture(&stream, true, || {
            let [first, second] = blocks.map(|block| rig.fill(block, &freer).block);
            let places = [span(&first), span(&second)];
            pool.free(first, &freer).unwrap();
            pool.free_after(second, &freer, After::Device).unwrap();
            out_of_memory(pool.allocate(4 * MIB, &taker));
            assert_eq!(pool.trim(0).unwrap().pending_bytes, 8 * MIB);
            places
        });
        let taken = [(); 2].map(|()| rig.filled(&pool, 4 * MIB, &taker));
        assert!(taken.iter().all(|filled| places.iter().any(|place| overlap(place, &span(&filled.block)))));
        assert!(rig.all_intact(&taken, &taker));
    }
}

fn a_pool_that_is_made_during_a_capture_knows_of_it(rig: &Rig) {
    let stream = rig.stream();
    let announcement = rig.device.announce_capture().unwrap();
    let pool = rig.quiet_pool();
    rig.free_busy(&pool, pool.allocate(4 * MIB, &stream).unwrap(), &stream);
    let (graph, result) = rig.capture(&stream, false, || {
        pool.trim(0).unwrap();
        rig.filled(&pool, 4 * MIB, &stream)
    });
    drop(announcement);
    graph.launch(&stream);
    assert!(rig.is_intact(&result, &stream));
}

fn chunks_go_back_only_after_the_capture(rig: &Rig) {
    let (pool, stream) = (rig.builder().legacy_ipc(true).build().unwrap(), rig.stream());
    pool.free(pool.allocate(8 * MIB, &stream).unwrap(), &stream).unwrap();
    rig.capture(&stream, true, || assert_eq!(pool.trim(0).unwrap().released_bytes, 0));
    assert_eq!(held(rig, &pool), 0);
}

fn a_source_refuses_a_free_that_would_wait_for_the_device(rig: &Rig) {
    let (source, stream, other) = (source::Cuda::new(&rig.device).unwrap(), rig.stream(), rig.stream());
    let free = || source.free(source.allocate(MIB, &other).unwrap(), &other).unwrap_err();
    let (_, refused) = rig.capture(&stream, true, free);
    assert_unavailable(Err::<(), _>(refused.error().clone()));
    source.free(refused.into_block(), &other).unwrap();
}

fn a_pool_dropped_during_a_capture_closes_after_it(rig: &Rig) {
    for chunked in [false, true] {
        let (pool, stream) = (rig.builder().legacy_ipc(chunked).build().unwrap(), rig.stream());
        let _live = rig.filled(&pool, MIB, &stream);
        rig.capture(&stream, true, || drop(pool));
        assert_eq!(rig.simulator().unwrap().usage().held_bytes, 0);
    }
}

fn a_source_dropped_during_a_capture_closes_after_it(rig: &Rig) {
    let (source, stream) = (source::Cuda::new(&rig.device).unwrap(), rig.stream());
    let _live = source.allocate(MIB, &stream).unwrap();
    rig.capture(&stream, true, || drop(source));
    assert_eq!(rig.simulator().unwrap().usage().held_bytes, 0);
}

/// A source where, while the flag is up, a capture is announced for just the length of one free.
struct Interrupted(Arc<source::Cuda>, Arc<AtomicBool>);

// SAFETY: it passes every call on.
unsafe impl Resource for Interrupted {
    fn device(&self) -> &Device {
        self.0.device()
    }

    fn allocate_aligned(&self, size: u64, align: u64, stream: &Stream) -> ebbpool::Result<Block> {
        self.0.allocate_aligned(size, align, stream)
    }

    fn free(&self, block: Block, stream: &Stream) -> Result<(), FreeError> {
        let _announcement = self.1.swap(false, SeqCst).then(|| self.device().announce_capture().unwrap());
        self.0.free(block, stream)
    }

    fn trim_with(&self, keep: u64, wait: Wait) -> ebbpool::Result<Trimmed> {
        self.0.trim_with(keep, wait)
    }
}

fn a_capture_that_comes_and_goes_as_a_chunk_is_returned_fails_no_trim_and_leaks_nothing(rig: &Rig) {
    let (source, interrupts) = (Arc::new(source::Cuda::new(&rig.device).unwrap()), Arc::new(AtomicBool::new(true)));
    let pool = rig.builder().upstream(Interrupted(source.clone(), interrupts.clone())).build().unwrap();
    let stream = rig.stream();
    pool.free(pool.allocate(MIB, &stream).unwrap(), &stream).unwrap();
    pool.trim(0).unwrap();
    let _live = pool.allocate(MIB, &stream).unwrap();
    assert!(!interrupts.swap(true, SeqCst));
    drop(pool);
    assert_eq!((interrupts.load(SeqCst), rig.simulator().unwrap().usage().held_bytes), (false, 0));
}

fn a_dead_graph_is_not_fenced_during_an_unannounced_capture(rig: &Rig) {
    let (pool, stream, other) = (rig.pool_within(16 * MIB), rig.stream_of(Kind::Raw), rig.stream());
    let work = || pool.free_where_allocated(rig.filled(&pool, 4 * MIB, &stream).block).unwrap();
    drop(rig.capture(&stream, false, work));
    drop(rig.capture(&stream, false, || {
        work();
        rig.free_busy(&pool, pool.allocate(MIB, &other).unwrap(), &other);
        rig.advance(300.0);
    }));
    // A request that needs their memory gets it.
    rig.filled(&pool, 16 * MIB, &other);
}

fn memory_that_has_no_fence_is_passed_over(rig: &Rig) {
    let (sim, pool, stream) = (rig.simulator().unwrap(), rig.pool_within(4 * MIB), rig.stream());
    let block = rig.filled(&pool, 4 * MIB, &stream).block;
    sim.intercept(|call| if call == Call::Record { Outcome::Fail } else { Outcome::Proceed });
    pool.free_after(block, &stream, After::Device).unwrap();
    sim.intercept(|_| Outcome::Proceed);
    rig.capture(&stream, true, || {
        out_of_memory(pool.allocate(4 * MIB, &stream));
        assert_eq!(pool.trim(0).unwrap().pending_bytes, 4 * MIB);
    });
    assert_eq!(held(rig, &pool), 0);
}

fn announcements_are_counted(rig: &Rig) {
    let (pool, stream) = (rig.quiet_pool(), rig.stream());
    let calls = || {
        let before = pool.stats().driver_calls;
        pool.free(pool.allocate(KIB, &stream).unwrap(), &stream).unwrap();
        pool.stats().driver_calls - before
    };
    let [first, second] = [(); 2].map(|()| rig.device.announce_capture().unwrap());
    calls();
    drop(first);
    assert_ne!(calls(), 0);
    drop(second);
    assert_eq!(calls(), 0);
}

#[test]
fn a_free_after_the_device_passes_through_every_layer_beside_a_capture() {
    use ebbpool::adaptor::{Aligned, FailureCallback, Limit, Logging, Prefetch, Recovery, Statistics, Tracking};
    use ebbpool::{After, Binning, Resource};

    Rig::sim(|rig| {
        let (pool, stream, capturing) = (rig.pool(), rig.stream(), rig.stream());
        let bins = Binning::new(pool.clone()).fixed_bin(KIB).unwrap();
        let lower = Limit::new(Aligned::new(bins, 256).unwrap(), u64::MAX).unwrap();
        let upper = Statistics::new(Tracking::new(FailureCallback::new(lower, |_| Recovery::GiveUp)).unwrap());
        let stack = Logging::new(upper, std::io::sink()).unwrap();
        let blocks = [KIB, MIB].map(|size| rig.filled(&stack, size, &stream).block);
        let managed = pool.allocate(MIB, &stream).unwrap();
        rig.capture(&capturing, true, || {
            blocks.into_iter().for_each(|block| stack.free_after(block, &stream, After::Device).unwrap());
            Prefetch::new(&pool).free_after(managed, &stream, After::Device).unwrap();
        });
        assert_eq!((stack.upstream().tally().live_bytes, stack.trim(0).unwrap().held_bytes), (0, 0));
    });
}
