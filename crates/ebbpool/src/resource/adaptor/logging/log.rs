//! The log itself, apart from whatever allocates.
//!
//! A free takes its place in the log before it starts, and an allocation after it ends. So a free always comes
//! before any allocation that it made room for, whichever threads made them.

use std::cell::Cell;
use std::io::Write;
use std::mem::ManuallyDrop;

use super::journal::Journal;
use super::row::{Action, Row};
use crate::block::{Block, FreeError};
use crate::error::Result;
use crate::fork::Process;
use crate::resource::adaptor::Finally;

/// For the C interface, which has more ways to allocate and free than a resource, and not part of this crate's.
#[doc(hidden)]
pub struct Log(ManuallyDrop<Journal>, Process);

impl Log {
    pub fn new(writer: impl Write + Send + 'static) -> Result<Self> {
        Journal::new(Box::new(writer)).map(|journal| Self(ManuallyDrop::new(journal), Process::current()))
    }

    /// Call it before anyone can free the block.
    pub fn allocated(&self, result: &Result<Block>, size: u64, stream: usize) {
        self.0.append(match result {
            Ok(block) => Row::now(Action::Allocate, block.address(), size, stream),
            Err(_) => Row::now(Action::Fail, 0, size, stream),
        });
    }

    /// Runs `free`, and records it if it succeeds.
    pub fn free(
        &self,
        block: Block,
        stream: usize,
        free: impl FnOnce(Block) -> Result<(), FreeError>,
    ) -> Result<(), FreeError> {
        let row = Row::now(Action::Free, block.address(), block.size(), stream);
        let (place, done) = (self.0.reserve(), Cell::new(None));
        let _settle = Finally(|| self.0.settle(place, done.take()));
        free(block).inspect(|()| done.set(Some(row)))
    }

    pub fn flush(&self) -> Result<()> {
        self.0.flush()
    }
}

impl Drop for Log {
    /// In the child of a fork, even dropping the writer could write the parent's buffered rows a second time.
    fn drop(&mut self) {
        if self.1.is_current() {
            // SAFETY: this is its last use.
            unsafe { ManuallyDrop::drop(&mut self.0) };
        }
    }
}
