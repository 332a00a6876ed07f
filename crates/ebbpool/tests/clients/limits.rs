//! A library's own limit and figures.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use ebbpool::Collection;
use ebbpool::internal::ClientStats;

use crate::rig::{Dice, Rig, out_of_memory};
use crate::{GIB, KIB, MIB, library, watch};

cases!(on [sim]:
    a_limit_bounds_what_is_held_and_makes_no_other_library_fail,
    a_limit_is_exact_on_all_streams_together,
    a_limit_below_a_page_still_serves_what_fits,
    what_another_library_caches_or_pins_does_not_count_against_a_limit,
    lowering_a_limit_releases_what_is_idle,
    held_less_live_counts_nobody_elses_live_bytes,
    a_library_that_needs_no_collector_is_spared_one_that_has_just_found_nothing,
);

fn a_limit_bounds_what_is_held_and_makes_no_other_library_fail(rig: &Rig) {
    let pool = rig.pool();
    let (limited, [other]) = (library::<3>(rig, &pool), library(rig, &pool));
    limited[0].client.set_limit(Some(GIB)).unwrap();
    for lane in limited.iter().cycle().take(9) {
        lane.free(lane.filled(rig, GIB).block);
    }
    assert_eq!(pool.stats().peak_held_bytes, GIB);
    let _kept = (limited[0].filled(rig, 600 * MIB), other.filled(rig, 20 * GIB));
    let lack = out_of_memory(limited[1].allocate(600 * MIB));
    assert_eq!((lack.requested_bytes, lack.live_bytes, lack.limit_bytes), (600 * MIB, 600 * MIB, Some(GIB)));
    limited[0].client.set_limit(None).unwrap();
    assert!(rig.is_intact(&limited[1].filled(rig, 600 * MIB), &limited[1].stream));
}

fn a_limit_is_exact_on_all_streams_together(rig: &Rig) {
    const LIMIT: u64 = 50 * MIB + 512;
    watch(rig);
    // The pool has far more to give out, so the limit has to hold on the fast path too.
    let (pool, mut dice) = (rig.pool(), Dice(3));
    let (lanes, mut live, mut refused) = (library::<3>(rig, &pool), Vec::new(), 0);
    lanes[0].client.set_limit(Some(LIMIT)).unwrap();
    pool.free(pool.allocate(GIB, &lanes[0].stream).unwrap(), &lanes[0].stream).unwrap();
    for _ in 0..4000 {
        let (lane, size) = (&lanes[dice.below(3) as usize], dice.size(24).next_multiple_of(512));
        let before: u64 = live.iter().map(ebbpool::Block::size).sum();
        let outcome = lane.allocate(size);
        assert_eq!(outcome.is_ok(), before + size <= LIMIT, "{size} after {before}");
        refused += u32::from(outcome.is_err());
        live.extend(outcome);
        if dice.below(100) < 90 && !live.is_empty() {
            lane.free(live.swap_remove(dice.below(live.len() as u64) as usize));
        }
    }
    assert!(refused > 50, "{refused}");
}

fn a_limit_below_a_page_still_serves_what_fits(rig: &Rig) {
    let pool = rig.pool();
    let [lane] = library(rig, &pool);
    lane.client.set_limit(Some(MIB)).unwrap();
    let _kept = [lane.filled(rig, 256 * KIB), lane.filled(rig, 768 * KIB)];
    out_of_memory(lane.allocate(1));
    assert_eq!(lane.client.stats().held_bytes, MIB);
}

fn what_another_library_caches_or_pins_does_not_count_against_a_limit(rig: &Rig) {
    watch(rig);
    let pool = rig.pool();
    let ([limited], [other]) = (library(rig, &pool), library(rig, &pool));
    limited.client.set_limit(Some(GIB)).unwrap();
    let blocks: Vec<_> = (0..3000).map(|_| other.allocate(MIB).unwrap()).collect();
    blocks.into_iter().step_by(2).for_each(|block| other.free(block));
    let stall = rig.stall(&other.stream);
    limited.free(limited.filled(rig, GIB).block);
    drop(stall);
    pool.trim(0).unwrap();
    assert!(rig.is_intact(&limited.filled(rig, GIB), &limited.stream));
}

fn lowering_a_limit_releases_what_is_idle(rig: &Rig) {
    watch(rig);
    let pool = rig.pool();
    let [lane] = library(rig, &pool);
    lane.free(lane.allocate(4 * GIB).unwrap());
    lane.client.set_limit(Some(GIB)).unwrap();
    assert_eq!(pool.stats().held_bytes, GIB);
}

fn held_less_live_counts_nobody_elses_live_bytes(rig: &Rig) {
    let (pool, stream) = (rig.pool(), rig.stream());
    let ([first], [second]) = (library(rig, &pool), library(rig, &pool));
    let _others = (second.allocate(GIB).unwrap(), pool.allocate(GIB, &stream).unwrap());
    let (_kept, freed) = (first.allocate(64 * MIB - 1).unwrap(), first.allocate(128 * MIB).unwrap());
    first.free(freed);
    let figures = |held_bytes, peak_held_bytes| ClientStats {
        live_bytes: 64 * MIB,
        held_bytes,
        peak_held_bytes,
        limit_bytes: None,
        retries: 0,
    };
    assert_eq!(first.client.stats(), figures(192 * MIB, 192 * MIB));
    first.client.trim().unwrap();
    assert_eq!(first.client.stats(), figures(64 * MIB, 192 * MIB));
    first.client.reset_peak();
    assert_eq!(first.client.stats(), figures(64 * MIB, 64 * MIB));
    let client = first.client.clone();
    drop(first);
    assert_eq!(client.stats(), figures(64 * MIB, 64 * MIB));
}

#[test]
fn aliases_do_not_pile_up_at_a_limit_where_captures_are_not_watched() {
    Rig::sim(|rig| {
        let (pool, mut dice, mut live, mut mappings) = (rig.pool(), Dice(5), Vec::new(), Vec::new());
        let [lane] = library(rig, &pool);
        lane.client.set_limit(Some(2 * GIB)).unwrap();
        for _ in 0..3000 {
            let size = (20 + dice.below(200)) * MIB;
            while lane.client.stats().live_bytes + size > 1900 * MIB {
                lane.free(live.swap_remove(dice.below(live.len() as u64) as usize));
            }
            live.push(lane.allocate(size).unwrap());
            mappings.push(rig.simulator().unwrap().usage().mappings);
        }
        assert!(mappings.iter().max().unwrap() < &(2 * mappings[..1000].iter().max().unwrap()));
    });
}

fn a_library_that_needs_no_collector_is_spared_one_that_has_just_found_nothing(rig: &Rig) {
    let (pool, sim, count) = (rig.pool_within(GIB), rig.simulator().unwrap().clone(), Arc::new(AtomicU64::new(0)));
    let ([spared], [other], counter) = (library(rig, &pool), library(rig, &pool), count.clone());
    spared.client.spare_collections();
    let _kept = spared.filled(rig, 600 * MIB);
    let collector = move |collection| {
        if collection == Collection::Full {
            counter.fetch_add(1, Relaxed);
            sim.advance(Duration::from_millis(1));
        }
    };
    pool.on_collect(collector).unwrap();
    let fail = |lane: &crate::Lane| {
        out_of_memory(lane.allocate(600 * MIB));
        count.load(Relaxed)
    };
    assert_eq!([&spared, &spared, &spared, &other].map(fail), [1, 1, 1, 2]);
    rig.advance(1.0);
    assert_eq!([&spared, &spared].map(fail), [3, 3]);
}
