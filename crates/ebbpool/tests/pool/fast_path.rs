//! The fast path makes no driver call and takes no shared lock. Calls are counted, and nothing is timed.

use std::sync::{Arc, Mutex, mpsc};
use std::thread;
use std::time::Duration;

use ebbpool::sim::{Call, Outcome};
use ebbpool::{Pool, Stream};

use crate::rig::{Kind, Rig};
use crate::{GIB, KIB, MIB};

cases!(on [sim]:
    a_stream_whose_lifetime_is_known_makes_no_driver_call,
    other_streams_make_only_the_calls_that_their_fences_need,
    a_move_that_is_repeated_makes_no_driver_call,
    the_statistics_count_every_driver_call,
    one_stream_carries_on_while_another_is_inside_the_driver,
);

/// The driver calls that `work` makes.
fn calls_of(rig: &Rig, work: impl FnOnce()) -> Vec<Call> {
    let calls = Arc::new(Mutex::new(Vec::new()));
    let seen = calls.clone();
    rig.simulator().unwrap().intercept(move |call| {
        seen.lock().unwrap().push(call);
        Outcome::Proceed
    });
    work();
    calls.lock().unwrap().clone()
}

const SIZES: [u64; 5] = [1, 3 * KIB, 900 * KIB, 5 * MIB, 70 * MIB];

fn round(pool: &Pool, stream: &Stream) {
    let blocks = SIZES.map(|size| pool.allocate(size, stream).unwrap());
    blocks.into_iter().for_each(|block| pool.free(block, stream).unwrap());
}

fn a_stream_whose_lifetime_is_known_makes_no_driver_call(rig: &Rig) {
    for kind in [Kind::Owned, Kind::Attached] {
        let (pool, stream) = (rig.pool(), rig.stream_of(kind));
        let work = || {
            round(&pool, &stream);
            pool.free(pool.allocate_aligned(KIB, 4 * KIB, &stream).unwrap(), &stream).unwrap();
        };
        assert!(calls_of(rig, work).contains(&Call::Create));
        assert_eq!(calls_of(rig, || (0..100).for_each(|_| work())), [], "{kind:?}");
    }
}

fn other_streams_make_only_the_calls_that_their_fences_need(rig: &Rig) {
    for (kind, identifications) in [(Kind::Raw, 2 * SIZES.len()), (Kind::EveryFree, 0)] {
        let (pool, stream) = (rig.pool(), rig.stream_of(kind));
        (0..10).for_each(|_| round(&pool, &stream));
        let mut calls = calls_of(rig, || round(&pool, &stream));
        calls.retain(|&call| kind == Kind::Raw || !matches!(call, Call::Query | Call::CreateEvent));
        let count = |wanted| calls.iter().filter(|&&call| call == wanted).count();
        assert_eq!((count(Call::Record), count(Call::Identify)), (SIZES.len(), identifications), "{calls:?}");
        assert_eq!(calls.len(), SIZES.len() + identifications, "{calls:?}");
    }
}

fn a_move_that_is_repeated_makes_no_driver_call(rig: &Rig) {
    let (pool, stream) = (rig.pool_within(64 * MIB), rig.stream());
    let [freed, _kept] = rig.stripes(&pool, 8, 8 * MIB, &stream);
    freed.into_iter().for_each(|filled| pool.free(filled.block, &stream).unwrap());
    let cycle = |size| pool.free(pool.allocate(size, &stream).unwrap(), &stream).unwrap();
    assert!(calls_of(rig, || cycle(32 * MIB)).contains(&Call::Map));
    assert_eq!(calls_of(rig, || [32 * MIB, 8 * MIB, 20 * MIB, 32 * MIB].into_iter().for_each(cycle)), []);
}

fn the_statistics_count_every_driver_call(rig: &Rig) {
    let (pool, streams) = (rig.pool_within(80 * MIB), Kind::ALL.map(|kind| rig.stream_of(kind)));
    let calls = calls_of(rig, || {
        streams.iter().for_each(|stream| round(&pool, stream));
        pool.allocate(GIB, &streams[0]).unwrap_err();
    });
    let about_memory = |call: &&Call| {
        use Call::*;
        matches!(call, Memory | Reserve | Unreserve | Create | Release | Map | Grant | Unmap)
    };
    let stats = pool.stats();
    assert!(calls.contains(&Call::Map) && calls.contains(&Call::Record));
    assert_eq!(stats.driver_calls, calls.len() as u64);
    assert_eq!(stats.driver_calls - stats.fence_calls, calls.iter().filter(about_memory).count() as u64);
}

fn one_stream_carries_on_while_another_is_inside_the_driver(rig: &Rig) {
    /// Reached only if the test fails.
    const GIVE_UP: Duration = Duration::from_secs(20);
    let (pool, warm, growing) = (rig.pool(), rig.stream(), rig.stream());
    // Too little is idle here for the other stream to want it.
    let cycle = || pool.free(pool.allocate(KIB, &warm).unwrap(), &warm).unwrap();
    cycle();
    let ((entered, is_inside), (done, is_done)) = (mpsc::channel(), mpsc::channel());
    let first_create = Mutex::new(Some((entered, is_done)));
    rig.simulator().unwrap().intercept(move |call| {
        if call == Call::Create
            && let Some((entered, is_done)) = { first_create.lock().unwrap().take() }
        {
            entered.send(()).unwrap();
            is_done.recv_timeout(GIVE_UP).expect("the warm stream was held up by the growth");
        }
        Outcome::Proceed
    });
    thread::scope(|scope| {
        scope.spawn(|| pool.allocate(GIB, &growing).unwrap());
        is_inside.recv_timeout(GIVE_UP).unwrap();
        (0..1000).for_each(|_| cycle());
        done.send(()).unwrap();
    });
}
