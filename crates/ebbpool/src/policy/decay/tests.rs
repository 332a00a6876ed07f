//! The policy against a model pool, which needs `overhead` held bytes for each live one.

use super::*;

const GIB: u64 = 1 << 30;
const TICKS_A_SECOND: u64 = 2;

struct Model {
    policy: DecayPolicy,
    now: Duration,
    held: u64,
    overhead: f64,
    short: bool,
}

impl Model {
    fn new(overhead: f64, short: bool) -> Self {
        Self { policy: DecayPolicy::default(), now: Duration::ZERO, held: 0, overhead, short }
    }

    /// A tick in which `peak_live` bytes come and go. Returns the growth.
    fn tick(&mut self, peak_live: u64) -> u64 {
        let grown = ((peak_live as f64 * self.overhead) as u64).saturating_sub(self.held);
        (self.held, self.now) = (self.held + grown, self.now + TICK);
        let sample = Sample { live: 0, peak_live, held: self.held, grown, active: peak_live > 0, short: self.short };
        let allowance = self.policy.observe(self.now, sample);
        let step = allowance.step(self.held.saturating_sub(allowance.spare));
        self.policy.released(self.now, step);
        self.held -= step;
        grown
    }

    fn run(&mut self, peak_live: u64, seconds: u64) -> u64 {
        (0..seconds * TICKS_A_SECOND).map(|_| self.tick(peak_live)).sum()
    }

    fn cycle(&mut self, seconds: u64) -> u64 {
        self.tick(10 * GIB) + self.tick(0) + self.run(0, seconds - 1)
    }
}

#[test]
fn a_burst_is_kept_for_a_while_and_then_released_in_steps() {
    let mut model = Model::new(1.0, false);
    model.cycle(10);
    assert_eq!(model.held, 10 * GIB);
    model.run(0, 2);
    assert!((5 * GIB..9 * GIB).contains(&model.held), "{}", model.held);
    model.run(0, 18);
    assert_eq!(model.held, 0);
}

#[test]
fn bursts_stop_regrowing_by_the_fifth_cycle_and_never_start_again() {
    for short in [false, true] {
        for period in 1..=75 {
            let mut model = Model::new(1.3, short);
            let last_growth = (1..=120).filter(|_| model.cycle(period) > 0).last();
            assert!(last_growth <= Some(5), "every {period} s, short {short}: grew in cycle {last_growth:?}");
            model.run(0, 360);
            assert_eq!(model.held, 0, "every {period} s");
        }
    }
}

#[test]
fn a_steady_workload_keeps_its_fragmentation_and_a_lasting_drop_is_released() {
    let mut model = Model::new(1.5, false);
    model.run(8 * GIB, 1);
    assert_eq!((model.run(8 * GIB, 3600), model.held), (0, 12 * GIB));
    assert_eq!(model.run(2 * GIB, 3600), 0);
    assert!(model.held < 3 * GIB + GIB / 2, "{}", model.held);
}

#[test]
fn a_smaller_workload_that_fragments_more_is_learned() {
    let mut model = Model::new(1.0, false);
    model.run(8 * GIB, 1);
    model.overhead = 2.0;
    assert!(model.run(GIB, 600) > 0);
    assert_eq!(model.run(GIB, 3600), 0);
    assert!(model.held < 3 * GIB, "{}", model.held);
}

#[test]
fn a_short_device_gets_it_all_back_in_seconds() {
    let mut model = Model::new(1.0, true);
    model.cycle(4);
    assert_eq!(model.held, 0);
}

#[test]
fn rare_bursts_teach_nothing_and_a_long_window_shortens_again() {
    let mut model = Model::new(1.0, false);
    (0..10).for_each(|_| _ = model.cycle(600));
    assert_eq!(model.policy.window, SHORTEST_WINDOW);
    (0..10).for_each(|_| _ = model.cycle(60));
    assert_eq!(model.policy.window, 8 * SHORTEST_WINDOW);
    model.run(GIB, 900);
    assert_eq!(model.policy.window, SHORTEST_WINDOW);
}
