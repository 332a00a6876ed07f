//! How much a pool holds: its initial size, limit and slack, a full device, and the error at the end.

use ebbpool::internal::Bytes;
use ebbpool::{Error, Pool, Size};

use crate::rig::{Rig, out_of_memory};
use crate::{GIB, KIB, MIB};

cases!(on [sim, host, cuda]:
    the_initial_size_is_held_at_once_and_serves_every_stream_and_size,
    a_limit_in_bytes_can_be_used_to_its_last_page,
    a_limit_can_be_a_share_of_the_device,
    slack_moves_pages_long_before_any_limit,
    slack_gives_way_when_moving_is_not_enough,
    the_out_of_memory_error_states_each_figure,
    a_request_beyond_the_limit_takes_nothing_from_the_device,
    a_lowered_limit_trims_and_stops_growth_until_it_is_lifted,
    a_limit_can_be_raised_far_above_the_first,
);
// The host's figures are shared with the cases that run meanwhile.
cases!(on [sim, cuda]: the_driver_agrees_on_what_is_held_and_gets_it_all_back);

fn the_initial_size_is_held_at_once_and_serves_every_stream_and_size(rig: &Rig) {
    let pool = Pool::builder(&rig.device).initial_size(256 * MIB - 1).build().unwrap();
    assert_eq!((pool.stats().held_bytes, pool.stats().live_bytes), (256 * MIB, 0));
    for stream in [rig.stream(), rig.stream()] {
        for size in [100 * MIB, KIB, 3 * MIB] {
            assert!(rig.is_intact(&rig.filled(&pool, size, &stream), &stream));
        }
    }
    assert_eq!(pool.stats().peak_held_bytes, 256 * MIB);
}

fn a_limit_in_bytes_can_be_used_to_its_last_page(rig: &Rig) {
    let (pool, stream, page) = (rig.pool_within(101 * MIB), rig.stream(), rig.device.page_size());
    let live: Vec<_> = (0..101 * MIB / page).map(|_| rig.filled(&pool, page, &stream)).collect();
    assert_eq!(out_of_memory(pool.allocate(1, &stream)).limit_bytes, Some(101 * MIB));
    assert_eq!(pool.stats().peak_held_bytes, 101 * MIB / page * page);
    assert!(live.iter().all(|filled| rig.is_intact(filled, &stream)));
}

fn a_limit_can_be_a_share_of_the_device(rig: &Rig) {
    let pool = Pool::builder(&rig.device).limit(Size::Share(1.0 / 128.0)).build().unwrap();
    let (stream, page, limit) = (rig.stream(), rig.device.page_size(), rig.device.memory().unwrap().total_bytes / 128);
    let everything = rig.filled(&pool, limit / page * page, &stream);
    assert_eq!(out_of_memory(pool.allocate(1, &stream)).limit_bytes, Some(limit));
    assert!(rig.is_intact(&everything, &stream));
}

fn slack_moves_pages_long_before_any_limit(rig: &Rig) {
    let (pool, stream) = (Pool::builder(&rig.device).slack(0.05).build().unwrap(), rig.stream());
    let [freed, kept] = rig.stripes(&pool, 32, 8 * MIB, &stream);
    freed.into_iter().for_each(|filled| pool.free(filled.block, &stream).unwrap());
    let large = rig.filled(&pool, 128 * MIB, &stream);
    let stats = pool.stats();
    assert!(stats.pages_moved > 0 && stats.peak_held_bytes <= 256 * MIB * 105 / 100, "{stats:?}");
    assert!(kept.iter().chain([&large]).all(|filled| rig.is_intact(filled, &stream)));
}

fn slack_gives_way_when_moving_is_not_enough(rig: &Rig) {
    let (pool, stream) = (Pool::builder(&rig.device).slack(0.0).build().unwrap(), rig.stream());
    let [freed, _on_every_page] = rig.stripes(&pool, 64, MIB, &stream);
    freed.into_iter().for_each(|filled| pool.free(filled.block, &stream).unwrap());
    assert!(rig.is_intact(&rig.filled(&pool, 32 * MIB, &stream), &stream));
    let stats = pool.stats();
    assert!(stats.held_bytes > stats.peak_live_bytes, "{stats:?}");
}

fn the_out_of_memory_error_states_each_figure(rig: &Rig) {
    let (pool, stream) = (rig.pool_within(65 * MIB), rig.stream());
    // Half of each page stays live, except for the first three.
    let [freed, mut kept] = rig.stripes(&pool, 64, MIB, &stream);
    freed.into_iter().chain(kept.drain(..3)).for_each(|filled| pool.free(filled.block, &stream).unwrap());

    let error = out_of_memory(pool.allocate(20 * MIB + 1, &stream));
    assert_eq!(error.requested_bytes, 20 * MIB + 1);
    assert_eq!((error.live_bytes, error.pinned_bytes), (29 * MIB, 29 * MIB));
    assert_eq!((error.held_bytes, error.limit_bytes), (64 * MIB, Some(65 * MIB)));
    let device_free = error.device_free_bytes.unwrap();
    if rig.simulator().is_some() {
        assert_eq!(device_free, rig.device.memory().unwrap().total_bytes - 64 * MIB);
    }
    let message = error.to_string();
    for bytes in [20 * MIB, 29 * MIB, 64 * MIB, 65 * MIB, device_free] {
        assert!(message.contains(&Bytes(bytes).to_string()), "{message}");
    }

    assert_eq!(pool.stats().failed_allocations, 1);
    kept.push(rig.filled(&pool, 6 * MIB, &stream));
    assert!(kept.iter().all(|filled| rig.is_intact(filled, &stream)));
    pool.check();
}

fn a_request_beyond_the_limit_takes_nothing_from_the_device(rig: &Rig) {
    let (pool, stream) = (rig.pool_within(GIB), rig.stream());
    for size in [GIB + 1, 1 << 50, u64::MAX] {
        out_of_memory(pool.allocate(size, &stream));
    }
    assert_eq!(pool.stats().peak_held_bytes, 0);
}

fn the_driver_agrees_on_what_is_held_and_gets_it_all_back(rig: &Rig) {
    // A real driver also takes memory for page tables and the like.
    let tolerance = if rig.simulator().is_some() { 0 } else { 64 * MIB };
    let (pool, stream, free) = (rig.pool(), rig.stream(), || rig.device.memory().unwrap().free_bytes);
    let before = free();
    let _live = rig.filled(&pool, GIB, &stream);
    rig.free_busy(&pool, pool.allocate(GIB, &stream).unwrap(), &stream);
    assert!((free() + pool.stats().held_bytes).abs_diff(before) <= tolerance);
    drop(pool);
    assert!(free().abs_diff(before) <= tolerance);
}

#[test]
fn on_a_full_device_the_pool_moves_pages_and_then_names_the_device() {
    Rig::sim_of(256 * MIB, |rig| {
        let neighbour = Pool::builder(&rig.device).initial_size(192 * MIB).build().unwrap();
        let (pool, stream) = (rig.pool(), rig.stream());
        let [freed, kept] = rig.stripes(&pool, 8, 8 * MIB, &stream);
        freed.into_iter().for_each(|filled| pool.free(filled.block, &stream).unwrap());
        let moved = rig.filled(&pool, 32 * MIB, &stream);
        assert!(pool.stats().pages_moved > 0);

        let error = out_of_memory(pool.allocate(MIB, &stream));
        assert_eq!((error.limit_bytes, error.device_free_bytes, error.held_bytes), (None, Some(0), 64 * MIB));
        assert!(error.to_string().contains("other users of the device"), "{error}");

        drop(neighbour);
        let grown = rig.filled(&pool, 192 * MIB, &stream);
        assert!(kept.iter().chain([&moved, &grown]).all(|filled| rig.is_intact(filled, &stream)));
    });
}

#[test]
fn an_initial_size_that_the_device_lacks_is_out_of_memory() {
    Rig::sim_of(256 * MIB, |rig| {
        let build = |size| Pool::builder(&rig.device).initial_size(size).build();
        let _neighbour = build(128 * MIB).unwrap();
        for size in [130 * MIB, GIB] {
            let error = out_of_memory(build(size));
            assert_eq!((error.requested_bytes, error.device_free_bytes), (size, Some(128 * MIB)));
        }
    });
}

#[test]
fn settings_that_make_no_sense_are_refused() {
    Rig::sim(|rig| {
        let builder = || Pool::builder(&rig.device);
        for settings in [
            builder().limit(KIB),
            builder().limit(Size::Share(1.5)),
            builder().limit(Size::Share(f64::NAN)),
            builder().limit(GIB).initial_size(2 * GIB),
            builder().slack(-0.1),
            builder().slack(f64::INFINITY),
        ] {
            assert!(matches!(settings.clone().build(), Err(Error::InvalidArgument(_))), "{settings:?}");
        }
    });
}

fn a_lowered_limit_trims_and_stops_growth_until_it_is_lifted(rig: &Rig) {
    for legacy_ipc in [false, true] {
        let (pool, stream) = (rig.builder().legacy_ipc(legacy_ipc).build().unwrap(), rig.stream());
        let live = rig.filled(&pool, 64 * MIB, &stream);
        pool.free(pool.allocate(128 * MIB, &stream).unwrap(), &stream).unwrap();
        for limit in [32 * MIB, 0] {
            pool.set_limit(Some(limit.into())).unwrap();
            assert_eq!((pool.stats().held_bytes, pool.limit_bytes()), (64 * MIB, Some(limit)));
            assert_eq!(out_of_memory(pool.allocate(MIB, &stream)).limit_bytes, Some(limit));
            pool.check();
        }
        assert!(matches!(pool.set_limit(Some(Size::Share(-1.0))), Err(Error::InvalidArgument(_))));
        pool.set_limit(None).unwrap();
        assert!(rig.is_intact(&rig.filled(&pool, 128 * MIB, &stream), &stream) && rig.is_intact(&live, &stream));
    }
}

fn a_limit_can_be_raised_far_above_the_first(rig: &Rig) {
    let (pool, stream) = (rig.pool_within(4 * MIB), rig.stream());
    let mut live = vec![rig.filled(&pool, 2 * MIB, &stream), rig.filled(&pool, KIB, &stream)];
    pool.set_limit(Some((128 * MIB).into())).unwrap();
    live.extend([100 * MIB].into_iter().chain([256 * KIB; 40]).map(|size| rig.filled(&pool, size, &stream)));
    assert_eq!(out_of_memory(pool.allocate(32 * MIB, &stream)).limit_bytes, Some(128 * MIB));
    assert!(live.iter().all(|filled| rig.is_intact(filled, &stream)));
    pool.check();
}
