//! Layouts in granules, on segments of 100.

use super::*;

fn granules((at, end): (u64, u64)) -> Range {
    Range { at: at * MIN_ALIGN, end: end * MIN_ALIGN }
}

fn planned(segments: u64, movable: &[(u64, u64)], fixed: &[(u64, u64)], budget: u64, room: u64) -> Plan {
    let live = range::merged(movable.iter().chain(fixed).copied().map(granules));
    let layout = Layout {
        segments: (0..segments).map(|i| granules((100 * i, 100 * i + 100))).collect(),
        free: range::parts_outside(granules((0, 100 * segments)), &live).collect(),
        stays: vec![false; segments as usize],
    };
    let items: Vec<_> = movable.iter().map(|&range| Item { ranges: vec![granules(range)], align: MIN_ALIGN }).collect();
    plan(&layout, &items, budget * MIN_ALIGN, room * MIN_ALIGN, true)
}

#[test]
fn holes_beside_fixed_blocks_fill_first_and_the_rest_goes_to_fresh_memory() {
    let plan = planned(3, &[(100, 130), (200, 260), (0, 5)], &[(10, 60)], 1000, 1000);
    assert_eq!((plan.placed, plan.unplaced, plan.skipped), (vec![(0, granules((60, 90)))], vec![1], 0));
}

#[test]
fn the_budget_goes_to_the_sparsest() {
    let plan = planned(3, &[(0, 50), (100, 110), (200, 220)], &[], 35, 1000);
    assert_eq!((plan.unplaced, plan.skipped), (vec![1, 2], 50 * MIN_ALIGN));
}

#[test]
fn a_dense_run_is_not_copied_for_the_hole_at_its_end() {
    let movable: Vec<_> = (0..133).map(|i| (150 * i, 150 * i + 150)).chain([(19_950, 19_980)]).collect();
    let chained: Vec<_> = [(0, 1)].into_iter().chain(movable.iter().map(|&(at, end)| (at + 1, end + 1))).collect();
    let plan = planned(200, &chained, &[], 100_000, 100_000);
    assert_eq!((plan.placed.len(), plan.unplaced.len(), plan.skipped), (0, 0, 0));
}

#[test]
fn a_block_stays_if_moving_it_would_take_more_than_it_frees() {
    let plan = planned(2, &[(20, 190)], &[(0, 10)], 1000, 1000);
    assert_eq!((plan.placed.len(), plan.unplaced.len()), (0, 0));
}

#[test]
fn with_no_room_the_sparse_move_in_with_the_dense() {
    let plan = planned(3, &[(0, 10), (100, 160), (200, 220)], &[], 1000, 0);
    assert_eq!(plan.placed, [(0, granules((160, 170))), (2, granules((170, 190)))]);
    assert_eq!(plan.promoted, [granules((100, 200))]);
}
