//! Records every call, for replay.
//!
//! A free takes its place in the log before it starts, and an allocation after it ends. So a free always comes
//! before any allocation that it made room for, whichever threads made them.

mod journal;
pub(crate) mod row;

use std::cell::Cell;
use std::io::Write;
use std::mem::ManuallyDrop;

use crate::base::{Error, Process, Result};
use crate::driver::Device;
use crate::resource::adaptor::Finally;
use crate::resource::{Block, FreeError, Resource, Trimmed, Wait, passes_frees_on};
use crate::stream::Stream;
use journal::Journal;
use row::Row;

/// Writes RMM's CSV log, which `ebbpool replay` reads: allocations, failed allocations and frees.
///
/// If the writer fails, the log ends there, allocations and frees go on, and [`flush`](Self::flush) reports it.
/// Dropping the adaptor flushes too, and tells standard error of a failure that nobody has heard of.
///
/// ```
/// use std::{fs::File, io::BufWriter};
/// use ebbpool::{Device, Pool, adaptor::Logging};
///
/// # let path = "/dev/null";
/// let logged = Logging::new(Pool::new(&Device::auto(0)?)?, BufWriter::new(File::create(path)?))?;
/// // Allocate and free through `logged`.
/// logged.flush()?;
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub struct Logging<R> {
    upstream: R,
    log: Log,
}

struct Log(ManuallyDrop<Journal>, Process);

impl Drop for Log {
    /// In the child of a fork, even dropping the writer could write the parent's buffered rows a second time.
    fn drop(&mut self) {
        if self.1.is_current() {
            // SAFETY: this is its last use.
            unsafe { ManuallyDrop::drop(&mut self.0) };
        }
    }
}

wraps_upstream!(Logging);

impl<R: Resource> Logging<R> {
    /// Writes the header to `writer` now, and rows as they come. It flushes after each failed allocation, so a
    /// `BufWriter` loses nothing to an abort that follows one. A bare `File` loses nothing to any.
    pub fn new(upstream: R, writer: impl Write + Send + 'static) -> Result<Self> {
        Ok(Self { upstream, log: Log(ManuallyDrop::new(Journal::new(Box::new(writer))?), Process::current()) })
    }

    /// Writes all rows so far and flushes the writer. It waits for frees that other threads have begun.
    /// Once the writer has failed, every call returns that error.
    pub fn flush(&self) -> Result<()> {
        self.device().process().check()?;
        self.log.0.flush()
    }
}

// SAFETY: the blocks are the upstream's own.
unsafe impl<R: Resource> Resource for Logging<R> {
    fn device(&self) -> &Device {
        self.upstream.device()
    }

    fn allocate_aligned(&self, size: u64, align: u64, stream: &Stream) -> Result<Block> {
        self.device().process().check()?;
        let result = self.upstream.allocate_aligned(size, align, stream);
        // In a log, a failure means a lack of memory. A program may well abort after one.
        if matches!(result, Ok(_) | Err(Error::OutOfMemory(_))) {
            self.log.0.append(Row::allocation(&result, size, stream.as_raw()), result.is_err());
        }
        result
    }

    passes_frees_on!(|self, block, how| {
        if self.device().is_inherited() {
            return Ok(());
        }
        let (row, place, done) = (Row::free(&block, how.stream.as_raw()), self.log.0.reserve(), Cell::new(None));
        let _settle = Finally(|| self.log.0.settle(place, done.take()));
        how.on(&self.upstream, block).inspect(|()| done.set(Some(row)))
    });

    fn trim_with(&self, keep: u64, wait: Wait) -> Result<Trimmed> {
        self.upstream.trim_with(keep, wait)
    }
}
