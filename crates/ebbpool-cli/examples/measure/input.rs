//! A log or a workload, with the streams to replay it on.

use std::fs::File;
use std::time::Instant;

use ebbpool::{Resource, Stream};
use ebbpool_cli::internal::{Replayer, Target, Unwatched};
use ebbpool_trace::{ReadOptions, Trace, Workload};

use crate::Result;

pub struct Input {
    pub trace: Trace,
    streams: Vec<Stream>,
}

impl Input {
    pub fn open(target: &Target, name: &str) -> Result<Self> {
        let trace = match name.parse::<Workload>() {
            Ok(workload) => workload.generate(),
            Err(_) => {
                let file = File::open(name).map_err(|error| format!("{name}: {error}"))?;
                ebbpool_trace::read(file, &ReadOptions::default())?
            }
        };
        if trace.ops().is_empty() {
            return Err(format!("{name} has no operations to time").into());
        }
        Ok(Self { streams: target.streams(trace.figures().streams)?, trace })
    }

    pub fn replayer<'a, R: Resource>(&'a self, resource: &'a R) -> Replayer<'a, R, Unwatched> {
        Replayer::new(resource, &self.streams, &self.trace, Unwatched)
    }

    /// Nanoseconds an operation. Freeing what the pass leaves is not timed.
    pub fn pass(&self, replayer: &mut Replayer<impl Resource, Unwatched>) -> Result<f64> {
        let start = Instant::now();
        replayer.run(self.trace.ops())?;
        let time = start.elapsed();
        replayer.free_leftovers()?;
        replayer.tally.require_no_failure()?;
        Ok(time.as_nanos() as f64 / self.trace.ops().len() as f64)
    }
}
