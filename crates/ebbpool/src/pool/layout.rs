//! A picture of the held memory: what is live, free and pending, by address.

use crate::backend::RawStream;
use crate::block::ADDRESS_MASK;
use crate::range::Range;

use super::Pool;
use super::audit::freeze;

/// A pool's memory at one moment, from [`Pool::layout`].
#[derive(Debug, Clone, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Layout {
    /// The addresses of each handle or chunk, ascending. One goes back only whole.
    pub units: Vec<std::ops::Range<u64>>,
    /// Ascending. They cover the units exactly.
    pub spans: Vec<Span>,
}

/// A stretch of held memory that is all in one state.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub struct Span {
    /// Where it starts.
    pub address: u64,
    /// Its length, a multiple of 256.
    pub size: u64,
    /// What it is.
    pub state: SpanState,
    /// The raw value of the stream whose arena it is in, if the pool knows that.
    pub stream: Option<usize>,
}

/// What a [`Span`] is.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum SpanState {
    /// The block at this address. One whose pages were moved has several spans, and an address outside them all.
    Live(u64),
    /// Ready for its stream, or for any if it has none.
    Free,
    /// Freed, behind a fence that the pool has not yet seen pass.
    Pending,
}

impl Pool {
    /// Where everything is now. Makes no driver call, but holds up every stream's allocations while it looks at each
    /// block. What a graph pool has counts as live. An [inherited](crate::Device::is_inherited) pool has nothing.
    pub fn layout(&self) -> Layout {
        if self.device().is_inherited() {
            return Layout::default();
        }
        let central = self.shared.turn();
        let mut arenas = freeze(&self.shared.arenas);
        let deferred = arenas.iter().flat_map(|arena| &arena.deferred);
        let mut freed: Vec<_> = deferred.map(|deferred| deferred.block.address()).collect();
        freed.sort_unstable();

        let mut spans = Vec::new();
        let mut add = |range: Range, state, stream| {
            spans.push(Span { address: range.at & ADDRESS_MASK, size: range.len(), state, stream });
        };
        for arena in &mut arenas {
            let stream = arena.tenancy.as_ref().and_then(|tenancy| tenancy.stream).map(RawStream::value);
            for (range, address) in arena.heap.live() {
                let address = address & ADDRESS_MASK;
                let is_freed = freed.binary_search(&address).is_ok();
                add(range, if is_freed { SpanState::Pending } else { SpanState::Live(address) }, stream);
            }
            arena.heap.free_ranges(0).for_each(|range| add(range, SpanState::Free, stream));
        }
        for (index, batch) in central.unowned.batches().enumerate() {
            let state = if index == 0 { SpanState::Free } else { SpanState::Pending };
            batch.ranges(0).for_each(|range| add(range, state, None));
        }
        let units = central.units_over(Range::ALL).map(|unit| Range::new(unit.at & ADDRESS_MASK, unit.len()));
        let mut units: Vec<_> = units.map(|unit| unit.at..unit.end).collect();
        drop((arenas, central));

        units.sort_unstable_by_key(|unit| unit.start);
        spans.sort_unstable_by_key(|span| span.address);
        Layout { units, spans }
    }
}
