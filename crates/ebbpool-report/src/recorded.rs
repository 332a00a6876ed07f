//! The recorded allocator's memory, as far as the input tells.

use std::collections::BTreeMap;
use std::iter::Peekable;
use std::ops::Range;
use std::slice;

use ebbpool_trace::{HeapChange, HeapEvent, Trace};
use rustc_hash::FxHashSet;

use crate::census::{Census, Live};
use crate::picture::{Picture, Stretch, Use};

/// A shorter gap after a block is only the allocator's rounding.
const ROUNDING: u64 = 512;

/// What the allocator held at each position, without end: the most, where it changed more than once.
pub fn held_bytes(trace: &Trace) -> impl Iterator<Item = u64> {
    let (mut events, mut held) = (trace.details().heap.iter().peekable(), 0);
    (0..).map(move |at| {
        let mut most = None;
        while let Some(event) = events.next_if(|event| event.at <= at) {
            match event.change {
                HeapChange::Taken => {
                    held += event.size;
                    most = most.max(Some(held));
                }
                HeapChange::Released => held -= event.size,
                _ => {}
            }
        }
        most.unwrap_or(held)
    })
}

pub struct Recorded<'a> {
    events: Peekable<slice::Iter<'a, HeapEvent>>,
    /// The end of each piece that is held, by its start.
    units: BTreeMap<u64, u64>,
    /// The addresses of the blocks that wait for other streams.
    pending: FxHashSet<u64>,
    page_bytes: Option<u64>,
}

impl<'a> Recorded<'a> {
    pub fn new(trace: &'a Trace) -> Self {
        let (events, page_bytes) = (trace.details().heap.iter().peekable(), trace.details().page_bytes);
        Self { events, units: BTreeMap::new(), pending: FxHashSet::default(), page_bytes }
    }

    /// Catches up with position `at`, where `freed` has just gone.
    #[inline]
    pub fn follow(&mut self, at: usize, freed: Option<Live>) {
        if let Some(address) = freed.and_then(|block| block.address).filter(|_| !self.pending.is_empty()) {
            self.pending.remove(&address);
        }
        while let Some(event) = self.events.next_if(|event| event.at <= at) {
            let range = event.address..event.address.saturating_add(event.size);
            match event.change {
                HeapChange::Taken => _ = self.units.insert(range.start, range.end),
                HeapChange::Released => self.release(range),
                _ => _ = self.pending.insert(range.start),
            }
        }
    }

    fn release(&mut self, range: Range<u64>) {
        while let Some((&at, &end)) = self.units.range(..range.end).next_back().filter(|(_, end)| **end > range.start) {
            self.units.remove(&at);
            self.units.extend([(at, range.start), (range.end, end)].into_iter().filter(|(at, end)| at < end));
        }
    }

    /// The length of the pages in which a unit can go back, if it need not go whole.
    pub fn page_bytes(&self) -> Option<u64> {
        self.page_bytes
    }

    pub fn picture(&self, census: &Census) -> Picture {
        let mut blocks: Vec<_> = census.blocks().filter_map(|(_, block)| Some((block.address?, block))).collect();
        blocks.sort_unstable_by_key(|&(address, _)| address);
        let (mut stretches, mut end) = (Vec::with_capacity(2 * blocks.len()), 0);
        for (address, block) in blocks {
            self.add_free(&mut stretches, end..address);
            // Blocks overlap only in a damaged log.
            let range = address.max(end)..address.saturating_add(block.size).max(end);
            let what = if self.pending.contains(&address) { Use::Pending } else { Use::Live(block) };
            end = range.end;
            stretches.extend((!range.is_empty()).then_some(Stretch { range, what }));
        }
        self.add_free(&mut stretches, end..u64::MAX);
        Picture { units: self.units.iter().map(|(&at, &end)| at..end).collect(), stretches }
    }

    /// Adds the held parts of `gap`, one for each unit: a block cannot span two segments.
    fn add_free(&self, stretches: &mut Vec<Stretch>, gap: Range<u64>) {
        if gap.is_empty() {
            return;
        }
        let first = self.units.range(..=gap.start).next_back().map_or(gap.start, |(&at, _)| at);
        let parts = self.units.range(first..gap.end).map(|(&at, &end)| at.max(gap.start)..end.min(gap.end));
        for range in parts.filter(|part| !part.is_empty()) {
            match stretches.last_mut().filter(|last| last.range.end == range.start) {
                Some(last) if range.end - range.start < ROUNDING => last.range.end = range.end,
                Some(last @ Stretch { what: Use::Free, .. }) if self.page_bytes.is_some() => last.range.end = range.end,
                _ => stretches.push(Stretch { range, what: Use::Free }),
            }
        }
    }
}
