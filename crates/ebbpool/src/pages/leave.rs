//! Releasing a handle in three steps, so that the driver calls in the middle need no lock.

use super::chores::Chore;
use super::{Pages, ViewId};
use crate::backend::Handle;
use crate::error::Result;
use crate::meter::Meter;
use crate::range::Range;

/// A handle that the pages have let go of. It still counts as held, and its addresses as taken.
pub(crate) struct Leaving {
    handle: Handle,
    /// Its aliases, and last its home.
    mappings: Vec<Range>,
    /// How many of the unmappings and the release are done.
    done: usize,
}

impl Leaving {
    /// # Safety
    /// All work on the handle's memory must be over, and there must be no more.
    pub unsafe fn release(&mut self, meter: &Meter) -> Result<()> {
        while self.done <= self.mappings.len() {
            // SAFETY: the caller's promise. The release comes after the last unmapping.
            unsafe {
                match self.mappings.get(self.done) {
                    Some(&mapping) => meter.memory_call().unmap(mapping)?,
                    None => meter.memory_call().release(&self.handle)?,
                }
            }
            self.done += 1;
        }
        Ok(())
    }
}

impl Pages {
    /// Lets go of the handle at `home`, and adds the views that show it to `spoiled`. No chore may be waiting.
    pub fn detach(&mut self, home: Range, spoiled: &mut Vec<ViewId>) -> Leaving {
        let (handle, aliases) = self.forget(home.at);
        spoiled.extend(aliases.iter().map(|&(_, view)| view));
        let mappings = aliases.iter().map(|&(at, _)| Range::new(at, home.len())).chain([home]).collect();
        Leaving { handle, mappings, done: 0 }
    }

    /// Accounts for as much of a release as was done. Returns the handle's home if it is still mapped there,
    /// and so is in service again.
    pub fn conclude(&mut self, Leaving { handle, mut mappings, done }: Leaving) -> Option<Range> {
        let released = done > mappings.len();
        mappings.drain(..done.min(mappings.len())).for_each(|range| self.vacate(range));
        let home = mappings.pop();
        self.chores.extend(mappings.into_iter().map(Chore::Unmap));
        match home {
            Some(home) => self.enrol(home.at, handle),
            None if released => self.held -= handle.len(),
            None => self.chores.push_back(Chore::Release(handle)),
        }
        home
    }
}
