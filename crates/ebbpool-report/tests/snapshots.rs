//! PyTorch snapshots whose truth is known.

mod logs;
#[allow(dead_code)]
#[path = "../../ebbpool-trace/tests/common/python.rs"]
mod python;

use ebbpool_report::{Cause, Report};
use serde_json::{Value, json};

use logs::{GIB, MIB, data};
use python::{Piece, block, dict, event, int, list, pickle, segment, snapshot, text, with};

fn report(segments: impl IntoIterator<Item = Piece>, events: impl IntoIterator<Item = Piece>) -> Report {
    Report::of_trace("", logs::read(&pickle(snapshot(segments, events))[..])).unwrap()
}

/// In GiB, as is `fail`.
fn happen(action: &str, address: u64, size: u64) -> Piece {
    event(action, address * GIB, size * GIB)
}

fn fail(size: u64, device_free: u64) -> Piece {
    with(happen("oom", 0, size), "device_free", int(device_free * GIB))
}

fn judgement(report: &Report) -> (Cause, u64) {
    let failure = &report.verdict().failures[0];
    (failure.cause, failure.available_bytes / GIB)
}

#[test]
fn under_a_cap_the_cache_that_was_emptied_before_the_failure_counts() {
    let held = [happen("segment_alloc", 10, 5), happen("segment_alloc", 20, 3), happen("alloc", 10, 1)];
    let report = report(
        [],
        held.into_iter().chain([
            happen("alloc", 11, 1),
            happen("segment_free", 20, 3),
            happen("alloc", 12, 1),
            fail(4, 60),
        ]),
    );
    assert_eq!(judgement(&report), (Cause::Fragmentation, 8));
    let words = report.verdict().to_string();
    assert!(words.contains("The device had 60.00 GiB free, so look for a cap"), "{words}");
}

#[test]
fn memory_that_another_process_has_taken_since_the_peak_does_not_count() {
    let peak = ["segment_alloc", "alloc", "free_completed", "segment_free"].map(|action| happen(action, 10, 7));
    let report = report([], peak.into_iter().chain([fail(3, 2)]));
    assert_eq!(judgement(&report), (Cause::Exhaustion, 2));
    assert!(!report.verdict().to_string().contains("cap"));
}

#[test]
fn the_segment_of_a_smaller_second_try_is_not_counted_twice() {
    let allocate = |address, size| ["segment_alloc", "alloc"].map(|action| happen(action, address, size));
    let events = allocate(10, 4).into_iter().chain([fail(4, 3)]).chain(allocate(20, 2));
    assert_eq!(judgement(&report([], events)), (Cause::Exhaustion, 7));
}

#[test]
fn one_event_is_no_history() {
    let is_still = |frees: u64| {
        let segments = [segment(GIB, 3 * GIB, [block(GIB, "active_allocated"), block(2 * GIB, "inactive")])];
        let report = report(segments, (0..frees).map(|index| happen("free_completed", 2 + index, 1)));
        (report.verdict().to_string().contains("one moment only"), data(&report)["is_still"] == true)
    };
    assert_eq!([0, 1, 2].map(is_still), [(true, true), (true, true), (false, false)]);
}

#[test]
fn blocks_with_no_python_frame_are_named_for_what_they_are() {
    let allocate = |size: u64, names: &[&str]| {
        let frames = names.iter().map(|name| dict([("name", text(&format!("torch::autograd::{name}")))]));
        with(event("alloc", size * GIB, size * MIB), "frames", list(frames))
    };
    let events = [
        allocate(4, &["utils::clone_obey_contract(at::Tensor)", "AccumulateGrad::apply(std::vector<at::Tensor>&&)"]),
        allocate(3, &["generated::MulBackward0_apply_functional(bool)", "generated::MulBackward0::apply(int)"]),
        allocate(2, &[]),
    ];
    let data = data(&report([segment(GIB, 5 * MIB, [block(5 * MIB, "active_allocated")])], events));
    let groups = data["peak"]["by_site"].as_array().unwrap().iter();
    assert_eq!(
        Value::from_iter(groups.map(|group| group["name"].clone())),
        json!([
            "(allocated before the recording)",
            "gradients (AccumulateGrad)",
            "backward pass (MulBackward0)",
            "(no call stack)"
        ])
    );
}
