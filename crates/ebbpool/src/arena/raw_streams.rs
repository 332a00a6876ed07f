//! The slots of the raw streams that have an arena. It changes only under the state lock.

use std::collections::VecDeque;
use std::sync::PoisonError;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use rustc_hash::FxHashMap;

use crate::base::{Result, RwLock};
use crate::driver::StreamId;
use crate::stream::{OwnerId, Slot};
use crate::tuning::RAW_ARENAS;

const HINTS: usize = 4 * RAW_ARENAS;
const NO_HINT: u64 = u64::MAX;
const SLOTS: u64 = OwnerId::SLOTS as u64;

pub(super) struct RawStreamTable {
    streams: RwLock<RawStreams>,
    /// Copies of entries, each `id * SLOTS + slot`, so that threads need not share even a read lock.
    hints: [AtomicU64; HINTS],
}

#[derive(Default)]
struct RawStreams {
    slots: FxHashMap<StreamId, Slot>,
    /// The order of eviction, and each one's count of operations when it was last spared.
    queue: VecDeque<(StreamId, u64)>,
}

impl RawStreamTable {
    pub fn new() -> Self {
        Self { streams: RwLock::default(), hints: [const { AtomicU64::new(NO_HINT) }; HINTS] }
    }

    /// Without the state lock it may be out of date, so the arena has the last word.
    #[inline(always)]
    pub fn slot_of(&self, id: StreamId) -> Option<usize> {
        match self.hint(id).load(Relaxed) {
            hint if hint != NO_HINT && hint / SLOTS == id.0 => Some((hint % SLOTS) as usize),
            _ => self.look_up(id),
        }
    }

    #[cold]
    fn look_up(&self, id: StreamId) -> Option<usize> {
        // The hint is written under the lock, so that it cannot outlast the entry.
        let streams = self.streams.read().unwrap_or_else(PoisonError::into_inner);
        let slot = streams.slots.get(&id)?.index();
        self.hint(id).store(id.0.checked_mul(SLOTS).map_or(NO_HINT, |high| high + slot as u64), Relaxed);
        Some(slot)
    }

    fn hint(&self, id: StreamId) -> &AtomicU64 {
        &self.hints[id.0 as usize % HINTS]
    }

    /// Returns the new slot. To make room, it unbinds the oldest stream whose number of `operations` has not changed.
    pub fn insert(
        &self,
        id: StreamId,
        operations: impl Fn(usize) -> u64,
        mut unbind: impl FnMut(usize),
    ) -> Result<usize> {
        let mut raw = self.streams.write().unwrap_or_else(PoisonError::into_inner);
        let mut spared = 0;
        while raw.queue.len() >= RAW_ARENAS
            && let Some((old, seen)) = raw.queue.pop_front()
        {
            let slot = raw.slots[&old].index();
            let count = operations(slot);
            if count != seen && spared < RAW_ARENAS {
                raw.queue.push_back((old, count));
                spared += 1;
            } else {
                unbind(slot);
                self.hint(old).store(NO_HINT, Relaxed);
                raw.slots.remove(&old);
            }
        }
        let slot = Slot::new();
        let index = slot.checked_index()?;
        raw.slots.insert(id, slot);
        raw.queue.push_back((id, 0));
        Ok(index)
    }
}
