//! Driver calls that must be made in order, and that wait here for as long as the driver refuses them.

use super::Pages;
use crate::backend::{Await, Handle, RawStream};
use crate::error::{Error, Result};
use crate::range::Range;

/// A chore is listed only once its memory is out of use, or is behind a `Synchronize`.
pub(super) enum Chore {
    /// Unmaps addresses, which are then vacant.
    Unmap(Range),
    /// Comes after the handle's unmappings.
    Release(Handle),
    /// Unmaps addresses that a `Restore` will map again.
    Withdraw(Range),
    /// Maps the handle from `home` where it was.
    Restore {
        at: u64,
        home: u64,
    },
    Grant(Range),
    /// Waits for the copies of a split, which are the only work on their stream.
    Synchronize(RawStream),
}

impl Pages {
    /// Works through the chores, and stops at the first that fails.
    pub fn do_chores(&mut self) -> Result<()> {
        while let Some(chore) = self.chores.pop_front() {
            // SAFETY: the memory is out of use, and the order keeps a handle from being released while it is
            // mapped, and addresses from being mapped twice.
            let done = unsafe {
                match &chore {
                    Chore::Unmap(range) | Chore::Withdraw(range) => self.meter.memory_call().unmap(*range),
                    Chore::Release(handle) => self.meter.memory_call().release(handle),
                    Chore::Restore { at, home } => self.meter.memory_call().map(*at, &self.handles[home].handle),
                    Chore::Grant(range) => self.grant(*range),
                    Chore::Synchronize(stream) => self.meter.fence_call().synchronize(Await::Stream(*stream)),
                }
            };
            if let Err(cause) = done {
                self.chores.push_front(chore);
                return Err(if self.is_stranded() { stranded(&cause) } else { cause });
            }
            match chore {
                Chore::Unmap(range) => self.vacate(range),
                Chore::Release(handle) => self.held -= handle.len(),
                _ => {}
            }
        }
        Ok(())
    }

    /// Tries again to map what a failed split left unmapped. Until then, nothing else may change.
    pub fn repair(&mut self) -> Result<()> {
        match self.is_stranded().then(|| self.do_chores()) {
            Some(failed) if self.is_stranded() => failed,
            _ => Ok(()),
        }
    }

    /// The held bytes that wait for a chore, and so back no address.
    pub fn unreleased(&self) -> u64 {
        self.chores.iter().map(|chore| if let Chore::Release(handle) = chore { handle.len() } else { 0 }).sum()
    }

    fn is_stranded(&self) -> bool {
        self.chores.iter().any(|chore| matches!(chore, Chore::Grant(_)))
    }
}

fn stranded(cause: &Error) -> Error {
    Error::Damaged(format!(
        "compacting unmapped some live memory, and the driver will not map it again: {cause}. Its bytes are kept. \
         Use none of the pool's memory until a trim succeeds, which maps it again"
    ))
}
