//! `Statistics`.

use std::sync::Arc;
use std::thread;

use ebbpool::Resource;
use ebbpool::adaptor::{Statistics, Tally};

use super::Probe;
use crate::GIB;
use crate::rig::{Rig, out_of_memory};

cases!(on [sim]:
    it_counts_what_succeeded_and_was_not_empty,
    each_scope_counts_from_its_own_start,
    scopes_may_end_in_any_order,
    memory_reused_during_its_free_is_not_counted_twice,
    no_thread_is_missed,
);

/// Live, peak and total: of bytes, and of blocks.
fn figures(tally: Tally) -> [(i64, u64, u64); 2] {
    [
        (tally.live_bytes, tally.peak_live_bytes, tally.total_bytes),
        (tally.live_blocks, tally.peak_live_blocks, tally.total_blocks),
    ]
}

fn it_counts_what_succeeded_and_was_not_empty(rig: &Rig) {
    let (counted, stream) = (Statistics::new(Probe::new(rig)), rig.stream());
    let scope = counted.scope();
    let [a, b, empty] = [100, 20, 0].map(|size| counted.allocate(size, &stream).unwrap());
    [a, empty].into_iter().for_each(|block| counted.free(block, &stream).unwrap());
    let _kept = [1, 2].map(|size| counted.allocate(size, &stream).unwrap());
    out_of_memory(counted.allocate(100 * GIB, &stream));
    let _b = counted.upstream().refused_free(&counted, b, &stream);
    assert_eq!(figures(counted.tally()), [(23, 120, 123), (3, 3, 4)]);
    assert_eq!(scope.tally(), counted.tally());
}

fn each_scope_counts_from_its_own_start(rig: &Rig) {
    let (counted, stream) = (Statistics::new(rig.pool()), rig.stream());
    let old = counted.allocate(1000, &stream).unwrap();
    let outer = counted.scope();
    let _kept = counted.allocate(100, &stream).unwrap();
    let inner = counted.scope();
    counted.free(counted.allocate(10, &stream).unwrap(), &stream).unwrap();
    counted.free(old, &stream).unwrap();
    assert_eq!(figures(inner.tally()), [(-1000, 10, 10), (-1, 1, 1)]);
    drop(inner);
    assert_eq!(figures(outer.tally()), [(-900, 110, 110), (0, 2, 2)]);
    assert_eq!(figures(counted.tally()), [(100, 1110, 1110), (1, 3, 3)]);
}

fn scopes_may_end_in_any_order(rig: &Rig) {
    let (counted, stream) = (Statistics::new(rig.pool()), rig.stream());
    let [first, second, third] = [100, 10, 1].map(|size| {
        let scope = counted.scope();
        counted.free(counted.allocate(size, &stream).unwrap(), &stream).unwrap();
        scope
    });
    drop(first);
    assert_eq!([second, third].map(|scope| scope.tally().total_bytes), [11, 1]);
}

fn memory_reused_during_its_free_is_not_counted_twice(rig: &Rig) {
    let (counted, stream) = (Arc::new(Statistics::new(Probe::new(rig))), rig.stream());
    let (same, other) = (counted.clone(), rig.stream());
    counted.upstream().during_next_free(move || drop(same.allocate(500, &other).unwrap()));
    counted.free(counted.allocate(500, &stream).unwrap(), &stream).unwrap();
    assert_eq!(figures(counted.tally()), [(500, 500, 1000), (1, 1, 2)]);
}

fn no_thread_is_missed(rig: &Rig) {
    let (counted, stream) = (Statistics::new(rig.pool()), rig.stream());
    let scope = counted.scope();
    let churn = || (0..1000).for_each(|_| counted.free(counted.allocate(8, &stream).unwrap(), &stream).unwrap());
    thread::scope(|threads| (0..4).for_each(|_| drop(threads.spawn(churn))));
    let tally = scope.tally();
    assert_eq!((tally.live_bytes, tally.total_bytes, tally.total_blocks), (0, 32_000, 4000));
    assert!((1..=4).contains(&tally.peak_live_blocks), "{tally:?}");
}
