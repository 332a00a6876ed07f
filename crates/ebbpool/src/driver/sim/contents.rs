//! What simulated memory holds, and which work last used it.
//!
//! Both are kept by physical address, so two mappings of one handle are the same memory, and as runs, so a
//! gigabyte of one byte costs no more than the byte.

use std::collections::BTreeMap;

use rangemap::RangeMap;

use super::queues::Point;
use crate::base::Range;

/// What memory holds before anything is written to it.
const UNWRITTEN: u8 = 0xCD;

/// What queued work does to physical memory when it runs.
pub(crate) enum Change {
    Fill { to: Range, byte: u8 },
    Copy { to: u64, from: Range },
}

#[derive(Default)]
pub(crate) struct Contents {
    bytes: RangeMap<u64, u8>,
    writes: RangeMap<u64, Point>,
    /// By stream, the last read since the last write.
    reads: BTreeMap<u64, RangeMap<u64, Point>>,
}

impl Contents {
    pub fn apply(&mut self, change: &Change) {
        match *change {
            Change::Fill { to, byte } => self.bytes.insert(to.at..to.end, byte),
            Change::Copy { to, from } => {
                let runs: Vec<_> = self.runs(from).collect();
                self.bytes.remove(to..to + from.len());
                runs.into_iter().for_each(|(run, byte)| self.bytes.insert(to + run.at..to + run.end, byte));
            }
        }
    }

    pub fn read(&self, from: Range, to: &mut [u8]) {
        to.fill(UNWRITTEN);
        self.runs(from).for_each(|(run, byte)| to[run.at as usize..run.end as usize].fill(byte));
    }

    /// Notes a read at `point`, and adds the uses that it must follow to `earlier`.
    pub fn note_read(&mut self, range: Range, point: Point, earlier: &mut Vec<Point>) {
        earlier.extend(points(&self.writes, range));
        self.reads.entry(point.stream).or_default().insert(range.at..range.end, point);
    }

    /// Notes a write at `point`, and adds the uses that it must follow to `earlier`.
    pub fn note_write(&mut self, range: Range, point: Point, earlier: &mut Vec<Point>) {
        earlier.extend(self.reads.values().chain([&self.writes]).flat_map(|uses| points(uses, range)));
        self.forget_reads(range);
        self.writes.insert(range.at..range.end, point);
    }

    pub fn forget(&mut self, range: Range) {
        self.bytes.remove(range.at..range.end);
        self.writes.remove(range.at..range.end);
        self.forget_reads(range);
    }

    fn forget_reads(&mut self, range: Range) {
        self.reads.retain(|_, reads| {
            reads.remove(range.at..range.end);
            !reads.is_empty()
        });
    }

    /// The written parts of `range`, as offsets into it.
    fn runs(&self, range: Range) -> impl Iterator<Item = (Range, u8)> {
        self.bytes.overlapping(range.at..range.end).map(move |(run, &byte)| {
            (Range { at: run.start.max(range.at) - range.at, end: run.end.min(range.end) - range.at }, byte)
        })
    }
}

fn points(uses: &RangeMap<u64, Point>, range: Range) -> impl Iterator<Item = Point> {
    uses.overlapping(range.at..range.end).map(|(_, &point)| point)
}

/// The changes that lay `bytes` over `pieces`.
pub(crate) fn writing(mut bytes: &[u8], pieces: &[Range]) -> Vec<Change> {
    let mut changes = Vec::new();
    for piece in pieces {
        let (part, rest) = bytes.split_at(piece.len() as usize);
        let mut at = piece.at;
        for run in part.chunk_by(|a, b| a == b) {
            changes.push(Change::Fill { to: Range::new(at, run.len() as u64), byte: run[0] });
            at += run.len() as u64;
        }
        bytes = rest;
    }
    changes
}

/// The changes that copy one list of pieces to another of the same total length.
pub(crate) fn copying(from: &[Range], to: &[Range]) -> Vec<Change> {
    let (mut changes, mut targets, mut target) = (Vec::new(), to.iter(), Range::new(0, 0));
    for mut source in from.iter().copied() {
        while source.len() > 0 {
            if target.len() == 0 {
                target = *targets.next().expect("both lists have one length");
            }
            let len = source.len().min(target.len());
            changes.push(Change::Copy { to: target.at, from: Range::new(source.at, len) });
            source.at += len;
            target.at += len;
        }
    }
    changes
}
