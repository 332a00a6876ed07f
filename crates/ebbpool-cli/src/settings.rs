//! The pool that a replay runs on, and what is done to it afterwards.

use clap::ValueEnum;
use ebbpool::adaptor::Tracking;
use ebbpool::{Block, Pool, Resource, Stream};

use crate::failure::Result;

/// What one pass of `--then relocate` may copy.
const RELOCATION_BUDGET: u64 = 1 << 30;

#[derive(Default)]
pub struct Settings {
    /// As the user gave it, for the result.
    pub limit_bytes: Option<u64>,
    pub pool: ebbpool_settings::Settings,
    pub track: bool,
    pub then: Option<Then>,
}

#[derive(Clone, Copy, ValueEnum)]
pub enum Then {
    /// Return what is wholly free
    Trim,
    /// Also split partly used handles
    Compact,
    /// Pack the live blocks together
    Relocate,
}

/// A pool, as a replay reaches it: directly or through an adaptor.
pub trait Stack: Resource {
    fn pool(&self) -> &Pool;

    /// One pass. Returns the bytes copied.
    fn relocate(&self, blocks: Vec<&mut Block>, stream: &Stream) -> ebbpool::Result<u64>;
}

impl Stack for Pool {
    fn pool(&self) -> &Pool {
        self
    }

    fn relocate(&self, blocks: Vec<&mut Block>, stream: &Stream) -> ebbpool::Result<u64> {
        let budget = blocks.iter().map(|block| block.size()).fold(RELOCATION_BUDGET, u64::max);
        Ok(self.relocate(blocks, budget, stream)?.copied_bytes)
    }
}

impl Stack for Tracking<Pool> {
    fn pool(&self) -> &Pool {
        self.upstream()
    }

    fn relocate(&self, blocks: Vec<&mut Block>, stream: &Stream) -> ebbpool::Result<u64> {
        self.relocating(blocks, |real| Stack::relocate(self.upstream(), real.iter_mut().collect(), stream))
    }
}

impl Then {
    /// Gives memory back, ending with a trim to 0. `blocks` are the ones still live, on any of `streams`.
    pub fn run(self, stack: &impl Stack, blocks: &mut [Option<Block>], streams: &[Stream]) -> Result<()> {
        match (self, streams.first()) {
            // SAFETY: this thread is the only one that queues work, and no block is shared.
            (Self::Compact, _) => _ = unsafe { stack.pool().compact() }?,
            (Self::Relocate, Some(first)) => {
                streams.iter().try_for_each(Stream::synchronize)?;
                while stack.relocate(blocks.iter_mut().flatten().collect(), first)? > 0 {}
            }
            _ => {}
        }
        stack.trim(0)?;
        Ok(())
    }
}
