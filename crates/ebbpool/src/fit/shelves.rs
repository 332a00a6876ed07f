//! Freed blocks that are kept unmerged, so that the next request of the same length takes one with no search.
//!
//! To its fit a shelved node is still live. A *sweep* frees them all, and must come before any look at what is free.

use super::bins::Occupied;
use super::{Fit, GRAIN, NONE, NodeId};

/// One for each length, so that no block is given more than it asked for.
const SHELVES: usize = 2048;

/// The longest block that has a shelf.
pub(crate) const LONGEST_SHELVED: u64 = SHELVES as u64 * GRAIN;

/// Keeps a sweep under a microsecond. More would serve hardly any more requests.
const MOST_SHELVED: u32 = 64;

pub(crate) struct Shelves {
    count: u32,
    /// The shelves that have had a node since the last sweep.
    used: Occupied<{ SHELVES / 64 }>,
    /// The last node put on each. The rest follow by `Node::next`.
    heads: [NodeId; SHELVES],
}

impl Shelves {
    pub fn new() -> Self {
        Self { count: 0, used: Occupied::new(), heads: [NONE; SHELVES] }
    }

    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.count == 0
    }

    /// The node and address of the last block of `size` bytes to be put here, rounded up to the grain.
    #[inline(always)]
    pub fn take(&mut self, fit: &Fit, size: u64) -> Option<(NodeId, u64)> {
        let head = &mut self.heads[shelf_of(size)];
        if *head == NONE {
            return None;
        }
        let node = fit.node(*head);
        self.count -= 1;
        Some((std::mem::replace(head, node.next), node.at))
    }

    /// Takes a live node, whose block has `size` bytes, or frees it if the shelves are full.
    #[inline(always)]
    pub fn put(&mut self, fit: &mut Fit, id: NodeId, size: u64) {
        debug_assert!(size <= LONGEST_SHELVED && fit.node(id).len == size.next_multiple_of(GRAIN));
        if self.count == MOST_SHELVED {
            return fit.free(id);
        }
        let shelf = shelf_of(size);
        fit.node_mut(id).next = std::mem::replace(&mut self.heads[shelf], id);
        self.used.set(shelf);
        self.count += 1;
    }

    /// Frees every shelved node in `fit`.
    #[cold]
    #[inline(never)]
    pub fn sweep(&mut self, fit: &mut Fit) {
        while let Some(shelf) = self.used.pop() {
            let mut id = std::mem::replace(&mut self.heads[shelf], NONE);
            while id != NONE {
                let next = fit.node(id).next;
                fit.free(std::mem::replace(&mut id, next));
            }
        }
        self.count = 0;
    }
}

#[inline(always)]
fn shelf_of(size: u64) -> usize {
    ((size - 1) / GRAIN) as usize % SHELVES
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::range::Range;

    const ALL: Range = Range { at: 1 << 30, end: 2 << 30 };

    fn empty() -> (Fit, Shelves) {
        let mut fit = Fit::new();
        fit.insert(ALL);
        (fit, Shelves::new())
    }

    #[test]
    fn a_shelf_gives_back_only_its_own_length_and_the_latest_first() {
        let (mut fit, mut shelves) = empty();
        let sizes = [1, GRAIN, GRAIN + 1, LONGEST_SHELVED];
        let placed = sizes.map(|size| fit.take(size.next_multiple_of(GRAIN)).unwrap());
        sizes.iter().zip(placed).for_each(|(&size, (id, _))| shelves.put(&mut fit, id, size));
        let taken = [7, 7, 7, 3 * GRAIN, 2 * GRAIN, LONGEST_SHELVED - 1].map(|size| shelves.take(&fit, size));
        assert_eq!(taken, [Some(placed[1]), Some(placed[0]), None, None, Some(placed[2]), Some(placed[3])]);
        assert_eq!(shelves.count, 0);
    }

    #[test]
    fn full_shelves_take_no_more_and_after_a_sweep_all_has_merged() {
        let (mut fit, mut shelves) = empty();
        for _ in 0..2 {
            let sizes = (0..100).map(|i| (1 + i * i % 97 * 21) * GRAIN);
            let blocks: Vec<_> = sizes.map(|size| (fit.take(size).unwrap().0, size)).collect();
            blocks.into_iter().for_each(|(id, size)| shelves.put(&mut fit, id, size));
            assert_eq!((fit.live_nodes().count(), shelves.is_empty()), (64, false));
            shelves.sweep(&mut fit);
            assert!(fit.free_ranges(0).map(Range::from).eq([ALL]) && fit.check().is_empty());
            assert_eq!((shelves.take(&fit, GRAIN), shelves.is_empty()), (None, true));
        }
    }
}
