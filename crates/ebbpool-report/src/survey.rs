//! All that the page draws, from one walk along the trace. The field names are those that its script reads.

use std::time::Duration;

use ebbpool::{Layout, Stats};
use ebbpool_trace::{Format, Trace};
use serde::Serialize;

use crate::breakdown::Breakdown;
use crate::census::{Origin, peak_at};
use crate::diagnosis::{Cause, Diagnosis, judged};
use crate::lifetimes::{Collector, Lifetimes, MOST_MOMENTS};
use crate::map::{KEY_MOMENTS, Map, Mapper};
use crate::names::printable;
use crate::picture::Picture;
use crate::pinning::Pinning;
use crate::sim_replay::{PAGE, Script, SimReplay};
use crate::sites::{Site, Sites};
use crate::streams::StreamLines;
use crate::timeline::{Kind, Mark, Marks, Timeline};
use crate::verdict::Verdict;
use crate::walk::Walk;
use crate::{Result, splits, words};

/// How many blocks and handles the pictures look at in all, which is what takes the time.
const PICTURED: usize = 8_000_000;

/// An idle pool has given all back by then.
const LONGEST_PAUSE: f32 = 120.0;

#[derive(Serialize)]
pub struct Survey<'a> {
    title: &'a str,
    ops: usize,
    earlier: usize,
    is_still: bool,
    pool: Option<Totals>,
    peak_at: usize,
    recorder: &'static str,
    /// The smallest limit, as the verdict prints it. One moment says nothing of the limit that a program needs.
    shown_limit: Option<u64>,
    /// With only its last failure.
    figures: Verdict,
    timeline: Timeline,
    marks: Vec<Mark>,
    failures: Vec<Failure>,
    stream_lines: StreamLines,
    /// The positions whose largest blocks are all in `blocks`, if that does not have every block.
    listed: Vec<usize>,
    blocks: Lifetimes,
    maps: Vec<Map>,
    peak: Breakdown,
    never_freed: Breakdown,
    sites: Vec<Site>,
    frames: Vec<String>,
    streams: Vec<String>,
}

/// The statistics of a running pool with no log, which its blocks do not tell.
#[derive(Serialize)]
struct Totals {
    live_bytes: u64,
    held_bytes: u64,
    peak_live_bytes: u64,
    peak_held_bytes: u64,
    allocations: u64,
    frees: u64,
    failures: u64,
}

impl Totals {
    fn of(stats: Stats) -> Self {
        let Stats { live_bytes, held_bytes, peak_live_bytes, peak_held_bytes, allocations, frees, .. } = stats;
        let failures = stats.failed_allocations;
        Self { live_bytes, held_bytes, peak_live_bytes, peak_held_bytes, allocations, frees, failures }
    }
}

#[derive(Serialize)]
struct Failure {
    at: usize,
    size: u64,
    live_bytes: u64,
    cause: Cause,
    sentence: String,
    site: u32,
    stream: Option<u16>,
}

impl<'a> Survey<'a> {
    pub fn new(trace: &Trace, verdict: &'a Verdict, layout: Option<&Layout>) -> Result<Self> {
        let (ops, details) = (trace.ops(), trace.details());
        let stream_name =
            |stream: usize| details.streams.get(stream).map_or(stream.to_string(), |name| printable(name));
        let streams: Vec<_> = (0..verdict.input.streams).map(stream_name).collect();
        let peak_at = peak_at(trace);
        let pool = verdict.context.running.filter(|_| verdict.is_still()).map(|pool| pool.stats);
        // A replay of only the blocks that a pool has now says nothing of the limit that it needs.
        let limit = verdict.smallest_limit_bytes.filter(|_| pool.is_none());
        let most =
            [limit, verdict.recorded_peak_held_bytes].into_iter().flatten().fold(verdict.peak_live_bytes, u64::max);
        let (mut timeline, mut marks, mut sites) = (Timeline::new(trace, most), Marks::new(trace), Sites::new(details));

        let (mut walk, mut blocks, mut peak) = (Walk::new(trace), Collector::new(trace), Breakdown::default());
        let unit = match trace.format() {
            Format::Heap => "handle",
            _ => verdict.recorded_page_bytes.map_or("segment", |_| "page"),
        };
        let pinning = (!details.heap.is_empty()).then(|| Pinning::new(unit));
        let mut recorded_map = (!details.addresses.is_empty()).then(|| Mapper::new(ops.len(), most, pinning));
        let script = Script::new(trace);
        let mut replay =
            script.as_ref().zip(limit).map(|(script, limit)| Replay::new(script, limit, most)).transpose()?;
        let handles = limit.map_or(0, |limit| (limit / PAGE).min(4096) as usize);
        let moments = moments(trace, verdict, peak_at, trace.slots() + handles);
        let listed = moments.iter().map(|&(at, _)| at).collect();
        let mut moments = moments.into_iter().peekable();

        for at in 0..=ops.len() {
            if at > 0 {
                blocks.follow(at, ops[at - 1].slot as usize, walk.step());
                if let Some(replay) = &mut replay {
                    replay.go_to(at, &details.seconds, &mut timeline, &mut marks)?;
                }
            }
            if at == peak_at {
                peak = Breakdown::new(&walk.census, details, &mut sites);
            }
            let Some((_, turn)) = moments.next_if(|&(moment, _)| moment == at) else { continue };
            blocks.keep_largest(&walk.census);
            if let Some(map) = recorded_map.as_mut().filter(|map| map.wants(turn)) {
                let so_far = &details.failures[..details.failures.partition_point(|failure| failure.at <= at)];
                let failure = so_far.last().filter(|failure| failure.at == at);
                let at_end = if at == ops.len() { details.heap.len() } else { 0 };
                walk.catch_up(failure.map_or(at_end, |failure| failure.heap_events));
                let picture =
                    layout.map_or_else(|| walk.picture(), |layout| Picture::of_running(layout.clone(), &walk.census));
                map.add(at, turn, &picture);
                if let Some(failure) = failure.filter(|_| turn == 0) {
                    map.mark(at, splits::find(&picture, failure.size));
                }
            }
            if let Some(replay) = replay.as_mut().filter(|replay| replay.map.wants(turn)) {
                replay.map.add(at, turn, &Picture::of_replay(&replay.sim_replay, &walk.census));
            }
        }

        let never_freed = Breakdown::new(&walk.census, details, &mut sites);
        let mut failures = Vec::from_iter(verdict.failures.iter().zip(judged(trace)));
        // The last failure has the first claim on the room for stacks.
        failures.reverse();
        let mut failures = Vec::from_iter(failures.into_iter().map(|(diagnosis, failure)| Failure {
            at: failure.at,
            size: failure.size,
            live_bytes: diagnosis.live_bytes,
            cause: diagnosis.cause,
            // The page names the site above it.
            sentence: words::explain(verdict, &Diagnosis { site: None, ..diagnosis.clone() }),
            site: sites.number(Origin::of(details, failure.site, false)),
            stream: failure.stream,
        }));
        failures.reverse();
        let blocks = blocks.finish(&mut sites);
        let recorded_map = recorded_map.map(|map| map.finish(verdict.recorder().into(), false, &mut sites));
        let replay_map = replay.map(|replay| {
            let without = if verdict.failures.is_empty() { "" } else { ", without what failed" };
            let name = format!("ebbpool, under a limit of {}{without}", words::limit(replay.sim_replay.limit()));
            replay.map.finish(name, true, &mut sites)
        });
        Ok(Self {
            title: &verdict.input.name,
            ops: ops.len(),
            earlier: details.earlier,
            is_still: verdict.is_still(),
            pool: pool.map(Totals::of),
            peak_at,
            recorder: verdict.recorder(),
            shown_limit: verdict
                .smallest_limit_bytes
                .filter(|_| !verdict.is_still())
                .map(|limit| words::limit(limit).0),
            figures: Verdict { failures: verdict.failures.last().into_iter().cloned().collect(), ..verdict.clone() },
            timeline,
            marks: marks.finish(),
            failures,
            stream_lines: StreamLines::new(trace, peak_at),
            listed,
            blocks,
            maps: recorded_map.into_iter().chain(replay_map).collect(),
            peak,
            never_freed,
            sites: sites.sites,
            frames: sites.frames,
            streams,
        })
    }
}

/// The positions to picture, each with its turn among the evenly spaced ones, or 0 if it matters for itself.
fn moments(trace: &Trace, verdict: &Verdict, peak_at: usize, cost: usize) -> Vec<(usize, usize)> {
    let (first, end) = (trace.details().earlier, trace.ops().len());
    let cost = cost + trace.details().heap.len().min(PICTURED / 64) / 8;
    let step = (end - first).div_ceil((PICTURED / cost.max(1)).clamp(1, MOST_MOMENTS)).max(1);
    let failures = verdict.failures.iter().map(|failure| failure.position);
    let keys = [first, peak_at, end].into_iter().chain(failures.clone().next_back()).chain(failures).take(KEY_MOMENTS);
    let mut moments: Vec<_> = keys.map(|at| (at, 0)).chain((first..end).step_by(step).zip(0..)).collect();
    moments.sort_unstable();
    moments.dedup_by_key(|&mut (at, _)| at);
    moments
}

/// ebbpool under its smallest limit, with time passing as it did in the log.
struct Replay<'a> {
    sim_replay: SimReplay<'a>,
    ops: usize,
    map: Mapper,
    seconds: f32,
    /// The totals at the end of the last bucket.
    released_bytes: u64,
    pages_moved: u64,
}

impl<'a> Replay<'a> {
    fn new(script: &'a Script<'a>, limit: u64, most_bytes: u64) -> Result<Self> {
        let (sim_replay, ops) = (SimReplay::new(script, Some(limit))?, script.trace.ops().len());
        let map = Mapper::new(ops, most_bytes, Some(Pinning::new("handle")));
        Ok(Self { sim_replay, ops, map, seconds: 0.0, released_bytes: 0, pages_moved: 0 })
    }

    /// Does the operation before position `at`. `seconds` has the time of each, or none.
    #[inline]
    fn go_to(&mut self, at: usize, seconds: &[f32], timeline: &mut Timeline, marks: &mut Marks) -> Result<()> {
        if (at - 1).is_multiple_of(timeline.step) {
            let pause = seconds.get(at - 1).map_or(0.0, |&now| now - std::mem::replace(&mut self.seconds, now));
            self.sim_replay.advance(Duration::try_from_secs_f32(pause.min(LONGEST_PAUSE)).unwrap_or_default());
        }
        self.sim_replay.go_to(at)?;
        if at.is_multiple_of(timeline.step) || at == self.ops {
            self.end_bucket(at, timeline, marks);
        }
        Ok(())
    }

    fn end_bucket(&mut self, at: usize, timeline: &mut Timeline, marks: &mut Marks) {
        let stats = self.sim_replay.pool.stats();
        timeline.push_held(stats.held_bytes);
        marks.add(at, Kind::Release, stats.released_bytes - self.released_bytes);
        marks.add(at, Kind::Move, (stats.pages_moved - self.pages_moved) * PAGE);
        (self.released_bytes, self.pages_moved) = (stats.released_bytes, stats.pages_moved);
    }
}
