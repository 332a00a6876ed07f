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

/// A fit that owns one range of `grains`, cut into live blocks of `blocks` grains from its start.
fn cut<const N: usize>(grains: u64, blocks: [u64; N]) -> (Fit, [NodeId; N]) {
    let mut fit = Fit::new();
    fit.insert(Range::new(BASE, grains * GRAIN));
    let ids = blocks.map(|grains| fit.take(grains * GRAIN).unwrap().0);
    (fit, ids)
}

#[test]
fn the_top_is_the_free_range_that_ends_at_the_frontier() {
    let (mut fit, [_]) = cut(10, [4]);
    assert_eq!(fit.top(), None);
    fit.set_frontier(BASE + 10 * GRAIN);
    assert_eq!(fit.top(), Some(Range::new(BASE + 4 * GRAIN, 6 * GRAIN)));
    fit.set_frontier(2 * BASE);
    assert_eq!(fit.top(), None);
}

#[test]
fn a_live_block_at_the_frontier_stays_live() {
    let (mut fit, [_]) = cut(10, [10]);
    fit.set_frontier(BASE + 10 * GRAIN);
    assert_eq!((fit.check(), fit.take(GRAIN)), (vec![Range::new(BASE, 10 * GRAIN)], None));
}

#[test]
fn a_free_would_open_as_much_as_it_merges_with_or_anything_at_an_edge() {
    let (mut fit, [first, left, middle, right, last]) = cut(15, [1, 2, 3, 4, 5]);
    assert!(fit.would_open(middle, 3 * GRAIN) && !fit.would_open(middle, 4 * GRAIN));
    assert!(fit.would_open(first, BASE) && fit.would_open(last, BASE));
    [left, right].into_iter().for_each(|id| fit.free(id));
    assert!(fit.would_open(middle, 9 * GRAIN) && !fit.would_open(middle, 10 * GRAIN));
    fit.free(last);
    assert!(fit.would_open(middle, BASE));
}

#[test]
fn an_aligned_block_needs_no_more_room_than_its_worst_padding() {
    let (mut fit, [_]) = cut(6, [1]);
    assert_eq!(fit.take_aligned(2 * GRAIN, 4 * GRAIN).unwrap().1, BASE + 4 * GRAIN);
}

#[test]
fn nodes_are_used_again_however_often_addresses_come_and_go() {
    let mut fit = Fit::new();
    let sizes: Vec<_> = (0..100)
        .map(|_| {
            fit.insert(Range::new(BASE, 3 * GRAIN));
            let ids = [(); 3].map(|()| fit.take(GRAIN).unwrap().0);
            [0, 2, 1].into_iter().for_each(|i| fit.free(ids[i]));
            assert_eq!(fit.surrender_within(&[Range::ALL], 0), [Range::new(BASE, 3 * GRAIN)]);
            fit.nodes.len()
        })
        .collect();
    assert_eq!(sizes, [sizes[0]; 100]);
}

#[test]
fn nodes_grow_by_about_an_eighth_each_time() {
    let (mut fit, []) = cut(5000, []);
    let mut before = fit.nodes.capacity();
    while fit.take(GRAIN).is_some() {
        let now = fit.nodes.capacity();
        assert!(now == before || (before + before / 8..=before + before / 8 + 32).contains(&now), "{before} to {now}");
        before = now;
    }
}
