//! Follows the recorded program's heap, to match each free with its allocation.
//!
//! Addresses are reused, so a pointer stands for a block only while that block is live.

use std::collections::hash_map::Entry;

use rustc_hash::FxHashMap;

use super::columns::{Event, StreamKey, Verb};
use crate::builder::{Builder, Live};
use crate::{Trace, limits};

#[derive(Default)]
pub(super) struct Heap {
    trace: Builder,
    live: FxHashMap<u64, Live>,
    /// How many allocations of size 0 each pointer stands for. It may be a live block's as well.
    empty: FxHashMap<u64, u64>,
    streams: FxHashMap<StreamKey, u16>,
}

impl Heap {
    #[inline]
    pub fn apply(&mut self, event: &Event) -> Result<(), String> {
        match (event.verb, event.pointer, event.size) {
            (Verb::Free, 0, _) | (Verb::Allocate | Verb::Reallocate, 0, 0) => {}
            (Verb::Fail, ..) | (_, 0, _) => self.trace.figures().recorded_failures += 1,
            (Verb::Free, ..) => self.free(event)?,
            (_, pointer, 0) => *self.empty.entry(pointer).or_default() += 1,
            _ => self.allocate(event)?,
        }
        if self.trace.op_count() + self.empty.len() > limits::OPS {
            return Err(format!("more than the limit of {} operations", limits::OPS));
        }
        Ok(())
    }

    pub fn finish(self) -> Trace {
        self.trace.finish()
    }

    fn allocate(&mut self, event: &Event) -> Result<(), String> {
        let stream = self.stream(event.stream)?;
        if let Some(earlier) = self.live.remove(&event.pointer) {
            if event.verb == Verb::Reallocate {
                self.trace.free(earlier, stream);
            } else {
                self.trace.figures().missing_frees += 1;
                let its_own = earlier.stream();
                self.trace.free(earlier, its_own);
            }
        }
        if self.trace.live_bytes().checked_add(event.size).is_none() {
            return Err(format!("Size {} takes the live bytes past 64 bits", event.size));
        }
        self.live.insert(event.pointer, self.trace.allocate(event.size, stream));
        Ok(())
    }

    /// The size on a free is not relied on: the oldest logs give 0 for all.
    fn free(&mut self, event: &Event) -> Result<(), String> {
        if event.size == 0 && self.free_empty(event.pointer) {
            return Ok(());
        }
        match self.live.remove(&event.pointer) {
            Some(block) => {
                let stream = self.stream(event.stream)?;
                self.trace.free(block, stream);
            }
            None => self.trace.figures().unmatched_frees += 1,
        }
        Ok(())
    }

    fn free_empty(&mut self, pointer: u64) -> bool {
        let Entry::Occupied(mut count) = self.empty.entry(pointer) else {
            return false;
        };
        *count.get_mut() -= 1;
        if *count.get() == 0 {
            count.remove();
        }
        true
    }

    /// Streams are numbered in the order of their first operation.
    fn stream(&mut self, key: StreamKey) -> Result<u16, String> {
        const _: () = assert!(limits::STREAMS <= u16::MAX as usize);
        let next = self.streams.len();
        match self.streams.entry(key) {
            Entry::Occupied(known) => Ok(*known.get()),
            Entry::Vacant(new) if next < limits::STREAMS => Ok(*new.insert(next as u16)),
            Entry::Vacant(_) => Err(format!("more than the limit of {} streams", limits::STREAMS)),
        }
    }
}
