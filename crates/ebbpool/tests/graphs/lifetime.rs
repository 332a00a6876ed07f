//! How long a graph's memory stays.

use ebbpool::Resource;

use crate::rig::capture::Graph;
use crate::rig::{Kind, Rig};
use crate::{ANNOUNCED, GIB, MIB, UNANNOUNCED, assert_all_returns, churn, held};

cases!(on [sim, cuda]:
    memory_stays_for_whichever_of_graph_handle_and_block_goes_last,
    a_launch_outlives_its_graph,
    a_graph_keeps_the_block_of_another_that_it_frees,
);
cases!(on [cuda]: an_executable_graph_keeps_the_memory_alone);
cases!(on [sim]: the_memory_of_a_graph_that_is_gone_is_released_unasked);

fn memory_stays_for_whichever_of_graph_handle_and_block_goes_last(rig: &Rig) {
    for last in 0..3 {
        let (pool, stream) = (rig.quiet_pool(), rig.stream());
        let shared = pool.graph_pool().unwrap();
        let (graph, result) = rig.capture(&stream, true, || rig.filled(&shared, 4 * MIB, &stream));
        graph.launch(&stream);
        stream.synchronize().unwrap();
        let mut ends: [Box<dyn FnOnce()>; 3] = [
            Box::new(|| drop(graph)),
            Box::new(|| drop(shared)),
            Box::new(|| pool.free(result.block, &stream).unwrap()),
        ];
        ends.swap(last, 2);
        for end in ends {
            assert_eq!(held(rig, &pool), 4 * MIB);
            end();
        }
        assert_all_returns(rig, &pool);
    }
}

fn an_executable_graph_keeps_the_memory_alone(rig: &Rig) {
    let (pool, stream) = (rig.quiet_pool(), rig.stream());
    let work = || rig.free_busy(&pool, pool.allocate(4 * MIB, &stream).unwrap(), &stream);
    let Graph::Cuda(template, executable) = rig.capture(&stream, true, work).0 else { unreachable!() };
    drop(template);
    for _ in 0..3 {
        churn(rig, &pool, &stream);
        assert_eq!(pool.stats().live_bytes, 4 * MIB);
        executable.launch(&stream);
    }
    drop(executable);
    assert_all_returns(rig, &pool);
}

fn a_launch_outlives_its_graph(rig: &Rig) {
    let (pool, stream) = (rig.quiet_pool(), rig.stream());
    let (graph, _) =
        rig.capture(&stream, true, || rig.free_busy(&pool, pool.allocate(4 * MIB, &stream).unwrap(), &stream));
    // The first launch also uploads the graph.
    graph.launch(&stream);
    stream.synchronize().unwrap();
    let stall = rig.stall(&stream);
    graph.launch(&stream);
    drop(graph);
    assert_eq!(pool.try_trim(0).unwrap().held_bytes, 4 * MIB);
    drop(stall);
    stream.synchronize().unwrap();
    assert_all_returns(rig, &pool);
}

fn a_graph_keeps_the_block_of_another_that_it_frees(rig: &Rig) {
    for (kind, announced) in [ANNOUNCED, UNANNOUNCED] {
        let (pool, stream) = (rig.quiet_pool(), rig.stream_of(kind));
        let (first, result) = rig.capture(&stream, announced, || rig.filled(&pool, 4 * MIB, &stream));
        first.launch(&stream);
        drop(first);
        churn(rig, &pool, &stream);
        let (second, ()) = rig.capture(&stream, announced, || {
            rig.consume(&result, &stream);
            pool.free(result.block, &stream).unwrap();
        });
        churn(rig, &pool, &stream);
        second.launch(&stream);
        drop(second);
        assert_all_returns(rig, &pool);
    }
}

fn the_memory_of_a_graph_that_is_gone_is_released_unasked(rig: &Rig) {
    for (kind, announced) in [ANNOUNCED, (Kind::Raw, true), UNANNOUNCED] {
        let (pool, stream) = (rig.pool(), rig.stream_of(kind));
        let shared = pool.graph_pool().unwrap();
        let work = || shared.free(rig.filled(&shared, GIB, &stream).block, &stream).unwrap();
        let (graph, ()) = rig.capture(&stream, announced, work);
        drop(shared);
        rig.advance(300.0);
        graph.launch(&stream);
        stream.synchronize().unwrap();
        drop(graph);
        rig.advance(300.0);
        assert!(pool.stats().held_bytes < GIB / 10, "{:?}", pool.stats());
    }
}
