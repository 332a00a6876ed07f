//! Chooses scattered free ranges that can be mapped side by side as one block. Integers only.
//!
//! Handles map only whole, so the pieces must meet at handle boundaries. The first piece may start, and the
//! last may end, in the middle of a handle that also holds live blocks: those just show in the view too.

use crate::range::Range;

/// A free range with at least one handle boundary in it.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Run {
    pub range: Range,
    /// From its first boundary to its last. May be empty.
    pub whole: Range,
}

impl Run {
    fn as_first(self) -> Range {
        Range { at: self.range.at, end: self.whole.end }
    }

    fn as_last(self) -> Range {
        Range { at: self.whole.at, end: self.range.end }
    }
}

/// Few pieces of `runs` that add up to `len`, in order, or else the bytes by which they fall short.
/// With `aligned`, the first piece starts at a boundary too.
pub(crate) fn plan(mut runs: Vec<Run>, len: u64, aligned: bool) -> Result<Vec<Range>, u64> {
    runs.sort_unstable_by_key(|run| (run.whole.len(), run.range));
    let longest_by = |key: fn(&Run) -> u64| (0..runs.len()).max_by_key(|&i| key(&runs[i])).filter(|_| !aligned);
    // The longest start needs the fewest pieces, and the longest partial handle wastes the least.
    // Either may use up the run that would have made the best end.
    let mut shortfall = len;
    for first in [longest_by(|run| run.as_first().len()), longest_by(|run| run.whole.at - run.range.at), None] {
        match gather(&runs, first, len) {
            Ok(pieces) => return Ok(pieces),
            Err(short) => shortfall = shortfall.min(short),
        }
    }
    Err(shortfall)
}

/// Starts with run `first`, goes on with whole handles, longest run first, and ends with the best fit.
fn gather(runs: &[Run], first: Option<usize>, len: u64) -> Result<Vec<Range>, u64> {
    let mut runs = runs.to_vec();
    let mut pieces = Vec::new();
    let mut wanted = len;
    let mut take = |piece: Range, wanted: &mut u64| {
        let piece = Range::new(piece.at, piece.len().min(*wanted));
        *wanted -= piece.len();
        pieces.extend((piece.len() > 0).then_some(piece));
    };
    if let Some(first) = first {
        take(runs.remove(first).as_first(), &mut wanted);
    }
    // The run with the longest partial handle at its end is kept for last.
    let last = (0..runs.len()).max_by_key(|&i| runs[i].range.end - runs[i].whole.end).map(|i| runs.remove(i));
    let longest_end = runs.iter().map(|run| run.range.end - run.whole.end).max().unwrap_or(0);
    while wanted > 0 {
        let may_fit = &runs[runs.partition_point(|run| run.whole.len() + longest_end < wanted)..];
        let ends = may_fit.iter().chain(&last).map(|run| run.as_last());
        if let Some(end) = ends.filter(|end| end.len() >= wanted).min_by_key(|end| end.len()) {
            take(end, &mut wanted);
        } else if let Some(run) = runs.pop() {
            take(run.whole, &mut wanted);
        } else {
            return Err(wanted - last.map_or(0, |run| run.as_last().len()));
        }
    }
    Ok(pieces)
}

/// The shortest stretch of a view that is at least `len` long and wholly free, as offsets into it.
/// `segments` are what the view maps, in order, and `free` is sorted by address.
pub(crate) fn window<F: Copy + Into<Range>>(segments: &[Range], free: &[F], len: u64) -> Option<Range> {
    let (mut best, mut open, mut offset) = (None::<Range>, Range::new(0, 0), 0);
    let mut close = |stretch: Range| {
        if stretch.len() >= len && best.is_none_or(|best| stretch.len() < best.len()) {
            best = Some(stretch);
        }
    };
    for &segment in segments {
        let from = free.partition_point(|&range| range.into().end <= segment.at);
        for part in free[from..].iter().map_while(|&range| range.into().overlap(segment)) {
            let part = Range::new(offset + (part.at - segment.at), part.len());
            if part.at == open.end {
                open.end = part.end;
            } else {
                close(std::mem::replace(&mut open, part));
            }
        }
        offset += segment.len();
    }
    close(open);
    best
}

/// The home ranges under `offsets` of a view.
pub(crate) fn pieces(segments: &[Range], offsets: Range) -> impl Iterator<Item = Range> {
    let mut end = 0;
    segments.iter().filter_map(move |segment| {
        let shown = Range::new(end, segment.len());
        end = shown.end;
        shown.overlap(offsets).map(|part| Range::new(segment.at + (part.at - shown.at), part.len()))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn range((at, end): (u64, u64)) -> Range {
        Range { at, end }
    }

    /// Runs over handles of 10 bytes.
    fn runs(ranges: &[(u64, u64)]) -> Vec<Run> {
        let run = |&(at, end): &(u64, u64)| Run {
            range: range((at, end)),
            whole: range((at.div_ceil(10) * 10, end / 10 * 10)),
        };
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
        let segments = [(100, 120), (0, 10), (50, 70)].map(range);
        let free = [(0, 15), (45, 55), (57, 70), (108, 130)].map(range);
        assert_eq!(window(&segments, &free, 14), Some(range((8, 35))));
        assert_eq!(window(&segments, &free, 13), Some(range((37, 50))));
        assert_eq!(window(&segments, &free, 28), None);
        assert!(pieces(&segments, range((8, 35))).eq([(108, 120), (0, 10), (50, 55)].map(range)));
    }
}
