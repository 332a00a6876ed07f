//! `ebbpool replay`: one input, one pool, and what it took.

mod report;

use ebbpool::Device;

use self::report::Report;
use crate::args::ReplayArgs;
use crate::failure::Result;
use crate::measure::Plan;
use crate::progress::Progress;
use crate::replayer::Unwatched;
use crate::settings::Settings;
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
    let limit_bytes = args.limit.map(|limit| limit.bytes(&target.device, figures.peak_live_bytes));
    let plan = Plan {
        target: &target,
        streams: &streams,
        trace: &trace,
        passes: args.passes,
        settings: Settings {
            limit_bytes,
            pool: pool_settings(args, limit_bytes, &target.device)?,
            track: args.track,
            then: args.then,
        },
    };

    let progress = Progress::new("replaying", trace.ops().len() as u64 * u64::from(args.passes));
    let measured = if args.verify {
        // Not every GPU's kernels can reach system memory.
        let kernels = target.kernels()?.filter(|_| args.upstream != "system");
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

fn pool_settings(args: &ReplayArgs, mut limit: Option<u64>, device: &Device) -> Result<ebbpool_settings::Settings> {
    // A replay, unlike a program, never touches its memory, and a GPU does not count untouched managed memory. So only a
    // limit keeps the replay within the device.
    if args.upstream == "managed" {
        limit = Some(limit.unwrap_or(u64::MAX).min(device.memory()?.free_bytes));
    }
    // An empty value is the default.
    Ok(ebbpool_settings::Settings::default()
        .with("limit", limit.map(|bytes| bytes.to_string()).unwrap_or_default())
        .with("slack", args.slack.as_deref().unwrap_or_default())
        .with("release", &args.release)
        .with("upstream", &args.upstream))
}
