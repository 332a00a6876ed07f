//! Plans a relocation: which blocks move, and where to. Integers only.
//!
//! A segment is *anchored* if it has live bytes that cannot move. The others, joined by the blocks that span them, form
//! *clusters*, and a cluster is worth emptying if it is longer than its blocks. The sparsest go first. Their blocks fill
//! the holes in anchored segments, and the rest go to fresh memory, side by side.

mod history;
#[cfg(test)]
mod tests;

pub(crate) use history::{History, Round};

use crate::base::{Range, RangeSet, range};
use crate::tlsf::MIN_ALIGN;
use crate::tuning::DEFRAG_DIVISOR;

/// A block that may move.
#[derive(Debug, Clone)]
pub(crate) struct Item {
    ranges: Vec<Range>,
    align: u64,
}

impl Item {
    pub fn new(ranges: Vec<Range>, align: u64) -> Self {
        Self { ranges, align }
    }

    pub fn len(&self) -> u64 {
        range::total(&self.ranges)
    }

    /// A length that holds it wherever it starts.
    pub fn padded(&self) -> u64 {
        self.len() + self.align - MIN_ALIGN
    }
}

/// The pool's memory. Both lists are sorted.
pub(crate) struct Layout {
    pub segments: Vec<Range>,
    pub free: Vec<Range>,
    /// For each segment, whether it must count as anchored, whatever is in it.
    pub stays: Vec<bool>,
}

/// Items are named by their index.
#[derive(Debug, Default)]
pub(crate) struct Plan {
    pub placed: Vec<(usize, Range)>,
    pub unplaced: Vec<usize>,
    /// The bytes that are worth moving, but past the budget or the room.
    pub skipped: u64,
    /// Segments that could have been emptied, but take in others' blocks as there is no room for fresh memory.
    pub promoted: Vec<Range>,
    /// What is left of the holes.
    pub holes: RangeSet,
}

#[derive(Default, Clone)]
struct Cluster {
    segments: Vec<Range>,
    items: Vec<usize>,
    /// The padded length of its items.
    cost: u64,
}

/// Plans to copy at most `budget` bytes, of which at most `room` go to fresh memory. With nowhere to go, it promotes the
/// densest clusters if it `may_promote`.
pub(crate) fn plan(layout: &Layout, items: &[Item], budget: u64, room: u64, may_promote: bool) -> Plan {
    let (anchored, mut sparse) = classify(layout, items);
    let (mut promoted, mut count) = (Vec::new(), 1);
    loop {
        let mut plan = place(holes(layout, &[&anchored[..], &promoted].concat()), &sparse, items, budget, room);
        let stuck = plan.placed.is_empty() && plan.unplaced.is_empty();
        let affordable = |cluster: &Cluster| cluster.items.iter().any(|&item| items[item].len() <= budget);
        if !stuck || !may_promote || sparse.len() < 2 || !sparse.iter().any(affordable) {
            plan.promoted = promoted;
            return plan;
        }
        // Twice as many each time, so that a hopeless layout is not tried once for each cluster.
        let densest = sparse.split_off(sparse.len().saturating_sub(count).max(sparse.len() / 2));
        promoted.extend(densest.into_iter().flat_map(|cluster| cluster.segments));
        count *= 2;
    }
}

/// The anchored segments, and the clusters worth emptying, sparsest first.
fn classify(layout: &Layout, items: &[Item]) -> (Vec<Range>, Vec<Cluster>) {
    let segments = &layout.segments;
    let under = |item: &Item| -> Vec<usize> {
        let span = |range: &Range| {
            segments.partition_point(|u| u.end <= range.at)..segments.partition_point(|u| u.at < range.end)
        };
        item.ranges.iter().flat_map(span).collect()
    };
    let loose = range::merged(items.iter().flat_map(|item| &item.ranges).chain(&layout.free).copied());
    let is_anchored =
        |(&segment, &stays): (&Range, &bool)| stays || range::parts_outside(segment, &loose).next().is_some();
    let anchored: Vec<_> = segments.iter().zip(&layout.stays).map(is_anchored).collect();

    let mut parents: Vec<_> = (0..segments.len()).collect();
    let mut firsts = Vec::new();
    for (index, item) in items.iter().enumerate() {
        let mut spanned = under(item).into_iter().filter(|&segment| !anchored[segment]);
        let Some(first) = spanned.next() else { continue };
        for segment in spanned {
            let (a, b) = (root(&mut parents, segment), root(&mut parents, first));
            parents[a] = b;
        }
        firsts.push((item.ranges[0].at, index, first));
    }
    let mut clusters = vec![Cluster::default(); segments.len()];
    (0..segments.len()).for_each(|segment| clusters[root(&mut parents, segment)].segments.push(segments[segment]));
    firsts.sort_unstable();
    for (_, index, first) in firsts {
        let cluster = &mut clusters[root(&mut parents, first)];
        cluster.items.push(index);
        cluster.cost += items[index].padded();
    }
    clusters.retain(|cluster| {
        cluster.cost > 0 && range::total(&cluster.segments) > cluster.cost + cluster.cost / DEFRAG_DIVISOR
    });
    clusters
        .sort_by_cached_key(|cluster| (u128::from(cluster.cost) << 32) / u128::from(range::total(&cluster.segments)));
    (segments.iter().zip(anchored).filter_map(|(&segment, anchored)| anchored.then_some(segment)).collect(), clusters)
}

fn root(parents: &mut [usize], mut segment: usize) -> usize {
    while parents[segment] != segment {
        parents[segment] = parents[parents[segment]];
        segment = parents[segment];
    }
    segment
}

fn holes(layout: &Layout, segments: &[Range]) -> RangeSet {
    let mut holes = RangeSet::default();
    segments.iter().flat_map(|&segment| range::parts_in(segment, &layout.free)).for_each(|hole| holes.insert(hole));
    holes
}

fn place(holes: RangeSet, clusters: &[Cluster], items: &[Item], mut budget: u64, mut room: u64) -> Plan {
    let mut plan = Plan { holes, ..Plan::default() };
    for &index in clusters.iter().flat_map(|cluster| &cluster.items) {
        let (item, len) = (&items[index], items[index].len());
        let hole = plan.holes.at_least(item.padded()).next().and_then(|hole| hole.place(len, item.align));
        match hole {
            Some(target) if len <= budget => {
                plan.holes.remove(target, drop);
                plan.placed.push((index, target));
            }
            None if len <= budget && item.padded() <= room => {
                room -= item.padded();
                plan.unplaced.push(index);
            }
            _ => {
                plan.skipped += len;
                continue;
            }
        }
        budget -= len;
    }
    plan
}
