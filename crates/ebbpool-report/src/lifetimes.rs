//! The blocks that the page can list, each with the positions between which it is live.
//!
//! Up to a limit that is all of them, and the page is exact at every operation. Past it, they are the largest at some
//! moments.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use ebbpool_trace::Trace;
use serde::Serialize;

use crate::census::{Census, Live};
use crate::sites::Sites;

/// They take about 25 bytes each.
const MOST_BLOCKS: usize = 100_000;

/// As many as the page's table has rows.
const LARGEST: usize = 20;

/// The moments whose largest blocks fit in `MOST_BLOCKS`.
pub const MOST_MOMENTS: usize = MOST_BLOCKS / LARGEST;

pub struct Collector {
    has_all: bool,
    /// By the position after its allocation, each with the position after its free.
    blocks: BTreeMap<usize, (Live, Option<usize>)>,
    /// By slot, whether its block is in `blocks`.
    is_kept: Vec<bool>,
}

/// A field at a time, in the order of allocation.
#[derive(Default, Serialize)]
pub struct Lifetimes {
    has_all: bool,
    /// The position after its allocation, less that of the block before.
    born: Vec<usize>,
    /// The positions until the one after its free, or 0 if there is none.
    life: Vec<usize>,
    size: Vec<u64>,
    site: Vec<u32>,
    stream: Vec<u16>,
}

impl Collector {
    pub fn new(trace: &Trace) -> Self {
        let has_all = trace.figures().allocations <= MOST_BLOCKS as u64;
        Self { has_all, blocks: BTreeMap::new(), is_kept: vec![false; trace.slots()] }
    }

    /// The operation before position `at` has allocated or freed `block`, in `slot`.
    #[inline]
    pub fn follow(&mut self, at: usize, slot: usize, (block, is_new): (Live, bool)) {
        if is_new && self.has_all {
            self.keep(slot, block);
        } else if std::mem::take(&mut self.is_kept[slot]) {
            self.blocks.insert(block.born, (block, Some(at)));
        }
    }

    pub fn keep_largest(&mut self, census: &Census) {
        if self.has_all {
            return;
        }
        let mut live = Vec::from_iter(census.blocks());
        if live.len() > LARGEST {
            live.select_nth_unstable_by_key(LARGEST, |(_, block)| (Reverse(block.size), block.born));
        }
        live.into_iter().take(LARGEST).for_each(|(slot, block)| self.keep(slot, block));
    }

    fn keep(&mut self, slot: usize, block: Live) {
        self.is_kept[slot] = true;
        self.blocks.insert(block.born, (block, None));
    }

    pub fn finish(self, sites: &mut Sites) -> Lifetimes {
        // If the page has no room for every stack, the largest blocks have theirs.
        let mut by_size = Vec::from_iter(self.blocks.values().map(|(block, _)| (Reverse(block.size), block.origin)));
        by_size.sort_unstable();
        by_size.into_iter().for_each(|(_, origin)| _ = sites.number(origin));
        let (mut all, mut last) = (Lifetimes { has_all: self.has_all, ..Lifetimes::default() }, 0);
        for (born, (block, end)) in self.blocks {
            all.born.push(born - std::mem::replace(&mut last, born));
            all.life.push(end.map_or(0, |end| end - born));
            all.size.push(block.size);
            all.site.push(sites.number(block.origin));
            all.stream.push(block.stream);
        }
        all
    }
}
