//! Random programs against the reference model. The seed is fixed; `PROPTEST_RNG_SEED` and `PROPTEST_CASES`
//! search further.

use std::cell::RefCell;

use ebbpool::sim::Outcome;
use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::{RngSeed, TestRunner};
use proptest::{array, collection, option};

use crate::model::{self, Amount, Coverage, STREAMS, Setup, Source, Step, TAGS};
use crate::rig::Kind;
use crate::{GIB, MIB};

fn setups(rooms: &'static [u64]) -> impl Strategy<Value = Setup> {
    let (slack, initial) = (option::weighted(0.3, 0.0..0.2), prop_oneof![3 => Just(0), 1 => 0..=65_536u64]);
    (select(rooms), any::<bool>(), slack, initial, array::uniform(select(&Kind::ALL))).prop_map(
        |(room, limited, slack, initial_parts, kinds)| Setup {
            room,
            limited,
            slack,
            initial_parts,
            kinds,
            soft_parts: None,
            source: Source::Pages,
            spill_parts: 0,
        },
    )
}

fn setups_that_give_back(rooms: &'static [u64], source: Source) -> impl Strategy<Value = Setup> {
    let soft = option::weighted(0.4, prop_oneof![Just(0), 0..40_000u64]);
    (setups(rooms), soft).prop_map(move |(setup, soft_parts)| Setup { soft_parts, source, ..setup })
}

/// Steps that allocate on the first `streams` streams.
fn steps(streams: usize) -> impl Strategy<Value = Step> {
    let amount = prop_oneof![
        1 => (1..5000u64).prop_map(Amount::Bytes),
        2 => (1..2 * MIB).prop_map(Amount::Bytes),
        3 => (1..4000u64).prop_map(Amount::Parts),
        3 => (1..30_000u64).prop_map(Amount::Parts),
    ];
    let align = prop_oneof![6 => Just(256), 1 => (0..=26u32).prop_map(|bits| 1 << bits)];
    prop_oneof![
        40 => (0..streams, amount, align, proptest::bool::weighted(0.85))
            .prop_map(|(stream, amount, align, used)| Step::Allocate { stream, amount, align, used }),
        34 => (0..64usize, option::weighted(0.3, 0..streams))
            .prop_map(|(block, elsewhere)| Step::Free { block, elsewhere }),
        2 => (0..64usize).prop_map(|block| Step::ReadBack { block }),
        1 => Just(Step::RunDevice),
    ]
}

fn steps_with_streams_that_end() -> impl Strategy<Value = Step> {
    let replace = (0..STREAMS, select(&Kind::ALL)).prop_map(|(stream, kind)| Step::ReplaceStream { stream, kind });
    prop_oneof![25 => steps(STREAMS), 1 => replace]
}

fn steps_that_give_back() -> impl Strategy<Value = Step> {
    let (keep, which) = (prop_oneof![Just(0), 0..65_536u64], prop_oneof![Just(u64::MAX), any::<u64>()]);
    prop_oneof![
        60 => steps_with_streams_that_end(),
        3 => (keep, any::<bool>()).prop_map(|(keep_parts, wait)| Step::Trim { keep_parts, wait }),
        1 => Just(Step::Compact),
        3 => (0..STREAMS, which, 0..65_536u64, any::<bool>())
            .prop_map(|(stream, which, budget_parts, to_the_end)| Step::Relocate { stream, which, budget_parts, to_the_end }),
        3 => select(&[0.01, 0.6, 15.0]).prop_map(|seconds| Step::Advance { seconds }),
    ]
}

fn steps_that_suspend() -> impl Strategy<Value = Step> {
    let tags = || option::of(0..1u8 << TAGS.len());
    prop_oneof![
        40 => steps_that_give_back(),
        4 => option::weighted(0.7, 0..TAGS.len()).prop_map(Step::Tag),
        2 => (tags(), prop_oneof![Just(0), 0..1u8 << TAGS.len()]).prop_map(|(tags, discard)| Step::Suspend { tags, discard }),
        3 => tags().prop_map(|tags| Step::Resume { tags }),
    ]
}

fn failures(calls: usize) -> impl Strategy<Value = Step> {
    (0..calls, select(&[0, 1, 1000]), select(&[Outcome::Fail, Outcome::DeviceFull]))
        .prop_map(|(nth, more, outcome)| Step::Fail { nth, more, outcome })
}

fn agrees_with_the_model(cases: u32, rooms: &'static [u64], step: impl Strategy<Value = Step>) -> Coverage {
    let coverage = explore(cases, setups(rooms), step);
    assert!(coverage.moves > 0 && coverage.out_of_memory > 0, "{coverage:?}");
    coverage
}

fn gives_back_as_the_model_does(cases: u32, rooms: &'static [u64], source: Source) -> Coverage {
    let coverage = explore(cases, setups_that_give_back(rooms, source), steps_that_give_back());
    assert!(coverage.trimmed > 0 && coverage.relocated > 0 && coverage.released_unasked > 0, "{coverage:?}");
    coverage
}

fn explore(cases: u32, setup: impl Strategy<Value = Setup>, step: impl Strategy<Value = Step>) -> Coverage {
    let config = ProptestConfig { cases, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() };
    let mut runner = TestRunner::new(proptest::test_runner::contextualize_config(config));
    let coverage = RefCell::default();
    let result = runner.run(&(setup, collection::vec(step, 0..300)), |(setup, steps)| {
        model::run(&setup, &steps, &mut coverage.borrow_mut());
        Ok(())
    });
    result.unwrap_or_else(|failure| panic!("{failure}"));
    coverage.into_inner()
}

#[test]
fn one_stream_agrees_with_the_model() {
    agrees_with_the_model(150, &[8 * MIB, 32 * MIB, 128 * MIB], steps(1));
}

#[test]
fn streams_of_every_kind_that_come_and_go_agree_with_the_model() {
    let coverage = agrees_with_the_model(200, &[8 * MIB, 32 * MIB, 128 * MIB], steps_with_streams_that_end());
    assert!(coverage.aliases_unmapped > 0);
}

#[test]
fn a_pool_with_large_handles_agrees_with_the_model() {
    agrees_with_the_model(20, &[4 * GIB, 32 * GIB], steps_with_streams_that_end());
}

#[test]
fn a_pool_whose_driver_calls_fail_agrees_with_the_model() {
    let step = prop_oneof![6 => steps_with_streams_that_end(), 1 => failures(12)];
    assert!(agrees_with_the_model(150, &[16 * MIB, 64 * MIB], step).failed_calls > 0);
}

#[test]
fn a_pool_that_gives_pages_back_agrees_with_the_model() {
    assert!(gives_back_as_the_model_does(100, &[8 * MIB, 32 * MIB, 128 * MIB], Source::Pages).moves > 0);
}

#[test]
fn a_pool_that_splits_large_handles_agrees_with_the_model() {
    assert!(gives_back_as_the_model_does(15, &[4 * GIB, 16 * GIB], Source::Pages).split > 0);
}

#[test]
fn a_pool_of_chunks_agrees_with_the_model() {
    assert!(gives_back_as_the_model_does(100, &[16 * MIB, 128 * MIB, GIB], Source::Chunks).out_of_memory > 0);
}

#[test]
fn a_pool_over_a_pool_agrees_with_the_model() {
    assert!(gives_back_as_the_model_does(60, &[16 * MIB, 128 * MIB], Source::Pool).out_of_memory > 0);
}

#[test]
fn a_pool_whose_driver_calls_fail_while_it_gives_back_agrees_with_the_model() {
    for (cases, rooms, source) in
        [(60, &[64 * MIB], Source::Pages), (10, &[4 * GIB], Source::Pages), (60, &[64 * MIB], Source::Chunks)]
    {
        let step = prop_oneof![4 => steps_that_give_back(), 1 => failures(30)];
        assert!(explore(cases, setups_that_give_back(rooms, source), step).failed_calls > 0);
    }
}

#[test]
fn a_pool_that_suspends_resumes_and_spills_agrees_with_the_model() {
    for (cases, rooms) in [(60, &[16 * MIB, 64 * MIB]), (8, &[4 * GIB, 16 * GIB])] {
        let setup = (setups_that_give_back(rooms, Source::Pages), select(&[0, 16_384, 65_536]));
        let setup = setup.prop_map(|(setup, spill_parts)| Setup { spill_parts, ..setup });
        let coverage = explore(cases, setup, prop_oneof![12 => steps_that_suspend(), 1 => failures(60)]);
        let Coverage { suspended, zeroed, refused_resumes, spilled, failed_calls, .. } = coverage;
        assert!(![suspended, zeroed, refused_resumes, spilled, failed_calls].contains(&0), "{coverage:?}");
    }
}
