//! Prints a digest of all that a pool does on a simulated device, one line for each scenario.
//!
//! A change that is meant to keep behaviour must leave the output as it is:
//!
//! ```sh
//! cargo test -p ebbpool --test digests > before.txt
//! ```
//!
//! An argument picks the scenarios whose names start with it. With `EBBPOOL_TEST_VERBOSE=1`, it prints every event too.

mod program;
mod recorder;
mod settings;

use std::fs::{self, File};
use std::panic::{AssertUnwindSafe, catch_unwind};

use ebbpool::{Block, Fencing, Stream};
use ebbpool_trace::{Action, ReadOptions, Trace, Workload};
use recorder::Recorder;
use settings::Setting;

const MIB: u64 = 1 << 20;
const RANDOM_PROGRAMS: u64 = 1500;

fn main() {
    let prefix = std::env::args().nth(1).unwrap_or_default();
    let scenario = |name: String, run: &dyn Fn(&Recorder)| {
        if name.starts_with(&prefix) {
            let recorder = Recorder::default();
            let panicked = catch_unwind(AssertUnwindSafe(|| run(&recorder))).is_err();
            println!("{name} {:016x}{}", recorder.digest(), if panicked { " panicked" } else { "" });
        }
    };
    for (name, trace) in traces() {
        for setting in Setting::ALL {
            scenario(format!("{name}/{setting:?}"), &|recorder| replay(recorder, &trace, setting, Some(Fencing::Lazy)));
        }
        for fencing in [Some(Fencing::EveryFree), None] {
            scenario(format!("{name}/{fencing:?}"), &|recorder| replay(recorder, &trace, Setting::Default, fencing));
        }
    }
    for seed in 0..RANDOM_PROGRAMS {
        scenario(format!("program/{seed}/"), &|recorder| program::run(recorder, seed));
    }
}

fn traces() -> Vec<(String, Trace)> {
    let folder = fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/../../traces")).unwrap();
    let mut traces = Vec::new();
    for path in folder.map(|entry| entry.unwrap().path()) {
        if let Some(name) = path.file_name().unwrap().to_str().unwrap().strip_suffix(".csv.xz") {
            let trace = ebbpool_trace::read(File::open(&path).unwrap(), &ReadOptions::default()).unwrap();
            traces.push((name.to_owned(), trace));
        }
    }
    for name in ["random:1000:1", "random:1000:64", "random:1000:1024", "random:10000:4", "survivors:16"] {
        traces.push((name.to_owned(), name.parse::<Workload>().unwrap().generate()));
    }
    traces.sort_by(|a, b| a.0.cmp(&b.0));
    traces
}

/// Three passes over the start of `trace`. With no `fencing`, its streams are raw.
fn replay(recorder: &Recorder, trace: &Trace, setting: Setting, fencing: Option<Fencing>) {
    const MOST_OPERATIONS: usize = 30_000;
    let (sim, builder) = setting.open(80 << 30, trace.figures().peak_live_bytes);
    recorder.intercept(&sim, None);
    let (pool, device) = (builder.build().unwrap(), sim.device());
    let new = |_| Stream::with_fencing(&device, fencing.unwrap_or_default()).unwrap();
    let owned: Vec<_> = (0..trace.figures().streams).map(new).collect();
    // SAFETY: `owned` outlives them.
    let raw = |stream: &Stream| unsafe { Stream::raw(&device, stream.as_raw()) };
    let streams = if fencing.is_some() { owned.clone() } else { owned.iter().map(raw).collect() };
    for _ in 0..3 {
        let mut slots: Vec<Option<(Block, &Stream)>> = (0..trace.slots()).map(|_| None).collect();
        for op in trace.ops().iter().take(MOST_OPERATIONS) {
            let (slot, stream) = (&mut slots[op.slot as usize], &streams[usize::from(op.stream)]);
            match op.action {
                Action::Allocate => *slot = recorder.result(pool.allocate(op.size, stream)).map(|b| (b, stream)),
                Action::Free => _ = slot.take().map(|(block, _)| recorder.result(pool.free(block, stream))),
            }
        }
        recorder.checkpoint(&sim, &pool);
        slots.into_iter().flatten().for_each(|(block, stream)| _ = recorder.result(pool.free(block, stream)));
        sim.advance(std::time::Duration::from_secs(3));
    }
    recorder.result(pool.trim(0));
    recorder.checkpoint(&sim, &pool);
}
