//! Driver calls that fail in and around a capture. Each case tries every call in turn.

use ebbpool::sim::{Call, Outcome, Sim, Violation};
use ebbpool::source::Async;
use ebbpool::{After, Error, Pool, Resource, Result, Stream};

use crate::rig::faults::{WAYS_TO_FAIL, exposed, for_each_call, with_failure};
use crate::rig::{AnyStream, Filled, Rig};
use crate::{GIB, KIB, MIB, WAYS, assert_all_returns, churn};

/// What `attempt` gives, unless the driver or the device was made to refuse it.
fn unless_refused<T>(attempt: impl FnOnce() -> Result<T>) -> Option<T> {
    match exposed(true, attempt) {
        Err(Error::Driver(_) | Error::OutOfMemory(_)) => None,
        result => Some(result.unwrap()),
    }
}

/// A refused free hands the block back, and then succeeds.
fn free(pool: &Pool, filled: Filled, stream: &Stream, after: After<'_>) {
    if let Err(refused) = exposed(true, || pool.free_after(filled.block, stream, after)) {
        assert!(matches!(refused.error(), Error::Driver(_)), "{refused}");
        pool.free_after(refused.into_block(), stream, after).unwrap();
    }
}

/// A graph's whole life. Only the pool's calls can fail, and none may end the capture or disturb `kept`.
fn live_and_die(rig: &Rig, pool: &Pool, stream: &Stream, other: &Stream, announced: bool) {
    let (earlier, kept) = (rig.filled(pool, 3 * MIB, stream), rig.filled(pool, MIB, other));
    rig.free_busy(pool, pool.allocate(6 * MIB, other).unwrap(), other);
    let announcement = announced.then(|| {
        unless_refused(|| rig.device.announce_capture()).unwrap_or_else(|| rig.device.announce_capture().unwrap())
    });
    let (graph, result) = rig.capture(stream, false, || {
        let allocate = |size| unless_refused(|| pool.allocate(size, stream)).map(|block| rig.fill(block, stream));
        let [scratch, result] = [KIB, 9 * MIB].map(allocate);
        scratch.into_iter().for_each(|scratch| free(pool, scratch, stream, After::Streams(&[])));
        rig.consume(&earlier, stream);
        free(pool, earlier, stream, After::Device);
        if announced {
            let beside = unless_refused(|| pool.allocate(20 * MIB, other)).map(|block| rig.fill(block, other));
            beside.into_iter().for_each(|beside| free(pool, beside, other, After::Streams(&[])));
        }
        unless_refused(|| pool.try_trim(0));
        result
    });
    exposed(true, || drop(announcement));
    assert_eq!(pool.stats().held_bytes, rig.simulator().unwrap().usage().held_bytes);
    churn(rig, pool, other);
    graph.launch(stream);
    assert!(rig.is_intact(&kept, other) && result.iter().all(|result| rig.is_intact(result, stream)));
    graph.launch(stream);
    drop(graph);
    result.into_iter().for_each(|result| free(pool, result, stream, After::Streams(&[])));
    free(pool, kept, other, After::Streams(&[]));
    unless_refused(|| pool.trim(0));
    rig.run_all();
    unless_refused(|| pool.trim(0));
}

#[test]
fn a_capture_survives_the_failure_of_any_driver_call() {
    for ((count, outcome), (kind, announced)) in WAYS_TO_FAIL.into_iter().flat_map(|way| WAYS.map(|on| (way, on))) {
        for_each_call(&[Call::Create, Call::Map, Call::GiveToGraph, Call::Identify, Call::Unmap], |rig, nth| {
            let (pool, stream, other) = (rig.pool(), rig.stream_of(kind), rig.stream());
            let life = || exposed(false, || live_and_die(rig, &pool, &stream, &other, announced));
            let ((), call) = with_failure(rig.simulator().unwrap(), nth..nth + count, outcome, life);
            let violations = rig.simulator().unwrap().violations();
            assert_eq!(violations.first(), None, "{count} calls from {nth}, {call:?}, on {kind:?}");
            assert_all_returns(rig, &pool);
            call
        });
    }
}

#[test]
fn a_capture_that_the_program_has_ruined_loses_no_memory() {
    for (kind, announced) in WAYS {
        let sim = Sim::new(GIB);
        let (device, mut results) = (sim.device(), Vec::new());
        let (pool, stream) = (Pool::new(&device).unwrap(), AnyStream::new(&device, kind));
        for _ in 0..2 {
            let earlier = pool.allocate(MIB, &stream).unwrap();
            let announcement = announced.then(|| device.announce_capture().unwrap());
            sim.begin_capture(&stream).unwrap();
            let inside = pool.allocate(MIB, &stream).unwrap();
            stream.synchronize().unwrap_err();
            [earlier, inside].into_iter().for_each(|block| pool.free(block, &stream).unwrap());
            results.push(pool.allocate(MIB, &stream).unwrap());
            sim.end_capture(&stream).unwrap_err();
            drop(announcement);
        }
        assert_ne!(results[0].address(), results[1].address());
        results.into_iter().for_each(|block| pool.free(block, &stream).unwrap());
        assert_eq!(pool.trim(0).unwrap().held_bytes, 0, "{kind:?}");
        assert!(sim.violations().iter().all(|violation| matches!(violation, Violation::CaptureEnded { .. })));
    }
}

#[test]
fn a_trim_beside_a_capture_leaves_a_free_whose_fence_failed_as_pending() {
    Rig::sim(|rig| {
        let (source, stream, sim) = (Async::new(&rig.device).unwrap(), rig.stream(), rig.simulator().unwrap());
        let block = source.allocate(2 * MIB, &stream).unwrap();
        sim.intercept(|call| if call == Call::Record { Outcome::Fail } else { Outcome::Proceed });
        source.free(block, &stream).unwrap();
        sim.intercept(|_| Outcome::Proceed);
        let (_, trimmed) = rig.capture(&rig.stream(), true, || source.trim(0).unwrap());
        assert_eq!((trimmed.pending_bytes, source.trim(0).unwrap().held_bytes), (2 * MIB, 0));
    });
}
