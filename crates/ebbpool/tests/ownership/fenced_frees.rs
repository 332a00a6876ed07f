//! Frees after several streams, after the device, and on the block's own stream.

use ebbpool::sim::Outcome;
use ebbpool::{After, Block};

use crate::rig::{Kind, Rig};
use crate::{MIB, ROOM, assert_invalid};

cases!(on [sim, host, cuda]:
    a_free_after_others_holds_no_stream_up_and_comes_before_reuse,
    a_free_where_allocated_comes_after_that_stream_even_if_it_is_gone,
    a_warm_free_where_allocated_makes_no_driver_call,
    a_late_free_waits_for_the_previous_owner,
    a_late_free_of_a_moved_block_comes_before_reuse,
    a_refused_late_free_gives_the_block_back,
);
cases!(on [sim]: a_warm_buffer_makes_no_driver_call, a_trim_leaves_what_a_late_free_still_waits_for);

fn a_free_after_others_holds_no_stream_up_and_comes_before_reuse(rig: &Rig) {
    for (kinds, whole_device) in Kind::pairs().flat_map(|kinds| [(kinds, false), (kinds, true)]) {
        let (pool, a, b) = (rig.pool_within(ROOM), rig.stream_of(kinds.0), rig.stream_of(kinds.1));
        let block = pool.allocate(ROOM, &a).unwrap();
        let stall = rig.stall(&b);
        let others = if whole_device { After::Device } else { After::Streams(std::slice::from_ref(&b)) };
        pool.free_after(rig.fill(block, &b).block, &a, others).unwrap();
        a.synchronize().unwrap();
        assert_eq!(pool.stats().live_bytes, 0);
        let next = rig.filled(&pool, ROOM, &a);
        drop(stall);
        assert!(rig.is_intact(&next, &a), "{kinds:?}");
        pool.check();
    }
}

fn a_free_where_allocated_comes_after_that_stream_even_if_it_is_gone(rig: &Rig) {
    for (kind, goes) in Kind::ALL.into_iter().flat_map(|kind| [(kind, false), (kind, true)]) {
        let (pool, a, b) = (rig.pool_within(ROOM), rig.stream_of(kind), rig.stream());
        let block = pool.allocate(ROOM, &a).unwrap();
        let stall = rig.stall(&a);
        let block = rig.fill(block, &a).block;
        let _a = Some(a).filter(|_| !goes);
        pool.free_where_allocated(block).unwrap();
        b.synchronize().unwrap();
        let next = rig.filled(&pool, ROOM, &b);
        drop(stall);
        assert!(rig.is_intact(&next, &b), "{kind:?}");
        pool.check();
    }
}

fn a_warm_free_where_allocated_makes_no_driver_call(rig: &Rig) {
    for kind in [Kind::Owned, Kind::Attached] {
        let (pool, s) = (rig.pool(), rig.stream_of(kind));
        let turn = || pool.free_where_allocated(pool.allocate(MIB, &s).unwrap()).map(|()| pool.stats()).unwrap();
        let (first, second) = (turn(), turn());
        assert_eq!((second.driver_calls, second.frees), (first.driver_calls, 2));
    }
}

fn a_warm_buffer_makes_no_driver_call(rig: &Rig) {
    let (pool, s, sim) = (rig.pool(), &rig.stream(), rig.simulator().unwrap());
    let turn = || pool.scope()?.buffer::<f32>(100, s)?.address_mut_on(s);
    let address = turn().unwrap();
    sim.intercept(|call| panic!("{call:?}"));
    assert_eq!(turn().unwrap(), address);
    sim.intercept(|_| Outcome::Proceed);
}

fn a_late_free_waits_for_the_previous_owner(rig: &Rig) {
    for kind in Kind::ALL {
        let (pool, a, b) = (rig.pool_within(ROOM), rig.stream_of(kind), rig.stream());
        let block = pool.allocate(ROOM, &a).unwrap();
        let stall = rig.stall(&a);
        rig.free_busy(&pool, block, &a);
        pool.free_after(pool.allocate(ROOM, &a).unwrap(), &b, After::Streams(&[])).unwrap();
        let next = rig.filled(&pool, ROOM, &b);
        drop(stall);
        assert!(rig.is_intact(&next, &b), "{kind:?}");
    }
}

fn a_late_free_of_a_moved_block_comes_before_reuse(rig: &Rig) {
    for (whole_device, size) in [(false, 8 * MIB), (true, 8 * MIB), (false, 32 * MIB), (true, 32 * MIB)] {
        let (pool, a, b) = (rig.pool_within(64 * MIB), rig.stream(), [rig.stream()]);
        let [freed, _kept] = rig.stripes(&pool, 8, 8 * MIB, &a);
        freed.into_iter().for_each(|filled| pool.free(filled.block, &a).unwrap());
        let moved = pool.allocate(32 * MIB, &a).unwrap();
        assert!(pool.stats().pages_moved > 0);
        b[0].wait_for(&a).unwrap();
        rig.delay(&b[0]);
        let others = if whole_device { After::Device } else { After::Streams(&b) };
        pool.free_after(rig.fill(moved, &b[0]).block, &a, others).unwrap();
        pool.try_trim(u64::MAX).unwrap();
        let next: Vec<_> = (0..32 * MIB / size).map(|_| rig.filled(&pool, size, &a)).collect();
        assert!(next.iter().all(|filled| rig.is_intact(filled, &a)));
        pool.check();
    }
}

fn a_trim_leaves_what_a_late_free_still_waits_for(rig: &Rig) {
    let (pool, s) = (rig.pool_within(ROOM), &rig.stream());
    let stall = rig.stall(s);
    pool.free_after(rig.filled(&pool, ROOM, s).block, s, After::Device).unwrap();
    assert_eq!(pool.try_trim(0).unwrap().pending_bytes, ROOM);
    drop(stall);
    assert_eq!(pool.trim(0).unwrap().held_bytes, 0);
}

fn a_refused_late_free_gives_the_block_back(rig: &Rig) {
    let (pool, other, s) = (rig.pool(), rig.pool(), &rig.stream());
    let mut block = Some(pool.allocate(1, s).unwrap());
    let mut refused = |cause, free: &dyn Fn(Block) -> Result<(), ebbpool::FreeError>| {
        let failed = free(block.take().unwrap()).unwrap_err();
        assert_invalid::<()>(Err(failed.error().clone()), cause);
        block = Some(failed.into_block());
    };
    refused("another pool", &|block| other.free_where_allocated(block));
    refused("another pool", &|block| other.free_after(block, s, After::Device));
    Rig::sim(|elsewhere| {
        refused("another device", &|block| pool.free_after(block, s, After::Streams(&[elsewhere.stream()])));
        refused("another device", &|block| pool.free_after(block, &elsewhere.stream(), After::Device));
    });
    pool.free_where_allocated(block.unwrap()).and(pool.free_where_allocated(Block::empty())).unwrap();
    assert_eq!((pool.stats().frees, pool.stats().live_bytes), (1, 0));
}
