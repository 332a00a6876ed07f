//! All that the page draws, from one walk along the trace. The field names are those that its script reads.

use std::time::Duration;

use ebbpool::internal::Bytes;
use ebbpool::{Layout, Stats};
use ebbpool_trace::{Format, Op, Trace};
use serde::Serialize;

use crate::Result;
use crate::breakdown::Breakdown;
use crate::census::{Census, live_bytes};
use crate::diagnosis::{Cause, judged};
use crate::map::{KEY_MOMENTS, Map, Mapper};
use crate::picture::Picture;
use crate::pinning::Pinning;
use crate::recorded::Recorded;
use crate::sim_replay::{PAGE, SimReplay};
use crate::sites::{Site, Sites, shorten};
use crate::timeline::{Kind, Mark, Marks, Timeline};
use crate::verdict::Verdict;

/// How many blocks and handles the pictures look at in all, which is what takes the time.
const PICTURED: usize = 8_000_000;
const MOST_MOMENTS: usize = 10_000;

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
    figures: &'a Verdict,
    timeline: Timeline,
    marks: Vec<Mark>,
    failures: Vec<Failure>,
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
    site: Option<u32>,
    stream: Option<u16>,
}

impl<'a> Survey<'a> {
    pub fn new(trace: &Trace, verdict: &'a Verdict, layout: Option<&Layout>) -> Result<Self> {
        let (ops, details) = (trace.ops(), trace.details());
        let stream_name = |stream: usize| details.streams.get(stream).map_or(stream.to_string(), |name| shorten(name));
        let streams: Vec<_> = (0..verdict.input.streams).map(stream_name).collect();
        let peak_at = live_bytes(trace).position(|bytes| bytes == verdict.peak_live_bytes).unwrap_or(0);
        let pool = verdict.running.filter(|_| verdict.is_still()).map(|pool| pool.stats);
        // A replay of only the blocks that a pool has now says nothing of the limit that it needs.
        let limit = verdict.smallest_limit_bytes.filter(|_| pool.is_none());
        let most =
            [limit, verdict.recorded_peak_held_bytes].into_iter().flatten().fold(verdict.peak_live_bytes, u64::max);
        let (mut timeline, mut marks, mut sites) = (Timeline::new(trace, most), Marks::new(trace), Sites::new(details));

        let (mut census, mut recorded, mut peak) = (Census::new(trace), Recorded::new(trace), Breakdown::default());
        let unit = match trace.format() {
            Format::Heap => "handle",
            _ => recorded.page_bytes().map_or("segment", |_| "page"),
        };
        let pinning = (!details.heap.is_empty()).then(|| Pinning::new(unit, recorded.page_bytes()));
        let mut recorded_map = (!details.addresses.is_empty()).then(|| Mapper::new(ops.len(), most, pinning));
        let mut replay = limit.map(|limit| Replay::new(trace, limit, most)).transpose()?;
        let handles = limit.map_or(0, |limit| (limit / PAGE).min(4096) as usize);
        let mut moments = moments(trace, verdict, peak_at, trace.slots() + handles).into_iter().peekable();

        recorded.follow(0, None);
        for at in 0..=ops.len() {
            if at > 0 {
                recorded.follow(at, census.step());
                if let Some(replay) = &mut replay {
                    if (at - 1).is_multiple_of(timeline.step) {
                        replay.start_bucket(details.seconds.get(at - 1).copied());
                    }
                    replay.apply(&ops[at - 1])?;
                    if at.is_multiple_of(timeline.step) || at == ops.len() {
                        replay.end_bucket(at, &mut timeline, &mut marks);
                    }
                }
            }
            if at == peak_at {
                peak = Breakdown::new(&census, &streams, &mut sites);
            }
            let Some((_, turn)) = moments.next_if(|&(moment, _)| moment == at) else { continue };
            if let Some(map) = recorded_map.as_mut().filter(|map| map.wants(turn)) {
                let running = layout.map(|layout| Picture::of_running(layout.clone(), &census));
                map.add(at, turn, &running.unwrap_or_else(|| recorded.picture(&census)));
            }
            if let Some(replay) = replay.as_mut().filter(|replay| replay.map.wants(turn)) {
                replay.map.add(at, turn, &Picture::of_replay(&replay.sim_replay, &census));
            }
        }

        let never_freed = Breakdown::new(&census, &streams, &mut sites);
        let failures = verdict.failures.iter().zip(judged(trace)).map(|(diagnosis, failure)| Failure {
            at: failure.at,
            size: failure.size,
            live_bytes: diagnosis.live_bytes,
            cause: diagnosis.cause,
            sentence: verdict.explain(diagnosis),
            site: sites.number(failure.site),
            stream: failure.stream,
        });
        let failures = failures.collect();
        let recorded_map = recorded_map.map(|map| map.finish(verdict.recorder().into(), false, &mut sites));
        let replay_map = replay.map(|replay| {
            replay.map.finish(format!("ebbpool, under a limit of {}", Bytes(replay.limit)), true, &mut sites)
        });
        Ok(Self {
            title: &verdict.input.name,
            ops: ops.len(),
            earlier: details.earlier,
            is_still: verdict.is_still(),
            pool: pool.map(Totals::of),
            peak_at,
            recorder: verdict.recorder(),
            figures: verdict,
            timeline,
            marks: marks.finish(),
            failures,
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
struct Replay {
    sim_replay: SimReplay,
    limit: u64,
    map: Mapper,
    seconds: f32,
    /// The totals at the end of the last bucket.
    released_bytes: u64,
    pages_moved: u64,
}

impl Replay {
    fn new(trace: &Trace, limit: u64, most_bytes: u64) -> Result<Self> {
        let (sim_replay, map) = (
            SimReplay::new(trace, Some(limit))?,
            Mapper::new(trace.ops().len(), most_bytes, Some(Pinning::new("handle", None))),
        );
        Ok(Self { sim_replay, limit, map, seconds: 0.0, released_bytes: 0, pages_moved: 0 })
    }

    fn start_bucket(&mut self, seconds: Option<f32>) {
        let pause = seconds.map_or(0.0, |now| now - std::mem::replace(&mut self.seconds, now));
        self.sim_replay.advance(Duration::try_from_secs_f32(pause.min(LONGEST_PAUSE)).unwrap_or_default());
    }

    /// Releases move later blocks, so this replay may need a little more than the one that found the limit.
    #[inline]
    fn apply(&mut self, op: &Op) -> Result<()> {
        for more in (0..u32::BITS).map(|doublings| PAGE << doublings) {
            if self.sim_replay.apply(op)? {
                break;
            }
            self.limit += more;
            self.sim_replay.pool.set_limit(Some(self.limit.into()))?;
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
