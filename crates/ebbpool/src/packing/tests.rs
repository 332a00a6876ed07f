//! Layouts in grains, on units of 100.

use super::*;

fn grains((at, end): (u64, u64)) -> Range {
    Range { at: at * GRAIN, end: end * GRAIN }
}

fn planned(units: u64, movable: &[(u64, u64)], fixed: &[(u64, u64)], budget: u64, room: u64) -> Plan {
    let mut live = movable.iter().chain(fixed).copied().map(grains).collect();
    range::merge(&mut live);
    let layout = Layout {
        units: (0..units).map(|i| grains((100 * i, 100 * i + 100))).collect(),
        free: range::parts_outside(grains((0, 100 * units)), &live).collect(),
        stays: vec![false; units as usize],
    };
    let items: Vec<_> = movable.iter().map(|&home| Item { homes: vec![grains(home)], align: GRAIN }).collect();
    plan(&layout, &items, budget * GRAIN, room * GRAIN, true)
}

#[test]
fn holes_beside_fixed_blocks_fill_first_and_the_rest_spills() {
    let plan = planned(3, &[(100, 130), (200, 260), (0, 5)], &[(10, 60)], 1000, 1000);
    assert_eq!((plan.placed, plan.spilled, plan.skipped), (vec![(0, grains((60, 90)))], vec![1], 0));
}

#[test]
fn the_budget_goes_to_the_sparsest() {
    let plan = planned(3, &[(0, 50), (100, 110), (200, 220)], &[], 35, 1000);
    assert_eq!((plan.spilled, plan.skipped), (vec![1, 2], 50 * GRAIN));
}

#[test]
fn a_dense_run_is_not_copied_for_the_hole_at_its_end() {
    let movable: Vec<_> = (0..133).map(|i| (150 * i, 150 * i + 150)).chain([(19_950, 19_980)]).collect();
    let chained: Vec<_> = [(0, 1)].into_iter().chain(movable.iter().map(|&(at, end)| (at + 1, end + 1))).collect();
    let plan = planned(200, &chained, &[], 100_000, 100_000);
    assert_eq!((plan.placed.len(), plan.spilled.len(), plan.skipped), (0, 0, 0));
}

#[test]
fn a_block_stays_if_moving_it_would_take_more_than_it_frees() {
    let plan = planned(2, &[(20, 190)], &[(0, 10)], 1000, 1000);
    assert_eq!((plan.placed.len(), plan.spilled.len()), (0, 0));
}

#[test]
fn with_no_room_the_sparse_move_in_with_the_dense() {
    let plan = planned(3, &[(0, 10), (100, 160), (200, 220)], &[], 1000, 0);
    assert_eq!(plan.placed, [(0, grains((160, 170))), (2, grains((170, 190)))]);
    assert_eq!(plan.promoted, [grains((100, 200))]);
}
