//! No stream is made to wait for another while the pool can grow, for libraries and for the pool's own callers.

use std::sync::{Mutex, mpsc};
use std::thread;
use std::time::Duration;

use ebbpool::internal::Reuse;
use ebbpool::sim::{Call, Outcome};
use ebbpool::{After, Pool};

use crate::rig::{Kind, Rig, relocate};
use crate::{GIB, Lane, MIB, library, watch};

cases!(on [sim, cuda]:
    a_pending_send_holds_up_no_allocation_of_the_pools_own_callers,
    a_pending_send_holds_up_no_allocation_of_a_library,
    a_side_stream_does_not_queue_behind_later_work_of_the_stream_that_freed,
    a_slow_stream_holds_back_no_block_of_a_fast_one,
);
cases!(on [sim]:
    an_old_driver_waits_for_the_device_only_at_the_limit,
    a_host_that_is_far_ahead_holds_bounded_memory,
    streams_that_need_memory_together_soon_stop_waiting_for_each_other,
    a_late_fence_is_waited_for_only_once,
    the_pools_own_callers_wait_again_once_it_has_grown_far_past_demand,
    no_lock_is_held_while_the_host_waits_for_the_device,
);

const BLOCK: u64 = 256 * MIB;

fn a_pending_send_holds_up_no_allocation_of_the_pools_own_callers(rig: &Rig) {
    for (kind, builder) in Kind::ALL.into_iter().zip([0, 1, 2, 0]) {
        let builder = [rig.builder(), rig.builder().slack(0.0), rig.builder().legacy_ipc(true)][builder].clone();
        let (pool, main, sender) = (builder.build().unwrap(), rig.stream(), rig.stream_of(kind));
        let _send = rig.stall(&sender);
        for round in 0..6 {
            let block = rig.filled(&pool, BLOCK, &main).block;
            sender.wait_for(&main).unwrap();
            match round % 3 {
                0 => pool.free(block, &sender),
                1 => pool.free_after(block, &main, After::Streams(std::slice::from_ref(&sender))),
                _ => pool.free_after(block, &main, After::Device),
            }
            .unwrap();
            main.synchronize().expect("the stream waits for the send, which waits for it");
        }
    }
}

fn a_pending_send_holds_up_no_allocation_of_a_library(rig: &Rig) {
    watch(rig);
    for reuse in [Reuse::OnStream, Reuse::AfterDevice] {
        let (pool, sender) = (rig.pool(), [rig.stream()]);
        let main = Lane::new(&pool.client(reuse).unwrap(), &rig.stream());
        let _send = rig.stall(&sender[0]);
        for _ in 0..6 {
            main.client.free(main.filled(rig, BLOCK).block, After::Streams(&sender)).unwrap();
            main.stream.synchronize().expect("the stream waits for the send, which waits for it");
        }
    }
}

fn a_side_stream_does_not_queue_behind_later_work_of_the_stream_that_freed(rig: &Rig) {
    watch(rig);
    let pool = rig.pool();
    let [main, side] = library(rig, &pool);
    main.free(main.filled(rig, GIB).block);
    let _later = rig.stall(&main.stream);
    let _kept = side.filled(rig, GIB);
    side.stream.synchronize().unwrap();
}

fn a_slow_stream_holds_back_no_block_of_a_fast_one(rig: &Rig) {
    watch(rig);
    let (pool, [slow, fast]) = (rig.pool(), [(); 2].map(|()| [rig.stream()]));
    let ([main], _stall) = (library(rig, &pool), rig.stall(&slow[0]));
    for reader in [&slow].into_iter().chain([&fast; 16]) {
        let filled = main.filled(rig, BLOCK);
        reader[0].wait_for(&main.stream).unwrap();
        rig.consume(&filled, &reader[0]);
        main.client.free(filled.block, After::Streams(reader)).unwrap();
        fast[0].synchronize().unwrap();
    }
    assert!(pool.stats().peak_held_bytes <= 3 * BLOCK, "{:?}", pool.stats());
}

fn an_old_driver_waits_for_the_device_only_at_the_limit(rig: &Rig) {
    watch(rig);
    rig.simulator().unwrap().use_old_driver();
    let (pool, own, sender) = (rig.pool_within(6 * BLOCK), rig.stream(), rig.stream());
    let lanes = library::<3>(rig, &pool);
    let send = rig.stall(&sender);
    for lane in &lanes {
        pool.free_after(rig.filled(&pool, BLOCK, &own).block, &own, After::Device).unwrap();
        lane.free_unread(rig, BLOCK, &sender);
    }
    drop(send);
    assert!(rig.is_intact(&lanes[0].filled(rig, 6 * BLOCK), &lanes[0].stream));

    // A library whose own frees wait for the device waits at the free, and so holds little.
    let pool = rig.pool();
    let lane = Lane::new(&pool.client(Reuse::AfterDevice).unwrap(), &own);
    (0..9).for_each(|_| _ = lane.free_unread(rig, BLOCK, &sender));
    assert_eq!(pool.stats().peak_held_bytes, BLOCK);
}

fn a_host_that_is_far_ahead_holds_bounded_memory(rig: &Rig) {
    watch(rig);
    for reuse in [Reuse::OnStream, Reuse::AfterDevice] {
        let (pool, copier) = (rig.pool(), [rig.stream()]);
        let main = Lane::new(&pool.client(reuse).unwrap(), &rig.stream());
        for _ in 0..200 {
            let filled = main.filled(rig, BLOCK);
            copier[0].wait_for(&main.stream).unwrap();
            rig.consume(&filled, &copier[0]);
            main.client.free(filled.block, After::Streams(&copier)).unwrap();
        }
        assert!(pool.stats().peak_held_bytes <= 2 * BLOCK, "{:?}", pool.stats());
    }
}

fn streams_that_need_memory_together_soon_stop_waiting_for_each_other(rig: &Rig) {
    watch(rig);
    let pool = rig.pool();
    let lanes = library::<3>(rig, &pool);
    let rounds = || {
        lanes.iter().cycle().take(900).for_each(|lane| lane.free(lane.filled(rig, GIB).block));
        pool.stats().driver_calls
    };
    assert_eq!(rounds(), rounds());
    assert_eq!(pool.stats().peak_held_bytes / GIB, 3);
}

fn a_late_fence_is_waited_for_only_once(rig: &Rig) {
    watch(rig);
    let (pool, stuck, busy) = (rig.pool(), [rig.stream()], [rig.stream()]);
    let ([main], _stall) = (library(rig, &pool), rig.stall(&stuck[0]));
    main.client.free(main.allocate(BLOCK).unwrap(), After::Streams(&stuck)).unwrap();
    // On `sim` work runs only when something waits for it, so each of these would come back after a wait.
    for _ in 0..4 {
        main.client.free(rig.fill(main.allocate(BLOCK).unwrap(), &busy[0]).block, After::Streams(&busy)).unwrap();
    }
    assert_eq!(pool.stats().peak_held_bytes / BLOCK, 5);
}

fn the_pools_own_callers_wait_again_once_it_has_grown_far_past_demand(rig: &Rig) {
    let (pool, main, slow) = (rig.pool(), rig.stream(), [rig.stream()]);
    let mut stall = Some(rig.stall(&slow[0]));
    for round in 0..8 {
        let block = pool.allocate(BLOCK, &main).unwrap();
        // From here the stream is only slow: on `sim` its work runs when something waits for it.
        stall.take_if(|_| round == 1);
        pool.free_after(rig.fill(block, &slow[0]).block, &main, After::Streams(&slow)).unwrap();
    }
    assert_eq!(pool.stats().peak_held_bytes / BLOCK, 2);
}

/// Runs `work`, and checks that another thread can use `pool` during each wait for the device.
fn stays_usable_in_waits(rig: &Rig, pool: &Pool, work: impl FnOnce()) {
    /// Reached only if the test fails.
    const GIVE_UP: Duration = Duration::from_secs(20);
    let (sim, (ask, asked), (answer, answered)) = (rig.simulator().unwrap(), mpsc::channel(), mpsc::channel());
    let ends = Mutex::new((ask, answered));
    sim.intercept(move |call| {
        if call == Call::Synchronize {
            let (ask, answered) = &*ends.lock().unwrap();
            ask.send(()).unwrap();
            answered.recv_timeout(GIVE_UP).expect("a lock was held during the wait");
        }
        Outcome::Proceed
    });
    thread::scope(|scope| {
        let other = scope.spawn(move || asked.iter().filter(|()| answer.send(pool.stats().frees).is_ok()).count());
        let outcome = std::panic::catch_unwind(std::panic::AssertUnwindSafe(work));
        sim.intercept(|_| Outcome::Proceed);
        assert!(other.join().unwrap() > 0 && outcome.is_ok());
    });
}

fn no_lock_is_held_while_the_host_waits_for_the_device(rig: &Rig) {
    rig.simulator().unwrap().use_old_driver();
    for chunked in [false, true] {
        let (pool, stream) = (rig.builder().limit(8 * MIB).legacy_ipc(chunked).build().unwrap(), rig.stream());
        let free_after_device = |size| {
            pool.free_after(rig.filled(&pool, size, &stream).block, &stream, After::Device).unwrap();
        };
        let [lane] = library(rig, &pool);
        for size in [4 * MIB, 6 * MIB, 8 * MIB] {
            free_after_device(4 * MIB);
            stays_usable_in_waits(rig, &pool, || free_after_device(size.max(6 * MIB)));
            stays_usable_in_waits(rig, &pool, || lane.free(lane.filled(rig, size).block));
        }
        pool.trim(0).unwrap();
        let mut kept = [rig.filled(&pool, MIB, &stream)];
        free_after_device(MIB);
        stays_usable_in_waits(rig, &pool, || _ = relocate(&pool, &mut kept, GIB, &stream).unwrap());
    }
}

#[test]
fn the_headroom_is_taken_before_anyone_waits_for_a_pending_send() {
    Rig::sim(|rig| {
        watch(rig);
        let (pool, sender) = (rig.pool(), [rig.stream()]);
        let [main] = library(rig, &pool);
        let _weights = main.allocate(79 * GIB).unwrap();
        let _send = rig.stall(&sender[0]);
        for _ in 0..3 {
            main.client.free(main.allocate(128 * MIB).unwrap(), After::Streams(&sender)).unwrap();
            let own = pool.allocate(128 * MIB, &main.stream).unwrap();
            pool.free_after(own, &main.stream, After::Streams(&sender)).unwrap();
            main.stream.synchronize().unwrap();
        }
    });
}
