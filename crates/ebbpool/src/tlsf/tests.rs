//! The fit beside a model that keeps the state of every grain.

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;
use crate::base::Range;

const GRANULES: u64 = 600;
const BASE: u64 = 1 << 30;

#[derive(Clone, Copy, PartialEq, Debug)]
enum Granule {
    Gap,
    Free,
    Live,
}

struct Model(Vec<Granule>);

impl Model {
    fn change(&mut self, range: Range, from: Granule, to: Granule) {
        for at in (range.at..range.end).step_by(MIN_ALIGN as usize) {
            let grain = &mut self.0[((at - BASE) / MIN_ALIGN) as usize];
            assert_eq!(std::mem::replace(grain, to), from, "at {at:x}");
        }
    }

    fn runs(&self, state: Granule) -> Vec<Range> {
        let granules = (0..GRANULES).filter(|&i| self.0[i as usize] == state);
        range::merged(granules.map(|i| Range::new(BASE + i * MIN_ALIGN, MIN_ALIGN)))
    }
}

/// Some part of one of `runs`.
fn part_of(runs: &[Range], pick: u64, len: u64) -> Option<Range> {
    let run = runs.get(pick as usize % runs.len().max(1))?;
    run.overlap(Range::new(run.at + pick % 3 * MIN_ALIGN, len))
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn the_free_ranges_are_always_the_models_longest_runs(
        steps in prop::collection::vec((0..12u8, 0..1000u64, 1..90u64), 1..150),
    ) {
        let (mut tlsf, mut model) = (Tlsf::new(), Model(vec![Granule::Gap; GRANULES as usize]));
        let (mut live, mut listing) = (Vec::new(), Vec::new());
        for (action, pick, granules) in steps {
            let len = granules * MIN_ALIGN;
            let mut taken = None;
            match action {
                0 | 1 => if let Some(range) = part_of(&model.runs(Granule::Gap), pick, 3 * len) {
                    tlsf.insert(range);
                    tlsf.set_frontier(range.end);
                    model.change(range, Granule::Gap, Granule::Free);
                },
                2..=4 => {
                    taken = tlsf.take(len);
                    let roomy = model.runs(Granule::Free).iter().any(|run| bin_of(run.len()) > bin_of(len));
                    prop_assert!(taken.is_some() || !roomy);
                }
                5 => {
                    let align = MIN_ALIGN << (pick % 5);
                    taken = tlsf.take_aligned(len, align);
                    prop_assert!(taken.is_none_or(|(_, at)| at % align == 0));
                }
                6 => if let Some(range) = part_of(&model.runs(Granule::Free), pick, len) {
                    tlsf.list_free(range.len(), &mut listing);
                    live.push((tlsf.claim(&listing, range), range));
                    model.change(range, Granule::Free, Granule::Live);
                },
                7 => {
                    tlsf.list_free(2 * len, &mut listing);
                    tlsf.remove_free(&listing, |range| model.change(range, Granule::Free, Granule::Gap));
                }
                _ if live.is_empty() => {}
                8 => {
                    let (id, range) = live.swap_remove(pick as usize % live.len());
                    prop_assert_eq!(tlsf.remove_live(id), range);
                    model.change(range, Granule::Live, Granule::Gap);
                }
                _ => {
                    let (id, range) = live.swap_remove(pick as usize % live.len());
                    tlsf.free(id);
                    model.change(range, Granule::Live, Granule::Free);
                }
            }
            if let Some((id, at)) = taken {
                live.push((id, Range::new(at, len)));
                model.change(Range::new(at, len), Granule::Free, Granule::Live);
            }
            prop_assert_eq!(tlsf.check().len(), live.len());
            tlsf.list_free(0, &mut listing);
            prop_assert_eq!(listing.iter().map(|free| free.range).collect::<Vec<_>>(), model.runs(Granule::Free));
        }
    }
}

#[test]
fn the_top_is_used_last_even_when_it_fits_best() {
    let mut tlsf = Tlsf::new();
    tlsf.insert(Range::new(BASE, 100 * MIN_ALIGN));
    tlsf.insert(Range::new(2 * BASE, MIN_ALIGN));
    tlsf.set_frontier(2 * BASE + MIN_ALIGN);
    assert_eq!(tlsf.take(MIN_ALIGN).unwrap().1, BASE);
    assert_eq!(tlsf.take(99 * MIN_ALIGN).unwrap().1, BASE + MIN_ALIGN);
    assert_eq!(tlsf.take(MIN_ALIGN).unwrap().1, 2 * BASE);
    assert_eq!(tlsf.take(MIN_ALIGN), None);
}

/// One that owns one range of `granules`, cut into live blocks of `blocks` granules from its start.
fn cut<const N: usize>(granules: u64, blocks: [u64; N]) -> (Tlsf, [NodeId; N]) {
    let mut tlsf = Tlsf::new();
    tlsf.insert(Range::new(BASE, granules * MIN_ALIGN));
    let ids = blocks.map(|granules| tlsf.take(granules * MIN_ALIGN).unwrap().0);
    (tlsf, ids)
}

#[test]
fn the_top_is_the_free_range_that_ends_at_the_frontier() {
    let (mut tlsf, [_]) = cut(10, [4]);
    assert_eq!(tlsf.top(), None);
    tlsf.set_frontier(BASE + 10 * MIN_ALIGN);
    assert_eq!(tlsf.top(), Some(Range::new(BASE + 4 * MIN_ALIGN, 6 * MIN_ALIGN)));
    tlsf.set_frontier(2 * BASE);
    assert_eq!(tlsf.top(), None);
}

#[test]
fn a_live_block_at_the_frontier_stays_live() {
    let (mut tlsf, [_]) = cut(10, [10]);
    tlsf.set_frontier(BASE + 10 * MIN_ALIGN);
    assert_eq!((tlsf.check(), tlsf.take(MIN_ALIGN)), (vec![Range::new(BASE, 10 * MIN_ALIGN)], None));
}

#[test]
fn a_free_would_open_as_much_as_it_merges_with_or_anything_at_an_edge() {
    let (mut tlsf, [first, left, middle, right, last]) = cut(15, [1, 2, 3, 4, 5]);
    assert!(tlsf.would_open(middle, 3 * MIN_ALIGN) && !tlsf.would_open(middle, 4 * MIN_ALIGN));
    assert!(tlsf.would_open(first, BASE) && tlsf.would_open(last, BASE));
    [left, right].into_iter().for_each(|id| tlsf.free(id));
    assert!(tlsf.would_open(middle, 9 * MIN_ALIGN) && !tlsf.would_open(middle, 10 * MIN_ALIGN));
    tlsf.free(last);
    assert!(tlsf.would_open(middle, BASE));
}

#[test]
fn an_aligned_block_needs_no_more_room_than_its_worst_padding() {
    let (mut tlsf, [_]) = cut(6, [1]);
    assert_eq!(tlsf.take_aligned(2 * MIN_ALIGN, 4 * MIN_ALIGN).unwrap().1, BASE + 4 * MIN_ALIGN);
}

#[test]
fn nodes_are_used_again_however_often_addresses_come_and_go() {
    let mut tlsf = Tlsf::new();
    let sizes: Vec<_> = (0..100)
        .map(|_| {
            tlsf.insert(Range::new(BASE, 3 * MIN_ALIGN));
            let ids = [(); 3].map(|()| tlsf.take(MIN_ALIGN).unwrap().0);
            [0, 2, 1].into_iter().for_each(|i| tlsf.free(ids[i]));
            assert_eq!(tlsf.remove_free_within(&[Range::ALL], 0), [Range::new(BASE, 3 * MIN_ALIGN)]);
            tlsf.nodes.len()
        })
        .collect();
    assert_eq!(sizes, [sizes[0]; 100]);
}

#[test]
fn nodes_grow_by_about_an_eighth_each_time() {
    let (mut tlsf, []) = cut(5000, []);
    let mut before = tlsf.nodes.capacity();
    while tlsf.take(MIN_ALIGN).is_some() {
        let now = tlsf.nodes.capacity();
        assert!(now == before || (before + before / 8..=before + before / 8 + 32).contains(&now), "{before} to {now}");
        before = now;
    }
}
