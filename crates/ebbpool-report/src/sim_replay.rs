//! A trace put to a pool on the simulated device, one operation at a time.

use std::time::Duration;

use ebbpool::sim::Sim;
use ebbpool::{Block, Error, Pool, Stream};
use ebbpool_trace::{Action, Op, Trace};

use crate::Result;

pub const PAGE: u64 = 2 << 20;

/// The most live bytes that are replayed. The simulator keeps a record of each handle.
pub const MOST_BYTES: u64 = 4 << 40;

/// The device is so much larger than a trace needs that only the limit matters.
const SPARE_BYTES: u64 = 80 << 30;

pub struct SimReplay {
    sim: Sim,
    pub pool: Pool,
    streams: Vec<Stream>,
    /// By slot, each with its stream.
    blocks: Vec<Option<(Block, u16)>>,
}

impl SimReplay {
    pub fn new(trace: &Trace, limit: Option<u64>) -> Result<Self> {
        let sim = Sim::new(SPARE_BYTES + 2 * limit.unwrap_or(0).max(least_limit(trace)));
        let device = sim.device();
        let pool = limit.into_iter().fold(Pool::builder(&device), |builder, limit| builder.limit(limit)).build()?;
        let streams = (0..trace.figures().streams.max(1)).map(|_| Stream::new(&device));
        let streams = streams.collect::<ebbpool::Result<_>>()?;
        Ok(Self { sim, pool, streams, blocks: (0..trace.slots()).map(|_| None).collect() })
    }

    /// False if the pool is out of memory.
    #[inline]
    pub fn apply(&mut self, op: &Op) -> Result<bool> {
        let (slot, stream) = (&mut self.blocks[op.slot as usize], &self.streams[usize::from(op.stream)]);
        match op.action {
            Action::Allocate => *slot = unless_lacking(self.pool.allocate(op.size, stream))?.map(|b| (b, op.stream)),
            Action::Free => {
                slot.take().map_or(Ok(()), |(block, _)| self.pool.free(block, stream)).map_err(Error::from)?
            }
        }
        Ok(op.action == Action::Free || slot.is_some())
    }

    /// Stops, with false, at the first allocation that fails.
    pub fn complete(&mut self, ops: &[Op]) -> Result<bool> {
        for op in ops {
            if !self.apply(op)? {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// Whether a request for `size` bytes succeeds now. It is freed at once.
    pub fn serves(&self, size: u64, stream: u16) -> Result<bool> {
        let stream = &self.streams[usize::from(stream)];
        let Some(block) = unless_lacking(self.pool.allocate(size, stream))? else { return Ok(false) };
        self.pool.free(block, stream).map_err(Error::from)?;
        Ok(true)
    }

    pub fn free_all(&mut self) -> Result<()> {
        for (block, stream) in self.blocks.iter_mut().filter_map(Option::take) {
            self.pool.free(block, &self.streams[usize::from(stream)]).map_err(Error::from)?;
        }
        Ok(())
    }

    pub fn address(&self, slot: usize) -> Option<u64> {
        self.blocks[slot].as_ref().map(|(block, _)| block.address())
    }

    /// Lets the release policy act.
    pub fn advance(&self, time: Duration) {
        self.sim.advance(time);
    }
}

/// No limit below this can hold the trace's peak.
pub fn least_limit(trace: &Trace) -> u64 {
    trace.figures().peak_live_bytes.clamp(1, MOST_BYTES).next_multiple_of(PAGE)
}

fn unless_lacking(outcome: ebbpool::Result<Block>) -> Result<Option<Block>> {
    match outcome {
        Err(Error::OutOfMemory(_)) => Ok(None),
        other => Ok(Some(other?)),
    }
}
