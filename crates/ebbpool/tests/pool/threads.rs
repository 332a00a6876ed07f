//! Many threads on one pool.

use std::sync::{Mutex, mpsc};
use std::thread;
use std::time::Duration;

use ebbpool::sim::{Call, Outcome};
use ebbpool::{Backend, Error, Pool};

use crate::rig::{Dice, Filled, Kind, Rig};
use crate::{KIB, MIB};

cases!(on [sim, host, cuda]: a_producer_far_ahead_of_its_consumer_holds_bounded_memory);
cases!(on [sim, host]: threads_that_trade_blocks_at_the_limit_corrupt_nothing);
cases!(on [sim]: a_stream_dropped_while_its_pool_is_being_dropped_is_not_touched_afterwards);

fn a_producer_far_ahead_of_its_consumer_holds_bounded_memory(rig: &Rig) {
    const BATCH: u64 = 50;
    const QUEUED: u64 = 4;
    const LARGEST: u64 = 256 * KIB;
    let blocks = if rig.device.backend() == Backend::Sim { 1_000_000 } else { 50_000 };
    let most_held = 2 * (QUEUED + 2) * BATCH * LARGEST + 128 * MIB;
    // While a consumer is later than a brief wait, the pool grows. In real time only a limit bounds that.
    let pool = &if rig.device.backend() == Backend::Cuda { rig.pool_within(most_held) } else { rig.pool() };
    let (a, b) = (&rig.stream(), &rig.stream());
    rig.delay(b);
    thread::scope(|scope| {
        let (send, batches) = mpsc::sync_channel::<Vec<Filled>>(QUEUED as usize);
        scope.spawn(move || {
            let mut dice = Dice(9);
            for _ in 0..blocks / BATCH {
                send.send((0..BATCH).map(|_| rig.filled(pool, 1 + dice.below(LARGEST), a)).collect()).unwrap();
            }
        });
        for (count, batch) in batches.into_iter().enumerate() {
            if count % 250 == 249 {
                rig.delay(b);
                let stats = pool.stats();
                assert!(stats.peak_held_bytes <= most_held, "{stats:?}");
                assert!(stats.bookkeeping_bytes <= MIB, "{stats:?}");
                // Each wait should win back many blocks. The slow path for every block is slow.
                assert!(rig.simulator().is_none() || stats.fence_calls <= stats.allocations / 2, "{stats:?}");
            }
            b.wait_for(a).unwrap();
            for filled in batch {
                rig.consume(&filled, b);
                pool.free(filled.block, b).unwrap();
            }
        }
    });
    assert_eq!((pool.stats().frees, pool.stats().live_bytes), (blocks, 0));
    pool.check();
}

fn threads_that_trade_blocks_at_the_limit_corrupt_nothing(rig: &Rig) {
    const LIMIT: u64 = 96 * MIB;
    let (pool, exchange) = (rig.pool_within(LIMIT), Exchange { stream: rig.stream(), blocks: Mutex::default() });
    thread::scope(|scope| {
        for seed in 0..6 {
            let (pool, exchange) = (&pool, &exchange);
            scope.spawn(move || trade(rig, pool, exchange, Dice(seed)));
        }
    });
    for filled in exchange.blocks.into_inner().unwrap() {
        assert!(rig.is_intact(&filled, &exchange.stream));
        pool.free(filled.block, &exchange.stream).unwrap();
    }
    let stats = pool.stats();
    assert!(stats.live_bytes == 0 && stats.allocations == stats.frees && stats.pages_moved > 0, "{stats:?}");
    assert!(rig.is_intact(&rig.filled(&pool, LIMIT, &exchange.stream), &exchange.stream));
    pool.check();
}

/// A stream that all threads use, and the blocks that are left on it for any of them.
struct Exchange {
    stream: ebbpool::Stream,
    blocks: Mutex<Vec<Filled>>,
}

fn trade(rig: &Rig, pool: &Pool, exchange: &Exchange, mut dice: Dice) {
    for kind in Kind::ALL.into_iter().cycle().skip(dice.below(4) as usize).take(12) {
        let (own, mut live) = (rig.stream_of(kind), Vec::new());
        for _ in 0..200 {
            let stream = if dice.below(8) == 0 { &exchange.stream } else { &*own };
            let size = if dice.below(2) == 0 { dice.size(20) } else { 1 + dice.below(12 * MIB) };
            let full = match pool.allocate(size, stream) {
                Ok(block) if stream.as_raw() == own.as_raw() => {
                    live.push(rig.fill(block, stream));
                    live.len() > 8
                }
                Ok(block) => {
                    exchange.blocks.lock().unwrap().push(rig.fill(block, stream));
                    false
                }
                Err(Error::OutOfMemory(_)) => true,
                Err(error) => panic!("{error}"),
            };
            if dice.below(4) == 0
                && let Some(filled) = { exchange.blocks.lock().unwrap().pop() }
            {
                own.wait_for(&exchange.stream).unwrap();
                live.push(filled);
            }
            if full && !live.is_empty() {
                let filled = live.swap_remove(dice.below(live.len() as u64) as usize);
                assert!(dice.below(16) > 0 || rig.is_intact(&filled, &own));
                rig.consume(&filled, &own);
                pool.free(filled.block, &own).unwrap();
            }
        }
        // The last block outlives its stream.
        exchange.stream.wait_for(&own).unwrap();
        exchange.blocks.lock().unwrap().extend(live.pop());
        live.into_iter().for_each(|filled| pool.free(filled.block, &own).unwrap());
        pool.check();
    }
}

fn a_stream_dropped_while_its_pool_is_being_dropped_is_not_touched_afterwards(rig: &Rig) {
    let (pool, stream, sim) = (rig.pool(), rig.stream(), rig.simulator().unwrap());
    rig.free_busy(&pool, pool.allocate(KIB, &stream).unwrap(), &stream);
    let ((recording, about_to_record), (dropped, stream_is_gone)) = (mpsc::channel(), mpsc::channel());
    let first_record = Mutex::new(Some((recording, stream_is_gone)));
    sim.intercept(move |call| {
        if call == Call::Record
            && let Some((recording, stream_is_gone)) = { first_record.lock().unwrap().take() }
        {
            recording.send(()).unwrap();
            // The stream's drop ought to wait for this call, and then the time runs out.
            let _ = stream_is_gone.recv_timeout(Duration::from_millis(200));
        }
        Outcome::Proceed
    });
    thread::scope(|scope| {
        scope.spawn(move || drop(pool));
        about_to_record.recv_timeout(Duration::from_secs(30)).expect("the pool records a last fence");
        drop(stream);
        let _ = dropped.send(());
    });
    assert_eq!(sim.violations(), []);
}
