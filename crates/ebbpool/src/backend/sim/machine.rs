//! The simulated device: joins memory and queues, and reports what a real one would let pass silently.
//!
//! Order is checked when work is queued, so a missing fence is found however the work then happens to run.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::RangeFrom;

use rustc_hash::FxHashMap;

use super::Violation;
use super::captures::Captures;
use super::contents::{Change, Contents, copying, writing};
use super::memory::{Refusal, SimMemory};
use super::queues::{Point, Queues, Record, Step};
use crate::backend::{RawStream, Work, thread_number};
use crate::error::{Error, Result};
use crate::range::Range;

/// The codes of `CUDA_ERROR_INVALID_VALUE`, `CUDA_ERROR_ILLEGAL_ADDRESS` and `CUDA_ERROR_TIMEOUT`.
const INVALID_VALUE: i32 = 1;
const ILLEGAL_ADDRESS: i32 = 700;
const TIMEOUT: i32 = 909;

pub(super) const LEGACY_STREAM: u64 = 0;
/// The per-thread default streams count down from the top, and all others up from 0.
pub(super) const PER_THREAD_STREAMS: RangeFrom<u64> = 1 << 63..;
const FIRST_STREAM_VALUE: usize = 0x100;

pub(super) struct Machine {
    pub memory: SimMemory,
    pub queues: Queues<Vec<Change>>,
    /// The stream behind each value. Like the real driver, we hand a destroyed stream's value out again.
    pub streams: BTreeMap<usize, u64>,
    spare_values: BTreeSet<usize>,
    pub events: FxHashMap<usize, Option<Record>>,
    pub captures: Captures,
    pub pools: BTreeSet<usize>,
    pub violations: Vec<Violation>,
    serial: u64,
}

impl Machine {
    pub fn new(page: u64) -> Self {
        Self {
            memory: SimMemory::new(page),
            queues: Queues::default(),
            streams: BTreeMap::new(),
            spare_values: BTreeSet::new(),
            events: FxHashMap::default(),
            captures: Captures::default(),
            pools: BTreeSet::new(),
            violations: Vec::new(),
            serial: LEGACY_STREAM,
        }
    }

    pub fn next_serial(&mut self) -> u64 {
        self.serial += 1;
        self.serial
    }

    pub fn report(&mut self, code: i32, violation: Violation) -> Error {
        let error = Error::driver("a simulated call", code, violation.to_string());
        self.violations.push(violation);
        error
    }

    pub fn refuse(&mut self, why: Refusal) -> Error {
        self.report(INVALID_VALUE, Violation::Refused { why })
    }

    pub fn create_stream(&mut self) -> usize {
        let value = self.spare_values.pop_first().unwrap_or(FIRST_STREAM_VALUE + self.streams.len());
        let stream = self.next_serial();
        self.streams.insert(value, stream);
        value
    }

    pub fn destroy_stream(&mut self, value: usize) -> Result<()> {
        self.running_stream(value, "a capturing stream is destroyed")?;
        self.streams.remove(&value).ok_or_else(|| self.report(INVALID_VALUE, Violation::DeadStream { value }))?;
        self.spare_values.insert(value);
        Ok(())
    }

    pub fn stream(&mut self, value: usize) -> Result<u64> {
        match value {
            0 | 1 => self.captures.check_legacy().map(|()| LEGACY_STREAM),
            RawStream::PER_THREAD => Ok(!thread_number()),
            _ => self
                .streams
                .get(&value)
                .copied()
                .ok_or_else(|| self.report(INVALID_VALUE, Violation::DeadStream { value })),
        }
    }

    pub fn event(&mut self, event: usize) -> Result<Option<Record>> {
        self.events.get(&event).cloned().ok_or_else(|| self.refuse("the event is unknown"))
    }

    pub fn unmap(&mut self, range: Range) -> Result<()> {
        let mapping = self.memory.unmap(range).map_err(|why| self.refuse(why))?;
        if !mapping.users.0.iter().all(|&point| self.queues.is_seen(point)) {
            self.violations.push(Violation::UnmappedInUse { address: range.at });
        }
        Ok(())
    }

    /// Frees a whole allocation at once, so the host must know that its work is over.
    pub fn free(&mut self, at: u64) {
        if !self.is_idle(at) {
            self.violations.push(Violation::UnmappedInUse { address: at });
        }
        self.release(at);
    }

    /// Removes a whole allocation. Work that is queued on it already still finds its contents.
    pub fn release(&mut self, at: u64) {
        let (idle, allocation) = (self.is_idle(at), self.memory.free(at));
        if idle {
            self.memory.contents.forget(allocation.physical);
        }
    }

    fn is_idle(&self, at: u64) -> bool {
        self.memory.allocations.by_address[&at].users.0.iter().all(|&point| self.queues.is_seen(point))
    }

    /// Queues a step that changes nothing, but is ordered like a write to `range`.
    pub fn claim(&mut self, range: Range, stream: u64) -> Result<()> {
        self.translate(range).map(|operand| self.queue(stream, Vec::new(), None, Some(&operand)))
    }

    /// Runs all work, for a call that may wait for the device but does not promise to. The host is not told.
    pub fn drain(&mut self) -> Result<()> {
        let finished = self.queues.streams().into_iter().all(|stream| {
            let record = self.queues.record(stream);
            self.run(&record);
            self.queues.advance(record.point, |_| false)
        });
        if finished { Ok(()) } else { Err(self.report(TIMEOUT, Violation::Deadlock)) }
    }

    /// Whether `record` has passed, without running any work.
    pub fn poll(&mut self, record: &Record) -> bool {
        let passed = self.queues.advance(record.point, |_| false);
        if passed {
            self.queues.observe(record);
        }
        passed
    }

    /// Runs the work that `record` waits for, up to any closed gate. The host is not told.
    pub fn run(&mut self, record: &Record) {
        self.queues.advance(record.point, |changes| {
            changes.iter().for_each(|change| self.memory.contents.apply(change));
            true
        });
        self.drop_finished_graphs();
    }

    pub fn synchronize(&mut self, record: &Record) -> Result<()> {
        self.run(record);
        if self.poll(record) { Ok(()) } else { Err(self.report(TIMEOUT, Violation::Deadlock)) }
    }

    pub fn submit(&mut self, work: Work<'_>, stream: u64) -> Result<()> {
        match work {
            Work::Fill { to, byte } => {
                let to = self.translate(to)?;
                self.queue(stream, to.pieces.iter().map(|&to| Change::Fill { to, byte }).collect(), None, Some(&to));
            }
            Work::Write { to, from } => {
                let to = self.translate(Range::new(to, from.len() as u64))?;
                self.queue(stream, writing(from, &to.pieces), None, Some(&to));
            }
            Work::Copy { to, from } => {
                let (to, from) = (self.translate(Range::new(to, from.len()))?, self.translate(from)?);
                if to.pieces.iter().any(|to| from.pieces.iter().any(|&from| to.overlap(from).is_some())) {
                    return Err(self.refuse("the two sides of a copy overlap"));
                }
                self.queue(stream, copying(&from.pieces, &to.pieces), Some(&from), Some(&to));
            }
            Work::Read { mut to, from } => {
                let from = self.translate(Range::new(from, to.len() as u64))?;
                self.queue(stream, Vec::new(), Some(&from), None);
                let record = self.queues.record(stream);
                self.synchronize(&record)?;
                for piece in from.pieces {
                    let (part, rest) = to.split_at_mut(piece.len() as usize);
                    self.memory.contents.read(piece, part);
                    to = rest;
                }
            }
        }
        Ok(())
    }

    fn translate(&mut self, range: Range) -> Result<Operand> {
        let pieces = self.memory.translate(range).map_err(|violation| self.report(ILLEGAL_ADDRESS, violation))?;
        Ok(Operand { range, pieces })
    }

    fn queue(&mut self, stream: u64, changes: Vec<Change>, reads: Option<&Operand>, writes: Option<&Operand>) {
        let point = self.queues.push(stream, Step::Work(changes));
        reads.into_iter().for_each(|operand| self.check_order(operand, point, Contents::note_read));
        writes.into_iter().for_each(|operand| self.check_order(operand, point, Contents::note_write));
    }

    fn check_order(&mut self, operand: &Operand, point: Point, note: fn(&mut Contents, Range, Point, &mut Vec<Point>)) {
        let (range, mut earlier) = (operand.range, Vec::new());
        self.memory.note_user(range, point);
        operand.pieces.iter().for_each(|&piece| note(&mut self.memory.contents, piece, point, &mut earlier));
        if !earlier.into_iter().all(|earlier| self.queues.follows(point.stream, earlier)) {
            self.violations.push(Violation::UnorderedUse { address: range.at, len: range.len() });
        }
    }
}

/// Addresses that work uses, and the physical ranges behind them.
struct Operand {
    range: Range,
    pieces: Vec<Range>,
}
