//! Driver calls that fail while memory is being given back. Each case tries every call of its operation in turn.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use ebbpool::sim::{Call, Outcome, Sim, Violation};
use ebbpool::{Error, Pool, Result, Stream};

use crate::MIB;
use crate::rig::faults::{WAYS_TO_FAIL, for_each_call, with_failure};
use crate::rig::{Filled, Kind, Rig, compact, relocate};

type Setup = fn(&Rig, &Stream) -> (Pool, Vec<Filled>);
type Operation = fn(&Pool, &mut [Filled], &Stream) -> Result<()>;

/// Two sparse handles, and two that are wholly free.
fn sparse_in(pool: Pool, rig: &Rig, stream: &Stream) -> (Pool, Vec<Filled>) {
    let kept = rig.sparse(&pool, 2, stream);
    rig.free_busy(&pool, pool.allocate(64 * MIB, stream).unwrap(), stream);
    (pool, kept)
}

fn sparse(rig: &Rig, stream: &Stream) -> (Pool, Vec<Filled>) {
    sparse_in(rig.pool(), rig, stream)
}

fn chunked(rig: &Rig, stream: &Stream) -> (Pool, Vec<Filled>) {
    sparse_in(rig.builder().legacy_ipc(true).build().unwrap(), rig, stream)
}

/// A live block in an alias of partly used handles, which also shows some that are wholly free.
fn aliased(rig: &Rig, stream: &Stream) -> (Pool, Vec<Filled>) {
    let pool = rig.builder().slack(0.3).build().unwrap();
    pool.free(pool.allocate(256 * MIB, stream).unwrap(), stream).unwrap();
    let [freed, others] = rig.stripes(&pool, 6, 41 * MIB, stream);
    rig.free_all(&pool, freed, stream);
    rig.free_busy(&pool, pool.allocate(100 * MIB, stream).unwrap(), stream);
    let moved = pool.stats().pages_moved;
    let kept = rig.filled(&pool, 51 * MIB, stream);
    assert!(moved > 0 && pool.stats().pages_moved == moved);
    rig.free_all(&pool, others, stream);
    (pool, vec![kept])
}

/// After any failure, `operation` succeeds when tried again, and leaves `goal` held.
fn loses_nothing(setup: Setup, operation: Operation, goal: fn(&Pool) -> u64, expected: &[Call]) {
    for ((count, outcome), kind) in WAYS_TO_FAIL.into_iter().flat_map(|way| [(way, Kind::Owned), (way, Kind::Raw)]) {
        for_each_call(expected, |rig, nth| {
            let (stream, sim) = (rig.stream_of(kind), rig.simulator().unwrap());
            let (pool, mut kept) = setup(rig, &stream);
            let live = pool.stats().live_bytes;
            let (result, call) = with_failure(sim, nth..nth + count, outcome, || operation(&pool, &mut kept, &stream));
            let case = format!("{count} calls from {nth}, {call:?}, on {kind:?}: {result:?}");
            assert_eq!((pool.stats().held_bytes, pool.stats().live_bytes), (sim.usage().held_bytes, live), "{case}");
            pool.check();
            match result {
                Err(Error::Damaged(_)) if count > 1 => _ = pool.try_trim(u64::MAX).unwrap(),
                Ok(()) | Err(Error::Driver(_)) => {}
                Err(_) => panic!("{case}"),
            }
            assert!(rig.all_intact(&kept, &stream), "{case}");
            operation(&pool, &mut kept, &stream).unwrap();
            assert!(pool.stats().held_bytes <= goal(&pool), "{case}: {:?}", pool.stats());
            kept.push(rig.filled(&pool, 100 * MIB, &stream));
            assert!(rig.all_intact(&kept, &stream), "{case}");
            rig.free_all(&pool, kept, &stream);
            assert_eq!((pool.trim(0).unwrap().held_bytes, sim.usage().reserved_bytes), (0, 0), "{case}");
            call
        });
    }
}

#[test]
fn a_trim_that_fails_loses_nothing() {
    let trim: Operation = |pool, _, _| pool.trim(0).map(drop);
    loses_nothing(sparse, trim, |_| 64 * MIB, &[Call::Synchronize, Call::Unmap, Call::Release]);
    loses_nothing(aliased, trim, |_| 72 * MIB, &[Call::Unmap, Call::Release]);
    loses_nothing(chunked, trim, |_| 64 * MIB, &[Call::Free]);
}

#[test]
fn a_compaction_that_fails_loses_nothing() {
    let expected = [Call::Create, Call::Map, Call::Grant, Call::Submit, Call::Unmap, Call::Release];
    for setup in [sparse as Setup, aliased] {
        loses_nothing(setup, |pool, _, _| compact(pool).map(drop), Pool::touched_bytes, &expected);
    }
}

#[test]
fn a_copy_that_a_compaction_could_not_wait_for_changes_no_byte_and_outlives_no_page() {
    let sim = Sim::new(80 << 30);
    let (pool, stream) = (Pool::new(&sim.device()).unwrap(), Stream::new(&sim.device()).unwrap());
    pool.free(pool.allocate(64 * MIB, &stream).unwrap(), &stream).unwrap();
    let [large, kept] = [62 * MIB, 2 * MIB].map(|size| pool.allocate(size, &stream).unwrap());
    pool.free(large, &stream).unwrap();
    let copying = AtomicBool::new(false);
    sim.intercept(move |call| {
        let is_copying = copying.fetch_or(call == Call::Submit, Relaxed);
        if is_copying && call == Call::Synchronize { Outcome::Fail } else { Outcome::Proceed }
    });
    assert!(matches!(compact(&pool), Err(Error::Driver(_))));
    sim.intercept(|_| Outcome::Proceed);

    let mut found = [0; 2];
    // SAFETY: the block is live on that stream.
    unsafe { stream.fill(kept.address(), MIB, 7) }.unwrap();
    sim.run();
    // SAFETY: as above.
    unsafe { stream.read(kept.address(), &mut found) }.unwrap();
    // The write races only with the copy's read, whose result nothing uses.
    let race = Violation::UnorderedUse { address: kept.address(), len: MIB };
    pool.free(kept, &stream).unwrap();
    assert_eq!((found, pool.trim(0).unwrap().held_bytes, sim.violations()), ([7; 2], 0, vec![race]));
}

#[test]
fn a_relocation_that_fails_loses_nothing() {
    let pass: Operation = |pool, kept, stream| {
        while relocate(pool, kept, u64::MAX, stream)?.copied_bytes > 0 {}
        Ok(())
    };
    let tight = |pool: &Pool| pool.stats().live_bytes + 2 * MIB;
    loses_nothing(sparse, pass, tight, &[Call::Create, Call::Submit, Call::Synchronize, Call::Release]);
    loses_nothing(aliased, pass, tight, &[Call::Create, Call::Submit, Call::Unmap]);
    loses_nothing(chunked, pass, tight, &[Call::Allocate, Call::Submit, Call::Free]);
}

#[test]
fn a_swap_of_chunks_that_fails_loses_nothing() {
    for (count, outcome) in WAYS_TO_FAIL {
        for_each_call(&[Call::Wait, Call::Free, Call::Allocate, Call::Record], |rig, nth| {
            let (a, b, sim) = (rig.stream(), rig.stream(), rig.simulator().unwrap());
            let (pool, mut kept) = sparse_in(rig.builder().legacy_ipc(true).limit(170 * MIB).build().unwrap(), rig, &a);
            let grow = || pool.allocate(100 * MIB, &b);
            let (result, call) = with_failure(sim, nth..nth + count, outcome, grow);
            assert!(matches!(result, Ok(_) | Err(Error::Driver(_) | Error::OutOfMemory(_))), "{call:?}: {result:?}");
            assert_eq!(pool.stats().held_bytes, sim.usage().held_bytes, "{call:?}");
            pool.check();
            kept.push(rig.fill(result.or_else(|_| grow()).unwrap(), &b));
            assert!(rig.all_intact(&kept, &b), "{call:?}");
            call
        });
    }
}

#[test]
fn live_memory_that_cannot_be_mapped_again_is_reported_until_it_is_repaired() {
    let repairs: [Operation; 3] = [
        |pool, _, _| pool.trim(0).map(drop),
        |pool, _, _| compact(pool).map(drop),
        |pool, _, stream| Ok(pool.free(pool.allocate(100 * MIB, stream)?, stream)?),
    ];
    for repair in repairs {
        Rig::sim(|rig| {
            let (stream, sim) = (rig.stream(), rig.simulator().unwrap());
            let pool = rig.pool();
            let mut kept = rig.sparse(&pool, 2, &stream);
            let unmapped = AtomicBool::new(false);
            sim.intercept(move |call| {
                let since = unmapped.fetch_or(call == Call::Unmap, Relaxed);
                if since && call == Call::Map { Outcome::Fail } else { Outcome::Proceed }
            });
            assert!(matches!(compact(&pool), Err(Error::Damaged(why)) if why.contains("trim")));
            assert!(kept.iter().any(|filled| !sim.can_access(sim, filled.block.address())));
            assert!(matches!(repair(&pool, &mut kept, &stream), Err(Error::Damaged(_))));
            sim.intercept(|_| Outcome::Proceed);
            repair(&pool, &mut kept, &stream).unwrap();
            assert!(rig.all_intact(&kept, &stream));
        });
    }
}

#[test]
fn a_trim_waits_for_memory_whose_fence_could_not_be_recorded() {
    Rig::sim(|rig| {
        let (pool, stream, sim) = (rig.pool(), rig.stream(), rig.simulator().unwrap());
        let [first, second] = [(); 2].map(|()| pool.allocate(MIB, &stream).unwrap());
        let other = rig.stream();
        rig.free_busy(&pool, first, &other);
        sim.intercept(|call| if call == Call::Record { Outcome::Fail } else { Outcome::Proceed });
        pool.try_trim(0).unwrap();
        sim.intercept(|_| Outcome::Proceed);
        rig.free_busy(&pool, second, &other);
        assert_eq!(pool.trim(0).unwrap().held_bytes, 0);
    });
}

#[test]
fn what_a_failed_relocation_has_emptied_goes_back_by_itself() {
    Rig::sim(|rig| {
        let (pool, stream, sim) = (rig.pool(), rig.stream(), rig.simulator().unwrap());
        let mut kept = rig.sparse(&pool, 2, &stream);
        sim.run();
        rig.advance(60.0);
        sim.intercept(|call| if call == Call::Unmap { Outcome::Fail } else { Outcome::Proceed });
        relocate(&pool, &mut kept[1..], u64::MAX, &stream).unwrap_err();
        sim.intercept(|_| Outcome::Proceed);
        rig.advance(30.0);
        assert!(pool.stats().held_bytes == 32 * MIB && rig.all_intact(&kept, &stream));
    });
}

#[test]
fn an_automatic_release_loses_nothing_whichever_call_fails() {
    let setups = [(sparse as Setup, 64, Call::Release), (aliased, 72, Call::Unmap), (chunked, 64, Call::Free)];
    for ((count, outcome), (setup, goal, expected)) in
        WAYS_TO_FAIL.into_iter().flat_map(|way| setups.map(|one| (way, one)))
    {
        for_each_call(&[expected], |rig, nth| {
            let (stream, sim) = (rig.stream(), rig.simulator().unwrap());
            let (pool, kept) = setup(rig, &stream);
            sim.run();
            let ((), call) = with_failure(sim, nth..nth + count, outcome, || rig.advance(25.0));
            let case = format!("{count} calls from {nth}, {call:?}");
            assert_eq!(pool.stats().held_bytes, sim.usage().held_bytes, "{case}");
            pool.check();
            rig.advance(120.0);
            assert!(
                pool.stats().held_bytes <= goal * MIB && rig.all_intact(&kept, &stream),
                "{case}: {:?}",
                pool.stats()
            );
            call
        });
    }
}

#[test]
fn an_automatic_release_that_fails_is_tried_again() {
    for failing in [Call::Memory, Call::Query, Call::Unmap, Call::Release] {
        Rig::sim(|rig| {
            let (pool, stream, sim) = (rig.pool(), rig.stream(), rig.simulator().unwrap());
            rig.free_busy(&pool, pool.allocate(32 * MIB, &stream).unwrap(), &stream);
            sim.run();
            sim.intercept(move |call| if call == failing { Outcome::Fail } else { Outcome::Proceed });
            rig.advance(60.0);
            assert_eq!(pool.stats().held_bytes, 32 * MIB, "{failing:?}");
            sim.intercept(|_| Outcome::Proceed);
            rig.advance(30.0);
            assert_eq!(pool.stats().held_bytes, 0, "{failing:?}");
        });
    }
}
