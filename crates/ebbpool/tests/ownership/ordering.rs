//! A buffer on several streams: each use, and the next owner, come after the uses before.

use std::sync::Arc;
use std::thread;

use ebbpool::adaptor::{Guarded, Limit, Statistics, Tracking};
use ebbpool::{Buffer, FixedSize, Resource, Stream};

use crate::rig::{Kind, Rig};
use crate::{ALL, ROOM, assert_all};

cases!(on [sim, host, cuda]:
    a_dropped_buffer_is_reused_only_after_another_streams_work,
    a_first_write_elsewhere_waits_for_the_previous_owner,
    streams_may_be_destroyed_with_work_on_a_buffer,
    a_write_and_a_free_wait_for_any_number_of_readers,
    each_threads_default_stream_is_its_own,
    adaptors_keep_the_order,
);
cases!(on [sim]: readers_do_not_wait_for_each_other);

/// Queues a slow copy of `buffer` on `stream`. A write that does not wait for it spoils the result.
pub fn slow_copy<R: Resource>(rig: &Rig, buffer: &Buffer<u8, R>, stream: &Stream) -> Buffer<u8> {
    let mut copy = rig.pool().buffer(buffer.len(), stream).unwrap();
    rig.delay(stream);
    copy.copy_from(buffer.slice(..).unwrap(), stream).unwrap();
    copy
}

fn a_dropped_buffer_is_reused_only_after_another_streams_work(rig: &Rig) {
    for (first, second) in Kind::pairs() {
        let (pool, a, b) = (rig.pool_within(ROOM), rig.stream_of(first), rig.stream_of(second));
        let mut buffer = pool.buffer(ALL, &a).unwrap();
        buffer.fill(1, &a).unwrap();
        let copy = slow_copy(rig, &buffer, &b);
        drop(buffer);
        let next = pool.zeroed(ALL, &a).unwrap();
        assert_all(copy.to_vec(&b), 1);
        assert_all(next.to_vec(&a), 0);
    }
}

fn a_first_write_elsewhere_waits_for_the_previous_owner(rig: &Rig) {
    for (first, second) in Kind::pairs() {
        let (pool, a, b) = (rig.pool_within(ROOM), rig.stream_of(first), rig.stream_of(second));
        let block = pool.allocate(ROOM, &a).unwrap();
        rig.delay(&a);
        rig.free_busy(&pool, block, &a);
        let mut buffer = pool.buffer(ALL, &a).unwrap();
        buffer.fill(255, &b).unwrap();
        a.synchronize().unwrap();
        assert_all(buffer.to_vec(&b), 255);
    }
}

fn streams_may_be_destroyed_with_work_on_a_buffer(rig: &Rig) {
    for (kind, frees) in [Kind::Owned, Kind::EveryFree, Kind::Raw].into_iter().flat_map(|k| [(k, false), (k, true)]) {
        let (pool, gone, s) = (rig.pool_within(ROOM), rig.stream_of(kind), rig.stream());
        let mut buffer = pool.zeroed(ALL, &gone).unwrap();
        let copy = slow_copy(rig, &buffer, &gone);
        drop(gone);
        let successor = rig.stream_of(Kind::Raw);
        if frees {
            buffer.free().unwrap();
            buffer = pool.buffer(ALL, &successor).unwrap();
        }
        buffer.fill(2, &successor).unwrap();
        assert_all(copy.to_vec(&s), 0);
        assert_all(buffer.to_vec(&s), 2);
    }
}

fn a_write_and_a_free_wait_for_any_number_of_readers(rig: &Rig) {
    for (readers, frees) in [15, 16, 17, 40].into_iter().flat_map(|n| [(n, false), (n, true)]) {
        let (pool, home, slow) = (rig.pool_within(ROOM), rig.stream(), rig.stream());
        let (mut buffer, others) = (pool.zeroed(ALL, &home).unwrap(), rig.pool());
        let mut copies: Vec<_> = (1..readers).map(|_| (others.buffer(8, &home).unwrap(), rig.stream())).collect();
        let copy = slow_copy(rig, &buffer, &slow);
        copies.iter_mut().for_each(|(copy, stream)| copy.copy_from(buffer.slice(..8).unwrap(), stream).unwrap());
        if frees {
            drop(buffer);
            buffer = pool.buffer(ALL, &home).unwrap();
        }
        buffer.fill(1, &home).unwrap();
        copies.iter().map(|(copy, _)| copy).chain([&copy]).for_each(|copy| assert_all(copy.to_vec(&home), 0));
    }
}

fn each_threads_default_stream_is_its_own(rig: &Rig) {
    let (legacy, per_thread) = (rig.legacy_stream(), rig.per_thread_stream());
    let pool = rig.pool_within(ROOM);
    let on_a_thread = |work: &mut (dyn FnMut() + Send)| thread::scope(|threads| threads.spawn(work).join().unwrap());
    let (mut buffer, mut copies) = (pool.zeroed(ALL, &per_thread).unwrap(), Vec::new());
    on_a_thread(&mut || copies.push(slow_copy(rig, &buffer, &per_thread)));
    buffer.fill(1, &per_thread).unwrap();
    copies.push(slow_copy(rig, &buffer, &per_thread));
    let mut buffer = Some(buffer);
    on_a_thread(&mut || {
        buffer = None;
        pool.buffer::<u8>(ALL, &per_thread).unwrap().fill(2, &per_thread).unwrap();
    });
    (0..).zip(copies).for_each(|(byte, copy)| assert_all(copy.to_vec(&legacy), byte));
}

fn adaptors_keep_the_order(rig: &Rig) {
    for kind in [Kind::Owned, Kind::Raw] {
        let resources: [Arc<dyn Resource>; 5] = [
            Arc::new(Statistics::new(rig.pool())),
            Arc::new(Limit::new(rig.pool(), ROOM).unwrap()),
            Arc::new(Tracking::new(rig.pool()).unwrap()),
            Arc::new(Guarded::new(rig.pool()).unwrap()),
            Arc::new(FixedSize::new(rig.pool(), 4096).unwrap()),
        ];
        for resource in &resources {
            let (a, b) = (rig.stream(), rig.stream_of(kind));
            let buffer = Buffer::zeroed(resource, 4096, &a).unwrap();
            let copy = slow_copy(rig, &buffer, &b);
            buffer.free().unwrap();
            Buffer::<u8, _>::new(resource, 4096, &a).unwrap().fill(1, &a).unwrap();
            assert_all(copy.to_vec(&b), 0);
        }
    }
}

fn readers_do_not_wait_for_each_other(rig: &Rig) {
    let [home, a, b] = [(); 3].map(|()| rig.stream());
    let buffer = rig.pool().zeroed(8, &home).unwrap();
    let stall = rig.stall(&a);
    let _copy = slow_copy(rig, &buffer, &a);
    assert_all(buffer.to_vec(&b), 0);
    assert_all(buffer.to_vec(&home), 0);
    drop(stall);
}
