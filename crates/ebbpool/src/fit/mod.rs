//! A two-level segregated fit: finds, splits and merges ranges in constant time. Integers only.
//!
//! The nodes tile the whole address space, in a list ordered by address. Each is live, free, or a gap:
//! addresses that this fit does not own. No two free nodes are neighbours, nor two gaps. A free node is
//! in the bin of its length, except the *top*, which ends at the frontier and is used last. The top is
//! what growth extends, so a block lands in the same place whether or not the pool had to grow for it.

mod bins;
mod lease;
mod shelves;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;

use bins::{Occupied, bin_of};
pub(crate) use lease::FreeRange;
pub(crate) use shelves::{LONGEST_SHELVED, Shelves};

/// Every address and length is a multiple of this.
pub(crate) const GRAIN: u64 = 256;

/// Names a live range. It is below 2^31.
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
    /// The node after this in its bin, on its shelf, or in the list of spare nodes.
    next: NodeId,
}

impl Node {
    #[inline(always)]
    fn is_free(&self) -> bool {
        self.prev < GAP
    }
}

pub(crate) struct Fit {
    nodes: Vec<Node>,
    spare: NodeId,
    top: NodeId,
    frontier: u64,
    occupied: Occupied<{ bins::WORDS }>,
    heads: [NodeId; bins::COUNT],
    /// The gaps by address. Only taking and giving up addresses looks here.
    gaps: BTreeMap<u64, NodeId>,
}

impl Fit {
    /// A fit that owns no addresses.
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

    /// The host memory that this fit uses.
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
        assert!(old + more < FIRST_IN_BIN as usize, "a stream holds more than 2^31 ranges");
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
