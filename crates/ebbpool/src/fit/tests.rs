//! The fit beside a model that keeps the state of every grain.

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;
use crate::range::Range;

const GRAINS: u64 = 600;
const BASE: u64 = 1 << 30;

#[derive(Clone, Copy, PartialEq, Debug)]
enum Grain {
    Unowned,
    Free,
    Live,
}

struct Model(Vec<Grain>);

impl Model {
    fn change(&mut self, range: Range, from: Grain, to: Grain) {
        for at in (range.at..range.end).step_by(GRAIN as usize) {
            let grain = &mut self.0[((at - BASE) / GRAIN) as usize];
            assert_eq!(std::mem::replace(grain, to), from, "at {at:x}");
        }
    }

    fn runs(&self, state: Grain) -> Vec<Range> {
        let grains = (0..GRAINS).filter(|&i| self.0[i as usize] == state);
        let mut runs = grains.map(|i| Range::new(BASE + i * GRAIN, GRAIN)).collect();
        crate::range::merge(&mut runs);
        runs
    }
}

/// Some part of one of `runs`.
fn part_of(runs: &[Range], pick: u64, len: u64) -> Option<Range> {
    let run = runs.get(pick as usize % runs.len().max(1))?;
    run.overlap(Range::new(run.at + pick % 3 * GRAIN, len))
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn the_free_ranges_are_always_the_models_longest_runs(
        steps in prop::collection::vec((0..12u8, 0..1000u64, 1..90u64), 1..150),
    ) {
        let (mut fit, mut model) = (Fit::new(), Model(vec![Grain::Unowned; GRAINS as usize]));
        let (mut live, mut listing) = (Vec::new(), Vec::new());
        for (action, pick, grains) in steps {
            let len = grains * GRAIN;
            let mut taken = None;
            match action {
                0 | 1 => if let Some(range) = part_of(&model.runs(Grain::Unowned), pick, 3 * len) {
                    fit.insert(range);
                    fit.set_frontier(range.end);
                    model.change(range, Grain::Unowned, Grain::Free);
                },
                2..=4 => {
                    taken = fit.take(len);
                    let roomy = model.runs(Grain::Free).iter().any(|run| bin_of(run.len()) > bin_of(len));
                    prop_assert!(taken.is_some() || !roomy);
                }
                5 => {
                    let align = GRAIN << (pick % 5);
                    taken = fit.take_aligned(len, align);
                    prop_assert!(taken.is_none_or(|(_, at)| at % align == 0));
                }
                6 => if let Some(range) = part_of(&model.runs(Grain::Free), pick, len) {
                    fit.survey(range.len(), &mut listing);
                    live.push((fit.claim(&listing, range), range));
                    model.change(range, Grain::Free, Grain::Live);
                },
                7 => {
                    fit.survey(2 * len, &mut listing);
                    fit.surrender(&listing, |range| model.change(range, Grain::Free, Grain::Unowned));
                }
                _ if live.is_empty() => {}
                8 => {
                    let (id, range) = live.swap_remove(pick as usize % live.len());
                    prop_assert_eq!(fit.evict(id), range);
                    model.change(range, Grain::Live, Grain::Unowned);
                }
                _ => {
                    let (id, range) = live.swap_remove(pick as usize % live.len());
                    fit.free(id);
                    model.change(range, Grain::Live, Grain::Free);
                }
            }
            if let Some((id, at)) = taken {
                live.push((id, Range::new(at, len)));
                model.change(Range::new(at, len), Grain::Free, Grain::Live);
            }
            prop_assert_eq!(fit.check().len(), live.len());
            fit.survey(0, &mut listing);
            prop_assert_eq!(listing.iter().map(|free| free.range).collect::<Vec<_>>(), model.runs(Grain::Free));
        }
    }
}

#[test]
fn the_top_is_used_last_even_when_it_fits_best() {
    let mut fit = Fit::new();
    fit.insert(Range::new(BASE, 100 * GRAIN));
    fit.insert(Range::new(2 * BASE, GRAIN));
    fit.set_frontier(2 * BASE + GRAIN);
    assert_eq!(fit.take(GRAIN).unwrap().1, BASE);
    assert_eq!(fit.take(99 * GRAIN).unwrap().1, BASE + GRAIN);
    assert_eq!(fit.take(GRAIN).unwrap().1, 2 * BASE);
    assert_eq!(fit.take(GRAIN), None);
}
