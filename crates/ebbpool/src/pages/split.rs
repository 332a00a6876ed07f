//! Replacing a handle by smaller ones, at the same addresses and with the same contents.
//!
//! The small ones are made and filled at scratch addresses first, so the bytes are whole in one place or the
//! other at every step.

use super::chores::Chore;
use super::{Pages, ViewId, Zone};
use crate::backend::{Await, RawStream, Work};
use crate::error::Result;
use crate::range::Range;

/// A stretch of the old handle to keep, and the scratch home of the handle that replaces it.
#[derive(Clone, Copy)]
struct Part {
    offset: u64,
    scratch: Range,
}

impl Part {
    fn from(self, base: u64) -> Range {
        Range::new(base + self.offset, self.scratch.len())
    }
}

impl Pages {
    /// Gives each of `kept`, which are whole pages of the handle at `home`, a handle of its own, and releases
    /// the rest. Returns the views that showed the old one. After an error, the old one is as it was.
    ///
    /// # Safety
    /// No work may use the handle's memory meanwhile, and none may ever use the pages that are not kept. `stream`
    /// must outlive these pages.
    pub unsafe fn split(&mut self, home: Range, kept: &[Range], stream: RawStream) -> Result<Vec<ViewId>> {
        self.do_chores()?;
        let mut parts = Vec::new();
        // SAFETY: the caller's promise.
        let done = unsafe { self.copy_out(home, kept, stream, &mut parts).and_then(|()| self.swap(home, &parts)) };
        if let Err(error) = done {
            parts.iter().for_each(|part| self.discard(part.scratch));
            // Twice, as live memory may be unmapped.
            let _ = self.do_chores();
            return self.repair().and(Err(error));
        }
        let (old, aliases) = self.forget(home.at);
        for base in aliases.iter().map(|&(at, _)| at).chain([home.at]) {
            self.vacate(Range::new(base, home.len()));
            parts.iter().for_each(|part| self.occupy(&[part.from(base)]));
        }
        for part in parts {
            let (handle, _) = self.forget(part.scratch.at);
            self.chores.push_back(Chore::Unmap(part.scratch));
            self.enrol(part.from(home.at).at, handle);
            aliases.iter().for_each(|&(at, view)| self.add_alias(part.from(at).at, part.from(home.at).at, view));
        }
        self.chores.push_back(Chore::Release(old));
        let _ = self.do_chores();
        Ok(aliases.into_iter().map(|(_, view)| view).collect())
    }

    unsafe fn copy_out(&mut self, home: Range, kept: &[Range], stream: RawStream, parts: &mut Vec<Part>) -> Result<()> {
        for run in kept {
            let scratch = self.find_room(Zone::Views, run.len(), self.meter.device.page_size())?;
            self.grow(scratch, run.len())?;
            parts.push(Part { offset: run.at - home.at, scratch });
        }
        let copy = |part: &Part| Work::Copy { to: part.scratch.at, from: part.from(home.at) };
        // SAFETY: both ranges are mapped, and no other work uses them.
        (parts.iter().try_for_each(|part| unsafe { self.meter.memory_call().submit(copy(part), stream) }))
            .and_then(|()| self.meter.fence_call().synchronize(Await::Stream(stream)))
            .inspect_err(|_| self.chores.push_back(Chore::Synchronize(stream)))
    }

    /// Maps `parts` wherever the old handle is mapped, or else lists the chores that put it back.
    unsafe fn swap(&mut self, home: Range, parts: &[Part]) -> Result<()> {
        let mut undo = Vec::new();
        let swapped = self.handles[&home.at].aliases.iter().chain([&home.at]).try_for_each(|&base| {
            let old = Range::new(base, home.len());
            // SAFETY: it is one of our mappings, and no work uses it.
            unsafe { self.meter.memory_call().unmap(old) }?;
            undo.extend([Chore::Grant(old), Chore::Restore { at: base, home: home.at }]);
            parts.iter().try_for_each(|part| {
                let new = part.from(base);
                // SAFETY: these addresses were unmapped just now.
                unsafe { self.meter.memory_call().map(new.at, &self.handles[&part.scratch.at].handle) }?;
                undo.push(Chore::Withdraw(new));
                self.grant(new)
            })
        });
        swapped.inspect_err(|_| self.chores.extend(undo.into_iter().rev()))
    }
}
