//! A trace put to a pool on the simulated device, one operation at a time.
//!
//! A request that does not fit raises the limit until it does. So one replay tells about how much a trace needs.

use std::time::Duration;

use ebbpool::sim::Sim;
use ebbpool::{Block, Buffer, Error, GraphPool, Pool, Resource, Stream};
use ebbpool_trace::{Action, Trace};
use rustc_hash::FxHashMap;

use crate::Result;
use crate::graph_pools::{self, Step};

pub const PAGE: u64 = 2 << 20;

/// The most live bytes that are replayed. The simulator keeps a record of each handle.
pub const MOST_BYTES: u64 = 4 << 40;

/// The device is so much larger than a trace needs that only the limit matters.
const SPARE_BYTES: u64 = 80 << 30;

/// A limit rises by this part of what it already has above the floor.
const RAISE_DIVISOR: u64 = 8;

/// A trace, with what every replay of it needs.
pub struct Script<'a> {
    pub trace: &'a Trace,
    steps: Vec<(usize, Step)>,
    /// All that its private pools ever took.
    private_bytes: u64,
    /// Whether each new block gives its stream work, which the block's free waits for, as with `--verify`.
    is_busy: bool,
}

impl<'a> Script<'a> {
    /// `None` for a trace that is too large to replay.
    pub fn new(trace: &'a Trace) -> Option<Self> {
        let private = trace.details().heap.iter().filter(|event| event.kind.private_pool > 0);
        let private_bytes = private.fold(0, |bytes: u64, event| bytes.saturating_add(event.size)).min(MOST_BYTES);
        let fits = trace.figures().peak_live_bytes <= MOST_BYTES;
        fits.then(|| Self { trace, steps: graph_pools::steps(trace), private_bytes, is_busy: false })
    }

    /// The ways in which `ebbpool replay` may place blocks otherwise. It puts those of private pools among the rest, and a
    /// stream that is busy is slower to hand its memory to others.
    pub fn variants(&self) -> Vec<Self> {
        let plain = |is_busy| Self { trace: self.trace, steps: Vec::new(), private_bytes: 0, is_busy };
        let (has_private_pools, has_streams) = (!self.steps.is_empty(), self.trace.figures().streams > 1);
        has_private_pools.then(|| plain(false)).into_iter().chain(has_streams.then(|| plain(true))).collect()
    }

    /// No limit below this can hold the trace's peak.
    pub fn least_limit(&self) -> u64 {
        self.trace.figures().peak_live_bytes.max(1).next_multiple_of(PAGE)
    }
}

pub struct SimReplay<'a> {
    script: &'a Script<'a>,
    /// The next operation, and the next of the script's steps.
    at: usize,
    next_step: usize,
    /// By slot, each with its stream and whether it is in a graph pool.
    blocks: Vec<Option<(Block, u16, bool)>>,
    graph_pools: FxHashMap<u16, GraphPool>,
    pub pool: Pool,
    /// For a busy script, a byte of another pool for each stream to work on.
    scratch: Vec<Buffer<u8>>,
    streams: Vec<Stream>,
    sim: Sim,
    capacity: u64,
    limit: Option<u64>,
    floor: u64,
}

impl<'a> SimReplay<'a> {
    pub fn new(script: &'a Script<'a>, limit: Option<u64>) -> Result<Self> {
        let (trace, floor) = (script.trace, script.least_limit());
        let capacity = SPARE_BYTES + 2 * limit.unwrap_or(0).max(floor) + script.private_bytes;
        let sim = Sim::new(capacity);
        let device = sim.device();
        let pool = limit.into_iter().fold(Pool::builder(&device), |builder, limit| builder.limit(limit)).build()?;
        let streams = (0..trace.figures().streams.max(1)).map(|_| Stream::new(&device));
        let streams = streams.collect::<ebbpool::Result<Vec<_>>>()?;
        let other_pool = script.is_busy.then(|| Pool::new(&device)).transpose()?;
        let scratch = other_pool.iter().flat_map(|pool| streams.iter().map(|stream| pool.buffer(1, stream)));
        let scratch = scratch.collect::<ebbpool::Result<_>>()?;
        let (blocks, graph_pools) = ((0..trace.slots()).map(|_| None).collect(), FxHashMap::default());
        Ok(Self {
            script,
            at: 0,
            next_step: 0,
            blocks,
            graph_pools,
            pool,
            scratch,
            streams,
            sim,
            capacity,
            limit,
            floor,
        })
    }

    /// The limit, as far as it has had to rise.
    pub fn limit(&self) -> u64 {
        self.limit.unwrap_or(self.capacity)
    }

    /// The most that the pool is known to have needed for live blocks alone, after rounding and with its graph pools.
    pub fn floor(&self) -> u64 {
        self.floor
    }

    /// Does the operations up to position `end`. False if one does not fit under any limit.
    pub fn go_to(&mut self, end: usize) -> Result<bool> {
        while self.at < end {
            if !self.step()? {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// Frees what the last pass has left, and does the whole trace.
    pub fn pass(&mut self) -> Result<bool> {
        for slot in 0..self.blocks.len() {
            if let Some((_, stream, _)) = self.blocks[slot] {
                self.free(slot, stream)?;
            }
        }
        self.graph_pools.clear();
        (self.at, self.next_step) = (0, 0);
        self.go_to(self.script.trace.ops().len())
    }

    /// Whether a request succeeds now. Its block is freed.
    pub fn serves(&mut self, size: u64, stream: u16) -> Result<bool> {
        let block = self.try_allocate(size, stream, 0)?;
        self.discard(block, stream)
    }

    /// The limit from `lowest` up under which a request succeeds now, if there is one. Its block is freed, and the limit
    /// goes back.
    pub fn limit_for(&mut self, size: u64, stream: u16, lowest: u64) -> Result<Option<u64>> {
        let (limit, floor) = (self.limit(), self.floor);
        self.floor = floor.min(lowest);
        self.set_limit(lowest)?;
        let block = self.allocate(size, stream, 0)?;
        // Live blocks may keep the pool above a limit that has been lowered.
        let needed = self.limit().max(self.pool.stats().held_bytes);
        let is_served = self.discard(block, stream)?;
        self.floor = floor;
        self.set_limit(limit)?;
        Ok(is_served.then_some(needed))
    }

    /// The address of the block in `slot`, and whether it is in a graph pool.
    pub fn place(&self, slot: usize) -> Option<(u64, bool)> {
        self.blocks[slot].as_ref().map(|(block, _, in_graph_pool)| (block.address(), *in_graph_pool))
    }

    /// Lets the release policy act.
    pub fn advance(&self, time: Duration) {
        self.sim.advance(time);
    }

    #[inline]
    fn step(&mut self) -> Result<bool> {
        let (op, mut private_pool) = (self.script.trace.ops()[self.at], 0);
        while let Some(&(_, step)) = self.script.steps.get(self.next_step).filter(|(at, _)| *at == self.at) {
            self.next_step += 1;
            match step {
                Step::Allocate(pool) => private_pool = pool,
                Step::End(pool) => _ = self.graph_pools.remove(&pool),
                Step::Hold { pool, bytes, stream } => {
                    let block = self.allocate(bytes, stream, pool)?;
                    if !self.discard(block, stream)? {
                        return Ok(false);
                    }
                }
            }
        }
        self.at += 1;
        if op.action == Action::Free {
            return self.free(op.slot as usize, op.stream).map(|()| true);
        }
        let Some(block) = self.allocate(op.size, op.stream, private_pool)? else { return Ok(false) };
        self.blocks[op.slot as usize] = Some((block, op.stream, private_pool > 0));
        if let Some(byte) = self.scratch.get_mut(usize::from(op.stream)) {
            byte.fill(0, &self.streams[usize::from(op.stream)])?;
        }
        Ok(true)
    }

    #[inline]
    fn free(&mut self, slot: usize, stream: u16) -> Result<()> {
        let Some((block, allocated_on, _)) = self.blocks[slot].take() else { return Ok(()) };
        let [freeing, allocating] = [stream, allocated_on].map(|stream| &self.streams[usize::from(stream)]);
        if self.script.is_busy {
            (stream != allocated_on).then(|| freeing.wait_for(allocating)).transpose()?;
            freeing.synchronize()?;
        }
        Ok(self.pool.free(block, freeing).map_err(Error::from)?)
    }

    #[inline]
    fn allocate(&mut self, size: u64, stream: u16, private_pool: u16) -> Result<Option<Block>> {
        loop {
            let block = self.try_allocate(size, stream, private_pool)?;
            if block.is_some() || self.limit() >= self.capacity {
                return Ok(block);
            }
            let wanted = self.pool.stats().live_bytes.saturating_add(size).min(self.capacity);
            self.floor = self.floor.max(wanted.next_multiple_of(PAGE));
            let more = (self.limit().saturating_sub(self.floor) / RAISE_DIVISOR).max(1).next_multiple_of(PAGE);
            self.set_limit(self.floor.max(self.limit() + more))?;
        }
    }

    fn set_limit(&mut self, limit: u64) -> Result<()> {
        if self.limit.replace(limit) != Some(limit) {
            self.pool.set_limit(Some(limit.into()))?;
        }
        Ok(())
    }

    /// Frees `block`. False if there is none.
    fn discard(&self, block: Option<Block>, stream: u16) -> Result<bool> {
        let Some(block) = block else { return Ok(false) };
        self.pool.free(block, &self.streams[usize::from(stream)]).map_err(Error::from)?;
        Ok(true)
    }

    #[inline]
    fn try_allocate(&mut self, size: u64, stream: u16, private_pool: u16) -> Result<Option<Block>> {
        let outcome = match private_pool {
            0 => self.pool.allocate(size, &self.streams[usize::from(stream)]),
            _ => self.allocate_for_graph(size, stream, private_pool),
        };
        match outcome {
            Err(Error::OutOfMemory(_)) => Ok(None),
            other => Ok(Some(other?)),
        }
    }

    #[cold]
    fn allocate_for_graph(&mut self, size: u64, stream: u16, private_pool: u16) -> ebbpool::Result<Block> {
        if !self.graph_pools.contains_key(&private_pool) {
            self.graph_pools.insert(private_pool, self.pool.graph_pool()?);
        }
        let block = self.graph_pools[&private_pool].allocate(size, &self.streams[usize::from(stream)])?;
        // The end of a capture is what makes a graph pool keep its memory when it is short.
        drop(self.sim.device().announce_capture()?);
        Ok(block)
    }
}
