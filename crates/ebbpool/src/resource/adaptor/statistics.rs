//! Counts blocks and bytes, overall and in scopes.
//!
//! A block is counted from after its allocation until before its free, so memory that passes from one thread to
//! another is never counted twice in a peak.

use crate::base::{Mutex, Process, Result, locked};
use crate::driver::Device;
use crate::resource::{Block, FreeError, Resource, Trimmed, Wait, passes_frees_on};
use crate::stream::Stream;

/// Counts what passes through it, exactly, on any number of streams and threads.
///
/// ```
/// use ebbpool::{Device, Pool, Resource, Stream, adaptor::Statistics};
///
/// let device = Device::auto(0)?;
/// let (counted, stream) = (Statistics::new(Pool::new(&device)?), Stream::new(&device)?);
/// let weights = counted.allocate(5000, &stream)?;
///
/// let step = counted.scope();
/// counted.free(counted.allocate(300, &stream)?, &stream)?;
/// assert_eq!((step.tally().peak_live_bytes, counted.tally().peak_live_bytes), (300, 5300));
/// # Ok::<(), ebbpool::Error>(())
/// ```
pub struct Statistics<R> {
    upstream: R,
    tallies: Mutex<Tallies>,
}

wraps_upstream!(Statistics);

/// What happened since a [`Statistics`] or a [`StatisticsScope`] began. Sizes are as requested, and empty blocks do not count.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Tally {
    /// Bytes allocated, less bytes freed. Negative in a scope that has freed more than it allocated.
    pub live_bytes: i64,
    /// The highest that `live_bytes` has been.
    pub peak_live_bytes: u64,
    /// Bytes allocated.
    pub total_bytes: u64,
    /// Blocks allocated, less blocks freed.
    pub live_blocks: i64,
    /// The highest that `live_blocks` has been.
    pub peak_live_blocks: u64,
    /// Blocks allocated.
    pub total_blocks: u64,
}

impl Tally {
    fn allocated(&mut self, size: u64) {
        self.total_bytes = self.total_bytes.saturating_add(size);
        self.total_blocks += 1;
        self.raise(size);
    }

    fn raise(&mut self, size: u64) {
        self.live_bytes = self.live_bytes.wrapping_add_unsigned(size);
        self.live_blocks += 1;
        self.peak_live_bytes = self.peak_live_bytes.max(self.live_bytes.try_into().unwrap_or(0));
        self.peak_live_blocks = self.peak_live_blocks.max(self.live_blocks.try_into().unwrap_or(0));
    }

    /// Wraps, so that `raise` undoes it even for the absurd size of a block that the upstream then refuses.
    fn lower(&mut self, size: u64) {
        self.live_bytes = self.live_bytes.wrapping_sub_unsigned(size);
        self.live_blocks -= 1;
    }
}

#[derive(Debug, Default)]
struct Tallies {
    whole: Tally,
    /// The open scopes, by their rising numbers.
    scopes: Vec<(u64, Tally)>,
    newest: u64,
}

impl Tallies {
    /// Changes the overall tally and those of the scopes up to `newest`, and returns the newest scope's number.
    fn change(&mut self, newest: u64, change: impl Fn(&mut Tally)) -> u64 {
        change(&mut self.whole);
        self.scopes.iter_mut().filter(|(number, _)| *number <= newest).for_each(|(_, tally)| change(tally));
        self.newest
    }

    fn position(&self, number: u64) -> usize {
        self.scopes.partition_point(|&(other, _)| other < number)
    }
}

impl<R: Resource> Statistics<R> {
    /// Counts from zero.
    pub fn new(upstream: R) -> Self {
        Self { upstream, tallies: Mutex::default() }
    }

    /// The statistics since it was made.
    pub fn tally(&self) -> Tally {
        if self.device().is_inherited() { Tally::default() } else { locked(&self.tallies).whole }
    }

    /// Starts another count from zero, which lasts until the result is dropped.
    pub fn scope(&self) -> StatisticsScope<'_> {
        let process = self.device().process();
        if !process.is_current() {
            return StatisticsScope { tallies: &self.tallies, number: 0, process };
        }
        let mut tallies = locked(&self.tallies);
        tallies.newest += 1;
        let number = tallies.newest;
        tallies.scopes.push((number, Tally::default()));
        StatisticsScope { tallies: &self.tallies, number, process }
    }
}

/// A count of every thread's calls while it exists. Scopes may nest or overlap, and each sees all the calls.
#[derive(Debug)]
#[must_use = "a scope ends when it is dropped"]
pub struct StatisticsScope<'a> {
    tallies: &'a Mutex<Tallies>,
    number: u64,
    process: Process,
}

impl StatisticsScope<'_> {
    /// The statistics since it began.
    pub fn tally(&self) -> Tally {
        if !self.process.is_current() {
            return Tally::default();
        }
        let tallies = locked(self.tallies);
        tallies.scopes[tallies.position(self.number)].1
    }
}

impl Drop for StatisticsScope<'_> {
    fn drop(&mut self) {
        if !self.process.is_current() {
            return;
        }
        let mut tallies = locked(self.tallies);
        let position = tallies.position(self.number);
        tallies.scopes.remove(position);
    }
}

// SAFETY: the blocks are the upstream's own.
unsafe impl<R: Resource> Resource for Statistics<R> {
    fn device(&self) -> &Device {
        self.upstream.device()
    }

    fn allocate_aligned(&self, size: u64, align: u64, stream: &Stream) -> Result<Block> {
        self.device().process().check()?;
        let block = self.upstream.allocate_aligned(size, align, stream)?;
        if size > 0 {
            locked(&self.tallies).change(u64::MAX, |tally| tally.allocated(size));
        }
        Ok(block)
    }

    passes_frees_on!(|self, block, how| {
        let size = block.size();
        if size == 0 || self.device().is_inherited() {
            return how.on(&self.upstream, block);
        }
        let newest = locked(&self.tallies).change(u64::MAX, |tally| tally.lower(size));
        how.on(&self.upstream, block).inspect_err(|_| {
            locked(&self.tallies).change(newest, |tally| tally.raise(size));
        })
    });

    fn trim_with(&self, keep: u64, wait: Wait) -> Result<Trimmed> {
        self.upstream.trim_with(keep, wait)
    }
}
