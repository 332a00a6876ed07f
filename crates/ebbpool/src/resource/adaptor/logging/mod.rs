//! Records every call, for replay.
//!
//! A free takes its place in the log before it starts, and an allocation after it ends. So a free always comes
//! before any allocation that it made room for, whichever threads made them.

mod journal;
mod row;

use std::cell::Cell;
use std::io::Write;

use super::Finally;
use crate::block::{Block, FreeError};
use crate::device::Device;
use crate::error::Result;
use crate::resource::{Resource, Trimmed, Wait};
use crate::stream::Stream;
use journal::Journal;
use row::{Action, Row};

/// Writes RMM's CSV log, which `ebbpool replay` reads: allocations, failed allocations and frees.
///
/// If the writer fails, the log ends there, allocations and frees go on, and [`flush`](Self::flush) reports it.
/// Dropping the adaptor flushes too, but cannot report.
///
/// ```no_run
/// use std::{fs::File, io::BufWriter};
/// use ebbpool::{Device, Pool, adaptor::Logging};
///
/// let logged = Logging::new(Pool::new(&Device::auto(0)?)?, BufWriter::new(File::create("run.csv")?))?;
/// // Allocate and free through `logged`.
/// logged.flush()?;
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub struct Logging<R> {
    upstream: R,
    journal: Journal,
}

wraps_upstream!(Logging);

impl<R: Resource> Logging<R> {
    /// Writes the header to `writer` now, and rows as they come. Give a file a `BufWriter`.
    pub fn new(upstream: R, writer: impl Write + Send + 'static) -> Result<Self> {
        Ok(Self { upstream, journal: Journal::new(Box::new(writer))? })
    }

    /// Writes all rows so far and flushes the writer. It waits for frees that other threads have begun.
    /// Once the writer has failed, every call returns that error.
    pub fn flush(&self) -> Result<()> {
        self.journal.flush()
    }
}

// SAFETY: the blocks are the upstream's own.
unsafe impl<R: Resource> Resource for Logging<R> {
    fn device(&self) -> &Device {
        self.upstream.device()
    }

    fn allocate_aligned(&self, size: u64, align: u64, stream: &Stream) -> Result<Block> {
        let result = self.upstream.allocate_aligned(size, align, stream);
        self.journal.append(match &result {
            Ok(block) => Row::now(Action::Allocate, block.address(), size, stream),
            Err(_) => Row::now(Action::Fail, 0, size, stream),
        });
        result
    }

    fn free(&self, block: Block, stream: &Stream) -> Result<(), FreeError> {
        let row = Row::now(Action::Free, block.address(), block.size(), stream);
        let (place, done) = (self.journal.reserve(), Cell::new(None));
        let _settle = Finally(|| self.journal.settle(place, done.take()));
        self.upstream.free(block, stream).inspect(|()| done.set(Some(row)))
    }

    fn trim_with(&self, keep: u64, wait: Wait) -> Result<Trimmed> {
        self.upstream.trim_with(keep, wait)
    }
}
