//! Which blocks are live as a trace goes by. A position is the number of operations done.

use ebbpool_trace::{Action, Details, Trace};

/// Where a block came from.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Origin {
    /// An index in the trace's sites, of one that has frames.
    Site(u32),
    /// It has no stack, as it is from before the recording.
    Earlier,
    Unknown,
}

impl Origin {
    #[inline]
    pub fn of(details: &Details, site: Option<u32>, is_earlier: bool) -> Self {
        match site.filter(|&site| !details.sites[site as usize].is_empty()) {
            Some(site) => Self::Site(site),
            None if is_earlier => Self::Earlier,
            None => Self::Unknown,
        }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Live {
    pub size: u64,
    pub stream: u16,
    pub origin: Origin,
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

    /// Does the next operation. Gives its block, and whether that is now live.
    #[inline]
    pub fn step(&mut self) -> (Live, bool) {
        let (op, details) = (self.trace.ops()[self.at], self.trace.details());
        let slot = &mut self.blocks[op.slot as usize];
        self.at += 1;
        if let Some(block) = slot.take() {
            self.live_bytes -= op.size;
            return (block, false);
        }
        let origin = Origin::of(details, details.site_of.get(self.allocations).copied(), self.at <= details.earlier);
        let address = details.addresses.get(self.allocations).copied().filter(|&address| address != 0);
        self.allocations += 1;
        self.live_bytes += op.size;
        (*slot.insert(Live { size: op.size, stream: op.stream, origin, address, born: self.at }), true)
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

/// The first position with the most live.
pub fn peak_at(trace: &Trace) -> usize {
    live_bytes(trace).position(|bytes| bytes == trace.figures().peak_live_bytes).unwrap_or(0)
}
