//! Automatic release, on a simulated clock: it gives back what is idle, and never what is about to be wanted.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use ebbpool::sim::{Call, Outcome};
use ebbpool::{Pool, Release, Stream};

use crate::rig::{AnyStream, Dice, Kind, Rig};
use crate::{GIB, KIB, MIB};

/// Allocates `total` bytes in the same assorted sizes each time, and frees them. The work is over when it returns.
fn burst(rig: &Rig, pool: &Pool, total: u64, streams: &[AnyStream], seconds: f64) {
    let (mut dice, mut blocks, mut sum) = (Dice(3), Vec::new(), 0);
    for stream in streams.iter().cycle() {
        let size = if dice.below(4) == 0 { dice.size(18) } else { 1 + dice.below(total / 32) };
        blocks.push((pool.allocate(size, stream).unwrap(), stream));
        sum += size;
        if sum >= total {
            break;
        }
    }
    rig.advance(seconds);
    blocks.into_iter().for_each(|(block, stream)| _ = rig.free_busy(pool, block, stream));
    rig.simulator().unwrap().run();
}

/// Counts the calls that take memory from the device or give it back, from now on.
fn count_traffic(rig: &Rig) -> Arc<AtomicU64> {
    let count = Arc::new(AtomicU64::new(0));
    let counter = count.clone();
    rig.simulator().unwrap().intercept(move |call| {
        let counts = [Call::Create, Call::Map, Call::Unmap, Call::Release, Call::Allocate, Call::Free].contains(&call);
        counter.fetch_add(counts.into(), Relaxed);
        Outcome::Proceed
    });
    count
}

/// Runs `case` on pages and on chunks, with one stream and with one of every kind.
fn in_every_setting(case: impl Fn(&Rig, &Pool, &[AnyStream], &str)) {
    for (chunked, streams) in [(false, 1), (false, 4), (true, 1), (true, 4)] {
        Rig::sim(|rig| {
            let name = format!("chunked: {chunked}, streams: {streams}");
            let streams: Vec<_> = Kind::ALL[..streams].iter().map(|&kind| rig.stream_of(kind)).collect();
            case(rig, &rig.builder().legacy_ipc(chunked).build().unwrap(), &streams, &name);
        });
    }
}

fn held(pool: &Pool) -> u64 {
    pool.stats().held_bytes
}

#[test]
fn a_burst_is_kept_at_first_and_given_back_when_the_program_stays_idle() {
    in_every_setting(|rig, pool, streams, name| {
        burst(rig, pool, 10 * GIB, streams, 0.0);
        let calls = pool.stats().driver_calls;
        rig.advance(5.0);
        assert_eq!(pool.stats().released_bytes, 0, "{name}");
        rig.advance(25.0);
        assert!(held(pool) <= GIB, "{name}: {}", held(pool));
        rig.advance(30.0);
        let stats = pool.stats();
        assert_eq!((stats.held_bytes, stats.driver_calls), (0, calls), "{name}");
        rig.advance(1000.0);
        assert_eq!(pool.stats().background_calls, stats.background_calls, "an empty pool sleeps");
    });
}

#[test]
fn regular_bursts_are_learnt_within_five_cycles() {
    for period in [1.0, 5.0, 20.0, 60.0] {
        for length in [0.0, 0.7] {
            in_every_setting(|rig, pool, streams, name| {
                let cycle = || {
                    burst(rig, pool, 2 * GIB, streams, length);
                    rig.advance(period - length);
                };
                (0..5).for_each(|_| cycle());
                let (traffic, released) = (count_traffic(rig), pool.stats().released_bytes);
                (0..40).for_each(|_| cycle());
                let case = format!("{name}, {length} s in every {period}");
                assert_eq!((pool.stats().released_bytes - released, traffic.load(Relaxed)), (0, 0), "{case}");
                rig.advance(200.0);
                assert_eq!(held(pool), 0, "{case}");
            });
        }
    }
}

#[test]
fn a_lasting_drop_in_demand_is_released_while_the_program_runs() {
    in_every_setting(|rig, pool, streams, name| {
        for (total, cycles, period) in [(8 * GIB, 6, 20.0), (GIB, 150, 1.0)] {
            for _ in 0..cycles {
                burst(rig, pool, total, streams, 0.0);
                rig.advance(period);
            }
        }
        assert!((GIB..2 * GIB).contains(&held(pool)), "{name}: {:?}", pool.stats());
    });
}

#[test]
fn a_steady_churn_makes_no_more_calls_than_with_release_turned_off() {
    in_every_setting(|rig, pool, streams, name| {
        let pass = |pool: &Pool| {
            let (mut dice, mut live) = (Dice(5), Vec::new());
            for step in 0..600 {
                let stream: &Stream = &streams[dice.below(streams.len() as u64) as usize];
                live.push((pool.allocate(dice.size(27), stream).unwrap(), stream));
                let excess = if step < 599 { live.len().saturating_sub(100) } else { live.len() };
                for _ in 0..excess {
                    let (block, stream) = live.swap_remove(dice.below(live.len() as u64) as usize);
                    pool.free(block, stream).unwrap();
                }
                rig.advance(0.005);
            }
        };
        let quiet = rig.builder().legacy_ipc(pool.stats().chunked).release(Release::Never).build().unwrap();
        let [off, on] = [&quiet, pool].map(|pool| {
            (0..5).for_each(|_| pass(pool));
            let traffic = count_traffic(rig);
            (0..15).for_each(|_| pass(pool));
            traffic.load(Relaxed)
        });
        // Several streams take longer to reach their full size.
        assert_eq!((pool.stats().released_bytes, on), (0, if streams.len() == 1 { 0 } else { off }), "{name}");
    });
}

#[test]
fn memory_goes_back_sooner_when_the_device_is_short() {
    for (spare, left) in [(40 * GIB, 2 * GIB), (GIB, 0)] {
        Rig::sim(|rig| {
            let (pool, stream) = (rig.pool(), rig.stream());
            pool.free(pool.allocate(2 * GIB, &stream).unwrap(), &stream).unwrap();
            let _crowd = rig.crowd(spare);
            rig.advance(4.0);
            assert_eq!(held(&pool), left);
        });
    }
}

#[test]
fn memory_that_work_still_uses_stays_until_the_work_is_over() {
    for kind in Kind::ALL {
        Rig::sim(|rig| {
            let (pool, stream) = (rig.pool(), rig.stream_of(kind));
            let stall = rig.stall(&stream);
            rig.free_busy(&pool, pool.allocate(64 * MIB, &stream).unwrap(), &stream);
            rig.advance(100.0);
            assert_eq!(held(&pool), 64 * MIB);
            drop(stall);
            rig.simulator().unwrap().run();
            rig.advance(1.0);
            assert_eq!(held(&pool), 0, "{kind:?}");
        });
    }
}

#[test]
fn an_idle_pool_ends_with_what_a_trim_would_leave() {
    in_every_setting(|rig, pool, streams, name| {
        let survivors = |stream: &AnyStream| rig.survivors(pool, 64 * MIB, 600 * KIB, stream);
        let kept: Vec<_> = streams.iter().flat_map(survivors).collect();
        burst(rig, pool, GIB, streams, 0.0);
        rig.advance(60.0);
        assert_eq!(pool.trim(0).unwrap().released_bytes, 0, "{name}");
        assert!(rig.all_intact(&kept, &streams[0]));
    });
}

#[test]
fn the_initial_size_goes_back_only_on_request() {
    for (release, chunked) in [Release::Auto, Release::Immediate].into_iter().flat_map(|r| [(r, false), (r, true)]) {
        Rig::sim(|rig| {
            let pool = rig.builder().initial_size(70 * MIB).release(release).legacy_ipc(chunked).build().unwrap();
            let stream = rig.stream();
            pool.free(pool.allocate(200 * MIB, &stream).unwrap(), &stream).unwrap();
            rig.advance(100.0);
            let most = if chunked { 200 * MIB } else { 102 * MIB };
            assert!((70 * MIB..=most).contains(&held(&pool)), "{release:?}: {:?}", pool.stats());
            assert_eq!(pool.trim(0).unwrap().held_bytes, 0);
            pool.free(pool.allocate(MIB, &stream).unwrap(), &stream).unwrap();
            rig.advance(100.0);
            assert_eq!(held(&pool), 0, "a trim ends the floor");
        });
    }
}

#[test]
fn with_release_turned_off_nothing_happens_unasked() {
    Rig::sim(|rig| {
        let (pool, stream) = (rig.quiet_pool(), rig.stream());
        pool.free(pool.allocate(GIB, &stream).unwrap(), &stream).unwrap();
        let _crowd = rig.crowd(0);
        rig.advance(10_000.0);
        assert_eq!((held(&pool), pool.stats().background_calls), (GIB, 0));
    });
}
