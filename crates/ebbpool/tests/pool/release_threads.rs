//! Releasing on one thread, while others use the pool.

use std::cell::OnceCell;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::mpsc::{self, Receiver, Sender};
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::Duration;

use ebbpool::sim::{Call, Outcome};
use ebbpool::source::Callbacks;
use ebbpool::{Pool, Release, Stream};

use crate::rig::{Dice, Kind, Rig, out_of_memory};
use crate::{KIB, MIB};

/// Only a deadlock takes this long.
const PATIENCE: Duration = Duration::from_secs(60);

/// A driver call that is held up on another thread.
struct Held {
    entered: Receiver<()>,
    /// Once set, the next query by the thread that made this lets the call go on.
    armed: Arc<AtomicBool>,
}

/// Holds up the next call of `kind`.
///
/// The slow path queries other streams with the pool locked, and lets go of it only to wait. So the held call cannot be
/// accounted for before the request has found that there is no room.
fn hold(rig: &Rig, kind: Call) -> Held {
    let ((enter, entered), (resume, resumed)) = (mpsc::channel(), mpsc::channel());
    let (armed, me, resumed) = (Arc::new(AtomicBool::new(false)), thread::current().id(), Mutex::new(Some(resumed)));
    let is_armed = armed.clone();
    rig.simulator().unwrap().intercept(move |call| {
        if call == Call::Query && thread::current().id() == me && is_armed.load(SeqCst) {
            let _ = resume.send(());
        }
        let Some(resumed) = resumed.lock().unwrap().take_if(|_| call == kind) else { return Outcome::Proceed };
        enter.send(()).unwrap();
        resumed.recv_timeout(PATIENCE).expect("the other thread was held up too");
        Outcome::Proceed
    });
    Held { entered, armed }
}

#[test]
fn a_release_holds_up_no_fast_operation_and_a_request_at_the_limit_waits_for_it() {
    for (call, automatic) in [Call::Unmap, Call::Release, Call::Free].into_iter().flat_map(|c| [(c, false), (c, true)])
    {
        Rig::sim(|rig| {
            let pool = rig.builder().limit(34 * MIB).legacy_ipc(call == Call::Free).build().unwrap();
            let (warm, cold) = (rig.stream(), rig.stream());
            let _pin = pool.allocate(KIB, &warm).unwrap();
            pool.free(pool.allocate(32 * MIB, &cold).unwrap(), &cold).unwrap();
            let held = hold(rig, call);
            thread::scope(|scope| {
                scope.spawn(|| if automatic { rig.advance(20.0) } else { _ = pool.trim(0).unwrap() });
                held.entered.recv_timeout(PATIENCE).unwrap();
                (0..100).for_each(|_| pool.free(pool.allocate(KIB, &warm).unwrap(), &warm).unwrap());
                assert_eq!((pool.stats().held_bytes, pool.stats().released_bytes), (34 * MIB, 0));
                pool.check();
                held.armed.store(true, SeqCst);
                assert!(rig.is_intact(&rig.filled(&pool, 32 * MIB, &cold), &cold));
            });
            assert_eq!((pool.stats().released_bytes, pool.stats().peak_held_bytes), (32 * MIB, 34 * MIB));
        });
    }
}

#[test]
fn room_that_was_set_aside_for_a_refused_chunk_goes_to_the_request_that_waited() {
    Rig::sim(|rig| {
        let pool = rig.builder().limit(64 * MIB).legacy_ipc(true).build().unwrap();
        let (bystander, refused, waiting) = (rig.stream(), rig.stream(), rig.stream());
        let _pin = pool.allocate(KIB, &bystander).unwrap();
        let _crowd = rig.crowd(40 * MIB);
        let held = hold(rig, Call::Allocate);
        thread::scope(|scope| {
            scope.spawn(|| out_of_memory(pool.allocate(60 * MIB, &refused)));
            held.entered.recv_timeout(PATIENCE).unwrap();
            held.armed.store(true, SeqCst);
            assert!(rig.is_intact(&rig.filled(&pool, 30 * MIB, &waiting), &waiting));
        });
    });
}

cases!(on [sim, host, cuda]: threads_that_fit_under_the_limit_never_fail_while_memory_is_released);

fn threads_that_fit_under_the_limit_never_fail_while_memory_is_released(rig: &Rig) {
    for release in [Release::Auto, Release::Immediate] {
        let pool = &rig.builder().limit(48 * MIB).release(release).build().unwrap();
        let work = |kind: Kind| {
            let (stream, mut dice) = (rig.stream_of(kind), Dice(kind as u64));
            for _ in 0..100 {
                let filled = rig.filled(pool, dice.size(23), &stream);
                rig.consume(&filled, &stream);
                pool.free(filled.block, &stream).unwrap();
                match dice.below(4) {
                    0 => _ = pool.trim(0).unwrap(),
                    1 => _ = pool.try_trim(0).unwrap(),
                    _ => pool.check(),
                }
            }
        };
        thread::scope(|scope| Kind::ALL.map(|kind| scope.spawn(move || work(kind))).map(|t| t.join().unwrap()));
        assert_eq!(pool.trim(0).unwrap().held_bytes, 0);
    }
}

/// Says when the thread that keeps it ends.
struct Farewell(Sender<()>);

impl Drop for Farewell {
    fn drop(&mut self) {
        let _ = self.0.send(());
    }
}

#[test]
fn the_release_thread_works_unasked_and_ends_with_its_pool() {
    thread_local!(static FAREWELL: OnceCell<Farewell> = const { OnceCell::new() });
    Rig::host(|rig| {
        let ((end, ended), (free, freed)) = (mpsc::channel(), mpsc::channel());
        let me = thread::current().id();
        let give_back = move |_, _, _: &Stream| {
            if thread::current().id() == me {
                return Err(ebbpool::Error::Unavailable("only the release thread may".into()));
            }
            FAREWELL.with(|cell| _ = cell.get_or_init(|| Farewell(end.clone())));
            free.send(()).unwrap();
            Ok(())
        };
        // SAFETY: it gives out one address, which nothing uses.
        let source = unsafe { Callbacks::new(&rig.device, |_, _, _| Ok(1 << 40), give_back) }.unwrap();
        let (pool, stream) = (Pool::builder(&rig.device).upstream(source).soft_limit(0).build().unwrap(), rig.stream());
        pool.free(pool.allocate(8 * MIB, &stream).unwrap(), &stream).unwrap();
        freed.recv_timeout(PATIENCE).unwrap();
        assert_eq!(pool.trim(u64::MAX).unwrap().held_bytes, 0);
        assert!(ended.try_recv().is_err());
        drop(pool);
        ended.try_recv().unwrap();
    });
}
