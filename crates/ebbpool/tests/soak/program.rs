//! One program: what its threads share, and what must hold when they have ended.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};
use std::thread;

use ebbpool::sim::Outcome;
use ebbpool::{Release, Stream};

use crate::rig::{Dice, Filled, Rig, faults};
use crate::stacks::{Shape, Stack};
use crate::worker::Worker;
use crate::{GIB, MIB};

#[derive(Debug)]
pub struct Plan {
    pub seed: u64,
    pub threads: u64,
    /// For each thread.
    pub steps: u64,
    pub shape: Shape,
    /// Unless `limited`, it only scales the blocks.
    pub limit: u64,
    /// A pool with no limit maps aliases by its own choice.
    pub limited: bool,
    pub device_bytes: u64,
    pub release: Release,
    pub slack: Option<f64>,
    /// One in this many of the pool's driver calls fails.
    pub odds: Option<u64>,
}

impl Plan {
    pub fn on_sim(seed: u64) -> Self {
        let mut dice = Dice(seed);
        // Above 8 GiB, handles have several pages.
        let limit = [24 * MIB, 96 * MIB, 96 * MIB, 512 * MIB, 17 * GIB][dice.below(5) as usize];
        Self {
            limited: limit < 512 * MIB || dice.below(2) == 0,
            threads: 2 + dice.below(3),
            steps: if limit > GIB { 300 } else { 2500 },
            limit,
            // A device that is smaller than the limit runs out first.
            device_bytes: if dice.below(4) == 0 { limit / 4 * 3 } else { 80 * GIB },
            odds: [None, None, Some(200), Some(15)][dice.below(4) as usize],
            ..Self::on_cuda(seed, 0)
        }
    }

    pub fn on_cuda(seed: u64, steps: u64) -> Self {
        use Shape::*;
        let mut dice = Dice(!seed);
        let limited = seed % 4 != 2;
        let shapes = [Pages, Adaptors, Pages, OverPool, Pages, Bins, Chunks, Pages, OverAsync];
        Self {
            seed,
            threads: 8,
            steps,
            shape: shapes[seed as usize % shapes.len()],
            limit: if limited { [128 * MIB, 512 * MIB][dice.below(2) as usize] } else { 2 * GIB },
            limited,
            device_bytes: 0,
            release: [Release::Auto, Release::Auto, Release::Never, Release::Immediate][dice.below(4) as usize],
            slack: (dice.below(4) == 0).then_some(0.03),
            odds: None,
        }
    }
}

/// What the programs got to, so that a run can tell that it put the pool to the test.
#[derive(Default)]
pub struct Tally(BTreeMap<&'static str, u64>);

impl Tally {
    pub fn add(&mut self, what: &'static str, count: u64) {
        *self.0.entry(what).or_default() += count;
    }

    pub fn absorb(&mut self, other: Self) {
        other.0.into_iter().for_each(|(what, count)| self.add(what, count));
    }

    pub fn of(&self, what: &str) -> u64 {
        self.0.get(what).copied().unwrap_or(0)
    }

    pub fn require(&self, more: &[&str]) {
        println!("{:#?}", self.0);
        let always =
            ["pages moved", "out of memory", "freed by hooks", "trims", "captures", "streams ended", "handed over"];
        assert!(always.iter().chain(more).all(|what| self.of(what) > 0), "something was never tried");
    }
}

/// A stream that all threads use, and the blocks on it: some for any thread to take, and some that only a hook frees.
pub struct Commons {
    pub stream: Stream,
    pub offered: Mutex<Vec<Filled>>,
    pub garbage: Mutex<Vec<Filled>>,
    pub tally: Mutex<Tally>,
    /// A real driver lets no thread destroy a graph while another captures.
    pub capturing: Mutex<()>,
}

pub fn run(rig: &Rig, plan: &Plan, tally: &mut Tally) {
    let builder = rig.builder().release(plan.release);
    let builder = if plan.limited { builder.limit(plan.limit) } else { builder };
    let builder = plan.slack.into_iter().fold(builder, |builder, slack| builder.slack(slack));
    let stack = Stack::new(plan.shape, builder, &rig.device).unwrap();
    let (offered, garbage, capturing) = Default::default();
    let commons = Arc::new(Commons { stream: rig.stream(), offered, garbage, tally: Mutex::default(), capturing });
    add_hooks(&stack, &commons);
    if let (Some(sim), Some(odds)) = (rig.simulator(), plan.odds) {
        let (dice, commons) = (Mutex::new(Dice(plan.seed)), Arc::downgrade(&commons));
        faults::inject(sim, move |_| {
            let roll = dice.lock().unwrap().below(2 * odds);
            let Some(&outcome) = [Outcome::Fail, Outcome::DeviceFull].get(roll as usize) else {
                return Outcome::Proceed;
            };
            commons.upgrade().inspect(|commons| commons.tally.lock().unwrap().add("injected failures", 1));
            outcome
        });
    }

    thread::scope(|scope| {
        for number in 0..plan.threads {
            let (stack, commons) = (&stack, &*commons);
            scope.spawn(move || Worker::new(rig, plan, stack, commons, number).run());
        }
    });
    check_the_end(rig, &stack, &commons);
    tally.absorb(std::mem::take(&mut commons.tally.lock().unwrap()));
    tally.add("programs", 1);
    let is_by_choice = !plan.limited && plan.slack.is_none() && plan.device_bytes != plan.limit / 4 * 3;
    tally.add(
        if is_by_choice { "pages moved with room to grow" } else { "pages moved" },
        stack.pool.stats().pages_moved,
    );
}

/// A collector frees half of the garbage, and the last resort frees the rest.
fn add_hooks(stack: &Stack, commons: &Arc<Commons>) {
    let (top, commons) = (Arc::downgrade(&stack.top), Arc::downgrade(commons));
    let sweep = move |share: usize| {
        let (Some(top), Some(commons)) = (top.upgrade(), commons.upgrade()) else { return };
        let dead: Vec<_> = {
            let mut garbage = commons.garbage.lock().unwrap();
            let count = garbage.len().div_ceil(share);
            garbage.drain(..count).collect()
        };
        for what in ["freed by hooks", "frees"] {
            commons.tally.lock().unwrap().add(what, dead.len() as u64);
        }
        faults::exposed(false, || dead.into_iter().for_each(|filled| top.free(filled.block, &commons.stream).unwrap()));
    };
    let collect = sweep.clone();
    stack.pool.on_collect(move |_| collect(2)).unwrap();
    stack.pool.on_out_of_memory(move |_| sweep(1)).unwrap();
}

fn check_the_end(rig: &Rig, stack: &Stack, commons: &Commons) {
    for list in [&commons.offered, &commons.garbage] {
        let left = std::mem::take(&mut *list.lock().unwrap());
        for filled in left {
            assert!(rig.is_intact(&filled, &commons.stream));
            stack.top.free(filled.block, &commons.stream).unwrap();
        }
    }
    // A real driver lets go of a graph's memory on a thread of its own, some time after the graph is gone.
    let is_empty = |tries| {
        thread::sleep(std::time::Duration::from_millis(tries));
        rig.finish_work();
        stack.top.trim(0).unwrap();
        stack.pool.stats().held_bytes == 0
    };
    assert!((0..if rig.simulator().is_some() { 1 } else { 60 }).any(is_empty), "{:?}", stack.pool.stats());
    for pool in stack.under.iter().chain([&stack.pool]) {
        pool.check();
        let stats = pool.stats();
        assert_eq!((stats.live_bytes, stats.allocations), (0, stats.frees));
    }
    if let Some(sim) = rig.simulator() {
        assert_eq!((sim.violations().first(), sim.usage().held_bytes, sim.usage().mappings), (None, 0, 0));
    }
}
