//! The chunks that a pool has from its upstream. Knows nothing of streams, or of what is in them.
//!
//! Chunks must not merge, even if their addresses touch. So each gets a *colour*, in the bits above its address, that
//! differs from its neighbours'. Coloured ranges never touch, and the rest of the pool need not know of chunks.

use std::collections::BTreeMap;

use crate::base::Range;
use crate::policy::Class;
use crate::resource::{ADDRESS_BITS, Block};

#[derive(Default)]
pub(super) struct Chunks {
    /// By coloured address.
    blocks: BTreeMap<u64, (Block, Class)>,
    bytes: u64,
}

impl Chunks {
    pub fn bytes(&self) -> u64 {
        self.bytes
    }

    /// Returns its coloured range.
    pub fn add(&mut self, block: Block, class: Class) -> Range {
        let coloured = |colour: u64| Range::new(block.address() | colour << ADDRESS_BITS, block.size());
        let alone =
            |range: &Range| self.over(Range { at: range.at.saturating_sub(1), end: range.end + 1 }).count() == 0;
        // It has two neighbours at most.
        let range = [0, 1].map(coloured).into_iter().find(alone).unwrap_or(coloured(2));
        self.bytes += block.size();
        self.blocks.insert(range.at, (block, class));
        range
    }

    pub fn remove(&mut self, chunk: Range) -> Block {
        self.bytes -= chunk.len();
        self.blocks.remove(&chunk.at).expect("a chunk starts here").0
    }

    pub fn class_of(&self, chunk: Range) -> Class {
        self.blocks[&chunk.at].1
    }

    /// The chunks that overlap `range`, highest first.
    pub fn over(&self, range: Range) -> impl Iterator<Item = Range> {
        let chunks = self.blocks.range(..range.end).rev().map(|(&at, (block, _))| Range::new(at, block.size()));
        chunks.take_while(move |chunk| chunk.end > range.at)
    }

    pub fn bookkeeping_bytes(&self) -> usize {
        2 * self.blocks.len() * size_of::<(u64, Block, Class)>()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::base::range;
    use crate::resource::{ADDRESS_MASK, ResourceId};

    #[test]
    fn neighbours_never_touch_in_whatever_order_they_come() {
        for order in [[1, 2, 3, 4, 5], [1, 2, 4, 3, 5], [5, 1, 3, 2, 4], [1, 4, 5, 2, 3]] {
            let mut chunks = Chunks::default();
            let ranges = order.map(|i| chunks.add(ResourceId::ANYONE.issue(i * 256, 256, 0), Class::Large)).to_vec();
            assert!(ranges.iter().map(|range| (range.at & ADDRESS_MASK) / 256).eq(order));
            assert_eq!(range::merged(ranges).len(), 5);
        }
    }
}
