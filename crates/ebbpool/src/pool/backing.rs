//! The held memory as *units*: handles or chunks, whichever the pool has. A unit comes and goes only whole.

use crate::backend::Memory;
use crate::error::Result;
use crate::pages::Zone;
use crate::range::{self, Range};
use crate::size::Size;

use super::central::Central;
use super::request::Class;
use super::table::Arenas;
use super::unowned::Batch;

impl Central {
    pub fn held(&self) -> u64 {
        if self.policy.chunked { self.chunks.bytes() + self.transfers.leaving } else { self.pages.held() }
    }

    /// How much more may be held under `ceiling`.
    pub fn room_under(&self, ceiling: u64) -> u64 {
        ceiling.saturating_sub(self.held() + self.transfers.arriving)
    }

    /// As `room_under`, with `headroom` left on the device. The device is asked only if there could be `need` bytes.
    pub fn room_for(&mut self, need: u64, ceiling: u64, headroom: u64) -> Result<u64> {
        let allowed = self.room_under(ceiling);
        if allowed < need || self.policy.chunked {
            return Ok(allowed);
        }
        Ok(allowed.min(self.device_memory()?.free_bytes.saturating_sub(headroom)))
    }

    pub fn device_memory(&mut self) -> Result<Memory> {
        let memory = self.meter.memory_call().memory()?;
        self.reachable = memory.free_bytes.saturating_add(self.held());
        Ok(memory)
    }

    /// The most that could be live, as far as is known with no driver call.
    pub fn capacity(&self) -> u64 {
        self.policy.limit.unwrap_or_else(|| Size::Share(1.0).bytes_on(&self.meter.device)).min(self.reachable)
    }

    /// Backs the vacant `range` with new pages, which are then ready for any stream. `None` if the device is full:
    /// another process may get there first, and the driver keeps some of what it calls free.
    pub fn grow(&mut self, class: Class, range: Range, handle_len: u64) -> Result<Option<Range>> {
        match self.pages.grow(range, handle_len) {
            Err(error) if error.is_device_full() => return Ok(None),
            grown => grown?,
        }
        self.unowned.ready.insert(class, range);
        self.count_growth(class, range.len());
        Ok(Some(range))
    }

    pub fn count_growth(&mut self, class: Class, len: u64) {
        self.peak_held = self.peak_held.max(self.held());
        self.small_bytes += if class == Class::Small { len } else { 0 };
        self.ebb.grew(len);
    }

    pub fn count_release(&mut self, class: Class, len: u64) {
        self.released_bytes += len;
        self.small_bytes -= if class == Class::Small { len } else { 0 };
        self.transfers.completed += 1;
    }

    /// The units that overlap `range`, highest first.
    pub fn units_over(&self, range: Range) -> impl Iterator<Item = Range> {
        self.pages.handles_over(range).chain(self.chunks.over(range))
    }

    /// The class that a unit was taken for.
    pub fn class_of(&self, unit: Range) -> Class {
        let by_zone = || if self.pages.is_in(Zone::Small, unit.at) { Class::Small } else { Class::Large };
        self.chunks.tag(unit).unwrap_or_else(by_zone)
    }

    /// The units that lie wholly in `ranges`, highest first.
    pub fn units_in(&self, mut ranges: Vec<Range>) -> Vec<Range> {
        range::merge(&mut ranges);
        let whole = |&run: &Range| self.units_over(run).filter(move |&unit| run.overlap(unit) == Some(unit));
        ranges.iter().rev().flat_map(whole).collect()
    }

    /// The units that are wholly free, going by the free ranges of at least `min` bytes. Streams are held up one at a
    /// time, so it may be out of date at once.
    pub fn free_units(&self, arenas: &Arenas, min: u64) -> Vec<Range> {
        let mut free: Vec<_> = self.unowned.all_ranges(min).collect();
        self.occupied.iter().for_each(|&slot| free.extend(arenas.lock(slot).heap.free_ranges(min)));
        self.units_in(free)
    }

    /// Takes whatever is free of `units` from the arenas, each stream's part behind a fence on it. No other stream
    /// gets a fence.
    pub fn disown(&mut self, arenas: &Arenas, units: &[Range], min: u64) {
        let mut runs = units.to_vec();
        range::merge(&mut runs);
        for mut arena in self.occupied.iter().take_while(|_| !runs.is_empty()).map(|&slot| arenas.lock(slot)) {
            let parts = Class::ALL.map(|class| (class, arena.heap.fit(class).surrender_within(&runs, min)));
            if parts.iter().any(|(_, ranges)| !ranges.is_empty()) {
                let mut batch = Batch::new(arena.fence().into_iter().collect());
                for (class, ranges) in parts {
                    ranges.into_iter().for_each(|range| batch.insert(class, range));
                }
                self.unowned.add(batch);
            }
        }
    }
}
