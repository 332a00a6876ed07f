//! Driver calls that are made to fail on `sim`.

use std::cell::Cell;
use std::ops::Range;
use std::sync::{Arc, Mutex};

use ebbpool::sim::{Call, Outcome, Sim};

use super::Rig;

thread_local!(static EXPOSED: Cell<bool> = const { Cell::new(false) });

/// Runs `work` with this thread's driver calls open to failure, or spared it.
pub fn exposed<T>(is_exposed: bool, work: impl FnOnce() -> T) -> T {
    let before = EXPOSED.replace(is_exposed);
    let result = work();
    EXPOSED.set(before);
    result
}

/// Has `decide` choose the outcome of each call that is [`exposed`].
pub fn inject(sim: &Sim, decide: impl Fn(Call) -> Outcome + Send + Sync + 'static) {
    sim.intercept(move |call| match call {
        // What the driver will not destroy is lost, whatever the pool does.
        Call::DestroyEvent | Call::DestroyStream => Outcome::Proceed,
        _ if EXPOSED.get() => decide(call),
        _ => Outcome::Proceed,
    });
}

/// Runs `operation` with the driver calls numbered in `which` ending in `outcome`. Also returns the first of them.
pub fn with_failure<T>(
    sim: &Sim,
    which: Range<usize>,
    outcome: Outcome,
    operation: impl FnOnce() -> T,
) -> (T, Option<Call>) {
    let (calls, first) = (Arc::new(Mutex::new(Vec::new())), which.start);
    let seen = calls.clone();
    inject(sim, move |call| {
        let mut seen = seen.lock().unwrap();
        seen.push(call);
        if which.contains(&(seen.len() - 1)) { outcome } else { Outcome::Proceed }
    });
    let result = exposed(true, operation);
    sim.intercept(|_| Outcome::Proceed);
    (result, calls.lock().unwrap().get(first).copied())
}

/// How many calls fail, and how: one, two, and every call from then on.
pub const WAYS_TO_FAIL: [(usize, Outcome); 5] = [
    (1, Outcome::Fail),
    (1, Outcome::DeviceFull),
    (2, Outcome::Fail),
    (1 << 30, Outcome::Fail),
    (1 << 30, Outcome::DeviceFull),
];

/// Runs `case` on a new device for call 0, 1 and so on, until it says that there is no such call.
pub fn for_each_call(expected: &[Call], case: impl Fn(&Rig, usize) -> Option<Call>) {
    let on_a_new_device = |nth| {
        let mut call = None;
        Rig::sim(|rig| call = case(rig, nth));
        call
    };
    let failed: Vec<_> = (0..).map_while(on_a_new_device).collect();
    assert!(expected.iter().all(|call| failed.contains(call)), "only {failed:?} were made to fail");
    println!("{} calls were made to fail", failed.len());
}
