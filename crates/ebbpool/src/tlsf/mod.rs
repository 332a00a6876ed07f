//! A two-level segregated fit: finds, splits and merges ranges in constant time. Integers only.
//!
//! The nodes tile the whole address space, in a list ordered by address. Each is live, free, or a gap:
//! addresses that this TLSF does not own. No two free nodes are neighbours, nor two gaps. A free node is
//! in the bin of its length, except the *top*, which ends at the frontier and is used last. The top is
//! what growth extends, so a block lands in the same place whether or not the pool had to grow for it.

mod bins;
mod fast_bins;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::iter::successors;

pub(crate) use bins::MIN_ALIGN;
use bins::{Occupied, bin_of};
pub(crate) use fast_bins::FastBins;

use crate::base::{Range, range};

/// Names a live range. It is below 2^29.
pub(crate) type NodeId = u32;

/// A dummy node of length 0. Links to nothing point here, so that writing through one needs no branch.
const NONE: NodeId = 0;

// What `Node::prev` holds when it is not a node.
const FIRST_IN_BIN: u32 = 1 << 31;
const TOP: u32 = u32::MAX - 2;
const GAP: u32 = u32::MAX - 1;
const LIVE: u32 = u32::MAX;

#[derive(Clone, Copy)]
#[repr(align(32))]
struct Node {
    at: u64,
    len: u64,
    left: NodeId,
    right: NodeId,
    /// The node before this in its bin, or `FIRST_IN_BIN` plus the bin, or `TOP`, `GAP` or `LIVE`.
    prev: u32,
    /// The node after this in its bin, in its fast bin, or in the list of spare nodes.
    next: NodeId,
}

impl Node {
    #[inline(always)]
    fn is_free(&self) -> bool {
        self.prev < GAP
    }
}

pub(crate) struct Tlsf {
    nodes: Vec<Node>,
    spare: NodeId,
    top: NodeId,
    frontier: u64,
    occupied: Occupied<{ bins::WORDS }>,
    heads: [NodeId; bins::COUNT],
    /// The gaps by address. Only taking and giving up addresses looks here.
    gaps: BTreeMap<u64, NodeId>,
}

impl Tlsf {
    /// One that owns no addresses.
    pub fn new() -> Self {
        let none = Node { at: 0, len: 0, left: NONE, right: NONE, prev: GAP, next: NONE };
        Self {
            nodes: vec![none, Node { len: u64::MAX, ..none }],
            spare: NONE,
            top: NONE,
            frontier: 0,
            occupied: Occupied::new(),
            heads: [NONE; bins::COUNT],
            gaps: BTreeMap::from([(0, 1)]),
        }
    }

    /// Makes `len` bytes live, and returns their node and address.
    #[inline(always)]
    pub fn take(&mut self, len: u64) -> Option<(NodeId, u64)> {
        self.take_if(len, |_| true)
    }

    /// As `take`, but from the top only if `allows_top` accepts its address.
    ///
    /// The head of the request's own bin goes first, as it is the closest fit if it fits at all.
    #[inline(always)]
    pub fn take_if(&mut self, len: u64, allows_top: impl FnOnce(u64) -> bool) -> Option<(NodeId, u64)> {
        let bin = bin_of(len);
        let mut id = self.heads[bin];
        if self.node(id).len < len {
            id = match self.occupied.above(bin) {
                Some(bin) => self.heads[bin],
                None if self.node(self.top).len >= len && allows_top(self.node(self.top).at) => self.top,
                None => return None,
            };
        }
        Some(self.take_front(id, len))
    }

    /// Frees a live node, and merges it with its free neighbours.
    ///
    /// A free neighbour is the node that survives, as the node beyond it then needs no write.
    #[inline(always)]
    pub fn free(&mut self, mut id: NodeId) {
        let mut node = *self.node(id);
        debug_assert_eq!(node.prev, LIVE);
        let (left_id, right_id) = (node.left, node.right);
        let left = *self.node(left_id);
        if left.is_free() {
            self.unlist(&left);
            self.recycle(std::mem::replace(&mut id, left_id));
            (node.at, node.len, node.left) = (left.at, left.len + node.len, left.left);
            self.node_mut(right_id).left = id;
        }
        let right = *self.node(right_id);
        if right.is_free() {
            self.unlist(&right);
            self.recycle(std::mem::replace(&mut id, right_id));
            (node.len, node.right) = (node.len + right.len, right.right);
            self.node_mut(node.left).right = id;
        }
        self.list(id, node);
    }

    /// The host memory that this TLSF uses.
    pub fn bookkeeping_bytes(&self) -> usize {
        self.nodes.capacity() * size_of::<Node>() + self.gaps.len() * 2 * size_of::<(u64, NodeId)>()
    }

    /// Makes the first `len` bytes of a free node live. What is left of it keeps its id.
    #[inline(always)]
    fn take_front(&mut self, id: NodeId, len: u64) -> (NodeId, u64) {
        let node = *self.node(id);
        self.unlist(&node);
        if node.len == len {
            self.node_mut(id).prev = LIVE;
            return (id, node.at);
        }
        let front = self.add(Node { len, right: id, prev: LIVE, ..node });
        self.node_mut(node.left).right = front;
        self.list(id, Node { at: node.at + len, len: node.len - len, left: front, ..node });
        (front, node.at)
    }

    /// Stores `node` as free, at the head of its bin or as the top.
    #[inline(always)]
    fn list(&mut self, id: NodeId, mut node: Node) {
        if node.at + node.len == self.frontier {
            self.top = id;
            node.prev = TOP;
        } else {
            let bin = bin_of(node.len);
            node.prev = FIRST_IN_BIN + bin as u32;
            node.next = std::mem::replace(&mut self.heads[bin], id);
            self.node_mut(node.next).prev = id;
            self.occupied.set(bin);
        }
        *self.node_mut(id) = node;
    }

    #[inline(always)]
    fn unlist(&mut self, node: &Node) {
        if node.prev == TOP {
            self.top = NONE;
            return;
        }
        self.node_mut(node.next).prev = node.prev;
        if node.prev >= FIRST_IN_BIN {
            let bin = (node.prev - FIRST_IN_BIN) as usize;
            self.heads[bin] = node.next;
            self.occupied.clear_if(bin, node.next == NONE);
        } else {
            self.node_mut(node.prev).next = node.next;
        }
    }

    #[inline(always)]
    fn add(&mut self, node: Node) -> NodeId {
        if self.spare == NONE {
            self.make_spares();
        }
        let id = self.spare;
        self.spare = std::mem::replace(self.node_mut(id), node).next;
        id
    }

    #[inline(always)]
    fn recycle(&mut self, id: NodeId) {
        self.node_mut(id).next = std::mem::replace(&mut self.spare, id);
    }

    /// Grows by an eighth, not by doubling, to keep the bookkeeping for each block small.
    #[cold]
    #[inline(never)]
    fn make_spares(&mut self) {
        let (old, more) = (self.nodes.len(), self.nodes.len() / 8 + 32);
        assert!(old + more < 1 << 28, "a stream holds more than 2^28 ranges");
        self.nodes.reserve_exact(more);
        self.nodes.resize(old + more, self.nodes[NONE as usize]);
        (old..old + more).rev().for_each(|id| self.recycle(id as NodeId));
    }

    #[inline(always)]
    fn node(&self, id: NodeId) -> &Node {
        &self.nodes[id as usize]
    }

    #[inline(always)]
    fn node_mut(&mut self, id: NodeId) -> &mut Node {
        &mut self.nodes[id as usize]
    }
}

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

/// The slower side: taking and giving up addresses, and choosing a range by address.
impl Tlsf {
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
    pub fn remove_live(&mut self, id: NodeId) -> Range {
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
    pub fn remove_free(&mut self, listing: &[FreeRange], mut given: impl FnMut(Range)) {
        for free in listing {
            let (id, _) = self.take_front(free.id, free.range.len());
            given(self.remove_live(id));
        }
    }

    /// Gives up whatever is free of `ranges`, which are sorted, in the free ranges of at least `min` bytes.
    pub fn remove_free_within(&mut self, ranges: &[Range], min: u64) -> Vec<Range> {
        let mut listing = Vec::new();
        self.list_free(min, &mut listing);
        let parts = listing.iter().flat_map(|free| range::parts_in(free.range, ranges));
        let nodes: Vec<_> = parts.map(|part| self.claim(&listing, part)).collect();
        nodes.into_iter().map(|id| self.remove_live(id)).collect()
    }

    /// Whether freeing a live node would leave a free range that has `len` bytes, or that may go on outside this TLSF.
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
    pub fn list_free(&self, min: u64, listing: &mut Vec<FreeRange>) {
        listing.clear();
        listing.extend(self.free_ranges(min));
        listing.sort_unstable();
    }

    /// Makes `range` live. It must lie in one range of `listing`, a list that has since seen no change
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
        let (id, padded_at) = self.take(len + align - MIN_ALIGN)?;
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
        self.list_free(0, &mut listed);
        assert_eq!(listed, free, "the bins do not hold exactly the free nodes");
        for (bin, &head) in self.heads.iter().enumerate() {
            assert!(head == NONE || bin_of(self.node(head).len) == bin);
        }
        live
    }
}
