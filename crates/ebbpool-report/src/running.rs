//! What a running pool can say of itself.

use std::io::Read;

use ebbpool::{Layout, Pool, SpanState, Stats};
use ebbpool_trace::{HeapBlock, ReadOptions, Trace};

use crate::Result;

#[derive(Debug, Clone, Copy)]
pub struct Running {
    pub stats: Stats,
    pub limit: Option<u64>,
}

impl Running {
    /// The most that it has held, and how much more its limit allows.
    pub fn held_and_room(&self) -> (u64, Option<u64>) {
        let held = self.stats.peak_held_bytes;
        (held, self.limit.map(|limit| limit.saturating_sub(held)))
    }
}

/// Gives the layout too, if the trace was made from that.
pub fn look_at(pool: &Pool, log: Option<&mut dyn Read>) -> Result<(Trace, Running, Option<Layout>)> {
    let running = Running { stats: pool.stats(), limit: pool.limit_bytes() };
    if let Some(log) = log {
        let mut options = ReadOptions::default();
        options.details = true;
        return Ok((ebbpool_trace::read(log, &options)?, running, None));
    }
    let layout = pool.layout();
    let live = layout.spans.iter().filter(|span| matches!(span.state, SpanState::Live(_)));
    let name = |stream: Option<usize>| stream.map_or("another".into(), |value| format!("{value:#x}"));
    let blocks = live.map(|span| HeapBlock::new(span.address, span.size, name(span.stream)));
    Ok((Trace::from_heap(&layout.units, blocks)?, running, Some(layout)))
}
