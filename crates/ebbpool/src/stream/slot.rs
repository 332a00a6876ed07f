//! Small numbers for streams, so that a pool finds a stream's arena by index.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use super::owner::OwnerId;
use crate::base::{Error, PerProcess, Process, Result};

/// A number that no other `Slot` in the process has. The lowest spare one is handed out first.
#[derive(Debug)]
pub(crate) struct Slot(usize, Process);

/// How many numbers there have been, and those now spare.
static SLOTS: PerProcess<(usize, BinaryHeap<Reverse<usize>>)> = PerProcess::new();

impl Slot {
    pub fn new() -> Self {
        let (made, spare) = &mut *SLOTS.lock();
        Self(spare.pop().map_or_else(|| std::mem::replace(made, *made + 1), |Reverse(index)| index), Process::current())
    }

    pub fn index(&self) -> usize {
        self.0
    }

    /// The index, unless it is too large for an [`OwnerId`].
    pub fn checked_index(&self) -> Result<usize> {
        let too_many =
            || Error::Unavailable(format!("more than {} streams are in use at once: drop some", OwnerId::SLOTS));
        Some(self.0).filter(|&index| index < OwnerId::SLOTS).ok_or_else(too_many)
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        if self.1.is_current() {
            SLOTS.lock().1.push(Reverse(self.0));
        }
    }
}

#[cfg(test)]
mod tests {
    use std::mem::ManuallyDrop;

    use super::*;

    #[test]
    fn a_slot_that_an_owner_cannot_name_is_refused() {
        let index = |index| ManuallyDrop::new(Slot(index, Process::current())).checked_index().ok();
        assert_eq!([OwnerId::SLOTS - 1, OwnerId::SLOTS].map(index), [Some(OwnerId::SLOTS - 1), None]);
    }
}
