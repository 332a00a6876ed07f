//! PyTorch snapshots whose truth is known.

use ebbpool_report::{Cause, Holding, Report};
use serde_json::{Value, json};

use crate::logs::{self, GIB, MIB, assert_says, completes, data};
use crate::profiler::{memory, operator, profile, totals};
use crate::python::{Piece, block, dict, event, int, list, pickle, segment, snapshot, text, with};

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

/// The program has had 7 GiB, and holds none of it any more.
fn after_a_peak(segments: impl IntoIterator<Item = Piece>, events: impl IntoIterator<Item = Piece>) -> Report {
    let peak = ["segment_alloc", "alloc", "free_completed", "segment_free"].map(|action| happen(action, 10, 7));
    report(segments, peak.into_iter().chain(events))
}

#[test]
fn memory_that_another_process_has_taken_since_the_peak_does_not_count() {
    let report = after_a_peak([], [fail(3, 2)]);
    assert_eq!(judgement(&report), (Cause::Exhaustion, 2));
    let words = report.verdict().to_string();
    assert_says(&words, &["had 7.00 GiB earlier and only 2.00 GiB at the failure"]);
    assert!(["cap", "Check the size", "to serve it"].iter().all(|part| !words.contains(part)), "{words}");
}

#[test]
fn a_device_with_room_for_the_request_but_not_for_its_segment_is_full() {
    let report = after_a_peak([], [with(event("oom", 0, 2 * MIB), "device_free", int(10 * MIB))]);
    assert_eq!((judgement(&report), report.verdict().saved), ((Cause::Exhaustion, 0), Some(false)));
}

#[test]
fn an_earlier_peak_is_not_charged_to_a_failure() {
    let events = [happen("segment_alloc", 20, 3), happen("alloc", 21, 1), fail(2, 1)];
    let report = after_a_peak([], events);
    assert_eq!(judgement(&report), (Cause::Fragmentation, 4));
    assert_eq!((report.verdict().failures[0].served_limit_bytes, report.verdict().saved), (Some(4 * GIB), Some(true)));
}

#[test]
fn a_cap_may_be_higher_than_what_was_held() {
    let report = report([held(10, 8, 4)], [fail(5, 60)]);
    let parts = ["unless it had more memory than the log shows", "Raise or remove the cap", "took another 4.00 GiB"];
    assert_says(report.verdict(), &parts);
}

#[test]
fn a_rescue_on_a_nearly_full_device_says_how_little_is_left() {
    let words = |live| report([held(10, 20, live), held(40, 20, live)], [fail(21 - live, 0)]).verdict().to_string();
    assert_says(&words(18), &["saved it, with at most 1.00 GiB to spare", "Keep less live too"]);
    assert!(words(9).contains("at most 10.00 GiB to spare") && !words(9).contains("Keep less"), "{}", words(9));
}

#[test]
fn what_must_go_after_exhaustion_includes_what_private_pools_keep() {
    let report = report([held(10, 20, 12), private(held(40, 10, 0))], [fail(20, 1)]);
    assert_eq!(judgement(&report), (Cause::Exhaustion, 31));
    let parts = ["at least 11.00 GiB less live", "share one pool", "took another 8.00 GiB", "expandable_segments:True"];
    assert_says(report.verdict(), &parts);
    assert_eq!(report.verdict().to_string().matches("30.00 GiB").count(), 1);
}

#[test]
fn work_is_not_sent_to_a_device_that_failed_too() {
    let device = |live, fails: bool| list([happen("alloc", 10, live)].into_iter().chain(fails.then(|| fail(2, 1))));
    let file = pickle(dict([("device_traces", list([device(1, true), device(9, true), device(2, false)]))]));
    assert_says(Report::of_trace("", logs::read(&file[..])).unwrap().verdict(), &["Move work to device 2"]);
}

#[test]
fn one_moment_is_not_taken_for_what_the_program_needs() {
    let report = report([held(10, 10, 10), held(30, 30, 0)], []);
    let words = report.verdict().to_string();
    assert_says(&words, &["the peak may have been higher", "These blocks alone fit", "To see the peak"]);
    assert!(["fits", "completes", "ebbpool run"].iter().all(|part| !words.contains(part)), "{words}");
    assert_eq!(data(&report)["shown_limit"], Value::Null);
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
    let names = ["(no call stack)", "gradients (AccumulateGrad)", "backward pass (MulBackward0)"];
    assert_eq!(Value::from_iter(groups.map(|group| group["name"].clone())), json!(names));
    let paths = data["peak"]["by_site"][0]["paths"].as_array().unwrap().iter();
    let reasons =
        Vec::from_iter(paths.map(|path| data["sites"][path["site"].as_u64().unwrap() as usize]["reason"].clone()));
    assert_says(&reasons[0], &["before the recording"]);
    assert_says(&reasons[1], &["The file has no call stack"]);
}

/// Each frame is a function, a file and a line.
fn from(piece: Piece, frames: &[(&str, &str, u64)]) -> Piece {
    let frame = |&(name, file, line): &(&str, &str, u64)| {
        dict([("name", text(name)), ("filename", text(file)), ("line", int(line))])
    };
    with(piece, "frames", list(frames.iter().map(frame)))
}

/// One of `size` GiB at `address`, which starts with `live` GiB.
fn held(address: u64, size: u64, live: u64) -> Piece {
    segment(address * GIB, size * GIB, [block(live * GIB, "active_allocated"), block((size - live) * GIB, "inactive")])
}

fn private(segment: Piece) -> Piece {
    with(segment, "segment_pool_id", list([int(1), int(0)]))
}

/// Live, cache, fragmented, and free in private pools, in MiB.
fn parts(holding: Option<Holding>) -> [u64; 4] {
    let Holding { live_bytes, cache_bytes, fragmented_bytes, private_free_bytes, held_bytes, .. } = holding.unwrap();
    let parts = [live_bytes, cache_bytes.unwrap(), fragmented_bytes.unwrap(), private_free_bytes];
    assert_eq!(parts.iter().sum::<u64>(), held_bytes);
    parts.map(|bytes| bytes / MIB)
}

#[test]
fn a_site_is_the_first_named_function_outside_pytorch() {
    let allocate = |address, caller| {
        let frames =
            [("linear", "/env/torch/nn/functional.py", 1), ("<lambda>", "job.py", 6), (caller, "/a/job.py", 11)];
        from(happen("alloc", address, address / 10), &frames)
    };
    let report =
        report([], [allocate(10, "load"), allocate(20, "cache"), from(fail(9, 0), &[("<lambda>", "job.py", 3)])]);
    let sites = Vec::from_iter(report.verdict().top_sites.iter().map(|one| (&*one.site, one.sum.bytes / GIB)));
    assert_eq!(sites, [("cache (job.py:11)", 2), ("load (job.py:11)", 1)]);
    assert_eq!(report.verdict().failures[0].site.as_deref(), Some("<lambda> (job.py:3)"));
}

#[test]
fn a_site_is_in_a_library_but_not_in_python_itself_or_in_generated_code() {
    let site = |file| {
        let allocation = from(happen("alloc", 10, 1), &[("inner", file, 7), ("main", "/a/job.py", 11)]);
        report([], [allocation]).verdict().top_sites[0].site.clone()
    };
    assert_eq!(site("/envs/torch/lib/python3.11/site-packages/transformers/llama.py"), "inner (llama.py:7)");
    for file in [
        "/envs/torch/lib/python3.11/site-packages/torch/storage.py",
        "/usr/lib/python3.11/copy.py",
        "/tmp/torchinductor_me/ab/cabxk3jq.py",
        "<eval_with_key>.3",
    ] {
        assert_eq!(site(file), "main (job.py:11)", "{file}");
    }
}

#[test]
fn cache_fragmentation_and_private_pools_are_told_apart() {
    let report = report([held(10, 3, 1), held(20, 4, 0), private(held(30, 8, 3))], []);
    assert_eq!(parts(report.verdict().at_peak), [4096, 4096, 2048, 5120]);
    let rest = "4.00 GiB of cache that empty_cache() would release, 2.00 GiB of fragmentation beside live blocks and 5.00 GiB free";
    assert_says(report.verdict(), &[rest, "gives back up to 4.00 GiB", "expandable_segments:True", "share one pool"]);
    // The graph keeps all of its pool on ebbpool too.
    assert_eq!(report.verdict().smallest_limit_bytes, Some(9 * GIB));
    for map in data(&report)["maps"].as_array().unwrap() {
        assert_eq!(map["totals"][0]["private"], 5 * GIB);
    }
}

#[test]
fn free_pages_of_an_expandable_segment_are_cache() {
    let blocks = [block(30 * MIB, "active_allocated"), block(70 * MIB, "inactive")];
    let report = report([with(segment(GIB, 100 * MIB, blocks), "is_expandable", vec![0x88])], []);
    assert_eq!(
        (parts(report.verdict().at_peak), report.verdict().recorded_page_bytes),
        ([30, 60, 10, 0], Some(20 * MIB))
    );
}

#[test]
fn held_is_compared_with_live_at_the_same_moment() {
    let events = [("segment_free", 50, 9), ("segment_alloc", 10, 2), ("alloc", 10, 2), ("free_completed", 10, 2)];
    let report = report([held(10, 2, 0)], events.map(|(action, address, size)| happen(action, address, size)));
    assert_eq!(
        [report.verdict().at_peak, report.verdict().at_most_held].map(parts),
        [[2048, 0, 0, 0], [0, 9216, 0, 0]]
    );
    let parts =
        ["held 2.00 GiB, 1.00 times", "9.00 GiB, left from before the recording", "No allocator would save much"];
    assert_says(report.verdict(), &parts);
    assert_eq!(report.verdict().warnings, [""; 0]);
}

#[test]
fn a_private_pool_keeps_what_is_freed_in_it_until_it_is_released() {
    let limit = |released: bool| {
        let capture = ["segment_alloc", "alloc", "free_completed"].map(|action| happen(action, 10, 3));
        let release = with(happen("segment_free", 10, 3), "pool_id", list([int(1), int(0)]));
        let later = ["segment_alloc", "alloc"].map(|action| happen(action, 20, 2));
        let segments = [held(20, 2, 2)].into_iter().chain((!released).then(|| private(held(10, 3, 0))));
        let report = report(segments, capture.into_iter().chain(released.then_some(release)).chain(later));
        report.verdict().smallest_limit_bytes.unwrap() / GIB
    };
    assert_eq!([false, true].map(limit), [5, 3]);
}

#[test]
fn the_limit_holds_also_where_private_pools_are_replayed_as_any_other_memory() {
    let taken = with(event("segment_alloc", GIB, 20 * MIB), "pool_id", list([int(1), int(0)]));
    let blocks = (0..).zip([106, 3_063_707, 1_124_440, 2_055_249]);
    let events = [taken].into_iter().chain(blocks.map(|(index, size)| event("alloc", GIB + index * 4 * MIB, size)));
    let trace = logs::read(&pickle(snapshot([], events))[..]);
    let limit = Report::of_trace("", trace.clone()).unwrap().verdict().smallest_limit_bytes.unwrap();
    assert!(limit <= 10 * MIB && completes(&trace, limit, 30), "{limit}");
}

#[test]
fn a_failure_beside_a_graphs_free_memory_is_not_called_fragmentation() {
    let report = report([held(10, 2, 2), private(held(20, 6, 1))], [fail(3, 1)]);
    assert_eq!((judgement(&report), report.verdict().saved), ((Cause::PrivatePools, 9), Some(false)));
    assert_says(report.verdict(), &["5.00 GiB of that was free in private pools", "needs a limit of 11.00 GiB"]);
}

#[test]
fn fragmentation_that_ebbpool_avoids_is_saved_and_its_block_is_named() {
    let tiny = from(block(512, "active_allocated"), &[("log", "job.py", 8)]);
    let blocks = [block(GIB, "inactive"), tiny, block(GIB - 512, "inactive")];
    let report = report([segment(GIB, 2 * GIB, blocks)], [with(event("oom", 0, 1536 * MIB), "device_free", int(0))]);
    assert_eq!((report.verdict().saved, report.verdict().needed_bytes), (Some(true), Some(1536 * MIB + 512)));
    assert_says(report.verdict(), &["ebbpool would have saved it, with", "ebbpool run", "512 B from log (job.py:8)"]);
}

#[test]
fn more_live_than_held_gets_a_warning() {
    let report = report([], [happen("segment_alloc", 10, 1), happen("alloc", 10, 1), happen("alloc", 20, 2)]);
    assert_says(
        report.verdict(),
        &["Warning: At the peak 3.00 GiB was live, but only 1.00 GiB is said to have been held"],
    );
}

#[test]
fn a_profiles_python_call_is_named_with_its_operator() {
    let calls = ["torch/nn/modules/linear.py(9): forward", "train.py(4): main"];
    let calls = (0..).zip(calls).map(|(depth, name)| operator("python_function", name, 1, 1 - depth, 9));
    let events =
        [operator("cpu_op", "aten::mm", 1, 2, 5), operator("cpu_op", "aten::empty", 1, 3, 4), memory(3, 512, 9, "")];
    let report = Report::of_trace("", logs::read(profile(calls.chain(events)).as_bytes())).unwrap();
    assert_eq!(report.verdict().top_sites[0].site, "aten::mm in main (train.py:4)");
}

#[test]
fn a_profile_has_its_operators_as_sites_and_what_was_held_as_a_total() {
    let operators = [operator("cpu_op", "aten::gather", 1, 0, 9), operator("cpu_op", "aten::empty", 1, 1, 2)];
    let events = [memory(1, 512, 4096, &totals(4096, 8192)), memory(3, 512, -4096, &totals(0, 8192))];
    let report = Report::of_trace("", logs::read(profile(operators.into_iter().chain(events)).as_bytes())).unwrap();
    assert_says(report.verdict(), &["1 block  aten::gather", "held 8.00 KiB, 2.00 times that.\n"]);
    assert_eq!(report.verdict().at_peak.unwrap().cache_bytes, None);
    let timeline = &data(&report)["timeline"];
    assert_eq!(timeline["recorded_held"], json!(vec![8192 / timeline["unit"].as_u64().unwrap(); 2]));
}
