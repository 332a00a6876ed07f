//! Works out the heap as it was when a snapshot's trace began.
//!
//! The first thing that the trace says of an address tells what was there. Where it says nothing, the heap at the
//! start was as at the end.

use std::ops::Range;

use foldhash::HashSet;

use super::contents::{Block, Contents, Verb};
use crate::notes::Ranges;
use crate::pickle::Value;

/// The blocks that were live, by address. No two have the same.
pub(super) fn blocks(contents: &Contents) -> Vec<Block> {
    let (mut seen, mut blocks) = (HashSet::default(), Vec::new());
    for event in contents.events.iter().filter(|event| event.block.size > 0) {
        if matches!(event.verb, Verb::Allocate | Verb::Free) && seen.insert(event.block.address) {
            // PyTorch records the allocation's frames on a free only under some settings, so they are not trusted.
            let block = Block { frames: Value::NONE, ..event.block };
            blocks.extend((event.verb == Verb::Free).then_some(block));
        }
    }
    blocks.extend(contents.blocks.iter().map(|&(block, _)| block).filter(|block| seen.insert(block.address)));
    blocks.sort_unstable_by_key(|block| block.address);
    blocks
}

/// The ranges that were held, by address. Segments that touch stay apart, since no block can span two.
pub(super) fn held(contents: &Contents) -> Vec<Range<u64>> {
    let (mut seen, mut held) = (Ranges::default(), Vec::new());
    for event in &contents.events {
        match event.verb {
            Verb::Take => seen.insert(event.block.range(), |_| {}),
            Verb::Release => seen.insert(event.block.range(), |part| held.push(part)),
            _ => {}
        }
    }
    for (segment, _) in &contents.segments {
        seen.insert(segment.clone(), |part| held.push(part));
    }
    held.sort_unstable_by_key(|range| range.start);
    held
}
