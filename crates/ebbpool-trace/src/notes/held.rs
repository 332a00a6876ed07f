//! What the recorded allocator held, as [`HeapEvent`]s.
//!
//! Whatever the input says, only what is not held is taken, and only what is held is released.

use std::collections::BTreeMap;
use std::ops::Range;

use crate::{HeapChange, HeapEvent, SegmentKind};

#[derive(Default)]
pub(crate) struct Held {
    ranges: Ranges,
    bytes: u64,
    events: Vec<HeapEvent>,
}

impl Held {
    pub fn take(&mut self, at: usize, range: Range<u64>, kind: SegmentKind) {
        self.ranges.insert(range, |part| {
            self.bytes += part.end - part.start;
            self.events.push(HeapEvent { kind, ..event(at, HeapChange::Taken, part) });
        });
    }

    pub fn release(&mut self, at: usize, range: Range<u64>) {
        self.ranges.remove(range, |part| {
            self.bytes -= part.end - part.start;
            self.events.push(event(at, HeapChange::Released, part));
        });
    }

    pub fn bytes(&self) -> u64 {
        self.bytes
    }

    pub fn event_count(&self) -> usize {
        self.events.len()
    }

    pub fn pending(&mut self, at: usize, block: Range<u64>) {
        self.events.push(event(at, HeapChange::Pending, block));
    }

    pub fn finish(mut self) -> Vec<HeapEvent> {
        self.events.shrink_to_fit();
        self.events
    }
}

fn event(at: usize, change: HeapChange, range: Range<u64>) -> HeapEvent {
    HeapEvent { at, change, address: range.start, size: range.end - range.start, kind: SegmentKind::default() }
}

/// A set of addresses. A call removes every entry that it passes over, so the work is paid for by earlier calls.
#[derive(Default)]
pub(crate) struct Ranges {
    /// The end of each range by its start. No two overlap.
    ends: BTreeMap<u64, u64>,
}

impl Ranges {
    /// Tells `added` of each part that was not in the set.
    pub fn insert(&mut self, range: Range<u64>, mut added: impl FnMut(Range<u64>)) {
        if range.is_empty() {
            return;
        }
        let mut next = range.start;
        self.remove(range.clone(), |known| {
            if next < known.start {
                added(next..known.start);
            }
            next = known.end;
        });
        if next < range.end {
            added(next..range.end);
        }
        self.ends.insert(range.start, range.end);
    }

    /// Tells `removed` of each part that was in the set, in ascending order.
    fn remove(&mut self, range: Range<u64>, mut removed: impl FnMut(Range<u64>)) {
        if range.is_empty() {
            return;
        }
        self.split(range.start);
        self.split(range.end);
        while let Some((&start, &end)) = self.ends.range(range.clone()).next() {
            self.ends.remove(&start);
            removed(start..end);
        }
    }

    fn split(&mut self, at: u64) {
        if let Some((_, end)) = self.ends.range_mut(..at).next_back().filter(|(_, end)| **end > at) {
            let end = std::mem::replace(end, at);
            self.ends.insert(at, end);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::minstd::Minstd;

    #[test]
    fn events_say_exactly_what_changed() {
        let (mut rng, mut held, mut model) = (Minstd::new(), Held::default(), 0_u64);
        let bits = |start: u64, size: u64| ((1 << size) - 1) << start;
        for at in 0..5000 {
            let (start, size, take) = (rng.below(40), rng.below(20), rng.below(2) == 0);
            let expected = bits(start, size) & if take { !model } else { model };
            model ^= expected;
            if take {
                held.take(at, start..start + size, SegmentKind::default())
            } else {
                held.release(at, start..start + size)
            }
            assert_eq!(held.bytes(), u64::from(model.count_ones()));
            assert!(held.events.iter().all(|event| event.size > 0));
            assert_eq!(held.events.drain(..).map(|event| bits(event.address, event.size)).sum::<u64>(), expected);
        }
    }
}
