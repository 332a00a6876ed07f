//! Freed blocks that are kept unmerged, so that the next request of the same length takes one with no search.
//!
//! To its TLSF such a node is still live. `consolidate` frees them all, and must come before any look at what is free.

use super::bins::Occupied;
use super::{MIN_ALIGN, NONE, NodeId, Tlsf};
use crate::tuning::{FAST_BIN_BLOCKS, FAST_BIN_BYTES};

/// One for each length, so that no block is given more than it asked for.
const BINS: usize = (FAST_BIN_BYTES / MIN_ALIGN) as usize;

pub(crate) struct FastBins {
    count: u32,
    /// The bins that have had a node since they were consolidated.
    used: Occupied<{ BINS / 64 }>,
    /// The last node put in each. The rest follow by `Node::next`.
    heads: [NodeId; BINS],
}

impl FastBins {
    pub fn new() -> Self {
        Self { count: 0, used: Occupied::new(), heads: [NONE; BINS] }
    }

    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.count == 0
    }

    /// The node and address of the last block of `size` bytes to be put here, rounded up.
    #[inline(always)]
    pub fn take(&mut self, tlsf: &Tlsf, size: u64) -> Option<(NodeId, u64)> {
        let head = &mut self.heads[bin_of(size)];
        if *head == NONE {
            return None;
        }
        let node = tlsf.node(*head);
        self.count -= 1;
        Some((std::mem::replace(head, node.next), node.at))
    }

    /// Takes a live node, whose block has `size` bytes, or frees it if the bins are full.
    #[inline(always)]
    pub fn put(&mut self, tlsf: &mut Tlsf, id: NodeId, size: u64) {
        debug_assert!(size <= FAST_BIN_BYTES && tlsf.node(id).len == size.next_multiple_of(MIN_ALIGN));
        if self.count == FAST_BIN_BLOCKS {
            return tlsf.free(id);
        }
        let bin = bin_of(size);
        tlsf.node_mut(id).next = std::mem::replace(&mut self.heads[bin], id);
        self.used.set(bin);
        self.count += 1;
    }

    /// Frees all its nodes in `tlsf`.
    #[cold]
    #[inline(never)]
    pub fn consolidate(&mut self, tlsf: &mut Tlsf) {
        while let Some(bin) = self.used.pop() {
            let mut id = std::mem::replace(&mut self.heads[bin], NONE);
            while id != NONE {
                let next = tlsf.node(id).next;
                tlsf.free(std::mem::replace(&mut id, next));
            }
        }
        self.count = 0;
    }
}

#[inline(always)]
fn bin_of(size: u64) -> usize {
    ((size - 1) / MIN_ALIGN) as usize % BINS
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::base::Range;

    const ALL: Range = Range { at: 1 << 30, end: 2 << 30 };

    fn empty() -> (Tlsf, FastBins) {
        let mut tlsf = Tlsf::new();
        tlsf.insert(ALL);
        (tlsf, FastBins::new())
    }

    #[test]
    fn a_bin_gives_back_only_its_own_length_and_the_latest_first() {
        let (mut tlsf, mut bins) = empty();
        let sizes = [1, MIN_ALIGN, MIN_ALIGN + 1, FAST_BIN_BYTES];
        let placed = sizes.map(|size| tlsf.take(size.next_multiple_of(MIN_ALIGN)).unwrap());
        sizes.iter().zip(placed).for_each(|(&size, (id, _))| bins.put(&mut tlsf, id, size));
        let taken = [7, 7, 7, 3 * MIN_ALIGN, 2 * MIN_ALIGN, FAST_BIN_BYTES - 1].map(|size| bins.take(&tlsf, size));
        assert_eq!(taken, [Some(placed[1]), Some(placed[0]), None, None, Some(placed[2]), Some(placed[3])]);
        assert_eq!(bins.count, 0);
    }

    #[test]
    fn full_bins_take_no_more_and_consolidating_merges_all() {
        let (mut tlsf, mut bins) = empty();
        for _ in 0..2 {
            let sizes = (0..100).map(|i| (1 + i * i % 97 * 21) * MIN_ALIGN);
            let blocks: Vec<_> = sizes.map(|size| (tlsf.take(size).unwrap().0, size)).collect();
            blocks.into_iter().for_each(|(id, size)| bins.put(&mut tlsf, id, size));
            assert_eq!((tlsf.live_nodes().count(), bins.is_empty()), (64, false));
            bins.consolidate(&mut tlsf);
            assert!(tlsf.free_ranges(0).map(Range::from).eq([ALL]) && tlsf.check().is_empty());
            assert_eq!((bins.take(&tlsf, MIN_ALIGN), bins.is_empty()), (None, true));
        }
    }
}
