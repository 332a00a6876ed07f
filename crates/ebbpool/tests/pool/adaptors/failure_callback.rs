//! `FailureCallback`.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, Weak};
use std::thread;

use ebbpool::adaptor::{FailureCallback, Recovery};
use ebbpool::{Error, Pool, Resource};

use crate::rig::{Rig, out_of_memory};
use crate::{KIB, MIB};

cases!(on [sim]:
    it_retries_until_the_callback_has_made_room,
    giving_up_returns_the_error_and_other_errors_are_not_offered,
    the_callback_may_allocate_through_the_adaptor_without_recursing,
    another_thread_may_be_in_the_callback_at_the_same_time,
);

fn it_retries_until_the_callback_has_made_room(rig: &Rig) {
    let (pool, stream) = (rig.pool_within(8 * MIB), rig.stream());
    let cache = Mutex::new(Vec::from([(); 4].map(|()| pool.allocate(2 * MIB, &stream).unwrap())));
    let seen = Arc::new(Mutex::new(Vec::new()));
    let log = seen.clone();
    let resource = FailureCallback::new(pool, move |failure| {
        log.lock().unwrap().push((failure.attempt, failure.error.live_bytes / MIB));
        failure.upstream.free(cache.lock().unwrap().pop().unwrap(), failure.stream).unwrap();
        Recovery::Retry
    });
    assert_eq!(resource.allocate_aligned(6 * MIB, 2 * MIB, &stream).unwrap().address() % (2 * MIB), 0);
    assert_eq!(*seen.lock().unwrap(), [(1, 8), (2, 6), (3, 4)]);
}

fn giving_up_returns_the_error_and_other_errors_are_not_offered(rig: &Rig) {
    let (calls, stream) = (Arc::new(AtomicU64::new(0)), rig.stream());
    let count = calls.clone();
    let resource = FailureCallback::new(rig.pool_within(2 * MIB), move |_| {
        count.fetch_add(1, Relaxed);
        Recovery::GiveUp
    });
    assert!(matches!(resource.allocate_aligned(KIB, 3, &stream), Err(Error::InvalidArgument(_))));
    for expected in [1, 2] {
        assert_eq!(out_of_memory(resource.allocate(3 * MIB, &stream)).requested_bytes, 3 * MIB);
        assert_eq!(calls.load(Relaxed), expected);
    }
}

fn the_callback_may_allocate_through_the_adaptor_without_recursing(rig: &Rig) {
    let resource = Arc::new_cyclic(|this: &Weak<FailureCallback<Pool>>| {
        let this = this.clone();
        FailureCallback::new(rig.pool_within(2 * MIB), move |failure| {
            assert_eq!(failure.error.requested_bytes, 3 * MIB, "called for its own request");
            let this = this.upgrade().unwrap();
            out_of_memory(this.allocate(4 * MIB, failure.stream));
            this.free(this.allocate(KIB, failure.stream).unwrap(), failure.stream).unwrap();
            Recovery::GiveUp
        })
    });
    out_of_memory(resource.allocate(3 * MIB, &rig.stream()));
    assert_eq!(resource.upstream().stats().peak_live_bytes, KIB);
}

fn another_thread_may_be_in_the_callback_at_the_same_time(rig: &Rig) {
    let calls = Arc::new(AtomicU64::new(0));
    let resource = Arc::new_cyclic(|this: &Weak<FailureCallback<Pool>>| {
        let (this, calls) = (this.clone(), calls.clone());
        FailureCallback::new(rig.pool_within(2 * MIB), move |failure| {
            if calls.fetch_add(1, Relaxed) == 0 {
                let fail = || out_of_memory(this.upgrade().unwrap().allocate(4 * MIB, failure.stream));
                thread::scope(|scope| drop(scope.spawn(fail)));
            }
            Recovery::GiveUp
        })
    });
    out_of_memory(resource.allocate(3 * MIB, &rig.stream()));
    assert_eq!(calls.load(Relaxed), 2);
}
