//! RMM's grid of random allocations. A cell is measured just as `replay --workload` measures it.

use std::fmt;

use ebbpool::internal::Bytes;
use ebbpool_trace::Workload;
use serde::Serialize;

use crate::failure::Result;
use crate::measure::{DEFAULT_PASSES, Measurement, Plan};
use crate::progress::Progress;
use crate::replayer::Unwatched;
use crate::settings::Settings;
use crate::target::Target;

#[derive(Serialize)]
pub struct Row {
    workload: String,
    #[serde(flatten)]
    pub measurement: Measurement,
}

pub fn run(target: &Target, progress: &Progress) -> Result<Vec<Row>> {
    let cell = |workload: Workload| {
        progress.label(workload.to_string());
        let (trace, streams) = (workload.generate(), target.streams(1)?);
        let plan =
            Plan { target, streams: &streams, trace: &trace, passes: DEFAULT_PASSES, settings: Settings::default() };
        let measurement = plan.measure(Unwatched, &Progress::hidden())?;
        progress.advance(1);
        Ok(Row { workload: workload.to_string(), measurement })
    };
    Workload::grid().map(cell).collect()
}

pub fn show(f: &mut fmt::Formatter<'_>, rows: &[Row]) -> fmt::Result {
    writeln!(f, "\nRandom allocations")?;
    writeln!(f, "workload            warm ns/op  first pass ms  warm calls   peak live  held/live")?;
    for Row { workload, measurement: m } in rows {
        let (0, Some(time), Some(calls)) = (m.failed, m.warm_ns_per_op, m.driver_calls_warm) else {
            writeln!(f, "{workload:<20}out of memory")?;
            continue;
        };
        let (first, live) = (m.first_pass_ms, Bytes(m.peak_live_bytes));
        let ratio = m.peak_held_bytes as f64 / m.peak_live_bytes as f64;
        writeln!(f, "{workload:<20}{time:>10.1}{first:>15.2}{calls:>12}{live:>12}{ratio:>11.3}")?;
    }
    Ok(())
}
