//! A freed block leaves its library and its stream only after the work of every stream.

use ebbpool::internal::Reuse;
use ebbpool::sim::Sim;
use ebbpool::{After, Resource};

use crate::rig::{Rig, overlap, span};
use crate::{GIB, KIB, Lane, MIB, library, watch};

cases!(on [sim, cuda]:
    another_stream_gets_a_block_only_after_a_stream_that_only_read_it,
    so_do_another_library_and_the_pools_own_callers_on_the_same_stream,
    so_does_the_next_stream_in_the_arena_of_one_that_is_gone,
    a_trim_waits_for_a_stream_that_only_read,
    a_librarys_trim_waits_even_where_no_page_comes_free,
    a_recorded_stream_holds_a_block_back_from_its_own_stream,
    a_library_whose_frees_wait_for_the_device_gets_no_block_back_early,
    blocks_are_aligned_and_rounded_beside_those_that_are_not,
);
cases!(on [sim]:
    a_free_and_the_next_allocation_make_no_driver_call_on_any_stream,
    an_idle_pool_gives_a_librarys_memory_back_but_not_while_it_is_read,
    streams_and_libraries_that_take_turns_share_their_memory,
    an_alias_is_unmapped_only_after_a_stream_that_only_read_it,
    a_peers_streams_are_waited_for_too,
);

const BLOCK: u64 = 64 * MIB;

fn another_stream_gets_a_block_only_after_a_stream_that_only_read_it(rig: &Rig) {
    watch(rig);
    for chunked in [false, true] {
        let pool = rig.builder().limit(BLOCK).legacy_ipc(chunked).build().unwrap();
        let ([main, right], left) = (library(rig, &pool), rig.stream());
        let freed = main.free_unread(rig, BLOCK, &left);
        // Not on its own stream, as a new block has no unfinished work on any other.
        let taken = rig.fill(right.allocate(BLOCK).unwrap(), &main.stream);
        assert!(overlap(&freed, &span(&taken.block)) && rig.is_intact(&taken, &main.stream));
    }
}

fn so_do_another_library_and_the_pools_own_callers_on_the_same_stream(rig: &Rig) {
    watch(rig);
    let pool = rig.pool_within(BLOCK);
    let ([first], reader) = (library(rig, &pool), rig.stream());
    first.free_unread(rig, BLOCK, &reader);
    Lane::new(&pool.client(Reuse::OnStream).unwrap(), &first.stream).free_unread(rig, BLOCK, &rig.stream());
    assert!(rig.is_intact(&rig.filled(&pool, BLOCK, &first.stream), &first.stream));
}

fn so_does_the_next_stream_in_the_arena_of_one_that_is_gone(rig: &Rig) {
    watch(rig);
    let (pool, reader) = (rig.pool_within(2 * BLOCK), rig.stream());
    let [old] = library(rig, &pool);
    let (client, outliving) = (old.client.clone(), old.filled(rig, BLOCK));
    old.free_unread(rig, BLOCK, &reader);
    drop(old);
    let new = Lane::new(&client, &rig.stream());
    let first = new.filled(rig, BLOCK);
    rig.delay(&reader);
    rig.consume(&outliving, &reader);
    new.free(outliving.block);
    assert!(rig.all_intact(&[new.filled(rig, BLOCK), first], &new.stream));
}

fn a_trim_waits_for_a_stream_that_only_read(rig: &Rig) {
    watch(rig);
    let (pool, reader) = (rig.pool(), rig.stream());
    let [main] = library(rig, &pool);
    main.free_unread(rig, BLOCK, &reader);
    assert_eq!(pool.try_trim(0).unwrap().pending_bytes, BLOCK);
    assert_eq!(pool.trim(0).unwrap().held_bytes, 0);
    main.free_unread(rig, BLOCK, &reader);
    assert_eq!(main.client.trim().unwrap().held_bytes, 0);
}

fn a_librarys_trim_waits_even_where_no_page_comes_free(rig: &Rig) {
    let (pool, reader) = (rig.pool(), rig.stream());
    let [main] = library(rig, &pool);
    let _pinning = main.filled(rig, KIB);
    let freed = main.free_unread(rig, KIB, &reader);
    main.client.trim().unwrap();
    let again = main.filled(rig, KIB);
    assert!(span(&again.block) == freed && rig.is_intact(&again, &main.stream));
    // With nothing freed since, it has no cause to wait.
    let _stall = rig.stall(&reader);
    main.client.trim().unwrap();
}

fn a_recorded_stream_holds_a_block_back_from_its_own_stream(rig: &Rig) {
    watch(rig);
    let (pool, reader) = (rig.pool_within(BLOCK), [rig.stream()]);
    let [main] = library(rig, &pool);
    for others in [After::Streams(&reader), After::Device] {
        let filled = main.filled(rig, BLOCK);
        reader[0].wait_for(&main.stream).unwrap();
        rig.delay(&reader[0]);
        rig.consume(&filled, &reader[0]);
        main.client.free(filled.block, others).unwrap();
    }
    assert!(rig.is_intact(&main.filled(rig, BLOCK), &main.stream));
}

fn a_library_whose_frees_wait_for_the_device_gets_no_block_back_early(rig: &Rig) {
    for is_watched in [false, true] {
        is_watched.then(|| watch(rig));
        let (pool, reader) = (rig.pool_within(2 * BLOCK), rig.stream());
        let lane = Lane::raw(&pool.client(Reuse::AfterDevice).unwrap(), &rig.stream());
        (0..3).for_each(|_| _ = lane.free_unread(rig, BLOCK, &reader));
        assert!(rig.is_intact(&lane.filled(rig, 2 * BLOCK), &lane.stream));
    }
}

fn blocks_are_aligned_and_rounded_beside_those_that_are_not(rig: &Rig) {
    watch(rig);
    let (pool, stream, mut dice) = (rig.pool_within(96 * MIB), rig.stream(), crate::rig::Dice(1));
    let ([lane], mut theirs, mut ours) = (library(rig, &pool), Vec::new(), Vec::new());
    for _ in 0..3000 {
        let size = dice.size(24);
        match dice.below(5) {
            0 => ours.extend(pool.allocate(size, &stream)),
            1 | 2 => theirs.extend(lane.allocate(size).inspect(|block| {
                assert_eq!((block.address() % 512, block.size()), (0, size.next_multiple_of(512)));
            })),
            3 if ours.len() > 9 => pool.free(ours.swap_remove(dice.below(10) as usize), &stream).unwrap(),
            _ => (0..2.min(theirs.len()))
                .for_each(|_| lane.free(theirs.swap_remove(dice.below(theirs.len() as u64) as usize))),
        }
        if dice.below(50) == 0 {
            pool.trim(0).unwrap();
        }
    }
    let aligned = lane.client.allocate(KIB, 4 * KIB, &lane.own, None).unwrap();
    assert!(aligned.address() % (4 * KIB) == 0 && pool.stats().allocations > 1500);
}

fn a_free_and_the_next_allocation_make_no_driver_call_on_any_stream(rig: &Rig) {
    watch(rig);
    let pool = rig.pool();
    let lanes = library::<3>(rig, &pool);
    let rounds = || {
        for lane in lanes.iter().cycle().take(3000) {
            let blocks = [100, 900 * KIB, 5 * MIB].map(|size| lane.filled(rig, size).block);
            std::thread::scope(|scope| _ = scope.spawn(|| blocks.map(|block| lane.free(block))));
        }
        pool.stats().driver_calls
    };
    assert_eq!(rounds(), rounds());
}

fn an_idle_pool_gives_a_librarys_memory_back_but_not_while_it_is_read(rig: &Rig) {
    watch(rig);
    let (pool, reader) = (rig.pool(), rig.stream());
    let [main] = library(rig, &pool);
    let stall = rig.stall(&reader);
    main.free_unread(rig, GIB, &reader);
    for _ in 0..2 {
        rig.finish_work();
        rig.advance(300.0);
    }
    assert_eq!(pool.stats().held_bytes, GIB);
    drop(stall);
    rig.finish_work();
    rig.advance(60.0);
    assert_eq!(pool.stats().held_bytes, 0);
}

fn streams_and_libraries_that_take_turns_share_their_memory(rig: &Rig) {
    watch(rig);
    let pool = rig.pool();
    let lanes = [library::<2>(rig, &pool), library::<2>(rig, &pool)];
    for lane in lanes.iter().flatten() {
        let blocks: Vec<_> = (0..40).map(|_| lane.filled(rig, 100 * MIB).block).collect();
        blocks.into_iter().for_each(|block| lane.free(block));
    }
    assert!(pool.stats().peak_held_bytes < 5500 * MIB, "{:?}", pool.stats());
}

fn an_alias_is_unmapped_only_after_a_stream_that_only_read_it(rig: &Rig) {
    watch(rig);
    let (pool, reader, sim) = (rig.pool_within(64 * MIB), rig.stream(), rig.simulator().unwrap());
    let [main] = library(rig, &pool);
    let blocks: Vec<_> = (0..8).map(|_| main.allocate(8 * MIB).unwrap()).collect();
    blocks.into_iter().step_by(2).for_each(|block| main.free(block));
    main.free_unread(rig, 32 * MIB, &reader);
    let mappings = sim.usage().mappings;
    drop(main);
    pool.try_trim(u64::MAX).unwrap();
    assert_eq!(sim.usage().mappings, mappings);
    sim.run();
    pool.try_trim(u64::MAX).unwrap();
    assert_eq!(sim.usage().mappings, mappings - 16);
}

fn a_peers_streams_are_waited_for_too(rig: &Rig) {
    watch(rig);
    let (pool, peer): (_, Sim) = (rig.pool(), rig.simulator().unwrap().new_peer(GIB));
    let ([main], remote) = (library(rig, &pool), ebbpool::Stream::new(&peer.device()).unwrap());
    pool.share_with(&peer.device()).unwrap();
    let gate = peer.gate(&remote).unwrap();
    main.free(main.allocate(BLOCK).unwrap());
    for _ in 0..2 {
        assert_eq!(Resource::try_trim(&pool, 0).unwrap().pending_bytes, BLOCK);
        rig.finish_work();
    }
    drop(gate);
    assert_eq!(pool.trim(0).unwrap().held_bytes, 0);

    // Nor may the fence end a capture there.
    main.free(main.allocate(BLOCK).unwrap());
    let announcement = peer.device().announce_capture().unwrap();
    peer.begin_capture(&remote).unwrap();
    assert_eq!(Resource::try_trim(&pool, 0).unwrap().pending_bytes, BLOCK);
    peer.end_capture(&remote).unwrap();
    drop(announcement);
    assert_eq!((pool.trim(0).unwrap().held_bytes, peer.violations()), (0, vec![]));
}
