//! Allocating and freeing on streams that are capturing.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use ebbpool::sim::{Call, Outcome};
use ebbpool::{After, Block, Pool, Stream};

use crate::rig::{Kind, Rig, compact, out_of_memory, overlap, relocate, span};
use crate::{ANNOUNCED, KIB, MIB, UNANNOUNCED, WAYS, assert_all_returns, assert_unavailable, churn, held};

cases!(on [sim, cuda]:
    a_capture_that_forks_replays_after_churn_and_then_returns_its_memory,
    a_stream_reuses_what_it_freed_in_the_capture,
    a_block_that_another_branch_used_is_not_reused_in_the_capture,
    every_free_takes_a_block_of_the_capture,
    a_block_from_before_the_capture_stays_with_the_graph,
    running_out_of_memory_leaves_the_capture_valid_and_runs_no_hook,
    compacting_and_relocating_are_refused,
    a_capturing_stream_cannot_wait_for_one_outside,
);
cases!(on [sim]:
    work_from_before_the_capture_holds_memory_that_the_graph_gives_up,
    a_failure_to_tie_memory_to_the_graph_loses_nothing,
);

type Free = fn(&Pool, Block, &Stream);

/// The frees that name a stream.
const FREES: [Free; 3] = [
    |pool, block, stream| pool.free(block, stream).unwrap(),
    |pool, block, stream| pool.free_after(block, stream, After::Streams(std::slice::from_ref(stream))).unwrap(),
    |pool, block, stream| pool.free_after(block, stream, After::Device).unwrap(),
];
const WHERE_ALLOCATED: Free = |pool, block, _| pool.free_where_allocated(block).unwrap();

fn a_capture_that_forks_replays_after_churn_and_then_returns_its_memory(rig: &Rig) {
    for (kind, announced) in WAYS {
        let (pool, first, second) = (rig.quiet_pool(), rig.stream_of(kind), rig.stream_of(kind));
        for stream in [&first, &second] {
            rig.free_busy(&pool, pool.allocate(3 * MIB, stream).unwrap(), stream);
        }
        let (graph, result) = rig.capture(&first, announced, || {
            second.wait_for(&first).unwrap();
            for stream in [&first, &second, &first, &second] {
                let scratch = rig.filled(&pool, 3 * MIB, stream);
                rig.consume(&scratch, stream);
                pool.free(scratch.block, stream).unwrap();
            }
            let result = rig.filled(&pool, 5 * MIB, &second);
            first.wait_for(&second).unwrap();
            result
        });
        for _ in 0..2 {
            churn(rig, &pool, &second);
            graph.launch(&first);
            churn(rig, &pool, &second);
            assert!(rig.is_intact(&result, &first));
        }
        pool.free(result.block, &first).unwrap();
        drop(graph);
        assert_all_returns(rig, &pool);
    }
}

fn a_stream_reuses_what_it_freed_in_the_capture(rig: &Rig) {
    for (kind, announced) in WAYS {
        let (pool, stream) = (rig.quiet_pool(), rig.stream_of(kind));
        let use_once = |_| rig.free_busy(&pool, pool.allocate(4 * MIB, &stream).unwrap(), &stream);
        let (graph, places) = rig.capture(&stream, announced, || Vec::from_iter((0..20).map(use_once)));
        assert!(places.iter().all(|place| *place == places[0]));
        assert_eq!(pool.stats().live_bytes, 4 * MIB);
        graph.launch(&stream);
    }
}

fn a_block_that_another_branch_used_is_not_reused_in_the_capture(rig: &Rig) {
    for (kind, announced) in [ANNOUNCED, UNANNOUNCED] {
        let (pool, first, second) = (rig.quiet_pool(), rig.stream_of(kind), rig.stream_of(kind));
        let (graph, ()) = rig.capture(&first, announced, || {
            let shared = rig.filled(&pool, 2 * MIB, &first);
            second.wait_for(&first).unwrap();
            rig.consume(&shared, &second);
            let place = span(&shared.block);
            pool.free_after(shared.block, &first, After::Streams(std::slice::from_ref(&second))).unwrap();
            for stream in [&first, &second] {
                assert!(!overlap(&place, &span(&rig.filled(&pool, 2 * MIB, stream).block)));
            }
            first.wait_for(&second).unwrap();
        });
        graph.launch(&first);
    }
}

fn every_free_takes_a_block_of_the_capture(rig: &Rig) {
    for (kind, announced) in [ANNOUNCED, UNANNOUNCED] {
        for free in FREES.into_iter().chain([WHERE_ALLOCATED]) {
            let (pool, stream) = (rig.quiet_pool(), rig.stream_of(kind));
            let (graph, later) = rig.capture(&stream, announced, || {
                let [now, later] = [KIB, 3 * MIB].map(|size| rig.filled(&pool, size, &stream));
                free(&pool, now.block, &stream);
                later
            });
            graph.launch(&stream);
            rig.consume(&later, &stream);
            free(&pool, later.block, &stream);
            churn(rig, &pool, &stream);
            graph.launch(&stream);
            drop(graph);
            assert_all_returns(rig, &pool);
        }
    }
}

fn a_block_from_before_the_capture_stays_with_the_graph(rig: &Rig) {
    for (kind, announced) in [ANNOUNCED, (Kind::Raw, true), UNANNOUNCED] {
        for free in FREES.into_iter().chain((kind != Kind::Raw).then_some(WHERE_ALLOCATED)) {
            let (pool, stream) = (rig.quiet_pool(), rig.stream_of(kind));
            let input = rig.filled(&pool, 4 * MIB, &stream);
            let (graph, ()) = rig.capture(&stream, announced, || {
                rig.consume(&input, &stream);
                free(&pool, input.block, &stream);
            });
            churn(rig, &pool, &stream);
            assert_eq!(pool.stats().live_bytes, 4 * MIB);
            graph.launch(&stream);
            drop(graph);
            assert_all_returns(rig, &pool);
        }
    }
}

fn work_from_before_the_capture_holds_memory_that_the_graph_gives_up(rig: &Rig) {
    for (kind, announced) in [ANNOUNCED, UNANNOUNCED] {
        let (pool, stream) = (rig.quiet_pool(), rig.stream_of(kind));
        let (first, of_a_graph) = rig.capture(&stream, announced, || pool.allocate(4 * MIB, &stream).unwrap());
        let blocks = [of_a_graph, pool.allocate(4 * MIB, &stream).unwrap()].map(|block| rig.fill(block, &stream));
        let free_both = || blocks.into_iter().for_each(|filled| pool.free(filled.block, &stream).unwrap());
        drop((first, rig.capture(&stream, announced, free_both)));
        assert_eq!(pool.try_trim(0).unwrap().held_bytes, 8 * MIB);
        assert_eq!(pool.trim(0).unwrap().held_bytes, 0);
    }
}

fn running_out_of_memory_leaves_the_capture_valid_and_runs_no_hook(rig: &Rig) {
    for ((kind, announced), chunked) in [ANNOUNCED, UNANNOUNCED].into_iter().flat_map(|way| [(way, false), (way, true)])
    {
        let (pool, stream) = (rig.builder().limit(32 * MIB).legacy_ipc(chunked).build().unwrap(), rig.stream_of(kind));
        let runs = Arc::new(AtomicUsize::new(0));
        let (collections, callbacks) = (runs.clone(), runs.clone());
        rig.free_busy(&pool, pool.allocate(8 * MIB, &stream).unwrap(), &stream);
        pool.on_collect(move |_| _ = collections.fetch_add(1, Relaxed)).unwrap();
        pool.on_out_of_memory(move |_| _ = callbacks.fetch_add(1, Relaxed)).unwrap();
        let (graph, result) = rig.capture(&stream, announced, || {
            let result = rig.filled(&pool, 3 * MIB, &stream);
            assert_eq!(out_of_memory(pool.allocate(29 * MIB + 1, &stream)).requested_bytes, 29 * MIB + 1);
            let longer = rig.filled(&pool, 9 * MIB, &stream);
            // What is live and this fit under the limit, but only if the chunks that are free go back.
            drop(pool.allocate(17 * MIB, &stream));
            if announced {
                out_of_memory(pool.allocate(30 * MIB, &rig.stream()));
            }
            [result, longer]
        });
        assert_eq!(runs.load(Relaxed), 0);
        graph.launch(&stream);
        assert!(rig.all_intact(&result, &stream));
        out_of_memory(pool.allocate(30 * MIB, &stream));
        assert!(runs.load(Relaxed) > 0);
    }
}

fn compacting_and_relocating_are_refused(rig: &Rig) {
    let (pool, stream, other) = (rig.quiet_pool(), rig.stream(), rig.stream());
    let mut blocks = rig.sparse(&pool, 2, &other);
    let (graph, result) = rig.capture(&stream, true, || {
        assert_unavailable(compact(&pool));
        assert_unavailable(relocate(&pool, &mut blocks, u64::MAX, &stream));
        assert_unavailable(relocate(&pool, &mut blocks, u64::MAX, &other));
        rig.filled(&pool, KIB, &stream)
    });
    let address = result.block.address();
    blocks.push(result);
    assert!(compact(&pool).unwrap().released_bytes > 0);
    relocate(&pool, &mut blocks, u64::MAX, &other).unwrap();
    assert_eq!(blocks[2].block.address(), address);
    graph.launch(&stream);
    assert!(rig.all_intact(&blocks, &stream));
}

fn a_capturing_stream_cannot_wait_for_one_outside(rig: &Rig) {
    let (stream, other) = (rig.stream(), rig.stream());
    rig.capture(&stream, true, || assert_unavailable(stream.wait_for(&other)));
}

fn a_failure_to_tie_memory_to_the_graph_loses_nothing(rig: &Rig) {
    let (sim, pool, stream) = (rig.simulator().unwrap(), rig.quiet_pool(), rig.stream());
    let block = pool.allocate(MIB, &stream).unwrap();
    sim.intercept(|call| if call == Call::GiveToGraph { Outcome::Fail } else { Outcome::Proceed });
    let (_graph, block) = rig.capture(&stream, true, || {
        pool.allocate(MIB, &stream).unwrap_err();
        pool.free(block, &stream).unwrap_err().into_block()
    });
    pool.free(block, &stream).unwrap();
    assert_eq!(held(rig, &pool), 0);
}
