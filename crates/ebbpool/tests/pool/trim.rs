//! Trimming: what goes back, what stays, and whom it waits for.

use std::thread;

use cudarc::driver::result::ctx;
use ebbpool::sim::{Call, Outcome};
use ebbpool::{Backend, Release, Trimmed};

use crate::rig::{Kind, Rig, out_of_memory, overlap, span};
use crate::{GIB, KIB, MIB};

cases!(on [sim, host, cuda]:
    a_trim_stops_at_what_it_is_to_keep,
    a_trim_takes_from_every_stream,
    a_trim_takes_from_between_live_blocks_and_reports_what_they_pin,
    once_the_streams_are_over_a_trim_needs_no_wait,
    an_alias_whose_handles_were_released_is_never_used_again,
    a_trim_leaves_a_block_in_an_alias_alone,
    a_thread_that_never_used_the_device_can_free_and_trim,
);
cases!(on [sim, cuda]:
    memory_that_work_still_uses_is_left_or_waited_for,
    a_trim_waits_for_no_more_streams_than_it_needs,
    the_driver_gets_back_what_a_trim_reports,
);

fn figures(trimmed: Trimmed) -> [u64; 4] {
    [trimmed.released_bytes, trimmed.held_bytes, trimmed.pinned_bytes, trimmed.pending_bytes]
}

fn a_trim_stops_at_what_it_is_to_keep(rig: &Rig) {
    let (pool, stream) = (rig.quiet_pool(), rig.stream());
    rig.grow(&pool, 8, &stream);
    assert_eq!(figures(pool.trim(u64::MAX).unwrap()), [0, 256 * MIB, 0, 0]);
    assert_eq!(figures(pool.trim(256 * MIB).unwrap()), [0, 256 * MIB, 0, 0]);
    assert_eq!(figures(pool.trim(128 * MIB).unwrap()), [128 * MIB, 128 * MIB, 0, 0]);
    assert_eq!(figures(pool.trim(128 * MIB - 1).unwrap()), [32 * MIB, 96 * MIB, 0, 0]);
    assert!(rig.is_intact(&rig.filled(&pool, 96 * MIB, &stream), &stream));
    assert_eq!((pool.stats().held_bytes, pool.stats().released_bytes), (96 * MIB, 160 * MIB));
}

fn a_trim_takes_from_every_stream(rig: &Rig) {
    for kinds in Kind::pairs() {
        let (pool, a, b) = (rig.quiet_pool(), rig.stream_of(kinds.0), rig.stream_of(kinds.1));
        let routes = [(&a, &a), (&b, &b), (&a, &b), (&b, &a)];
        let blocks = [KIB, 5 * MIB].map(|size| routes.map(|(from, to)| (pool.allocate(size, from).unwrap(), from, to)));
        for (block, from, to) in blocks.into_iter().flatten() {
            to.wait_for(from).unwrap();
            rig.free_busy(&pool, block, to);
        }
        drop(a);
        let held = pool.stats().held_bytes;
        assert_eq!(figures(pool.trim(0).unwrap()), [held, 0, 0, 0], "{kinds:?}");
        assert_eq!(rig.simulator().map_or(0, |sim| sim.usage().reserved_bytes), 0);
    }
}

fn a_trim_takes_from_between_live_blocks_and_reports_what_they_pin(rig: &Rig) {
    let (pool, stream) = (rig.quiet_pool(), rig.stream());
    let mut kept = rig.sparse(&pool, 8, &stream);
    let freed = [6, 4, 2, 1].map(|index| kept.remove(index));
    rig.free_all(&pool, freed, &stream);
    assert_eq!(figures(pool.trim(0).unwrap()), [128 * MIB, 128 * MIB, 4 * 29 * MIB, 0]);
    assert_eq!(figures(pool.trim(0).unwrap()), [0, 128 * MIB, 4 * 29 * MIB, 0]);
    let again = [(); 8].map(|()| rig.filled(&pool, 29 * MIB, &stream));
    assert!(rig.all_intact(&kept, &stream) && rig.all_intact(&again, &stream));
    pool.check();
}

fn once_the_streams_are_over_a_trim_needs_no_wait(rig: &Rig) {
    for kinds in Kind::pairs() {
        let (pool, a, b) = (rig.quiet_pool(), rig.stream_of(kinds.0), rig.stream_of(kinds.1));
        rig.free_all(&pool, rig.survivors(&pool, 32 * MIB, MIB, &a), &a);
        rig.free_busy(&pool, pool.allocate(40 * MIB, &b).unwrap(), &b);
        pool.free(pool.allocate(8 * MIB, &a).unwrap(), &b).unwrap();
        a.synchronize().and_then(|()| b.synchronize()).unwrap();
        assert_eq!(figures(pool.try_trim(0).unwrap())[1..], [0; 3], "{kinds:?}");
    }
}

fn an_alias_whose_handles_were_released_is_never_used_again(rig: &Rig) {
    let (pool, stream) = (rig.pool_within(64 * MIB), rig.stream());
    let [freed, kept] = rig.stripes(&pool, 8, 8 * MIB, &stream);
    let homes: Vec<_> = freed.iter().map(|filled| filled.block.address()).collect();
    rig.free_all(&pool, freed, &stream);
    rig.free_busy(&pool, pool.allocate(32 * MIB, &stream).unwrap(), &stream);
    assert_eq!((pool.trim(0).unwrap().held_bytes, pool.stats().pages_moved), (32 * MIB, 16));

    // Growth extends free ranges, and so fills the gaps between these.
    rig.free_all(&pool, kept, &stream);
    let longer = [(); 3].map(|()| rig.filled(&pool, 16 * MIB, &stream));
    rig.free_all(&pool, longer, &stream);
    let all = (0..8).map(|_| rig.filled(&pool, 8 * MIB, &stream));
    let (regrown, mut kept): (Vec<_>, Vec<_>) = all.partition(|filled| homes.contains(&filled.block.address()));
    assert_eq!(regrown.len(), 3);
    rig.free_all(&pool, regrown, &stream);
    // Two of the three were side by side in the old alias, whichever of its four is missing.
    kept.push(rig.filled(&pool, 16 * MIB, &stream));
    assert!(pool.stats().pages_moved == 16 + 8 && rig.all_intact(&kept, &stream));
}

fn a_trim_leaves_a_block_in_an_alias_alone(rig: &Rig) {
    let (pool, stream) = (rig.pool_within(64 * MIB), rig.stream());
    let [freed, others] = rig.stripes(&pool, 8, 8 * MIB, &stream);
    rig.free_all(&pool, freed, &stream);
    rig.free_busy(&pool, pool.allocate(32 * MIB, &stream).unwrap(), &stream);
    let moved = pool.stats().pages_moved;
    let in_half_the_alias = rig.filled(&pool, 16 * MIB, &stream);
    assert!(moved > 0 && pool.stats().pages_moved == moved);
    rig.free_all(&pool, others, &stream);
    assert_eq!(figures(pool.trim(0).unwrap()), [48 * MIB, 16 * MIB, 0, 0]);
    let rest = rig.filled(&pool, 48 * MIB, &stream);
    assert!(!overlap(&span(&rest.block), &span(&in_half_the_alias.block)));
    assert!(rig.all_intact(&[in_half_the_alias, rest], &stream));
}

fn a_thread_that_never_used_the_device_can_free_and_trim(rig: &Rig) {
    let has_context = || rig.device.backend() == Backend::Cuda && ctx::get_current().unwrap().is_some();
    for (kind, chunked) in Kind::ALL.into_iter().flat_map(|kind| [(kind, false), (kind, true)]) {
        let pool = rig.builder().release(Release::Never).legacy_ipc(chunked).build().unwrap();
        let stream = rig.stream_of(kind);
        let block = rig.filled(&pool, 64 * MIB, &stream).block;
        let stranger = || {
            assert!(!has_context());
            pool.free(block, &stream).unwrap();
            assert!(!has_context(), "a free on {kind:?} left a context current");
            assert_eq!(figures(pool.trim(0).unwrap()), [64 * MIB, 0, 0, 0]);
            assert!(!has_context(), "a trim left a context current");
        };
        thread::scope(|scope| scope.spawn(stranger).join()).unwrap();
    }
}

fn memory_that_work_still_uses_is_left_or_waited_for(rig: &Rig) {
    for kind in Kind::ALL {
        let (pool, freer, unrelated) = (rig.quiet_pool(), rig.stream_of(kind), rig.stream_of(kind));
        let (block, kept) = (pool.allocate(64 * MIB, &freer).unwrap(), rig.filled(&pool, KIB, &unrelated));
        let stall = rig.stall(&freer);
        rig.free_busy(&pool, block, &freer);
        assert_eq!(figures(pool.try_trim(0).unwrap()), [0, 66 * MIB, 2 * MIB - KIB, 64 * MIB], "{kind:?}");
        drop(stall);
        assert_eq!(pool.trim(0).unwrap().released_bytes, 64 * MIB);

        let block = pool.allocate(64 * MIB, &freer).unwrap();
        let stall = rig.stall(&unrelated);
        rig.free_busy(&pool, pool.allocate(KIB, &unrelated).unwrap(), &unrelated);
        rig.delay(&freer);
        rig.free_busy(&pool, block, &freer);
        assert_eq!(figures(pool.trim(0).unwrap()), [64 * MIB, 2 * MIB, 2 * MIB - KIB, 0], "{kind:?}");
        drop(stall);
        assert!(rig.is_intact(&kept, &unrelated));
    }
}

fn a_trim_waits_for_no_more_streams_than_it_needs(rig: &Rig) {
    for stalled in 0..2 {
        let (pool, streams) = (rig.quiet_pool(), [rig.stream(), rig.stream()]);
        let blocks = streams.each_ref().map(|stream| pool.allocate(64 * MIB, stream).unwrap());
        let _stall = rig.stall(&streams[stalled]);
        for (block, stream) in blocks.into_iter().zip(&streams) {
            rig.free_busy(&pool, block, stream);
        }
        streams[1 - stalled].synchronize().unwrap();
        assert_eq!(figures(pool.trim(64 * MIB).unwrap()), [64 * MIB, 64 * MIB, 0, 64 * MIB]);
    }
}

fn the_driver_gets_back_what_a_trim_reports(rig: &Rig) {
    let (pool, stream, free) = (rig.quiet_pool(), rig.stream(), || rig.device.memory().unwrap().free_bytes);
    rig.free_all(&pool, rig.survivors(&pool, 2 * GIB, 16 * MIB, &stream), &stream);
    let (before, released) = (free(), pool.trim(0).unwrap().released_bytes);
    assert!(released >= 2 * GIB && free() + 4 * MIB >= before + released);
}

#[test]
fn memory_whose_work_ends_during_a_trim_is_released_or_reported() {
    Rig::sim(|rig| {
        let (pool, idle, busy) = (rig.pool(), rig.stream(), rig.stream());
        let [first, second] = [&idle, &busy].map(|stream| pool.allocate(32 * MIB, stream).unwrap());
        pool.free(first, &idle).unwrap();
        rig.free_busy(&pool, second, &busy);
        let sim = rig.simulator().unwrap().clone();
        rig.simulator().unwrap().intercept(move |call| {
            if call == Call::Release {
                sim.run();
            }
            Outcome::Proceed
        });
        let trimmed = pool.try_trim(0).unwrap();
        rig.simulator().unwrap().intercept(|_| Outcome::Proceed);
        assert_eq!(trimmed.released_bytes + trimmed.pending_bytes, 64 * MIB);
    });
}

#[test]
fn a_trim_works_on_a_full_device() {
    Rig::sim_of(GIB, |rig| {
        let (pool, stream) = (rig.pool(), rig.stream());
        let [freed, kept] = rig.stripes(&pool, 16, 64 * MIB, &stream);
        assert_eq!(out_of_memory(pool.allocate(1, &stream)).device_free_bytes, Some(0));
        rig.free_all(&pool, freed, &stream);
        assert_eq!(figures(pool.trim(0).unwrap()), [GIB / 2, GIB / 2, 0, 0]);
        assert!(rig.all_intact(&kept, &stream));
    });
}

#[test]
fn a_starved_neighbour_gets_the_device_after_a_trim_or_after_a_while() {
    for trimmed in [true, false] {
        Rig::sim(|rig| {
            let (pool, neighbour, stream) = (rig.pool(), rig.quiet_pool(), rig.stream());
            let all = (0..72 * 16).map(|i| (i, pool.allocate(64 * MIB, &stream).unwrap()));
            let (kept, freed): (Vec<_>, Vec<_>) = all.partition(|(i, _)| i % 116 == 0);
            let kept: Vec<_> = kept.into_iter().map(|(_, block)| rig.fill(block, &stream)).collect();
            freed.into_iter().for_each(|(_, block)| pool.free(block, &stream).unwrap());
            stream.synchronize().unwrap();
            out_of_memory(neighbour.allocate(64 * GIB, &stream));
            if trimmed {
                pool.trim(0).unwrap();
            } else {
                rig.advance(30.0);
            }
            neighbour.free(neighbour.allocate(64 * GIB, &stream).unwrap(), &stream).unwrap();
            assert!(kept.len() == 10 && rig.all_intact(&kept, &stream));
        });
    }
}
