//! One allocator's memory at one moment.

use std::ops::Range;

use ebbpool::{Layout, Span, SpanState};
use rustc_hash::FxHashMap;

use crate::census::{Census, Live};
use crate::sim_replay::SimReplay;

#[derive(Clone, Copy)]
pub enum Use {
    Live(Live),
    Free,
    Pending,
}

pub struct Stretch {
    pub range: Range<u64>,
    pub what: Use,
}

/// Both lists ascend, and nothing in one overlaps.
#[derive(Default)]
pub struct Picture {
    /// The pieces in which memory goes back. Empty if they are not known.
    pub units: Vec<Range<u64>>,
    pub stretches: Vec<Stretch>,
}

impl Picture {
    /// `census` and `sim_replay` are at the same position.
    pub fn of_replay(sim_replay: &SimReplay, census: &Census) -> Self {
        let by_address = census.blocks().filter_map(|(slot, block)| Some((sim_replay.address(slot)?, block)));
        let blocks: FxHashMap<_, _> = by_address.collect();
        Self::of_layout(sim_replay.pool.layout(), |_, address| blocks[&address])
    }

    /// `census` is at the end of the trace that was made from `layout`, in which each live span is a block.
    pub fn of_running(layout: Layout, census: &Census) -> Self {
        let blocks: FxHashMap<_, _> = census.blocks().map(|(_, block)| (block.address, block)).collect();
        Self::of_layout(layout, |span, _| blocks[&Some(span.address)])
    }

    fn of_layout(layout: Layout, block: impl Fn(&Span, u64) -> Live) -> Self {
        let stretches = layout.spans.iter().filter(|span| span.size > 0).map(|span| Stretch {
            range: span.address..span.address + span.size,
            what: match span.state {
                SpanState::Live(address) => Use::Live(block(span, address)),
                SpanState::Pending => Use::Pending,
                _ => Use::Free,
            },
        });
        Self { stretches: stretches.collect(), units: layout.units }
    }
}

pub fn len(range: &Range<u64>) -> u64 {
    range.end - range.start
}
