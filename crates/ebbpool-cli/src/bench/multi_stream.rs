//! RMM's multi-stream benchmark: each stream in turn allocates, launches a slow kernel and frees.
//!
//! The kernels overlap unless the pool makes one stream wait for another, so a round should take
//! as long on four streams as on one.

use std::fmt;
use std::time::{Duration, Instant};

use ebbpool::{Pool, Stream};
use ebbpool_kernels::Kernels;
use serde::Serialize;

use crate::failure::Result;
use crate::measure::{median, milliseconds};
use crate::progress::Progress;
use crate::target::Target;

pub const STREAMS: [usize; 3] = [1, 2, 4];
const BYTES: u64 = 8;
const CLOCKS: u64 = 1_000_000;
const ROUNDS: usize = 101;

#[derive(Serialize)]
pub struct Row {
    streams: usize,
    /// The median round, until every stream is idle.
    ms: f64,
    /// The round in which the pool is still empty.
    first_round_ms: f64,
    kernel_ran: bool,
}

pub fn run(target: &Target, progress: &Progress) -> Result<Vec<Row>> {
    progress.label("streams".into());
    let kernels = target.kernels()?;
    let row = |count| {
        let streams = target.streams(count)?;
        let pool = Pool::new(&target.device)?;
        let rounds = (0..ROUNDS).map(|_| round(&pool, &streams, kernels.as_ref()));
        let times = rounds.collect::<Result<Vec<_>>>()?;
        progress.advance(1);
        Ok(Row {
            streams: count,
            first_round_ms: milliseconds(times[0]),
            ms: milliseconds(median(times).expect("there are rounds")),
            kernel_ran: kernels.is_some(),
        })
    };
    STREAMS.into_iter().map(row).collect()
}

fn round(pool: &Pool, streams: &[Stream], kernels: Option<&Kernels>) -> Result<Duration> {
    let start = Instant::now();
    for stream in streams {
        let block = pool.allocate(BYTES, stream)?;
        if let Some(kernels) = kernels {
            // SAFETY: the stream is live, and on the device that the kernels were loaded on.
            unsafe { kernels.spin(stream.as_raw(), CLOCKS) }?;
        }
        pool.free(block, stream)?;
    }
    for stream in streams {
        stream.synchronize()?;
    }
    Ok(start.elapsed())
}

pub fn show(f: &mut fmt::Formatter<'_>, rows: &[Row]) -> fmt::Result {
    if rows.iter().all(|row| row.kernel_ran) {
        writeln!(f, "\nOn each stream: allocate, spin for a million clocks, free")?;
    } else {
        writeln!(f, "\nOn each stream: allocate and free (no kernel runs on this backend)")?;
    }
    writeln!(f, "streams  ms a round")?;
    rows.iter().try_for_each(|Row { streams, ms, .. }| writeln!(f, "{streams:>7}{ms:>12.4}"))
}
