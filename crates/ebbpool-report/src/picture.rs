//! One allocator's memory at one moment.

use std::collections::BTreeMap;
use std::ops::Range;

use ebbpool::{Layout, Span, SpanState};
use ebbpool_trace::SegmentKind;
use rustc_hash::FxHashMap;

use crate::census::{Census, Live};
use crate::sim_replay::SimReplay;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Use {
    Live(Live),
    Free,
    Pending,
    /// Free, but only for its private pool.
    Private,
}

impl Use {
    pub fn is_free(self) -> bool {
        matches!(self, Self::Free | Self::Private)
    }
}

pub struct Stretch {
    pub range: Range<u64>,
    pub what: Use,
}

/// A segment or a handle.
pub struct Unit {
    pub range: Range<u64>,
    pub kind: SegmentKind,
}

/// Both lists ascend, and nothing in one overlaps.
#[derive(Default)]
pub struct Picture {
    /// Empty if they are not known.
    pub units: Vec<Unit>,
    pub stretches: Vec<Stretch>,
}

impl Picture {
    /// `census` and `sim_replay` are at the same position.
    pub fn of_replay(sim_replay: &SimReplay, census: &Census) -> Self {
        let (mut own, mut in_graph_pools) = (FxHashMap::default(), BTreeMap::new());
        for (slot, block) in census.blocks() {
            match sim_replay.place(slot) {
                Some((address, false)) => _ = own.insert(address, block),
                Some((address, true)) => _ = in_graph_pools.insert(address, block),
                None => {}
            }
        }
        // To the pool, a graph pool's memory is a few blocks, each of which may be in pieces.
        let mut covered = FxHashMap::<u64, u64>::default();
        Self::of_layout(sim_replay.pool.layout(), |span, address, stretches| match own.get(&address) {
            Some(&block) => {
                stretches.push(Stretch { range: span.address..span.address + span.size, what: Use::Live(block) })
            }
            None => {
                let covered = covered.entry(address).or_default();
                let start = address + std::mem::replace(covered, *covered + span.size);
                add_graph_pool_piece(stretches, span, start, &in_graph_pools);
            }
        })
    }

    /// `census` is at the end of the trace that was made from `layout`, in which each live span is a block.
    pub fn of_running(layout: Layout, census: &Census) -> Self {
        let blocks: FxHashMap<_, _> = census.blocks().map(|(_, block)| (block.address.unwrap_or(0), block)).collect();
        Self::of_layout(layout, |span, _, stretches| {
            let what = Use::Live(blocks[&span.address]);
            stretches.push(Stretch { range: span.address..span.address + span.size, what });
        })
    }

    fn of_layout(layout: Layout, mut add_live: impl FnMut(&Span, u64, &mut Vec<Stretch>)) -> Self {
        let mut stretches = Vec::with_capacity(layout.spans.len());
        for span in layout.spans.iter().filter(|span| span.size > 0) {
            let range = span.address..span.address + span.size;
            match span.state {
                SpanState::Live(address) => add_live(span, address, &mut stretches),
                SpanState::Pending => stretches.push(Stretch { range, what: Use::Pending }),
                _ => stretches.push(Stretch { range, what: Use::Free }),
            }
        }
        let units = layout.units.into_iter().map(|range| Unit { range, kind: SegmentKind::default() });
        Self { stretches, units: units.collect() }
    }

    /// Calls `visit` with each piece that goes back only whole, its unit, and the stretches that reach into it. Pages
    /// inside one stretch come as one piece.
    pub fn each_piece(&self, mut visit: impl FnMut(&Range<u64>, &Unit, &[Stretch])) {
        let mut rest = &self.stretches[..];
        for unit in &self.units {
            let page = if unit.kind.page_bytes == 0 { u64::MAX } else { unit.kind.page_bytes.into() };
            let mut at = unit.range.start;
            while at < unit.range.end {
                rest = &rest[rest.iter().take_while(|stretch| stretch.range.end <= at).count()..];
                let uniform = rest.first().map_or(unit.range.end, |first| first.range.end.min(unit.range.end)) - at;
                let piece = at..unit.range.end.min(at.saturating_add((uniform / page).max(1).saturating_mul(page)));
                visit(&piece, unit, &rest[..rest.iter().take_while(|stretch| stretch.range.start < piece.end).count()]);
                at = piece.end;
            }
        }
    }
}

/// `span` is the memory behind the graph pool's addresses from `start` on.
fn add_graph_pool_piece(stretches: &mut Vec<Stretch>, span: &Span, start: u64, blocks: &BTreeMap<u64, Live>) {
    let (end, mut at) = (start + span.size, start);
    let mut add_up_to = |address: u64, what| {
        let from = at;
        at = address.clamp(at, end);
        let range = span.address + (from - start)..span.address + (at - start);
        stretches.extend((from < at).then_some(Stretch { range, what }));
    };
    for (&address, &block) in blocks.range(..start).next_back().into_iter().chain(blocks.range(start..end)) {
        add_up_to(address, Use::Private);
        add_up_to(address + block.size, Use::Live(block));
    }
    add_up_to(end, Use::Private);
}

pub fn len(range: &Range<u64>) -> u64 {
    range.end - range.start
}

pub fn overlap(a: &Range<u64>, b: &Range<u64>) -> u64 {
    a.end.min(b.end).saturating_sub(a.start.max(b.start))
}
