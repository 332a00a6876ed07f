//! Small numbers for streams, so that a pool finds a stream's arena by index.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::sync::Mutex;

use crate::fork::Process;
use crate::lock::locked;

/// A number that no other `Slot` in the process has. The lowest spare one is handed out first.
#[derive(Debug)]
pub(crate) struct Slot(usize, Process);

/// How many numbers there have been, and those now spare.
static SLOTS: Mutex<(usize, BinaryHeap<Reverse<usize>>)> = Mutex::new((0, BinaryHeap::new()));

impl Slot {
    pub fn new() -> Self {
        let (made, spare) = &mut *locked(&SLOTS);
        Self(spare.pop().map_or_else(|| std::mem::replace(made, *made + 1), |Reverse(index)| index), Process::current())
    }

    pub fn index(&self) -> usize {
        self.0
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        if self.1.is_current() {
            locked(&SLOTS).1.push(Reverse(self.0));
        }
    }
}
