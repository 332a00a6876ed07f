//! Each stream's own peak, and its live bytes over time. A block counts for the stream that allocated it.

use std::cmp::Reverse;

use ebbpool_trace::{Action, Trace};
use serde::Serialize;

/// Only those with the highest peaks are drawn.
const MOST_LINES: usize = 32;
const BUCKETS: usize = 2000;

/// A line's numbers are parts of the highest peak.
const UNITS: u128 = 1000;

/// Bucket `i` has the positions after `i * step`, up to and with `(i + 1) * step`.
#[derive(Serialize)]
pub struct StreamLines {
    step: usize,
    lines: Vec<Line>,
}

#[derive(Clone, Default, Serialize)]
struct Line {
    stream: usize,
    peak_bytes: u64,
    peak_at: usize,
    /// What it had live at the peak of all streams together.
    share_bytes: u64,
    /// The most in each bucket, in thousandths of the highest peak.
    live: Vec<u16>,
}

impl StreamLines {
    /// `peak_at` is the peak of all streams together.
    pub fn new(trace: &Trace, peak_at: usize) -> Self {
        let mut lines = Vec::from_iter((0..trace.figures().streams).map(|stream| Line { stream, ..Line::default() }));
        follow(trace, |at, stream, live| {
            let line = &mut lines[stream];
            if live[stream] > line.peak_bytes {
                (line.peak_bytes, line.peak_at) = (live[stream], at);
            }
            if at == peak_at {
                lines.iter_mut().zip(live).for_each(|(line, &bytes)| line.share_bytes = bytes);
            }
        });
        lines.sort_by_key(|line| Reverse(line.peak_bytes));
        lines.truncate(MOST_LINES);

        let (ops, highest) = (trace.ops().len(), lines.first().map_or(1, |line| line.peak_bytes));
        let (step, mut most) = (ops.div_ceil(BUCKETS).max(1), vec![0; trace.figures().streams]);
        follow(trace, |at, stream, live| {
            if (at - 1).is_multiple_of(step) {
                lines.iter().for_each(|line| most[line.stream] = live[line.stream]);
            }
            most[stream] = most[stream].max(live[stream]);
            if at.is_multiple_of(step) || at == ops {
                let scaled = |bytes: u64| (u128::from(bytes) * UNITS).div_ceil(highest.into()) as u16;
                lines.iter_mut().for_each(|line| line.live.push(scaled(most[line.stream])));
            }
        });
        Self { step, lines }
    }
}

/// After each operation, calls `visit` with its position, the stream that it changed, and what each has live.
fn follow(trace: &Trace, mut visit: impl FnMut(usize, usize, &[u64])) {
    let (mut owners, mut live) = (vec![0; trace.slots()], vec![0; trace.figures().streams]);
    for (at, op) in (1..).zip(trace.ops()) {
        let owner = &mut owners[op.slot as usize];
        if op.action == Action::Allocate {
            *owner = op.stream;
            live[usize::from(*owner)] += op.size;
        } else {
            live[usize::from(*owner)] -= op.size;
        }
        visit(at, usize::from(*owner), &live);
    }
}
