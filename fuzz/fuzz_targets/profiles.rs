//! Any profiler trace or viewer's page is refused, or gives a sound trace, which has a report.
//!
//! Few mutations leave JSON whole. So input that starts as neither picks the values of a well-formed trace instead, from
//! so few addresses and times that its events contradict each other.

#![no_main]

#[path = "../../crates/ebbpool-trace/tests/common/invariants.rs"]
mod invariants;
#[path = "../../crates/ebbpool-trace/tests/common/profiler.rs"]
mod profiler;

use ebbpool_report::Report;
use ebbpool_trace::DeviceChoice;
use profiler::{memory, operator, profile, totals};

fn well_formed(bytes: &[u8]) -> String {
    profile(bytes.chunks_exact(4).map(|choice| {
        let [kind, time, size, other] = [0, 1, 2, 3].map(|index| u64::from(choice[index]));
        // A size is small, or so large that a few overflow.
        let (time, size) = (time % 16, if size < 250 { size as i64 % 8 } else { i64::MAX });
        let more = if kind < 128 { totals(other, other / 2) } else { String::new() };
        match kind % 4 {
            0 => memory(time, other % 8, size, &more),
            1 => memory(time, other % 8, -size, &more),
            2 => memory(time, 0, size, &more).replace("[memory]", "[OutOfMemory]"),
            _ => operator("cpu_op", &format!("a.py({}): f", other % 3), 1 + other % 2, time, time + other % 16),
        }
    }))
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    if matches!(bytes.first(), Some(b'{' | b'[' | b'<')) {
        invariants::check_every_choice(bytes);
    } else if let Ok(trace) = invariants::read_checked(well_formed(bytes).as_bytes(), DeviceChoice::Only) {
        // A report takes far longer than reading.
        bytes.len().is_multiple_of(4).then(|| Report::of_trace("", trace).unwrap().page().unwrap());
    }
});
