//! Records every call, for replay.

mod journal;
mod log;
mod row;

use std::io::Write;

use crate::block::{Block, FreeError};
use crate::device::Device;
use crate::error::Result;
use crate::resource::{Resource, Trimmed, Wait, passes_frees_on};
use crate::stream::Stream;
pub use log::Log;

/// Writes RMM's CSV log, which `ebbpool replay` reads: allocations, failed allocations and frees.
///
/// If the writer fails, the log ends there, allocations and frees go on, and [`flush`](Self::flush) reports it.
/// Dropping the adaptor flushes too, but cannot report.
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

wraps_upstream!(Logging);

impl<R: Resource> Logging<R> {
    /// Writes the header to `writer` now, and rows as they come. Give a file a `BufWriter`.
    pub fn new(upstream: R, writer: impl Write + Send + 'static) -> Result<Self> {
        Ok(Self { upstream, log: Log::new(writer)? })
    }

    /// Writes all rows so far and flushes the writer. It waits for frees that other threads have begun.
    /// Once the writer has failed, every call returns that error.
    pub fn flush(&self) -> Result<()> {
        self.device().process().check()?;
        self.log.flush()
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
        self.log.allocated(&result, size, stream.as_raw());
        result
    }

    passes_frees_on!(|self, block, how| {
        if self.device().is_inherited() {
            return Ok(());
        }
        self.log.free(block, how.stream.as_raw(), |block| how.on(&self.upstream, block))
    });

    fn trim_with(&self, keep: u64, wait: Wait) -> Result<Trimmed> {
        self.upstream.trim_with(keep, wait)
    }
}
