//! The loop that is timed: a trace's operations, put to a pool one after another.
//!
//! It is generic over its [`Watcher`], so that with none it compiles to the pool's two calls and a
//! table of blocks.

use std::time::{Duration, Instant};

use ebbpool::{Block, Error, Resource, Stream};
use ebbpool_trace::{Action, Op, Trace};

use crate::failure::Result;
use crate::progress::Progress;

/// The clock is read once a batch, and the progress bar is drawn between batches.
const BATCH: usize = 8192;

/// Sees each block while it is live. `op` gives its slot and the stream concerned.
pub trait Watcher {
    fn after_allocate(&mut self, _op: &Op, _block: &Block) -> Result<()> {
        Ok(())
    }

    fn before_free(&mut self, _op: &Op, _block: &Block) -> Result<()> {
        Ok(())
    }

    fn finish(&mut self) -> Result<()> {
        Ok(())
    }
}

/// The watcher that does nothing.
pub struct Unwatched;

impl Watcher for Unwatched {}

/// What the replay has counted for itself. Bytes are as requested.
#[derive(Clone, Default)]
pub struct Tally {
    pub live_bytes: u64,
    pub peak_live_bytes: u64,
    /// Allocations refused for lack of memory. Their frees are skipped.
    pub failed: u64,
    pub first_failure: Option<Error>,
}

pub struct Replayer<'a, R, W> {
    pool: &'a R,
    streams: &'a [Stream],
    watcher: W,
    /// By slot.
    pub blocks: Vec<Option<Block>>,
    /// A free, on its own stream, for each block that the trace leaves live.
    leftovers: Vec<Op>,
    pub tally: Tally,
}

impl<'a, R: Resource, W: Watcher> Replayer<'a, R, W> {
    /// `streams` has one for each of the trace's.
    pub fn new(pool: &'a R, streams: &'a [Stream], trace: &Trace, watcher: W) -> Self {
        let blocks = (0..trace.slots()).map(|_| None).collect();
        Self { pool, streams, watcher, blocks, leftovers: trace.leftovers(), tally: Tally::default() }
    }

    /// Replays `ops`, and returns the time that they took.
    pub fn time(&mut self, ops: &[Op], progress: &Progress) -> Result<Duration> {
        let mut time = Duration::ZERO;
        for batch in ops.chunks(BATCH) {
            let start = Instant::now();
            self.run(batch)?;
            time += start.elapsed();
            progress.advance(batch.len() as u64);
        }
        Ok(time)
    }

    // Out of line, so that every command times the same machine code.
    #[inline(never)]
    pub fn run(&mut self, ops: &[Op]) -> Result<()> {
        let Self { pool, streams, watcher, blocks, tally, .. } = self;
        let (pool, streams, blocks) = (*pool, *streams, &mut blocks[..]);
        let (mut live, mut peak) = (tally.live_bytes, tally.peak_live_bytes);
        for op in ops {
            let (slot, stream) = (&mut blocks[op.slot as usize], &streams[usize::from(op.stream)]);
            match op.action {
                Action::Allocate => match pool.allocate(op.size, stream) {
                    Ok(block) => {
                        live += op.size;
                        peak = peak.max(live);
                        watcher.after_allocate(op, slot.insert(block))?;
                    }
                    Err(error) => tally.refused(error)?,
                },
                Action::Free => {
                    let Some(block) = slot.take() else { continue };
                    watcher.before_free(op, &block)?;
                    live -= block.size();
                    pool.free(block, stream)?;
                }
            }
        }
        (tally.live_bytes, tally.peak_live_bytes) = (live, peak);
        Ok(())
    }

    /// Frees what a whole pass has left live, and returns how many blocks that can be.
    pub fn free_leftovers(&mut self) -> Result<usize> {
        let leftovers = std::mem::take(&mut self.leftovers);
        let result = self.run(&leftovers);
        self.leftovers = leftovers;
        result.map(|()| self.leftovers.len())
    }

    /// Frees the blocks still live, so that the watcher sees those too, and asks for its verdict.
    pub fn finish(mut self) -> Result<()> {
        self.free_leftovers()?;
        self.watcher.finish()
    }
}

impl Tally {
    /// For a measurement that means nothing once an allocation has failed.
    pub fn require_no_failure(&self) -> Result<()> {
        self.first_failure.clone().map_or(Ok(()), |error| Err(error.into()))
    }

    #[cold]
    fn refused(&mut self, error: Error) -> Result<()> {
        if !matches!(error, Error::OutOfMemory(_)) {
            return Err(error.into());
        }
        self.failed += 1;
        self.first_failure.get_or_insert(error);
        Ok(())
    }
}
