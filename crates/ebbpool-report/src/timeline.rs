//! Live and held memory over the whole trace, in a bounded number of buckets.

use ebbpool_trace::{HeapChange, Trace};
use serde::Serialize;

use crate::census::live_bytes;
use crate::walk::{held_bytes, knows_held};

const BUCKETS: usize = 30_000;

/// Of each kind. Marks that are closer than that allows are added up.
const MARKS: usize = 1000;

/// A series has at most this many units, which keeps its numbers short.
const UNITS: u64 = 1_000_000;

/// Bucket `i` has the positions after `i * step`, up to and with `(i + 1) * step`.
#[derive(Serialize)]
pub struct Timeline {
    pub step: usize,
    /// The bytes in one unit of a series.
    unit: u64,
    live_min: Vec<u64>,
    live_max: Vec<u64>,
    /// ebbpool's.
    held: Vec<u64>,
    recorded_held: Option<Vec<u64>>,
    seconds: Option<Vec<f32>>,
}

impl Timeline {
    /// All but what ebbpool held. No figure is above `most_bytes`.
    pub fn new(trace: &Trace, most_bytes: u64) -> Self {
        let (ops, details) = (trace.ops().len(), trace.details());
        let (step, unit) = (ops.div_ceil(BUCKETS).max(1), (most_bytes / UNITS).max(1).next_power_of_two());
        let buckets = |series: &mut dyn Iterator<Item = u64>, pick: fn(u64, u64) -> u64| {
            let mut series = series.skip(1).take(ops);
            std::iter::from_fn(|| series.by_ref().take(step).reduce(pick)).map(|bytes| bytes.div_ceil(unit)).collect()
        };
        let seconds = details.seconds.chunks(step).filter_map(|times| times.last().copied()).collect();
        Self {
            step,
            unit,
            live_min: buckets(&mut live_bytes(trace), u64::min),
            live_max: buckets(&mut live_bytes(trace), u64::max),
            held: Vec::new(),
            recorded_held: knows_held(details).then(|| buckets(&mut held_bytes(trace), u64::max)),
            seconds: (!details.seconds.is_empty()).then_some(seconds),
        }
    }

    pub fn push_held(&mut self, bytes: u64) {
        self.held.push(bytes.div_ceil(self.unit));
    }
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Kind {
    Release,
    Move,
    RecordedRelease,
}

#[derive(Serialize)]
pub struct Mark {
    at: usize,
    kind: Kind,
    bytes: u64,
}

pub struct Marks {
    /// Positions this close share a mark.
    span: usize,
    by_kind: [Vec<Mark>; 3],
}

impl Marks {
    /// With the recorded allocator's releases.
    pub fn new(trace: &Trace) -> Self {
        let mut marks = Self { span: trace.ops().len().div_ceil(MARKS).max(1), by_kind: Default::default() };
        let releases = trace.details().heap.iter().filter(|event| event.change == HeapChange::Released);
        releases.for_each(|event| marks.add(event.at, Kind::RecordedRelease, event.size));
        marks
    }

    pub fn add(&mut self, at: usize, kind: Kind, bytes: u64) {
        let marks = &mut self.by_kind[kind as usize];
        match marks.last_mut() {
            Some(last) if at - last.at < self.span => last.bytes = last.bytes.saturating_add(bytes),
            _ => marks.extend((bytes > 0).then_some(Mark { at, kind, bytes })),
        }
    }

    pub fn finish(self) -> Vec<Mark> {
        let mut marks: Vec<_> = self.by_kind.into_iter().flatten().collect();
        marks.sort_by_key(|mark| mark.at);
        marks
    }
}
