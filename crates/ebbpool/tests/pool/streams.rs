//! Fences that must be kept, waits that must not be made, and streams that end.

use std::sync::mpsc;
use std::thread;

use ebbpool::{Backend, Block, Pool, Stream};

use crate::rig::{Kind, Rig, overlap, span};
use crate::{KIB, MIB};

cases!(on [sim, host, cuda]:
    a_fence_survives_a_merge,
    a_fence_at_every_free_does_not_cover_later_work,
    a_later_free_does_not_delay_an_earlier_one,
    a_destroyed_raw_stream_passes_nothing_on_to_the_next_with_its_value,
    the_per_thread_default_stream_is_one_stream_for_each_thread,
    the_per_thread_default_stream_is_waited_for_after_its_thread_exits,
    the_legacy_default_stream_is_fenced_like_any_other,
    dropping_the_pool_waits_for_the_work_on_its_memory,
);
cases!(on [sim]:
    a_later_free_does_not_delay_an_earlier_one_however_many_are_pending,
    a_procession_of_raw_streams_loses_no_memory_and_no_fence,
    hundreds_of_streams_can_share_a_pool,
);

const BLOCK: u64 = 16 * MIB;

fn a_fence_survives_a_merge(rig: &Rig) {
    for kinds in Kind::pairs() {
        let (pool, a, b, c) =
            (rig.pool_within(2 * BLOCK), rig.stream_of(kinds.0), rig.stream_of(kinds.1), rig.stream());
        let (of_a, of_b) = (pool.allocate(BLOCK, &a).unwrap(), pool.allocate(BLOCK, &b).unwrap());
        let stall = rig.stall(&a);
        let freed = rig.free_busy(&pool, of_a, &a);
        pool.free(of_b, &b).unwrap();
        pool.free(pool.allocate(2 * BLOCK, &b).unwrap(), &b).unwrap();
        let whole = rig.filled(&pool, 2 * BLOCK, &c);
        drop(stall);
        assert!(overlap(&freed, &span(&whole.block)), "{kinds:?}");
        assert!(rig.is_intact(&whole, &c), "{kinds:?}");
    }
}

/// `a` frees `early`, blocks until `b` has finished with that memory, and meanwhile frees `late`.
fn take_from_a_blocked_stream(rig: &Rig, pool: &Pool, a: &Stream, early: Block, late: Option<Block>) {
    let (b, size) = (rig.stream(), late.as_ref().unwrap_or(&early).size());
    rig.delay(a);
    let freed = rig.free_busy(pool, early, a);
    let until_b_is_done = rig.stall(a);
    let late = late.map(|block| rig.free_busy(pool, block, a));
    let taken = rig.filled(pool, size, &b);
    b.synchronize().expect("B waits for A, which waits for B");
    drop(until_b_is_done);
    // No stream ever blocks on the host backend, so there either block will do.
    let took_late = late.is_some_and(|late| overlap(&late, &span(&taken.block)));
    assert!(overlap(&freed, &span(&taken.block)) || (took_late && rig.device.backend() == Backend::Host));
    assert!(rig.is_intact(&taken, &b));
}

fn a_fence_at_every_free_does_not_cover_later_work(rig: &Rig) {
    for kind in [Kind::EveryFree, Kind::Raw] {
        let (pool, a) = (rig.pool_within(BLOCK), rig.stream_of(kind));
        take_from_a_blocked_stream(rig, &pool, &a, pool.allocate(BLOCK, &a).unwrap(), None);
    }
}

fn a_later_free_does_not_delay_an_earlier_one(rig: &Rig) {
    // The two are neighbours, and the later is the better fit: at the lower address, and at the higher.
    for sizes in [[BLOCK + 2 * MIB, BLOCK], [BLOCK, BLOCK + 2 * MIB]] {
        let (pool, a) = (rig.pool_within(2 * BLOCK + 2 * MIB), rig.stream_of(Kind::EveryFree));
        let mut blocks = sizes.map(|size| pool.allocate(size, &a).unwrap());
        blocks.sort_by_key(Block::size);
        let [late, early] = blocks;
        take_from_a_blocked_stream(rig, &pool, &a, early, Some(late));
    }
}

fn a_later_free_does_not_delay_an_earlier_one_however_many_are_pending(rig: &Rig) {
    for pending in 0..40 {
        let (pool, a) = (rig.pool_within(2 * BLOCK + 4 * MIB), rig.stream_of(Kind::EveryFree));
        let [early, late] = [BLOCK + 2 * MIB, BLOCK].map(|size| pool.allocate(size, &a).unwrap());
        for small in Vec::from_iter((0..pending).map(|_| pool.allocate(KIB, &a).unwrap())) {
            rig.free_busy(&pool, small, &a);
        }
        take_from_a_blocked_stream(rig, &pool, &a, early, Some(late));
    }
}

fn a_destroyed_raw_stream_passes_nothing_on_to_the_next_with_its_value(rig: &Rig) {
    let (pool, old) = (rig.pool_within(BLOCK), rig.stream_of(Kind::Raw));
    let (block, value) = (pool.allocate(BLOCK, &old).unwrap(), old.as_raw());
    rig.delay(&old);
    let freed = rig.free_busy(&pool, block, &old);
    drop(old);
    let new = rig.stream_of(Kind::Raw);
    // CUDA reuses the value too, but does not promise to.
    assert!(new.as_raw() == value || rig.simulator().is_none());
    let taken = rig.filled(&pool, BLOCK, &new);
    assert_eq!(span(&taken.block), freed);
    assert!(rig.is_intact(&taken, &new));
}

/// Allocates all that `pool` may hold, and frees it behind a slow kernel.
fn use_slowly(rig: &Rig, pool: &Pool, stream: &Stream) -> std::ops::Range<u64> {
    let block = pool.allocate(BLOCK, stream).unwrap();
    rig.delay(stream);
    rig.free_busy(pool, block, stream)
}

fn the_per_thread_default_stream_is_one_stream_for_each_thread(rig: &Rig) {
    let (pool, stream) = (&rig.pool_within(BLOCK), &rig.per_thread_stream());
    thread::scope(|scope| {
        let ((tell, freed), (_keep_running, finished)) = (mpsc::channel(), mpsc::channel::<()>());
        scope.spawn(move || {
            tell.send(use_slowly(rig, pool, stream)).unwrap();
            finished.recv().unwrap_err();
        });
        let freed = freed.recv().unwrap();
        let taken = rig.filled(pool, BLOCK, stream);
        assert_eq!(span(&taken.block), freed);
        assert!(rig.is_intact(&taken, stream));
    });
}

fn the_per_thread_default_stream_is_waited_for_after_its_thread_exits(rig: &Rig) {
    let (pool, stream) = (rig.pool_within(BLOCK), rig.per_thread_stream());
    thread::scope(|scope| {
        let freed = scope.spawn(|| use_slowly(rig, &pool, &stream)).join().unwrap();
        let (pool, stream) = (&pool, &stream);
        scope.spawn(move || {
            let taken = rig.filled(pool, BLOCK, stream);
            assert_eq!(span(&taken.block), freed);
            assert!(rig.is_intact(&taken, stream));
        });
    });
}

fn the_legacy_default_stream_is_fenced_like_any_other(rig: &Rig) {
    for value in [0, 1] {
        // SAFETY: both values always name that stream.
        let (pool, legacy, other) = (rig.pool_within(BLOCK), unsafe { Stream::raw(&rig.device, value) }, rig.stream());
        let freed = use_slowly(rig, &pool, &legacy);
        let taken = rig.filled(&pool, BLOCK, &other);
        assert_eq!(span(&taken.block), freed);
        assert!(rig.is_intact(&taken, &other));
    }
}

fn dropping_the_pool_waits_for_the_work_on_its_memory(rig: &Rig) {
    for (kind, still_live) in [(Kind::Owned, false), (Kind::Raw, false), (Kind::Raw, true)] {
        let (pool, stream) = (rig.pool(), rig.stream_of(kind));
        let block = pool.allocate(BLOCK, &stream).unwrap();
        rig.delay(&stream);
        let filled = rig.fill(block, &stream);
        rig.consume(&filled, &stream);
        if !still_live {
            pool.free(filled.block, &stream).unwrap();
        }
        drop(pool);
        stream.synchronize().expect("a kernel lost its memory");
    }
}

fn a_procession_of_raw_streams_loses_no_memory_and_no_fence(rig: &Rig) {
    let (pool, sim) = (rig.pool_within(BLOCK), rig.simulator().unwrap());
    let after = |streams| {
        for _ in 0..streams {
            let stream = rig.stream_of(Kind::Raw);
            rig.free_busy(&pool, pool.allocate(BLOCK, &stream).unwrap(), &stream);
        }
        sim.run();
        pool.check();
        sim.usage().events
    };
    let [early, .., late] = [400; 5].map(after);
    assert!(late <= 2 * early, "{early} events have become {late}");
}

fn hundreds_of_streams_can_share_a_pool(rig: &Rig) {
    let pool = rig.pool_within(4 * BLOCK);
    let streams: Vec<_> = Kind::ALL.into_iter().cycle().take(600).map(|kind| rig.stream_of(kind)).collect();
    let kept: Vec<_> = streams.iter().map(|stream| rig.filled(&pool, KIB, stream)).collect();
    for (filled, stream) in kept.into_iter().zip(&streams) {
        assert!(rig.is_intact(&filled, stream));
        rig.free_busy(&pool, filled.block, stream);
    }
    assert!(rig.is_intact(&rig.filled(&pool, 4 * BLOCK, &streams[0]), &streams[0]));
    pool.check();
}
