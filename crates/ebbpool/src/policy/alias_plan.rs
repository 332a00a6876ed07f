//! Chooses scattered free ranges that can be mapped side by side as one block. Integers only.
//!
//! Handles map only whole, so the pieces must meet at handle boundaries. The first piece may start, and the
//! last may end, in the middle of a handle that also holds live blocks: those just show in the alias too.

#[cfg(test)]
mod tests;

use crate::base::Range;

/// A free range with at least one handle boundary in it.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Run {
    range: Range,
    /// From its first boundary to its last. May be empty.
    whole: Range,
}

impl Run {
    /// `range`, whose ends are in the handles `first` and `last`, if it has a boundary.
    pub fn new(range: Range, first: Range, last: Range) -> Option<Self> {
        let at = if first.at == range.at { first.at } else { first.end };
        let end = if last.end == range.end { last.end } else { last.at };
        (at <= end).then_some(Self { range, whole: Range { at, end } })
    }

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

/// The shortest stretch of an alias that is at least `len` long and wholly free, as offsets into it.
/// `sources` are what the alias maps, in order, and `free` is sorted by address.
pub(crate) fn free_stretch<F: Copy + Into<Range>>(sources: &[Range], free: &[F], len: u64) -> Option<Range> {
    let (mut best, mut open, mut offset) = (None::<Range>, Range::new(0, 0), 0);
    let mut close = |stretch: Range| {
        if stretch.len() >= len && best.is_none_or(|best| stretch.len() < best.len()) {
            best = Some(stretch);
        }
    };
    for &source in sources {
        let from = free.partition_point(|&range| range.into().end <= source.at);
        for part in free[from..].iter().map_while(|&range| range.into().overlap(source)) {
            let part = Range::new(offset + (part.at - source.at), part.len());
            if part.at == open.end {
                open.end = part.end;
            } else {
                close(std::mem::replace(&mut open, part));
            }
        }
        offset += source.len();
    }
    close(open);
    best
}

/// The primary ranges under `offsets` of an alias.
pub(crate) fn pieces(sources: &[Range], offsets: Range) -> impl Iterator<Item = Range> {
    let mut end = 0;
    sources.iter().filter_map(move |source| {
        let shown = Range::new(end, source.len());
        end = shown.end;
        shown.overlap(offsets).map(|part| Range::new(source.at + (part.at - shown.at), part.len()))
    })
}
