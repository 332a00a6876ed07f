//! The chunks that a pool has from its upstream. Knows nothing of streams, or of what is in them.
//!
//! Chunks must not merge, even if their addresses touch. So each gets a *colour*, in the bits above its address, that
//! differs from its neighbours'. Coloured ranges never touch, and the rest of the pool need not know of chunks.

use std::collections::BTreeMap;

use crate::block::{ADDRESS_BITS, Block};
use crate::range::Range;

/// Each chunk has a `Tag` of its user's.
pub(crate) struct Chunks<Tag> {
    /// By coloured address.
    blocks: BTreeMap<u64, (Block, Tag)>,
    bytes: u64,
}

impl<Tag: Copy> Chunks<Tag> {
    pub fn new() -> Self {
        Self { blocks: BTreeMap::new(), bytes: 0 }
    }

    pub fn bytes(&self) -> u64 {
        self.bytes
    }

    /// Returns its coloured range.
    pub fn add(&mut self, block: Block, tag: Tag) -> Range {
        let coloured = |colour: u64| Range::new(block.address() | colour << ADDRESS_BITS, block.size());
        let alone =
            |range: &Range| self.over(Range { at: range.at.saturating_sub(1), end: range.end + 1 }).count() == 0;
        // It has two neighbours at most.
        let range = [0, 1].map(coloured).into_iter().find(alone).unwrap_or(coloured(2));
        self.bytes += block.size();
        self.blocks.insert(range.at, (block, tag));
        range
    }

    pub fn remove(&mut self, chunk: Range) -> (Block, Tag) {
        self.bytes -= chunk.len();
        self.blocks.remove(&chunk.at).expect("a chunk starts here")
    }

    pub fn tag(&self, chunk: Range) -> Option<Tag> {
        self.blocks.get(&chunk.at).map(|&(_, tag)| tag)
    }

    /// The chunks that overlap `range`, highest first.
    pub fn over(&self, range: Range) -> impl Iterator<Item = Range> {
        let chunks = self.blocks.range(..range.end).rev().map(|(&at, (block, _))| Range::new(at, block.size()));
        chunks.take_while(move |chunk| chunk.end > range.at)
    }

    pub fn bookkeeping_bytes(&self) -> usize {
        2 * self.blocks.len() * size_of::<(u64, Block, Tag)>()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::block::{ADDRESS_MASK, Issuer};
    use crate::range;

    #[test]
    fn neighbours_never_touch_in_whatever_order_they_come() {
        for order in [[1, 2, 3, 4, 5], [1, 2, 4, 3, 5], [5, 1, 3, 2, 4], [1, 4, 5, 2, 3]] {
            let mut chunks = Chunks::new();
            let mut ranges = order.map(|i| chunks.add(Issuer::ANYONE.issue(i * 256, 256, 0), ())).to_vec();
            assert!(ranges.iter().map(|range| (range.at & ADDRESS_MASK) / 256).eq(order));
            range::merge(&mut ranges);
            assert_eq!(ranges.len(), 5);
        }
    }
}
