use super::*;

fn range((at, end): (u64, u64)) -> Range {
    Range { at, end }
}

/// Runs over handles of 10 bytes.
fn runs(ranges: &[(u64, u64)]) -> Vec<Run> {
    let run =
        |&(at, end): &(u64, u64)| Run { range: range((at, end)), whole: range((at.div_ceil(10) * 10, end / 10 * 10)) };
    ranges.iter().map(run).collect()
}

#[test]
fn a_plan_uses_the_partial_handles_at_both_ends() {
    let free = runs(&[(3, 30), (45, 61), (78, 89)]);
    assert_eq!(plan(free.clone(), 46, false), Ok([(3, 30), (50, 60), (80, 89)].map(range).to_vec()));
    assert_eq!(plan(free.clone(), 50, false), Err(4));
    assert_eq!(plan(free, 46, true), Err(7));
}

#[test]
fn a_plan_ends_with_the_best_fit() {
    let free = runs(&[(0, 50), (100, 140), (200, 220), (300, 310)]);
    assert_eq!(plan(free, 65, false), Ok([(0, 50), (200, 215)].map(range).to_vec()));
}

#[test]
fn a_window_crosses_segments_but_no_live_byte() {
    let sources = [(100, 120), (0, 10), (50, 70)].map(range);
    let free = [(0, 15), (45, 55), (57, 70), (108, 130)].map(range);
    assert_eq!(free_stretch(&sources, &free, 14), Some(range((8, 35))));
    assert_eq!(free_stretch(&sources, &free, 13), Some(range((37, 50))));
    assert_eq!(free_stretch(&sources, &free, 28), None);
    assert!(pieces(&sources, range((8, 35))).eq([(108, 120), (0, 10), (50, 55)].map(range)));
}

#[test]
fn a_plan_does_not_depend_on_the_order_of_its_runs() {
    let mut free = runs(&[(0, 50), (100, 110), (200, 240), (300, 320)]);
    for _ in 0..free.len() {
        free.rotate_left(1);
        assert_eq!(plan(free.clone(), 100, false), Ok([(0, 50), (300, 320), (200, 230)].map(range).to_vec()));
    }
}

#[test]
fn a_plan_that_needs_every_byte_puts_the_longest_partial_handles_outermost() {
    let free = runs(&[(0, 50), (61, 80), (100, 110)]);
    assert_eq!(plan(free, 79, false), Ok([(61, 80), (100, 110), (0, 50)].map(range).to_vec()));
    let free = runs(&[(0, 50), (60, 79), (100, 110)]);
    assert_eq!(plan(free, 79, false), Ok([(0, 50), (100, 110), (60, 79)].map(range).to_vec()));
}

#[test]
fn the_best_end_may_fit_only_by_its_partial_handle() {
    let free = runs(&[(0, 50), (100, 115), (200, 229)]);
    assert_eq!(plan(free, 65, false), Ok([(0, 50), (100, 115)].map(range).to_vec()));
}

#[test]
fn a_plan_has_no_empty_piece() {
    assert_eq!(plan(runs(&[(10, 13), (20, 27)]), 3, false), Ok(vec![range((10, 13))]));
}
