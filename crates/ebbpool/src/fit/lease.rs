//! The fit's slower side: taking and giving up addresses, and choosing a range by address.

use std::iter::successors;

use super::{Fit, GAP, GRAIN, LIVE, NONE, Node, NodeId, bin_of};
use crate::range::{self, Range};

/// A free range as it was when it was listed.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct FreeRange {
    pub range: Range,
    id: NodeId,
}

impl From<FreeRange> for Range {
    fn from(free: FreeRange) -> Self {
        free.range
    }
}

impl Fit {
    /// Takes over `range`, which is free and merges with its free neighbours.
    pub fn insert(&mut self, range: Range) {
        let id = self.insert_live(range);
        self.free(id);
    }

    /// Takes over `range` as a live node.
    pub fn insert_live(&mut self, range: Range) -> NodeId {
        let (&gap_at, &gap) = self.gaps.range(..=range.at).next_back().expect("a gap starts at 0");
        debug_assert!(range.len() > 0 && range.end <= self.range(gap).end, "{range:x?} is owned already");
        let id = if gap_at < range.at {
            self.split(gap, range.at)
        } else {
            self.gaps.remove(&gap_at);
            gap
        };
        if range.end < self.range(id).end {
            let after = self.split(id, range.end);
            self.gaps.insert(range.end, after);
        }
        self.node_mut(id).prev = LIVE;
        id
    }

    /// Gives up the addresses of a live node.
    pub fn evict(&mut self, id: NodeId) -> Range {
        let range = self.range(id);
        let Node { left, right, .. } = *self.node(id);
        self.node_mut(id).prev = GAP;
        if self.node(right).prev == GAP {
            self.gaps.remove(&range.end);
            self.join(id, right);
        }
        if self.node(left).prev == GAP {
            self.join(left, id);
        } else {
            self.gaps.insert(range.at, id);
        }
        range
    }

    /// Gives up the free ranges in `listing`, which has seen no change.
    pub fn surrender(&mut self, listing: &[FreeRange], mut given: impl FnMut(Range)) {
        for free in listing {
            let (id, _) = self.take_front(free.id, free.range.len());
            given(self.evict(id));
        }
    }

    /// Gives up whatever is free of `ranges`, which are sorted, in the free ranges of at least `min` bytes.
    pub fn surrender_within(&mut self, ranges: &[Range], min: u64) -> Vec<Range> {
        let mut listing = Vec::new();
        self.survey(min, &mut listing);
        let parts = listing.iter().flat_map(|free| range::parts_in(free.range, ranges));
        let nodes: Vec<_> = parts.map(|part| self.claim(&listing, part)).collect();
        nodes.into_iter().map(|id| self.evict(id)).collect()
    }

    /// Whether freeing a live node would leave a free range that has `len` bytes, or that may go on outside this fit.
    pub fn would_open(&self, id: NodeId, len: u64) -> bool {
        let node = self.node(id);
        let [first, last] =
            [node.left, node.right].map(|id| Some(self.node(id)).filter(|n| n.is_free()).unwrap_or(node));
        last.at + last.len - first.at >= len || [first.left, last.right].iter().any(|&id| self.node(id).prev == GAP)
    }

    /// Makes the free range that ends at `frontier`, now or later, the one to use last.
    pub fn set_frontier(&mut self, frontier: u64) {
        self.frontier = frontier;
        let before = self.gaps.get(&frontier).map_or(NONE, |&gap| self.node(gap).left);
        for id in [self.top, before] {
            let node = *self.node(id);
            if id != NONE && node.is_free() {
                self.unlist(&node);
                self.list(id, node);
            }
        }
    }

    /// The free range at the frontier.
    pub fn top(&self) -> Option<Range> {
        (self.top != NONE).then(|| self.range(self.top))
    }

    /// The free ranges of at least `min` bytes, in no particular order.
    pub fn free_ranges(&self, min: u64) -> impl Iterator<Item = FreeRange> {
        let some = |id: NodeId| (id != NONE).then_some(id);
        successors(Some(bin_of(min)), |&bin| self.occupied.above(bin))
            .flat_map(move |bin| successors(some(self.heads[bin]), move |&id| some(self.node(id).next)))
            .chain(some(self.top))
            .map(|id| FreeRange { range: self.range(id), id })
            .filter(move |free| free.range.len() >= min)
    }

    /// The live nodes, by address.
    pub fn live_nodes(&self) -> impl Iterator<Item = NodeId> {
        let all = successors(Some(self.gaps[&0]), |&id| Some(self.node(id).right).filter(|&id| id != NONE));
        all.filter(|&id| self.node(id).prev == LIVE)
    }

    /// Fills `listing` with the free ranges of at least `min` bytes, by address.
    pub fn survey(&self, min: u64, listing: &mut Vec<FreeRange>) {
        listing.clear();
        listing.extend(self.free_ranges(min));
        listing.sort_unstable();
    }

    /// Makes `range` live. It must lie in one range of `listing`, a survey that has since seen no change
    /// but claims at lower addresses.
    pub fn claim(&mut self, listing: &[FreeRange], range: Range) -> NodeId {
        let within = listing[listing.partition_point(|free| free.range.end <= range.at)].id;
        let free = self.range(within);
        assert!(self.node(within).is_free() && free.overlap(range) == Some(range), "{range:x?} is not free");
        let (id, _) = self.take_front(within, range.end - free.at);
        self.free_below(id, range.at)
    }

    /// As `take`, at a multiple of `align`. The padding stays free.
    pub fn take_aligned(&mut self, len: u64, align: u64) -> Option<(NodeId, u64)> {
        let (id, padded_at) = self.take(len + align - GRAIN)?;
        let block = Range::new(padded_at.next_multiple_of(align), len);
        let id = self.free_below(id, block.at);
        if block.end < self.range(id).end {
            let after = self.split(id, block.end);
            self.free(after);
        }
        Some((id, block.at))
    }

    /// Frees the part of a live node below `at`, and returns the rest.
    fn free_below(&mut self, id: NodeId, at: u64) -> NodeId {
        if self.node(id).at == at {
            return id;
        }
        let rest = self.split(id, at);
        self.free(id);
        rest
    }

    pub fn range(&self, id: NodeId) -> Range {
        Range::new(self.node(id).at, self.node(id).len)
    }

    /// Cuts a live node or a gap in two, and returns the part from `at` on.
    fn split(&mut self, id: NodeId, at: u64) -> NodeId {
        let node = *self.node(id);
        let rest = self.add(Node { at, len: node.len - (at - node.at), left: id, ..node });
        self.node_mut(node.right).left = rest;
        *self.node_mut(id) = Node { len: at - node.at, right: rest, ..node };
        rest
    }

    fn join(&mut self, id: NodeId, right: NodeId) {
        let gone = *self.node(right);
        self.node_mut(id).len += gone.len;
        self.node_mut(id).right = gone.right;
        self.node_mut(gone.right).left = id;
        self.recycle(right);
    }

    /// Checks the invariant, and returns the live ranges by address.
    pub fn check(&self) -> Vec<Range> {
        let (mut live, mut free, mut gaps) = (Vec::new(), Vec::new(), Vec::new());
        let (mut id, mut before) = (self.gaps[&0], NONE);
        while id != NONE {
            let (node, range) = (self.node(id), self.range(id));
            assert!(node.left == before && node.len > 0 && range.at == self.range(before).end);
            if before != NONE && node.prev != LIVE {
                let left = self.node(before);
                assert!(left.prev == LIVE || left.is_free() != node.is_free(), "{range:x?} did not merge");
            }
            match node.prev {
                LIVE => live.push(range),
                GAP => gaps.push((range.at, id)),
                _ => free.push(FreeRange { range, id }),
            }
            (before, id) = (id, node.right);
        }
        assert_eq!(self.range(before).end, u64::MAX);
        assert!(gaps.into_iter().eq(self.gaps.iter().map(|(&at, &id)| (at, id))));
        let mut listed = Vec::new();
        self.survey(0, &mut listed);
        assert_eq!(listed, free, "the bins do not hold exactly the free nodes");
        for (bin, &head) in self.heads.iter().enumerate() {
            assert!(head == NONE || bin_of(self.node(head).len) == bin);
        }
        live
    }
}
