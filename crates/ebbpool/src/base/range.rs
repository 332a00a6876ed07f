//! Ranges of addresses, and sets of them. Integers only.

use std::collections::{BTreeMap, BTreeSet};

/// The addresses from `at` up to, but not including, `end`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct Range {
    pub at: u64,
    pub end: u64,
}

impl Range {
    pub const ALL: Self = Self { at: 0, end: u64::MAX };

    pub fn new(at: u64, len: u64) -> Self {
        Self { at, end: at + len }
    }

    pub fn len(self) -> u64 {
        self.end - self.at
    }

    /// The addresses in both, if there are any.
    pub fn overlap(self, other: Self) -> Option<Self> {
        let both = Self { at: self.at.max(other.at), end: self.end.min(other.end) };
        (both.at < both.end).then_some(both)
    }

    /// The lowest `len` bytes in this range that start at a multiple of `align`.
    pub fn place(self, len: u64, align: u64) -> Option<Self> {
        Some(Self::new(self.at.next_multiple_of(align), len)).filter(|placed| placed.end <= self.end)
    }
}

/// `ranges`, sorted, and joined where they touch. Any that overlap stay apart.
pub(crate) fn merged(ranges: impl IntoIterator<Item = Range>) -> Vec<Range> {
    let mut ranges = Vec::from_iter(ranges);
    ranges.sort_unstable();
    ranges.dedup_by(|next, run| {
        let touches = run.end == next.at;
        if touches {
            run.end = next.end;
        }
        touches
    });
    ranges
}

/// The addresses in any of `ranges`, which may overlap: sorted, and joined where they touch.
pub(crate) fn union(ranges: impl IntoIterator<Item = Range>) -> Vec<Range> {
    let mut ranges = merged(ranges);
    ranges.dedup_by(|next, run| (next.at <= run.end).then(|| run.end = run.end.max(next.end)).is_some());
    ranges
}

/// The parts of `range` that are in `sorted`, whose ranges are disjoint.
pub(crate) fn parts_in(range: Range, sorted: &[Range]) -> impl Iterator<Item = Range> {
    sorted[sorted.partition_point(|other| other.end <= range.at)..].iter().map_while(move |other| other.overlap(range))
}

/// The parts of `range` that are not in `sorted`, whose ranges are disjoint.
pub(crate) fn parts_outside(range: Range, sorted: &[Range]) -> impl Iterator<Item = Range> {
    let mut at = range.at;
    let cuts = parts_in(range, sorted).chain([Range::new(range.end, 0)]);
    cuts.map(move |cut| Range { at: std::mem::replace(&mut at, cut.end), end: cut.at }).filter(|part| part.len() > 0)
}

pub(crate) fn total(ranges: &[Range]) -> u64 {
    ranges.iter().map(|range| range.len()).sum()
}

/// Disjoint ranges, found by address or by length. No two of them touch.
#[derive(Debug, Default)]
pub(crate) struct RangeSet {
    ends: BTreeMap<u64, u64>,
    by_len: BTreeSet<(u64, u64)>,
}

impl RangeSet {
    pub fn count(&self) -> usize {
        self.ends.len()
    }

    /// Adds `range`, none of which may be in the set.
    pub fn insert(&mut self, mut range: Range) {
        debug_assert!(self.last_overlap(range).is_none(), "{range:x?} is in the set already");
        if let Some((&at, &end)) = self.ends.range(..range.at).next_back()
            && end == range.at
        {
            self.unlist(Range { at, end });
            range.at = at;
        }
        if let Some(after) = self.starting_at(range.end) {
            self.unlist(after);
            range.end = after.end;
        }
        self.list(range);
    }

    /// Removes whatever part of `range` is in the set, passing each piece to `taken`.
    pub fn remove(&mut self, range: Range, mut taken: impl FnMut(Range)) {
        while let Some((member, piece)) = self.last_overlap(range) {
            self.unlist(member);
            self.list(Range { at: member.at, end: piece.at });
            self.list(Range { at: piece.end, end: member.end });
            taken(piece);
        }
    }

    pub fn overlaps(&self, range: Range) -> bool {
        self.last_overlap(range).is_some()
    }

    /// How many bytes of `range` are in the set.
    pub fn bytes_in(&self, range: Range) -> u64 {
        let members = self.ends.range(..range.end).rev();
        members.map_while(|(&at, &end)| range.overlap(Range { at, end })).map(Range::len).sum()
    }

    pub fn starting_at(&self, at: u64) -> Option<Range> {
        self.ends.get(&at).map(|&end| Range { at, end })
    }

    /// The ranges of at least `len` bytes, shortest first.
    pub fn at_least(&self, len: u64) -> impl DoubleEndedIterator<Item = Range> {
        self.by_len.range((len, 0)..).map(|&(len, at)| Range::new(at, len))
    }

    /// Moves all of `other` into this set.
    pub fn absorb(&mut self, mut other: Self) {
        if other.count() > self.count() {
            std::mem::swap(self, &mut other);
        }
        other.at_least(0).for_each(|range| self.insert(range));
    }

    /// The highest member that overlaps `range`, and the overlap.
    fn last_overlap(&self, range: Range) -> Option<(Range, Range)> {
        let member = self.ends.range(..range.end).next_back().map(|(&at, &end)| Range { at, end })?;
        Some((member, member.overlap(range)?))
    }

    fn list(&mut self, range: Range) {
        if range.len() > 0 {
            self.ends.insert(range.at, range.end);
            self.by_len.insert((range.len(), range.at));
        }
    }

    fn unlist(&mut self, range: Range) {
        self.ends.remove(&range.at);
        self.by_len.remove(&(range.len(), range.at));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn members(set: &RangeSet) -> Vec<(u64, u64)> {
        set.at_least(0).map(|range| (range.at, range.end)).collect()
    }

    #[test]
    fn ranges_that_touch_become_one() {
        let mut set = RangeSet::default();
        for at in [10, 30, 20, 50] {
            set.insert(Range::new(at, 10));
        }
        assert_eq!(members(&set), [(50, 60), (10, 40)]);
    }

    #[test]
    fn a_removal_takes_only_the_overlap() {
        let mut set = RangeSet::default();
        set.insert(Range::new(10, 30));
        set.insert(Range::new(50, 10));
        let mut taken = Vec::new();
        set.remove(Range { at: 35, end: 52 }, |piece| taken.push((piece.at, piece.end)));
        assert_eq!(taken, [(50, 52), (35, 40)]);
        assert_eq!(members(&set), [(52, 60), (10, 35)]);
    }

    #[test]
    fn a_range_divides_into_parts_inside_and_outside_a_list() {
        let range = |(at, end)| Range { at, end };
        let list = [(0, 12), (20, 25), (25, 30), (50, 60)].map(range);
        assert!(parts_in(range((10, 40)), &list).eq([(10, 12), (20, 25), (25, 30)].map(range)));
        assert!(parts_outside(range((10, 40)), &list).eq([(12, 20), (30, 40)].map(range)));
    }

    #[test]
    fn placing_respects_alignment_and_the_end() {
        let range = Range { at: 10, end: 40 };
        assert_eq!(range.place(24, 16), Some(Range { at: 16, end: 40 }));
        assert_eq!(range.place(25, 16), None);
    }
}
