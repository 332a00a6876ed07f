//! Driver calls that fail. Each case tries every call of its operation in turn.

use ebbpool::sim::{Call, Outcome};
use ebbpool::{Error, Pool, Stream};

use crate::MIB;
use crate::rig::faults::{for_each_call, with_failure};
use crate::rig::{Filled, Kind, Rig, span};

const LIMIT: u64 = 32 * MIB;

/// A pool that must grow for half its limit.
fn half_grown(rig: &Rig, stream: &Stream) -> (Pool, Vec<Filled>) {
    let pool = rig.pool_within(LIMIT);
    let kept = rig.filled(&pool, LIMIT / 2, stream);
    (pool, vec![kept])
}

/// A pool that must move pages for half its limit.
fn striped(rig: &Rig, stream: &Stream) -> (Pool, Vec<Filled>) {
    let pool = rig.pool_within(LIMIT);
    let [freed, kept] = rig.stripes(&pool, 8, LIMIT / 8, stream);
    freed.into_iter().for_each(|filled| pool.free(filled.block, stream).unwrap());
    (pool, kept)
}

type Setup = fn(&Rig, &Stream) -> (Pool, Vec<Filled>);

fn is_rolled_back(setup: Setup, expected: &[Call]) {
    for_each_call(expected, |rig, nth| {
        let (stream, sim) = (rig.stream(), rig.simulator().unwrap());
        let (pool, mut kept) = setup(rig, &stream);
        let figures = || {
            let (stats, usage) = (pool.stats(), sim.usage());
            [stats.live_bytes, stats.held_bytes, stats.pages_moved, usage.held_bytes, usage.mappings as u64]
        };
        let before = figures();
        let (result, call) = with_failure(sim, nth..nth + 1, Outcome::Fail, || pool.allocate(LIMIT / 2, &stream));
        if matches!(call, Some(Call::Create | Call::Map | Call::Grant)) {
            assert!(matches!(result, Err(Error::Driver(_))), "{call:?}: {result:?}");
            assert_eq!(figures(), before, "{call:?}");
        }
        pool.check();
        kept.push(rig.fill(result.or_else(|_| pool.allocate(LIMIT / 2, &stream)).unwrap(), &stream));
        assert!(kept.iter().all(|filled| rig.is_intact(filled, &stream)));
        call
    });
}

#[test]
fn a_growth_that_fails_half_way_is_rolled_back() {
    is_rolled_back(half_grown, &[Call::Create, Call::Map, Call::Grant]);
}

#[test]
fn a_move_that_fails_half_way_is_rolled_back() {
    is_rolled_back(striped, &[Call::Reserve, Call::Map, Call::Grant]);
}

#[test]
fn nothing_is_lost_when_the_rollback_fails_too() {
    for setup in [half_grown as Setup, striped] {
        for outcome in [Outcome::Fail, Outcome::DeviceFull] {
            for_each_call(&[Call::Map, Call::Grant], |rig, nth| {
                let (stream, sim) = (rig.stream(), rig.simulator().unwrap());
                let (pool, mut kept) = setup(rig, &stream);
                let (result, call) = with_failure(sim, nth..usize::MAX, outcome, || pool.allocate(LIMIT / 2, &stream));
                assert!(matches!(result, Ok(_) | Err(Error::Driver(_) | Error::OutOfMemory(_))), "{result:?}");
                assert_eq!(pool.stats().held_bytes, sim.usage().held_bytes);
                pool.check();
                kept.push(rig.fill(result.or_else(|_| pool.allocate(LIMIT / 2, &stream)).unwrap(), &stream));
                assert!(kept.iter().all(|filled| rig.is_intact(filled, &stream)));
                call
            });
        }
    }
}

#[test]
fn a_pool_that_cannot_get_its_initial_size_leaves_nothing_behind() {
    for (outcome, chunked) in
        [Outcome::Fail, Outcome::DeviceFull].into_iter().flat_map(|one| [(one, false), (one, true)])
    {
        for_each_call(&[if chunked { Call::Allocate } else { Call::Grant }], |rig, nth| {
            let build = || rig.builder().legacy_ipc(chunked).initial_size(3 * LIMIT).build();
            let (result, call) = with_failure(rig.simulator().unwrap(), nth..nth + 1, outcome, build);
            assert!(matches!(result, Ok(_) | Err(Error::Driver(_) | Error::OutOfMemory(_))), "{call:?}: {result:?}");
            call
        });
    }
}

#[test]
fn a_pool_that_is_dropped_gives_all_back_although_one_call_fails() {
    for_each_call(&[Call::Synchronize, Call::Unmap, Call::Release, Call::Unreserve], |rig, nth| {
        let stream = rig.stream();
        let (pool, _kept) = striped(rig, &stream);
        rig.free_busy(&pool, pool.allocate(LIMIT / 2, &stream).unwrap(), &stream);
        with_failure(rig.simulator().unwrap(), nth..nth + 1, Outcome::Fail, || drop(pool)).1
    });
}

#[test]
fn memory_never_changes_streams_unordered_when_a_fence_fails() {
    for kinds in Kind::pairs() {
        for_each_call(&[Call::Query, Call::Wait], |rig, nth| {
            let (pool, a, b) = (rig.pool_within(LIMIT), rig.stream_of(kinds.0), rig.stream_of(kinds.1));
            let freed = rig.free_busy(&pool, pool.allocate(LIMIT, &a).unwrap(), &a);
            let take = || pool.allocate(LIMIT, &b);
            let (result, call) = with_failure(rig.simulator().unwrap(), nth..nth + 1, Outcome::Fail, take);
            let taken = rig.fill(result.or_else(|_| take()).unwrap(), &b);
            assert!(span(&taken.block) == freed && rig.is_intact(&taken, &b), "{kinds:?}, {call:?}");
            call
        });
    }
}

#[test]
fn a_free_whose_fence_fails_hands_the_block_back() {
    for kind in [Kind::EveryFree, Kind::Raw] {
        for_each_call(&[Call::CreateEvent, Call::Record], |rig, nth| {
            let (pool, stream) = (rig.pool(), rig.stream_of(kind));
            let block = rig.filled(&pool, MIB, &stream).block;
            let free = || pool.free(block, &stream);
            let (result, call) = with_failure(rig.simulator().unwrap(), nth..nth + 1, Outcome::Fail, free);
            assert_eq!(result.is_err(), call.is_some());
            if let Err(refused) = result {
                assert_eq!(pool.stats().live_bytes, MIB);
                pool.free(refused.into_block(), &stream).unwrap();
            }
            assert_eq!(pool.stats().live_bytes, 0);
            call
        });
    }
}
