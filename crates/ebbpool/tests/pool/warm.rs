//! The warm path makes no driver call and takes no shared lock. Calls are counted, and nothing is timed.

use std::fs::File;
use std::sync::{Arc, Mutex, mpsc};
use std::thread;
use std::time::Duration;

use ebbpool::sim::{Call, Outcome};
use ebbpool::{Block, Pool, Stream};
use ebbpool_trace::{Action, ReadOptions, Trace, Workload};

use crate::rig::{Kind, Rig};
use crate::{GIB, KIB, MIB};

cases!(on [sim]:
    a_stream_whose_lifetime_is_known_makes_no_driver_call,
    other_streams_make_only_the_calls_that_their_fences_need,
    a_move_that_is_repeated_makes_no_driver_call,
    the_statistics_count_every_driver_call,
    one_stream_carries_on_while_another_is_inside_the_driver,
    a_later_pass_of_a_random_workload_makes_no_driver_call,
    a_later_pass_of_a_recorded_trace_makes_no_driver_call,
    most_later_passes_on_several_streams_make_only_fences,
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

/// The calls about memory, and those about fences, in each of `PASSES` of `trace` but the first.
fn later_calls<const PASSES: usize>(rig: &Rig, trace: &Trace) -> Vec<(u64, u64)> {
    let (pool, streams) = (rig.pool(), Vec::from_iter((0..trace.figures().streams).map(|_| rig.stream())));
    let passes = [(); PASSES].map(|()| {
        let mut slots: Vec<Option<(Block, &Stream)>> = (0..trace.slots()).map(|_| None).collect();
        for op in trace.ops() {
            let (slot, stream) = (&mut slots[op.slot as usize], &streams[usize::from(op.stream)]);
            match op.action {
                Action::Allocate => *slot = Some((pool.allocate(op.size, stream).unwrap(), stream)),
                Action::Free => pool.free(slot.take().unwrap().0, stream).unwrap(),
            }
        }
        slots.into_iter().flatten().for_each(|(block, stream)| pool.free(block, stream).unwrap());
        streams.iter().for_each(|stream| stream.synchronize().unwrap());
        pool.stats()
    });
    assert!(
        passes[0].driver_calls > 0 && passes[PASSES - 1].allocations == PASSES as u64 * trace.figures().allocations
    );
    let calls = passes.map(|stats| (stats.driver_calls - stats.fence_calls, stats.fence_calls));
    calls.windows(2).map(|pair| (pair[1].0 - pair[0].0, pair[1].1 - pair[0].1)).collect()
}

fn recorded(name: &str) -> Trace {
    let file = File::open(format!("{}/../../traces/{name}.csv.xz", env!("CARGO_MANIFEST_DIR"))).unwrap();
    ebbpool_trace::read(file, &ReadOptions::default()).unwrap()
}

fn a_later_pass_of_a_random_workload_makes_no_driver_call(rig: &Rig) {
    assert_eq!(later_calls::<3>(rig, &"random:1000:64".parse::<Workload>().unwrap().generate()), [(0, 0); 2]);
}

fn a_later_pass_of_a_recorded_trace_makes_no_driver_call(rig: &Rig) {
    for name in ["cupy-analytics", "resnet-train"] {
        assert_eq!(later_calls::<3>(rig, &recorded(name)), [(0, 0); 2], "{name}");
    }
}

fn most_later_passes_on_several_streams_make_only_fences(rig: &Rig) {
    // Each pass starts with the memory shared out differently, so now and then one still has to grow.
    let calls = later_calls::<21>(rig, &recorded("cupy-streams"));
    assert!(calls.iter().filter(|&&(memory, _)| memory > 0).count() <= 3, "{calls:?}");
    assert!(calls.iter().all(|&(_, fences)| fences < 500), "{calls:?}");
}
