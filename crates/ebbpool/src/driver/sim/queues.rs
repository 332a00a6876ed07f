//! Simulated streams: what each has queued, what it has run, and what is ordered before what.
//!
//! Work runs only when something waits for it, so the host is always as far ahead as it can be.

use std::collections::VecDeque;

use rustc_hash::{FxHashMap, FxHashSet};

/// The moment at which a stream has finished its first `tick` steps.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Point {
    pub stream: u64,
    pub tick: u64,
}

/// Points on different streams.
#[derive(Debug, Clone, Default)]
pub(crate) struct Clock(pub Vec<Point>);

impl Clock {
    pub fn include(&mut self, point: Point) {
        match self.0.iter_mut().find(|mine| mine.stream == point.stream) {
            Some(mine) => mine.tick = mine.tick.max(point.tick),
            None => self.0.push(point),
        }
    }
}

/// A recorded event: a point, and all that is ordered before it.
#[derive(Debug, Clone)]
pub(crate) struct Record {
    pub point: Point,
    after: Clock,
}

pub(crate) enum Step<W> {
    Work(W),
    Wait(Point),
    Gate(u64),
}

struct Queue<W> {
    steps: VecDeque<Step<W>>,
    done: u64,
    /// How much of `done` the host has been told of. Only that may order later work.
    seen: u64,
    after: Clock,
}

impl<W> Queue<W> {
    fn submitted(&self) -> u64 {
        self.done + self.steps.len() as u64
    }
}

pub(crate) struct Queues<W> {
    queues: FxHashMap<u64, Queue<W>>,
    pub closed_gates: FxHashSet<u64>,
}

impl<W> Default for Queues<W> {
    fn default() -> Self {
        Self { queues: FxHashMap::default(), closed_gates: FxHashSet::default() }
    }
}

impl<W> Queues<W> {
    pub fn streams(&self) -> Vec<u64> {
        let mut streams: Vec<_> = self.queues.keys().copied().collect();
        streams.sort_unstable();
        streams
    }

    pub fn push(&mut self, stream: u64, step: Step<W>) -> Point {
        let queue = self.queue(stream);
        queue.steps.push_back(step);
        Point { stream, tick: queue.submitted() }
    }

    pub fn record(&mut self, stream: u64) -> Record {
        let queue = self.queue(stream);
        Record { point: Point { stream, tick: queue.submitted() }, after: queue.after.clone() }
    }

    pub fn wait(&mut self, stream: u64, record: &Record) {
        self.push(stream, Step::Wait(record.point));
        let mut after = std::mem::take(&mut self.queue(stream).after);
        record.after.0.iter().chain([&record.point]).for_each(|&point| after.include(point));
        after.0.retain(|&point| !self.is_seen(point));
        self.queue(stream).after = after;
    }

    /// Whether the host knows that `point` has been reached.
    pub fn is_seen(&self, point: Point) -> bool {
        self.queues[&point.stream].seen >= point.tick
    }

    /// Whether work queued on `stream` now is sure to run after `point`.
    pub fn follows(&self, stream: u64, point: Point) -> bool {
        let waited = |queue: &Queue<W>| queue.after.0.iter().any(|p| p.stream == point.stream && p.tick >= point.tick);
        stream == point.stream || self.is_seen(point) || self.queues.get(&stream).is_some_and(waited)
    }

    /// Tells the host that `record` has passed.
    pub fn observe(&mut self, record: &Record) {
        for point in record.after.0.iter().chain([&record.point]) {
            let queue = self.queue(point.stream);
            queue.seen = queue.seen.max(point.tick);
        }
    }

    /// Goes towards `goal`, running what it depends on and nothing else, and says whether it got there.
    /// It stops at a closed gate, or at work that `run` declines.
    pub fn advance(&mut self, goal: Point, mut run: impl FnMut(&W) -> bool) -> bool {
        let mut goals = vec![goal];
        while let Some(&goal) = goals.last() {
            let queue = &self.queues[&goal.stream];
            if queue.done >= goal.tick {
                goals.pop();
                continue;
            }
            match &queue.steps[0] {
                Step::Wait(point) if self.queues[&point.stream].done < point.tick => goals.push(*point),
                Step::Gate(gate) if self.closed_gates.contains(gate) => return false,
                Step::Work(work) if !run(work) => return false,
                _ => {
                    let queue = self.queue(goal.stream);
                    queue.steps.pop_front();
                    queue.done += 1;
                }
            }
        }
        true
    }

    fn queue(&mut self, stream: u64) -> &mut Queue<W> {
        let idle = || Queue { steps: VecDeque::new(), done: 0, seen: 0, after: Clock::default() };
        self.queues.entry(stream).or_insert_with(idle)
    }
}
