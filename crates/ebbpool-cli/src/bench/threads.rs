//! Threads that share one pool, each replaying the same small workload on a stream of its own.
//!
//! Throughput grows with the threads only if the fast path shares nothing between streams.

use std::sync::Barrier;
use std::time::{Duration, Instant};
use std::{fmt, panic, slice, thread};

use ebbpool::{Pool, Stream};
use ebbpool_kernels::Kernels;
use ebbpool_trace::{Trace, Workload};
use serde::Serialize;

use crate::failure::Result;
use crate::progress::Progress;
use crate::replayer::{Replayer, Unwatched};
use crate::target::Target;

pub const THREADS: [usize; 5] = [1, 2, 4, 8, 16];
const WORKLOAD: &str = "random:1000:1";
const ROUNDS: usize = 5;
const ROUND: Duration = Duration::from_millis(100);

#[derive(Serialize)]
pub struct Row {
    threads: usize,
    ops_per_s: f64,
    speedup: f64,
    /// In the timed part. Any at all mean that the streams had not settled.
    driver_calls: u64,
}

/// What one thread did.
struct Stint {
    ops: usize,
    start: Instant,
    end: Instant,
}

pub fn run(target: &Target, progress: &Progress) -> Result<Vec<Row>> {
    progress.label("threads".into());
    let kernels = target.kernels()?;
    let mut rows: Vec<Row> = Vec::new();
    for threads in THREADS {
        let streams = target.streams(threads)?;
        let (ops_per_s, driver_calls) = throughput(&[Pool::new(&target.device)?], &streams, kernels.as_ref())?;
        let speedup = ops_per_s / rows.first().map_or(ops_per_s, |one| one.ops_per_s);
        rows.push(Row { threads, ops_per_s, speedup, driver_calls });
        progress.advance(1);
    }
    Ok(rows)
}

/// The median of `ROUNDS` rounds' operations a second, and the driver calls in them all.
///
/// Each of `streams` gets a thread, and the threads are dealt out over `pools`. On a GPU, each has the context of
/// `kernels` current, as a thread that launches kernels does.
pub fn throughput(pools: &[Pool], streams: &[Stream], kernels: Option<&Kernels>) -> Result<(f64, u64)> {
    let trace = WORKLOAD.parse::<Workload>().expect("the name is valid").generate();
    let round = || round(pools, streams, kernels, &trace);
    let calls = || pools.iter().map(|pool| pool.stats().driver_calls).sum::<u64>();
    // One round is not enough: a thread that finishes early looks idle, and its memory goes to the others.
    for _ in 0..ROUNDS {
        let before = calls();
        round()?;
        if calls() == before {
            break;
        }
    }
    let before = calls();
    let mut rates = (0..ROUNDS).map(|_| round()).collect::<Result<Vec<_>>>()?;
    rates.sort_by(f64::total_cmp);
    Ok((rates[ROUNDS / 2], calls() - before))
}

/// Operations a second, from the first thread's start to the last one's end.
fn round(pools: &[Pool], streams: &[Stream], kernels: Option<&Kernels>, trace: &Trace) -> Result<f64> {
    let barrier = &Barrier::new(streams.len());
    let stints = thread::scope(|scope| {
        let workers: Vec<_> = (pools.iter().cycle().zip(streams))
            .map(|(pool, stream)| scope.spawn(move || work(pool, stream, kernels, trace, barrier)))
            .collect();
        let join =
            |worker: thread::ScopedJoinHandle<_>| worker.join().unwrap_or_else(|cause| panic::resume_unwind(cause));
        workers.into_iter().map(join).collect::<Result<Vec<_>>>()
    })?;
    let all = stints
        .into_iter()
        .reduce(|a, b| Stint { ops: a.ops + b.ops, start: a.start.min(b.start), end: a.end.max(b.end) })
        .expect("there is a thread");
    Ok(all.ops as f64 / (all.end - all.start).as_secs_f64())
}

fn work(pool: &Pool, stream: &Stream, kernels: Option<&Kernels>, trace: &Trace, barrier: &Barrier) -> Result<Stint> {
    let mut replayer = Replayer::new(pool, slice::from_ref(stream), trace, Unwatched);
    let mut stint = || {
        let (start, mut ops) = (Instant::now(), 0);
        loop {
            replayer.run(trace.ops())?;
            ops += trace.ops().len() + replayer.free_leftovers()?;
            replayer.tally.require_no_failure()?;
            let end = Instant::now();
            if end - start >= ROUND {
                return Ok(Stint { ops, start, end });
            }
        }
    };
    // Before anything that can fail, or the other threads would wait for ever.
    barrier.wait();
    match kernels {
        Some(kernels) => kernels.in_context(stint)?,
        None => stint(),
    }
}

pub fn show(f: &mut fmt::Formatter<'_>, rows: &[Row], cpus: usize) -> fmt::Result {
    writeln!(f, "\nThreads in one pool, each with {WORKLOAD} on its own stream (CPUs: {cpus})")?;
    writeln!(f, "threads  million ops/s  speedup")?;
    for Row { threads, ops_per_s, speedup, .. } in rows {
        writeln!(f, "{threads:>7}{:>15.1}{speedup:>9.2}", ops_per_s / 1e6)?;
    }
    Ok(())
}
