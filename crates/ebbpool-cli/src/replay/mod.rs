//! `ebbpool replay`: one input, one pool, and what it took.

mod report;

use self::report::Report;
use crate::args::ReplayArgs;
use crate::failure::Result;
use crate::measure::Plan;
use crate::progress::Progress;
use crate::replayer::Unwatched;
use crate::settings::{Settings, Upstream};
use crate::target::Target;
use crate::verify::Verifier;
use crate::{input, output};

pub fn run(args: &ReplayArgs) -> Result<()> {
    let (name, trace) = match (&args.log, &args.workload) {
        (Some(path), _) => (input::name(path), input::read(path, args.log_device)?),
        (_, Some(workload)) => (workload.to_string(), workload.generate()),
        (None, None) => unreachable!("the parser requires one of them"),
    };
    let figures = trace.figures();
    let target = Target::open(&args.target)?;
    let streams = target.streams(figures.streams)?;
    let plan = Plan {
        target: &target,
        streams: &streams,
        trace: &trace,
        passes: args.passes,
        settings: Settings {
            limit_bytes: args.limit.map(|limit| limit.bytes(&target.device, figures.peak_live_bytes)),
            slack: args.slack,
            release: args.release,
            upstream: args.upstream,
            track: args.track,
            then: args.then,
        },
    };

    let progress = Progress::new("replaying", trace.ops().len() as u64 * u64::from(args.passes));
    let measured = if args.verify {
        // Not every GPU's kernels can reach system memory.
        let kernels = target.kernels()?.filter(|_| args.upstream != Upstream::System);
        plan.measure(Verifier::new(&streams, kernels.as_ref(), trace.slots()), &progress)
    } else {
        plan.measure(Unwatched, &progress)
    };
    drop(progress);
    // What the simulator saw comes first, since it names the cause of any wrong mark.
    target.check_violations()?;

    let report = Report::new(name, &plan, args.verify, measured?);
    output::print(&report, args.json)?;
    report.measurement.first_failure.map_or(Ok(()), |error| Err(error.into()))
}
