//! Random programs on several threads, with every feature at once.
//!
//! `EBBPOOL_SOAK_OPS` makes the run on `sim` longer, and `EBBPOOL_SOAK_SECONDS` the one on a GPU. `EBBPOOL_SOAK_SEED` is the
//! first seed. A seed fixes each thread's choices, but not how the threads interleave.

#[path = "../pool/rig/mod.rs"]
#[allow(dead_code, unused_imports, unused_macros, reason = "the pool's tests use the rest")]
mod rig;

mod program;
mod stacks;
mod worker;

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::{Duration, Instant};

use program::{Plan, Tally};
use rig::Rig;

const KIB: u64 = 1 << 10;
const MIB: u64 = 1 << 20;
const GIB: u64 = 1 << 30;

fn setting(name: &str, default: u64) -> u64 {
    std::env::var(format!("EBBPOOL_SOAK_{name}")).map_or(default, |text| text.parse().expect("a whole number"))
}

#[test]
fn random_programs_on_sim_lose_no_byte_and_no_fence() {
    let (mut tally, goal, mut failed) = (Tally::default(), setting("OPS", 400_000), 0);
    for seed in setting("SEED", 0).. {
        let plan = Plan::on_sim(seed);
        // A long run goes on, so that it finds more than the first fault.
        let run = || Rig::sim_of(plan.device_bytes, |rig| program::run(rig, &plan, &mut tally));
        if catch_unwind(AssertUnwindSafe(run)).is_err() {
            println!("that was in {plan:?}");
            failed += 1;
        }
        if tally.of("allocations") + tally.of("frees") >= goal || failed == 20 {
            break;
        }
    }
    tally.require(&["injected failures", "automatic releases", "pages moved with room to grow"]);
    assert_eq!(failed, 0, "programs failed");
}

#[test]
fn eight_threads_corrupt_nothing_on_cuda() {
    Rig::cuda(|rig| {
        let (mut tally, end) = (Tally::default(), Instant::now() + Duration::from_secs(setting("SECONDS", 10)));
        for seed in (setting("SEED", 0)..).take_while(|_| Instant::now() < end) {
            program::run(rig, &Plan::on_cuda(seed, setting("STEPS", 1500)), &mut tally);
        }
        tally.require(&[]);
    });
}
