//! One table of legal and illegal calls, made on `sim` and on the real driver: `sim` must refuse all that the driver does.
//!
//! A row holds only calls that the driver answers with a status. None queues work on bad addresses, or uses a dead
//! handle. The host backend trusts its caller, so it gets only the legal rows.

mod bench;
mod captures;
mod contexts;
mod granularity;
mod memory;
mod streams;

use std::io::Write;
use std::panic::{AssertUnwindSafe, catch_unwind};

use bench::Bench;

use crate::base::Result;
use crate::driver::{Backend, Device};
use crate::sim::{Sim, Usage};

/// What a row's last call should come to. Unless it says otherwise, an open capture survives.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Rule {
    Accepted,
    Refused,
    /// Refused for lack of memory, which the pool answers differently.
    Full,
    /// Refused, and the capture is lost.
    EndsCapture,
    /// CUDA allows it. `sim` refuses on purpose, as in a pool it would be a mistake.
    Stricter,
    /// CUDA promises neither answer, so `sim` refuses. The driver's answer is only shown.
    Unpromised,
}

/// A name, a rule and the calls. Those that only set the scene panic if they fail.
type Row = (&'static str, Rule, fn(&Bench) -> Result<()>);

impl Rule {
    fn allows(self, backend: Backend, answer: &Result<()>, capture_lost: bool) -> bool {
        match (self, backend) {
            (Self::Accepted, _) | (Self::Stricter, Backend::Cuda) => answer.is_ok() && !capture_lost,
            (Self::Refused, _) => answer.is_err() && !capture_lost,
            (Self::Full, _) => answer.as_ref().is_err_and(|error| error.is_device_full()) && !capture_lost,
            (Self::EndsCapture, _) => answer.is_err() && capture_lost,
            (Self::Unpromised, Backend::Cuda) => true,
            (Self::Stricter | Self::Unpromised, _) => answer.is_err(),
        }
    }
}

/// Whether the row kept its rule, and its line of the table.
fn run(&(name, rule, calls): &Row, device: &Device, sim: Option<&Sim>) -> (bool, String) {
    let ran = catch_unwind(AssertUnwindSafe(|| {
        let bench = Bench::new(device, sim);
        (calls(&bench), bench.end_captures().is_err())
    }));
    let (kept, found) = match ran {
        Ok((answer, lost)) => {
            let found = answer.as_ref().map_or_else(ToString::to_string, |()| "accepted".into());
            (rule.allows(device.backend(), &answer, lost), found + if lost { "; the capture is lost" } else { "" })
        }
        Err(panic) => {
            let why = panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref::<&str>().copied());
            (false, format!("panicked: {}", why.unwrap_or_default().replace('\n', " ")))
        }
    };
    (kept, format!("{:<8} | {name:<64} | {:<11} | {found}", if kept { "ok" } else { "MISMATCH" }, format!("{rule:?}")))
}

fn assert_all_kept(lines: impl Iterator<Item = (bool, String)>) {
    let (kept, broken): (Vec<_>, Vec<_>) = lines.inspect(|(_, line)| println!("{line}")).partition(|&(kept, _)| kept);
    let table: Vec<_> = broken.into_iter().map(|(_, line)| line).collect();
    assert!(table.is_empty(), "{} rows kept their rule, and these did not:\n{}", kept.len(), table.join("\n"));
}

fn rows() -> impl Iterator<Item = &'static Row> {
    [memory::ROWS, streams::ROWS, captures::ROWS].into_iter().flatten()
}

#[test]
fn sim() {
    assert_all_kept(rows().map(|row| {
        let sim = Sim::new(1 << 30);
        let line = run(row, &sim.device(), Some(&sim));
        assert_eq!(sim.usage(), Usage::default(), "{}: something is left over", row.0);
        assert!(row.1 != Rule::Accepted || sim.violations().is_empty(), "{}: {:?}", row.0, sim.violations());
        line
    }));
}

#[test]
fn host() {
    let legal = memory::ROWS.iter().chain(streams::ROWS).filter(|row| matches!(row.1, Rule::Accepted | Rule::Full));
    assert_all_kept(legal.map(|row| run(row, &Device::host().unwrap(), None)));
}

#[test]
fn cuda() {
    let device = Device::auto(0).unwrap();
    if device.backend() == Backend::Cuda {
        return assert_all_kept(rows().chain(contexts::ROWS).map(|row| run(row, &device, None)));
    }
    let required = std::env::var_os("EBBPOOL_TEST_GPU").is_some_and(|value| value == "required");
    assert!(!required, "EBBPOOL_TEST_GPU=required, but: {}", Device::cuda(0).unwrap_err());
    // The test runner hides what `eprintln!` prints, but not this.
    let note = "\nno GPU: the driver's conformance is skipped, and shows as ok. EBBPOOL_TEST_GPU=required fails it.\n";
    std::io::stderr().write_all(note.as_bytes()).unwrap();
}
