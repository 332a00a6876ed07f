//! Which blocks are live as a trace goes by. A position is the number of operations done.

use ebbpool_trace::{Action, Trace};

#[derive(Clone, Copy)]
pub struct Live {
    pub size: u64,
    pub stream: u16,
    /// Its index in the trace's sites.
    pub site: Option<u32>,
    /// Where the recorded allocator put it.
    pub address: Option<u64>,
    /// The position after its allocation.
    pub born: usize,
}

pub struct Census<'a> {
    trace: &'a Trace,
    allocations: usize,
    /// By slot.
    blocks: Vec<Option<Live>>,
    pub at: usize,
    pub live_bytes: u64,
}

impl<'a> Census<'a> {
    pub fn new(trace: &'a Trace) -> Self {
        Self { trace, allocations: 0, blocks: vec![None; trace.slots()], at: 0, live_bytes: 0 }
    }

    /// Does the next operation, and returns the block if that freed one.
    #[inline]
    pub fn step(&mut self) -> Option<Live> {
        let (op, details) = (self.trace.ops()[self.at], self.trace.details());
        let slot = &mut self.blocks[op.slot as usize];
        self.at += 1;
        if op.action == Action::Free {
            self.live_bytes -= op.size;
            return slot.take();
        }
        let (site, address) = (details.site_of.get(self.allocations), details.addresses.get(self.allocations));
        self.allocations += 1;
        self.live_bytes += op.size;
        slot.replace(Live {
            size: op.size,
            stream: op.stream,
            site: site.copied(),
            address: address.copied(),
            born: self.at,
        })
    }

    /// Each live block, with its slot.
    pub fn blocks(&self) -> impl Iterator<Item = (usize, Live)> {
        self.blocks.iter().enumerate().filter_map(|(slot, block)| Some((slot, (*block)?)))
    }
}

/// The bytes live at each position, from 0 to the end.
pub fn live_bytes(trace: &Trace) -> impl Iterator<Item = u64> {
    let later = trace.ops().iter().scan(0, |live: &mut u64, op| {
        *live = if op.action == Action::Allocate { *live + op.size } else { *live - op.size };
        Some(*live)
    });
    [0].into_iter().chain(later)
}
