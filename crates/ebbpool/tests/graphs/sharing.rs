//! Graph pools that a program makes.

use std::thread;

use ebbpool::{After, Error, Resource};

use crate::rig::{Kind, Rig, overlap, span};
use crate::{ANNOUNCED, KIB, MIB, UNANNOUNCED, assert_all_returns, churn, held};

cases!(on [sim, cuda]:
    graphs_share_memory_until_the_last_is_gone,
    only_free_memory_of_the_graph_pool_can_be_allocated_again,
    a_graph_keeps_what_is_allocated_again_in_its_capture,
    outside_a_capture_a_raw_stream_is_refused,
);
cases!(on [sim]:
    the_rest_of_a_range_that_is_allocated_again_still_waits,
    a_new_stream_with_an_old_value_gets_none_of_its_memory,
    each_thread_has_a_default_stream_of_its_own,
    no_block_spans_two_chunks,
);

fn graphs_share_memory_until_the_last_is_gone(rig: &Rig) {
    for (kind, announced) in [ANNOUNCED, UNANNOUNCED] {
        let (pool, stream) = (rig.quiet_pool(), rig.stream_of(kind));
        let shared = pool.graph_pool().unwrap();
        let work = || rig.free_busy(&shared, shared.allocate(4 * MIB, &stream).unwrap(), &stream);
        let [(first, place), (second, again)] = [(); 2].map(|()| rig.capture(&stream, announced, work));
        assert_eq!(place, again);
        first.launch(&stream);
        drop((first, shared));
        churn(rig, &pool, &stream);
        assert_eq!(pool.stats().live_bytes, 4 * MIB);
        second.launch(&stream);
        drop(second);
        assert_all_returns(rig, &pool);
    }
}

fn only_free_memory_of_the_graph_pool_can_be_allocated_again(rig: &Rig) {
    let (pool, stream) = (rig.quiet_pool(), rig.stream());
    let shared = pool.graph_pool().unwrap();
    let at = rig.free_busy(&shared, shared.allocate(4 * MIB, &stream).unwrap(), &stream).start;
    let block = shared.allocate_at(at + MIB, MIB, &stream).unwrap();
    assert_eq!(span(&block), at + MIB..at + 2 * MIB);
    for (address, size) in [(at, MIB + 1), (at + MIB, KIB), (at + 3 * MIB, 2 * MIB), (at + 8, 8), (at, 0), (!255, MIB)]
    {
        assert!(
            matches!(shared.allocate_at(address, size, &stream), Err(Error::InvalidArgument(_))),
            "{address} {size}"
        );
    }
    assert!(pool.graph_pool().unwrap().allocate_at(at, MIB, &stream).is_err());
    let others = [2 * MIB, MIB].map(|size| shared.allocate(size, &stream).unwrap());
    assert_eq!(others.each_ref().map(|block| block.address()), [at + 2 * MIB, at]);
    others.into_iter().chain([block]).for_each(|block| pool.free(block, &stream).unwrap());
    drop(shared);
    assert_all_returns(rig, &pool);
}

fn a_graph_keeps_what_is_allocated_again_in_its_capture(rig: &Rig) {
    let (pool, stream) = (rig.quiet_pool(), rig.stream());
    let shared = pool.graph_pool().unwrap();
    let at = rig.free_busy(&shared, shared.allocate(4 * MIB, &stream).unwrap(), &stream).start;
    let (graph, result) =
        rig.capture(&stream, true, || rig.fill(shared.allocate_at(at, MIB, &stream).unwrap(), &stream));
    pool.free(result.block, &stream).unwrap();
    drop(shared);
    assert_eq!(held(rig, &pool), 4 * MIB);
    graph.launch(&stream);
}

fn outside_a_capture_a_raw_stream_is_refused(rig: &Rig) {
    let refused = rig.pool().graph_pool().unwrap().allocate(KIB, &rig.stream_of(Kind::Raw));
    assert!(matches!(refused, Err(Error::InvalidArgument(why)) if why.contains("attached")));
}

fn the_rest_of_a_range_that_is_allocated_again_still_waits(rig: &Rig) {
    let (shared, stream, other) = (rig.pool().graph_pool().unwrap(), rig.stream(), rig.stream());
    let block = rig.fill(shared.allocate(4 * MIB, &stream).unwrap(), &other).block;
    let place = span(&block);
    shared.free_after(block, &stream, After::Streams(std::slice::from_ref(&other))).unwrap();
    let _first = shared.allocate_at(place.start, MIB, &stream).unwrap();
    assert!(!overlap(&place, &span(&rig.filled(&shared, 2 * MIB, &stream).block)));
    other.synchronize().unwrap();
    assert_eq!(rig.filled(&shared, 3 * MIB, &stream).block.address(), place.start + MIB);
}

fn a_new_stream_with_an_old_value_gets_none_of_its_memory(rig: &Rig) {
    let (shared, old) = (rig.pool().graph_pool().unwrap(), rig.stream());
    let (place, value) = (rig.free_busy(&shared, shared.allocate(4 * MIB, &old).unwrap(), &old), old.as_raw());
    drop(old);
    let new = rig.stream();
    assert_eq!(new.as_raw(), value);
    assert!(!overlap(&place, &span(&rig.filled(&shared, 4 * MIB, &new).block)));
}

fn each_thread_has_a_default_stream_of_its_own(rig: &Rig) {
    let (pool, first, own) = (rig.pool(), rig.stream_of(Kind::Raw), rig.per_thread_stream());
    let branch = || {
        own.wait_for(&first).unwrap();
        rig.free_busy(&pool, pool.allocate(2 * MIB, &own).unwrap(), &own)
    };
    let (graph, ()) = rig.capture(&first, false, || {
        let here = branch();
        let there = thread::scope(|scope| scope.spawn(|| (branch(), first.wait_for(&own).unwrap()).0).join().unwrap());
        first.wait_for(&own).unwrap();
        assert!(!overlap(&here, &there));
    });
    graph.launch(&first);
}

fn no_block_spans_two_chunks(rig: &Rig) {
    let (shared, stream) = (rig.builder().legacy_ipc(true).build().unwrap().graph_pool().unwrap(), rig.stream());
    let blocks = [(); 4].map(|()| rig.filled(&shared, 64 * MIB, &stream));
    rig.free_all(&shared, blocks, &stream);
    assert!(rig.is_intact(&rig.filled(&shared, 200 * MIB, &stream), &stream));
}
