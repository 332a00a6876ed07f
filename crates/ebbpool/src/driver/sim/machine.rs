//! The simulated device: joins memory, queues and graph captures, and reports what a real one would let pass silently.
//!
//! Order is checked when work is queued, so a missing fence is found however the work then happens to run.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::RangeFrom;
use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::Violation;
use super::contents::{Change, Contents, copying, writing};
use super::memory::{Refusal, SimMemory};
use super::queues::{Clock, Point, Queues, Record, Step};
use crate::base::{Error, Range, Result, thread_number};
use crate::driver::{DriverPool, RawStream, Work};

/// The codes of `CUDA_ERROR_INVALID_VALUE`, `CUDA_ERROR_ILLEGAL_ADDRESS` and `CUDA_ERROR_TIMEOUT`.
const INVALID_VALUE: i32 = 1;
const ILLEGAL_ADDRESS: i32 = 700;
const TIMEOUT: i32 = 909;

pub(crate) const LEGACY_STREAM: u64 = 0;
/// The per-thread default streams count down from the top, and all others up from 0.
pub(crate) const PER_THREAD_STREAMS: RangeFrom<u64> = 1 << 63..;
const FIRST_STREAM_VALUE: usize = 0x100;

pub(crate) struct Machine {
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

    fn end_captures(&mut self, ids: impl IntoIterator<Item = u64>, why: Refusal) -> Result<()> {
        let ids = Vec::from_iter(ids);
        self.captures.open.iter_mut().for_each(|(id, capture)| capture.failed |= ids.contains(id));
        if ids.is_empty() { Ok(()) } else { Err(self.report(INVALIDATED, Violation::CaptureEnded { why })) }
    }

    /// For a call that no capture survives.
    pub fn forbid_captures(&mut self, why: Refusal) -> Result<()> {
        self.end_captures(Vec::from_iter(self.captures.open.keys().copied()), why)
    }

    /// As `stream`, for a call that its capture does not survive.
    pub fn running_stream(&mut self, value: usize, why: Refusal) -> Result<u64> {
        let stream = self.stream(value)?;
        self.end_captures(self.captures.of(stream), why).map(|()| stream)
    }

    /// As `stream`, for a call that adds to it. A capture that has failed takes nothing more.
    pub fn open_stream(&mut self, value: usize) -> Result<u64> {
        let stream = self.stream(value)?;
        if self.captures.with(stream).is_some_and(|capture| capture.failed) { Err(ended_earlier()) } else { Ok(stream) }
    }

    /// As `event`, for the host.
    pub fn running_event(&mut self, event: usize) -> Result<Option<Record>> {
        let capture = self.captures.events.get(&event).map(|event| event.capture);
        self.end_captures(capture, "the host asks about a captured event")?;
        self.event(event)
    }

    pub fn begin_capture(&mut self, value: usize) -> Result<()> {
        let (origin, id) = (self.stream(value)?, self.next_serial());
        if value <= 1 || self.captures.of(origin).is_some() {
            return Err(self.refuse("the stream is the legacy one, or is capturing already"));
        }
        let members = [(origin, Member { lane: id, after: Clock::default() })].into();
        let (nodes, holders) = Default::default();
        self.captures.open.insert(id, Capture { origin, members, nodes, failed: false, holders, last_launch: None });
        Ok(())
    }

    pub fn end_capture(&mut self, value: usize) -> Result<Capture> {
        let stream = self.stream(value)?;
        let id = self.captures.of(stream).filter(|id| self.captures.open[id].origin == stream);
        let capture = id.and_then(|id| self.captures.open.remove(&id));
        let capture = capture.ok_or_else(|| self.refuse("the stream has begun no capture"))?;
        let joined = &capture.members[&stream].after.0;
        let is_joined = |point: &Point| joined.iter().any(|own| own.stream == point.stream && own.tick >= point.tick);
        if capture.failed {
            Err(ended_earlier())
        } else if capture.members.values().flat_map(|member| &member.after.0).all(is_joined) {
            Ok(capture)
        } else {
            Err(self.report(INVALIDATED, Violation::CaptureEnded { why: "a stream has not joined the first again" }))
        }
    }

    /// Says whether the wait was captured. It brings `stream` into the event's capture.
    pub fn capture_wait(&mut self, stream: u64, event: usize) -> Result<bool> {
        let (own, event) = (self.captures.of(stream), self.captures.events.get(&event).cloned());
        let Some(CapturedEvent { capture: id, node, after }) = event else {
            return self.end_captures(own, "a capturing stream waits for an event from outside").map(|()| false);
        };
        if own.is_some_and(|own| own != id) || stream == LEGACY_STREAM || !self.captures.open.contains_key(&id) {
            self.end_captures(own.into_iter().chain([id]), "a stream cannot join the capture of that event")?;
        }
        if self.captures.open[&id].failed {
            return Err(ended_earlier());
        }
        let lane = self.next_serial();
        self.captures.open.entry(id).and_modify(|capture| {
            let member = capture.members.entry(stream).or_insert(Member { lane, after: Clock::default() });
            after.0.iter().for_each(|&point| member.after.include(point));
            capture.nodes.push((stream, Node::Wait(node)));
        });
        Ok(true)
    }

    /// Queues `work`, or captures it.
    pub fn submit_or_capture(&mut self, work: Work<'_>, stream: u64) -> Result<()> {
        let Some(capture) = self.captures.with(stream) else { return self.submit(work, stream) };
        let node = match work {
            Work::Fill { to, byte } => Node::Fill { to, byte },
            Work::Copy { to, from } => Node::Copy { to, from },
            Work::Read { .. } | Work::Write { .. } => {
                return self.end_captures(self.captures.of(stream), "a copy to or from the host waits for the stream");
            }
        };
        capture.nodes.push((stream, node));
        let point = Point { stream, tick: capture.nodes.len() as u64 };
        capture.members.entry(stream).and_modify(|member| member.after.include(point));
        Ok(())
    }

    /// Queues the graph's work after all of the stream's, and after the graph's last launch.
    pub fn launch(&mut self, graph: &mut Capture, value: usize) -> Result<()> {
        let stream = self.running_stream(value, "a graph is launched into a capture")?;
        let (first, start) = (graph.members[&graph.origin].lane, self.queues.record(stream));
        self.queues.wait(first, &start);
        let mut records = FxHashMap::default();
        let queued = graph.nodes.iter().enumerate().try_for_each(|(index, &(member, node))| {
            let lane = graph.members[&member].lane;
            match node {
                Node::Fill { to, byte } => self.submit(Work::Fill { to, byte }, lane)?,
                Node::Copy { to, from } => self.submit(Work::Copy { to, from }, lane)?,
                Node::Record => drop(records.insert(index, self.queues.record(lane))),
                Node::Wait(record) => self.queues.wait(lane, &records[&record]),
            }
            Ok(())
        });
        let end = graph.last_launch.insert(self.queues.record(first));
        self.queues.wait(stream, end);
        queued
    }

    pub fn destroy_graph(&mut self, graph: Capture) {
        self.captures.destroyed.push(graph);
        self.drop_finished_graphs();
    }

    /// Whoever sees that a graph has let go of a holder knows that its work is over.
    pub fn drop_finished_graphs(&mut self) {
        let mut destroyed = std::mem::take(&mut self.captures.destroyed);
        destroyed.retain(|graph| graph.last_launch.as_ref().is_some_and(|launch| !self.poll(launch)));
        self.captures.destroyed = destroyed;
    }

    pub fn check_pool(&mut self, pool: &DriverPool) -> Result<usize> {
        if self.pools.contains(&pool.0) { Ok(pool.0) } else { Err(self.refuse("the pool is unknown")) }
    }

    pub fn check_len(&mut self, len: u64) -> Result<()> {
        if len > 0 { Ok(()) } else { Err(self.refuse("an allocation has no bytes")) }
    }
}

/// Addresses that work uses, and the physical ranges behind them.
struct Operand {
    range: Range,
    pieces: Vec<Range>,
}

/// The codes of `CUDA_ERROR_STREAM_CAPTURE_INVALIDATED` and `CUDA_ERROR_STREAM_CAPTURE_IMPLICIT`.
const INVALIDATED: i32 = 901;
const IMPLICIT: i32 = 906;

fn ended_earlier() -> Error {
    Error::driver("a simulated call", INVALIDATED, "an earlier call ended the capture")
}

#[derive(Clone, Copy)]
enum Node {
    Fill {
        to: Range,
        byte: u8,
    },
    Copy {
        to: u64,
        from: Range,
    },
    Record,
    /// For the record at this index.
    Wait(usize),
}

struct Member {
    /// The queue that stands in for the stream at a launch.
    lane: u64,
    /// The captured work that its next is ordered after.
    after: Clock,
}

/// A capture, and then its graph. The rules are those of the driver's relaxed mode, and only the per-thread default
/// streams are blocking ones.
pub(crate) struct Capture {
    origin: u64,
    members: BTreeMap<u64, Member>,
    nodes: Vec<(u64, Node)>,
    failed: bool,
    holders: Vec<Arc<()>>,
    last_launch: Option<Record>,
}

#[derive(Clone)]
struct CapturedEvent {
    capture: u64,
    node: usize,
    after: Clock,
}

#[derive(Default)]
pub(crate) struct Captures {
    open: BTreeMap<u64, Capture>,
    /// The events whose last record was captured.
    events: FxHashMap<usize, CapturedEvent>,
    /// Destroyed graphs whose last launch may not be over.
    destroyed: Vec<Capture>,
}

impl Captures {
    pub fn of(&self, stream: u64) -> Option<u64> {
        self.open.iter().find(|(_, capture)| capture.members.contains_key(&stream)).map(|(&id, _)| id)
    }

    pub fn has_failed(&self, id: u64) -> bool {
        self.open[&id].failed
    }

    fn with(&mut self, stream: u64) -> Option<&mut Capture> {
        self.open.values_mut().find(|capture| capture.members.contains_key(&stream))
    }

    /// The CUDA backend asks this before it uses the legacy stream, so the capture survives.
    pub fn check_legacy(&self) -> Result<()> {
        if self.open.values().any(|capture| capture.members.range(PER_THREAD_STREAMS).next().is_some()) {
            return Err(Error::driver("a simulated call", IMPLICIT, "the legacy stream would wait for a capture"));
        }
        Ok(())
    }

    /// Says whether `stream` is capturing.
    pub fn give(&mut self, stream: u64, holder: Arc<()>) -> bool {
        self.with(stream).map(|capture| capture.holders.extend((!capture.failed).then_some(holder))).is_some()
    }

    /// Says whether the record was captured.
    pub fn record(&mut self, event: usize, stream: u64) -> bool {
        self.forget(event);
        let (Some(id), Some(capture)) = (self.of(stream), self.with(stream)) else { return false };
        let (node, after) = (capture.nodes.len(), capture.members[&stream].after.clone());
        capture.nodes.push((stream, Node::Record));
        self.events.insert(event, CapturedEvent { capture: id, node, after });
        true
    }

    pub fn forget(&mut self, event: usize) {
        self.events.remove(&event);
    }
}
