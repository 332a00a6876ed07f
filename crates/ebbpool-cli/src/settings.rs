//! The pool that a replay runs on, and what is done to it afterwards.

use clap::ValueEnum;
use ebbpool::adaptor::Tracking;
use ebbpool::{Block, Device, Pool, Release, Resource, Stream, source};

use crate::failure::Result;

/// What one pass of `--then relocate` may copy.
const RELOCATION_BUDGET: u64 = 1 << 30;

#[derive(Clone, Copy, Default)]
pub struct Settings {
    pub limit_bytes: Option<u64>,
    pub slack: Option<f64>,
    pub release: ReleaseChoice,
    pub upstream: Upstream,
    pub track: bool,
    pub then: Option<Then>,
}

#[derive(Clone, Copy, Default, ValueEnum)]
pub enum ReleaseChoice {
    /// Keep what recent demand needed, and return the rest gradually
    #[default]
    Auto,
    /// Only in a trim
    Never,
    /// The moment that it is free
    Immediate,
}

#[derive(Clone, Copy, Default, PartialEq, Eq, ValueEnum)]
pub enum Upstream {
    /// The device's pages, which can move
    #[default]
    Pages,
    /// Chunks from cuMemAlloc
    Cuda,
    /// Chunks from cudaMallocAsync
    Async,
    /// Chunks of managed memory
    Managed,
    /// Chunks of pinned host memory
    Pinned,
    /// Chunks of system memory
    System,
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

impl Settings {
    pub fn pool(&self, device: &Device) -> Result<Pool> {
        let mut builder = Pool::builder(device).release(match self.release {
            ReleaseChoice::Auto => Release::Auto,
            ReleaseChoice::Never => Release::Never,
            ReleaseChoice::Immediate => Release::Immediate,
        });
        if let Some(bytes) = self.limit_bytes {
            builder = builder.limit(bytes);
        }
        if let Some(slack) = self.slack {
            builder = builder.slack(slack);
        }
        let builder = match self.upstream {
            Upstream::Pages => builder,
            Upstream::Cuda => builder.upstream(source::Cuda::new(device)?),
            Upstream::Async => builder.upstream(source::Async::new(device)?),
            // A GPU does not count untouched managed memory, so only a limit keeps it within the device.
            Upstream::Managed => builder
                .limit(self.limit_bytes.unwrap_or(u64::MAX).min(device.memory()?.free_bytes))
                .upstream(source::Managed::new(device)?),
            Upstream::Pinned => builder.upstream(source::Pinned::new(device)?),
            Upstream::System => builder.upstream(source::System::new(device)?),
        };
        Ok(builder.build()?)
    }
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
