//! Follows the recorded program's heap, to match each free with its allocation.
//!
//! Addresses are reused, so a pointer stands for a block only while that block is live. The maps have a random seed,
//! so no pattern of pointers makes them slow.

use std::collections::hash_map::Entry;

use foldhash::HashMap;

use super::columns::{Event, StreamKey, Verb};
use crate::builder::{Builder, Live};
use crate::streams::Streams;

pub(super) enum Outcome {
    Allocated,
    Failed,
    Other,
}

#[derive(Default)]
pub(super) struct Heap {
    pub trace: Builder,
    pub streams: Streams<StreamKey>,
    live: HashMap<u64, Live>,
    /// How many allocations of size 0 each pointer stands for. It may be a live block's as well.
    empty: HashMap<u64, u64>,
}

impl Heap {
    /// `name` is asked for the name of a stream that is new.
    #[inline]
    pub fn apply(&mut self, event: &Event, name: impl FnOnce(&StreamKey) -> String) -> Result<Outcome, String> {
        match (event.verb, event.pointer, event.size) {
            (Verb::Free, 0, _) | (Verb::Allocate | Verb::Reallocate, 0, 0) => {}
            (Verb::Fail, ..) | (_, 0, _) => {
                self.trace.figures().recorded_failures += 1;
                return Ok(Outcome::Failed);
            }
            // Beyond this, the size on a free is not relied on: the oldest logs give 0 for all.
            (Verb::Free, pointer, 0) if self.free_empty(pointer) => {}
            (Verb::Free, pointer, _) => match self.live.remove(&pointer) {
                Some(block) => self.trace.free(block, self.streams.number(event.stream, name)?),
                None => self.trace.figures().unmatched_frees += 1,
            },
            (_, pointer, 0) => *self.empty.entry(pointer).or_default() += 1,
            (verb, pointer, size) => {
                let stream = self.streams.number(event.stream, name)?;
                match self.live.remove(&pointer) {
                    Some(earlier) if verb == Verb::Reallocate => self.trace.free(earlier, stream),
                    Some(earlier) => self.trace.free_missing(earlier),
                    None => {}
                }
                self.live.insert(pointer, self.trace.try_allocate(size, stream)?);
                return Ok(Outcome::Allocated);
            }
        }
        Ok(Outcome::Other)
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
}
