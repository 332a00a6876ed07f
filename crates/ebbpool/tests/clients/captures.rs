//! Libraries in and beside graph captures, announced or not.

use ebbpool::internal::Reuse;
use ebbpool::sim::Sim;
use ebbpool::{After, Stream};

use crate::rig::{Rig, overlap, span};
use crate::{GIB, Lane, MIB, library, watch};

cases!(on [sim, cuda]:
    a_block_that_is_freed_in_a_capture_stays_with_the_graph,
    a_graph_gets_memory_only_after_a_stream_that_only_read_it,
    in_a_capture_a_global_fence_covers_what_its_stream_had_queued_before,
);
cases!(on [sim]:
    unless_captures_are_watched_nothing_unasked_fences_the_device,
    a_graph_pool_of_a_library_ends_no_capture_as_it_goes,
    memory_that_is_freed_beside_a_capture_serves_its_stream_at_once_and_others_afterwards,
    two_libraries_in_one_capture_keep_their_blocks_apart,
    a_block_of_a_raw_stream_stays_with_its_graph_whichever_thread_frees_it,
    a_raw_stream_beside_a_capture_keeps_reusing_its_memory,
    a_block_of_one_graph_stays_with_the_next_that_frees_it,
    unwatched_a_capture_can_have_what_the_library_has_cached,
    unwatched_a_trim_and_a_free_after_the_device_spare_a_capture,
    unwatched_a_graph_pool_waits_for_its_freed_memory_before_it_fails,
);

const BLOCK: u64 = 64 * MIB;

fn a_block_that_is_freed_in_a_capture_stays_with_the_graph(rig: &Rig) {
    watch(rig);
    let pool = rig.pool();
    let [main, capturing] = library(rig, &pool);
    let inputs = [main.filled(rig, BLOCK), capturing.filled(rig, BLOCK)];
    let spans = inputs.each_ref().map(|input| span(&input.block));
    main.stream.synchronize().unwrap();
    let (graph, ()) = rig.capture(&capturing.stream, true, || {
        inputs.iter().for_each(|input| rig.consume(input, &capturing.stream));
        let [of_main, of_capturing] = inputs.map(|input| input.block);
        main.client.free(of_main, After::Streams(std::slice::from_ref(&capturing.stream))).unwrap();
        capturing.free(of_capturing);
    });
    main.client.trim().unwrap();
    let others = [main.filled(rig, BLOCK), capturing.filled(rig, BLOCK)];
    graph.launch(&capturing.stream);
    assert!(others.iter().all(|other| spans.iter().all(|kept| !overlap(kept, &span(&other.block)))));
    rig.finish_work();
}

fn a_graph_gets_memory_only_after_a_stream_that_only_read_it(rig: &Rig) {
    watch(rig);
    let (pool, reader) = (rig.pool_within(BLOCK), rig.stream());
    let [lane] = library(rig, &pool);
    lane.free_unread(rig, BLOCK, &reader);
    let (graph, output) = rig.capture(&lane.stream, true, || lane.filled(rig, BLOCK));
    graph.launch(&lane.stream);
    assert!(rig.is_intact(&output, &lane.stream));

    // And the other way.
    reader.wait_for(&lane.stream).unwrap();
    rig.delay(&reader);
    rig.consume(&output, &reader);
    lane.free(output.block);
    drop(graph);
    let pause = |_: &u32| std::thread::sleep(std::time::Duration::from_millis(1));
    let block = (0..2000).inspect(pause).find_map(|_| lane.allocate(BLOCK).ok()).unwrap();
    assert!(rig.is_intact(&rig.fill(block, &lane.stream), &lane.stream));
}

fn unless_captures_are_watched_nothing_unasked_fences_the_device(rig: &Rig) {
    let (pool, foreign, reader) = (rig.pool(), rig.stream(), [rig.stream()]);
    let (lanes, [other]) = (library::<2>(rig, &pool), library(rig, &pool));
    rig.capture(&foreign, false, || {
        for lane in lanes.iter().chain([&other]).cycle().take(9) {
            lane.free(lane.filled(rig, GIB).block);
            for others in [After::Streams(&reader), After::Device] {
                lane.client.free(lane.allocate(MIB).unwrap(), others).unwrap();
            }
            pool.try_trim(0).unwrap();
            rig.advance(100.0);
        }
    });
    assert_eq!(pool.stats().peak_held_bytes / GIB, 3);
    assert_eq!(pool.trim(0).unwrap().held_bytes, 0);
}

fn a_graph_pool_of_a_library_ends_no_capture_as_it_goes(rig: &Rig) {
    let (pool, foreign) = (rig.pool(), rig.stream());
    let [lane] = library(rig, &pool);
    let (graph, ()) = rig.capture(&lane.stream, true, || lane.free(lane.filled(rig, BLOCK).block));
    rig.capture(&foreign, false, || {
        drop(graph);
        rig.advance(100.0);
        lane.free(lane.filled(rig, GIB).block);
    });
    assert_eq!(pool.trim(0).unwrap().held_bytes, 0);
}

fn memory_that_is_freed_beside_a_capture_serves_its_stream_at_once_and_others_afterwards(rig: &Rig) {
    watch(rig);
    let (pool, foreign) = (rig.pool(), rig.stream());
    let [lane] = library(rig, &pool);
    let unordered = Lane::raw(&pool.client(Reuse::AfterDevice).unwrap(), &lane.stream);
    let block = unordered.filled(rig, BLOCK).block;
    rig.capture(&foreign, true, || {
        (0..20).for_each(|_| lane.free(lane.filled(rig, GIB).block));
        unordered.free(block);
        lane.client.trim().unwrap();
        rig.advance(100.0);
    });
    assert_eq!(pool.stats().peak_held_bytes / GIB, 2, "only the first stays with the graph");
    idle(rig);
    assert_eq!(pool.stats().held_bytes, 0);
}

fn two_libraries_in_one_capture_keep_their_blocks_apart(rig: &Rig) {
    let (pool, stream) = (rig.pool(), rig.stream());
    let [first, second] = [(); 2].map(|()| Lane::raw(&pool.client(Reuse::OnStream).unwrap(), &stream));
    rig.capture(&stream, false, || {
        let block = first.allocate(MIB).unwrap();
        let freed = span(&block);
        first.free(block);
        assert!(!overlap(&freed, &span(&second.allocate(MIB).unwrap())));
        assert_eq!(span(&first.allocate(MIB).unwrap()), freed);
    });
}

fn on_another_thread(work: impl FnOnce() + Send) {
    std::thread::scope(|scope| _ = scope.spawn(work));
}

fn idle(rig: &Rig) {
    for _ in 0..3 {
        rig.finish_work();
        rig.advance(60.0);
    }
}

fn a_block_of_a_raw_stream_stays_with_its_graph_whichever_thread_frees_it(rig: &Rig) {
    watch(rig);
    let pool = rig.pool();
    let lane = Lane::raw(&pool.client(Reuse::OnStream).unwrap(), &rig.stream());
    let input = lane.filled(rig, BLOCK);
    lane.stream.synchronize().unwrap();
    let (graph, ()) = rig.capture(&lane.stream, false, || {
        rig.consume(&input, &lane.stream);
        on_another_thread(|| lane.free(input.block));
    });
    idle(rig);
    graph.launch(&lane.stream);
    drop(graph);
    idle(rig);
    assert_eq!(pool.stats().held_bytes, 0);
}

fn a_raw_stream_beside_a_capture_keeps_reusing_its_memory(rig: &Rig) {
    watch(rig);
    let pool = rig.pool();
    let lane = Lane::raw(&pool.client(Reuse::OnStream).unwrap(), &rig.stream());
    let work = || (0..20).for_each(|_| lane.free(lane.allocate(GIB).unwrap()));
    rig.capture(&rig.stream(), false, || on_another_thread(work));
    assert_eq!(pool.stats().peak_held_bytes / GIB, 1);
}

fn a_block_of_one_graph_stays_with_the_next_that_frees_it(rig: &Rig) {
    watch(rig);
    let pool = rig.pool();
    let [lane] = library(rig, &pool);
    let (first, output) = rig.capture(&lane.stream, false, || lane.filled(rig, BLOCK));
    first.launch(&lane.stream);
    lane.stream.synchronize().unwrap();
    let (second, ()) = rig.capture(&lane.stream, false, || {
        rig.consume(&output, &lane.stream);
        lane.free(output.block);
        (0..20).for_each(|_| lane.free(lane.filled(rig, GIB).block));
    });
    assert_eq!(pool.stats().peak_held_bytes / GIB, 1);
    drop(first);
    idle(rig);
    second.launch(&lane.stream);
    rig.finish_work();
}

#[test]
fn memory_is_handed_over_while_a_peer_captures() {
    for chunked in [false, true] {
        let sim = Sim::new(GIB);
        let (rig, peer) = (&Rig::unchecked(&sim), sim.new_peer(GIB));
        watch(rig);
        let pool = rig.builder().legacy_ipc(chunked).build().unwrap();
        pool.share_with(&peer.device()).unwrap();
        let [first, second] = library(rig, &pool);
        first.free(first.allocate(700 * MIB).unwrap());
        let remote = Stream::new(&peer.device()).unwrap();
        peer.watch_captures();
        peer.begin_capture(&remote).unwrap();
        second.free(second.allocate(700 * MIB).unwrap());
        peer.end_capture(&remote).unwrap();
        assert_eq!((sim.violations(), peer.violations()), (vec![], vec![]));
    }
}

fn in_a_capture_a_global_fence_covers_what_its_stream_had_queued_before(rig: &Rig) {
    watch(rig);
    let (pool, capturing) = (rig.pool_within(BLOCK), rig.stream());
    let owner = Lane::raw(&pool.client(Reuse::AfterDevice).unwrap(), &rig.stream());
    let ([taker], filled) = (library(rig, &pool), owner.filled(rig, BLOCK));
    capturing.wait_for(&owner.stream).unwrap();
    rig.delay(&capturing);
    rig.consume(&filled, &capturing);
    let (_graph, taken) = rig.capture(&capturing, true, || {
        owner.free(filled.block);
        taker.filled(rig, BLOCK)
    });
    assert!(rig.is_intact(&taken, &taker.stream));
    rig.finish_work();
}

fn unwatched_a_capture_can_have_what_the_library_has_cached(rig: &Rig) {
    let pool = rig.pool();
    let lane = Lane::raw(&pool.client(Reuse::OnStream).unwrap(), &rig.stream());
    lane.free(lane.filled(rig, 45 * GIB).block);
    for _ in 0..3 {
        let (graph, ()) = rig.capture(&lane.stream, true, || lane.free(lane.filled(rig, 45 * GIB).block));
        graph.launch(&lane.stream);
        drop(graph);
        rig.finish_work();
    }
}

fn unwatched_a_trim_and_a_free_after_the_device_spare_a_capture(rig: &Rig) {
    let (pool, foreign, reader) = (rig.pool(), rig.stream(), rig.stream());
    let ([lane], unordered) = (library(rig, &pool), Lane::raw(&pool.client(Reuse::AfterDevice).unwrap(), &reader));
    rig.capture(&foreign, false, || {
        (0..20).for_each(|_| _ = unordered.free_unread(rig, GIB, &lane.stream));
        lane.free_unread(rig, GIB, &reader);
        assert_eq!((lane.client.trim().unwrap().held_bytes, pool.stats().peak_held_bytes / GIB), (0, 1));
    });
}

fn unwatched_a_graph_pool_waits_for_its_freed_memory_before_it_fails(rig: &Rig) {
    let pool = rig.pool_within(4 * BLOCK);
    let ([lane], private) = (library(rig, &pool), pool.graph_pool().unwrap());
    for _ in 0..20 {
        let block = lane.client.allocate(BLOCK, 1, &lane.own, Some(&private)).unwrap();
        lane.client.free(rig.fill(block, &lane.stream).block, After::Device).unwrap();
    }
}
