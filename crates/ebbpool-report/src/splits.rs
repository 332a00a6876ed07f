//! The small live blocks that kept free memory in pieces when a request failed.

use std::cmp::Reverse;

use crate::census::Live;
use crate::picture::{Picture, Stretch, Use, len};

const MOST: usize = 20;

/// Blocks count as small if the free memory beside them is this many times their size.
const FREE_FACTOR: u64 = 2;

/// Free memory matters if it is at least this part of the request.
const REQUEST_DIVISOR: u64 = 16;

#[derive(Debug, Clone, Copy)]
pub struct Split {
    pub address: u64,
    /// The largest, if several lie side by side.
    pub block: Live,
    /// The free memory on both sides.
    pub free_bytes: u64,
}

/// Those with the most free memory beside them first. Each has some on both sides, or is at the end of its segment.
pub fn find(picture: &Picture, request: u64) -> Vec<Split> {
    let (all, knows_held) = (&picture.stretches, !picture.units.is_empty());
    let starts_segment = |address: u64| {
        let unit = picture.units.binary_search_by_key(&address, |unit| unit.range.start);
        unit.is_ok_and(|index| picture.units[index].kind.page_bytes == 0)
    };
    // Where the input does not say what was held, every gap counts as free, if it is shorter than the request.
    let gap = |a: &Stretch, b: &Stretch| b.range.start - a.range.end;
    let touch = |a: &Stretch, b: &Stretch| gap(a, b) < 512 && !starts_segment(b.range.start);
    let free_between = |a: &Stretch, b: &Stretch, other: &Stretch| match knows_held {
        true => Some(if touch(a, b) && other.what == Use::Free { len(&other.range) } else { 0 }),
        false => Some(gap(a, b)).filter(|&gap| gap < request),
    };
    let (mut splits, mut next) = (Vec::new(), 0);
    for group in all.chunk_by(|a, b| !a.what.is_free() && !b.what.is_free() && touch(a, b)) {
        let (first, last) = (&group[0], &group[group.len() - 1]);
        let (before, after) = (all[..next].last(), all.get(next + group.len()));
        next += group.len();
        let sides =
            [before.and_then(|one| free_between(one, first, one)), after.and_then(|one| free_between(last, one, one))];
        let free_bytes = sides.into_iter().flatten().fold(0, u64::saturating_add);
        let blocks = group.iter().filter_map(|stretch| match stretch.what {
            Use::Live(block) => Some(Split { address: stretch.range.start, block, free_bytes }),
            _ => None,
        });
        if (knows_held || sides.iter().all(Option::is_some))
            && free_bytes / FREE_FACTOR >= last.range.end - first.range.start
            && free_bytes >= request / REQUEST_DIVISOR
        {
            splits.extend(blocks.min_by_key(|split| Reverse(split.block.size)));
        }
    }
    splits.sort_by_key(|split| (Reverse(split.free_bytes), split.block.size));
    splits.truncate(MOST);
    splits
}
