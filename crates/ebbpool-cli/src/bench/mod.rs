//! `ebbpool bench`: four benchmarks, one a file. Every row is measured on a new pool with the
//! default settings.

mod grid;
mod live_blocks;
mod multi_stream;
pub mod threads;

use std::fmt;

use ebbpool_trace::Workload;
use serde::Serialize;

use crate::args::BenchArgs;
use crate::failure::Result;
use crate::output;
use crate::progress::Progress;
use crate::target::{Label, Target};

#[derive(Serialize)]
struct Report {
    #[serde(flatten)]
    target: Label,
    cpus: usize,
    grid: Vec<grid::Row>,
    multi_stream: Vec<multi_stream::Row>,
    threads: Vec<threads::Row>,
    live_blocks: Vec<live_blocks::Row>,
}

pub fn run(args: &BenchArgs) -> Result<()> {
    let target = Target::open(&args.target)?;
    let rows =
        Workload::grid().count() + multi_stream::STREAMS.len() + threads::THREADS.len() + live_blocks::BLOCKS.len();
    let progress = Progress::new("starting", rows as u64);
    let report = Report {
        target: target.label(),
        cpus: std::thread::available_parallelism().map_or(1, usize::from),
        grid: grid::run(&target, &progress)?,
        multi_stream: multi_stream::run(&target, &progress)?,
        threads: threads::run(&target, &progress)?,
        live_blocks: live_blocks::run(&target, &progress)?,
    };
    drop(progress);
    target.check_violations()?;
    output::print(&report, args.json)?;
    let failure = report.grid.into_iter().find_map(|row| row.measurement.first_failure);
    failure.map_or(Ok(()), |error| Err(error.into()))
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "backend: {}", self.target)?;
        grid::show(f, &self.grid)?;
        multi_stream::show(f, &self.multi_stream)?;
        threads::show(f, &self.threads, self.cpus)?;
        live_blocks::show(f, &self.live_blocks)
    }
}
