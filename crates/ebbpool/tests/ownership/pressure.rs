//! Early collections, in simulated time.

use std::time::Duration;

use ebbpool::{Collection, Pool, Stream};

use crate::MIB;
use crate::garbage::Garbage;
use crate::rig::{Kind, Rig};

cases!(on [sim]:
    early_collections_start_at_the_mark_even_on_the_fast_path,
    the_mark_holds_when_streams_take_turns,
    the_mark_holds_when_each_stream_allocates_only_once,
    early_collections_stay_within_a_twentieth_of_the_time,
    early_collections_back_off_while_they_yield_little,
);

const LIMIT: u64 = 256 * MIB;
const MS: Duration = Duration::from_millis(1);

/// The MiB that are live, with the request, when `pool` first collects.
fn live_at_first_collection(pool: &Pool, mut allocate: impl FnMut(u64)) -> u64 {
    (1..).find(|&turn| (allocate(turn), pool.stats().collections).1 > 0).unwrap()
}

fn early_collections_start_at_the_mark_even_on_the_fast_path(rig: &Rig) {
    for (kind, (pressure, mark)) in
        Kind::ALL.into_iter().flat_map(|kind| [(kind, (None, 192)), (kind, (Some(0.5), 128))])
    {
        let builder = pressure.into_iter().fold(Pool::builder(&rig.device).limit(LIMIT), |b, share| b.pressure(share));
        let (pool, s) = (builder.build().unwrap(), rig.stream_of(kind));
        drop((0..256).map(|_| pool.buffer::<u8>(MIB as usize, &s).unwrap()).collect::<Vec<_>>());
        let garbage = Garbage::new(&pool, |_| true);
        let live = live_at_first_collection(&pool, |_| garbage.make(MIB, &s).unwrap());
        assert!((mark..=mark + 5).contains(&live), "{kind:?}: {live}");
        assert_eq!((pool.stats().early_collections, pool.stats().live_bytes), (1, MIB));
    }
}

fn the_mark_holds_when_streams_take_turns(rig: &Rig) {
    let (pool, a, b) = (rig.pool_within(LIMIT), &rig.stream(), &rig.stream());
    let garbage = Garbage::new(&pool, |_| true);
    let live = live_at_first_collection(&pool, |turn| {
        garbage.make(MIB, if (3..180).contains(&turn) { b } else { a }).unwrap()
    });
    assert!((192..=198).contains(&live), "{live}");
}

fn the_mark_holds_when_each_stream_allocates_only_once(rig: &Rig) {
    let pool = rig.pool_within(LIMIT);
    let garbage = Garbage::new(&pool, |_| true);
    assert_eq!(live_at_first_collection(&pool, |_| garbage.make(16 * MIB, &rig.stream()).unwrap()), 12);
}

/// Makes garbage for four seconds above the mark, with collections of 2 ms. Returns how many were early.
fn collections_under_pressure(rig: &Rig, s: &Stream, early_ones_help: bool) -> u64 {
    let (pool, sim) = (rig.pool_within(LIMIT), rig.simulator().unwrap().clone());
    let _long_lived = pool.buffer::<u8>(200 << 20, s).unwrap();
    let garbage = Garbage::new(&pool, move |collection| {
        sim.advance(2 * MS);
        early_ones_help || collection != Collection::Early
    });
    for _ in 0..4000 {
        garbage.make(2 * MIB, s).unwrap();
        rig.simulator().unwrap().advance(MS);
    }
    let stats = pool.stats();
    assert_eq!(stats.early_collection_time, 2 * MS * stats.early_collections as u32);
    assert!(20 * stats.early_collection_time <= 4000 * MS + stats.collection_time, "{stats:?}");
    stats.early_collections
}

fn early_collections_stay_within_a_twentieth_of_the_time(rig: &Rig) {
    let count = collections_under_pressure(rig, &rig.stream(), true);
    assert!(count >= 60, "{count}");
}

fn early_collections_back_off_while_they_yield_little(rig: &Rig) {
    let count = collections_under_pressure(rig, &rig.stream(), false);
    assert!((3..=8).contains(&count), "{count}");
}
