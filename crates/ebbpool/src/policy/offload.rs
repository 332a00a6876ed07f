//! Which pages of a handle go where, when live memory leaves the device or comes back.

use crate::base::Range;
use crate::tuning::SINK_BYTES;

/// What is behind a handle's addresses. A page that blocks share gets the first that any of them wants.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Residence {
    Device,
    /// Host pages, as the device was full.
    Spilled,
    /// Host pages, until a resume.
    Suspended,
    /// A sink: host pages that all discarded memory shares, so that a stray access does not fault.
    Discarded,
}

/// The number of a tag's name.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Tag(pub usize);

/// A live range, and where it should be.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Piece {
    pub range: Range,
    pub tag: Option<Tag>,
    pub wanted: Residence,
}

/// A handle, and those that are to take its place at the same addresses. Its other pages are released.
#[derive(Debug, Clone)]
pub(crate) struct Replacement {
    pub old: Range,
    pub new: Vec<(Range, Residence)>,
}

/// The lengths of the handles that `replacements` put in `residence`.
pub(crate) fn lens_in(residence: Residence, replacements: &[Replacement]) -> impl Iterator<Item = u64> {
    replacements.iter().flat_map(|one| &one.new).filter(move |new| new.1 == residence).map(|new| new.0.len())
}

/// Those of `pieces`, which are sorted and disjoint, that overlap `range`.
pub(crate) fn pieces_over(range: Range, pieces: &[Piece]) -> &[Piece] {
    let from = &pieces[pieces.partition_point(|piece| piece.range.end <= range.at)..];
    &from[..from.partition_point(|piece| piece.range.at < range.end)]
}

/// One handle for each run of live pages that go to the same place. Off the device each tag has its own, so that it can
/// come back alone.
pub(crate) fn replacement(old: Range, page: u64, pieces: &[Piece]) -> Replacement {
    let mut runs: Vec<(Range, Residence, [Option<Tag>; 2])> = Vec::new();
    for range in (old.at..old.end).step_by(page as usize).map(|at| Range::new(at, page)) {
        let live = pieces_over(range, pieces);
        let Some(wanted) = live.iter().map(|piece| piece.wanted).min() else { continue };
        let other = live.iter().find(|piece| piece.tag != live[0].tag).unwrap_or(&live[0]);
        let tags = if wanted == Residence::Device { [None; 2] } else { [live[0].tag, other.tag] };
        match runs.last_mut() {
            Some(last) if (last.0.end, last.1, last.2) == (range.at, wanted, tags) => last.0.end = range.end,
            _ => runs.push((range, wanted, tags)),
        }
    }
    let mut new = Vec::new();
    for (mut run, residence, _) in runs {
        while run.len() > 0 {
            // A handle maps only whole, so each length needs a sink of its own. Powers of two keep them few.
            let for_sink = page << (run.len().min(SINK_BYTES) / page).max(1).ilog2();
            let len = if residence == Residence::Discarded { for_sink } else { run.len() };
            new.push((Range::new(run.at, len), residence));
            run.at += len;
        }
    }
    Replacement { old, new }
}

#[cfg(test)]
mod tests {
    use super::Residence::{Device, Discarded, Suspended};
    use super::*;

    fn plan(pieces: &[(u64, u64, usize, Residence)]) -> Vec<(u64, u64, Residence)> {
        let piece = |&(at, end, tag, wanted)| Piece { range: Range { at, end }, tag: Some(Tag(tag)), wanted };
        let new = replacement(Range::new(0, 160), 10, &pieces.iter().map(piece).collect::<Vec<_>>()).new;
        new.into_iter().map(|(range, residence)| (range.at, range.end, residence)).collect()
    }

    #[test]
    fn a_shared_page_goes_to_the_safest_place_and_a_free_one_to_none() {
        let pieces = [(0, 15, 0, Device), (15, 35, 1, Suspended), (35, 70, 2, Discarded), (155, 200, 0, Device)];
        let expected = [(0, 20, Device), (20, 30, Suspended), (30, 40, Suspended), (40, 60, Discarded)];
        assert_eq!(plan(&pieces), [&expected[..], &[(60, 70, Discarded), (150, 160, Device)]].concat());
    }

    #[test]
    fn tags_part_only_off_the_device() {
        assert_eq!(plan(&[(0, 80, 0, Device), (80, 160, 1, Device)]), [(0, 160, Device)]);
        assert_eq!(plan(&[(0, 80, 0, Suspended), (80, 160, 1, Suspended)]), [(0, 80, Suspended), (80, 160, Suspended)]);
    }
}
