//! Any pickle is refused, or gives a sound trace, which has a report.
//!
//! Few mutations leave a pickle whole. So input that does not start as one picks the values of a well-formed snapshot
//! instead, from so few addresses that its events overlap and contradict each other.

#![no_main]

#[path = "../../crates/ebbpool-trace/tests/common/invariants.rs"]
mod invariants;
#[allow(dead_code)]
#[path = "../../crates/ebbpool-trace/tests/common/python.rs"]
mod python;

use ebbpool_report::Report;
use ebbpool_trace::DeviceChoice;
use python::{block, event, frame, int, list, pickle, segment, snapshot, with};

const ACTIONS: [&str; 6] = ["alloc", "free_requested", "free_completed", "segment_map", "segment_unmap", "oom"];
const STATES: [&str; 3] = ["active_allocated", "active_pending_free", "inactive"];

fn well_formed(bytes: &[u8]) -> Vec<u8> {
    let (mut segments, mut events) = (Vec::new(), Vec::new());
    for choice in bytes.chunks_exact(4) {
        let [kind, address, size, other] = [0, 1, 2, 3].map(|index| u64::from(choice[index]));
        let (address, size) = (address % 32, size % 16);
        match ACTIONS.get(kind as usize % 8) {
            Some(action) => {
                let frames = list((0..other % 3).map(|depth| frame(&(depth + other % 5).to_string())));
                let event = with(with(event(action, address, size), "frames", frames), "stream", int(other % 4));
                let event =
                    if kind < 128 { with(event, "device_free", int((other % 16) << (other / 8))) } else { event };
                events.push(if other > 0 { with(event, "time_us", int(other)) } else { event });
            }
            None => {
                let blocks = [other, other / 3].map(|state| block(size / 2, STATES[state as usize % 3]));
                let pool = list([int(0), int(other % 3)]);
                segments.push(with(segment(address, size, blocks), "segment_pool_id", pool));
            }
        }
    }
    pickle(snapshot(segments, events))
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    if bytes.starts_with(&[0x80]) {
        invariants::check_every_choice(bytes);
    } else {
        let trace = invariants::read_checked(&well_formed(bytes), DeviceChoice::Only).unwrap();
        // A report takes far longer than reading.
        bytes.len().is_multiple_of(4).then(|| Report::of_trace("", trace).unwrap().page().unwrap());
    }
});
