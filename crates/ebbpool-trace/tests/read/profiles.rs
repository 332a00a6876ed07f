//! Reading the traces of PyTorch's profiler.

use ebbpool_trace::{Contradiction, Format};

use crate::common::profiler::{memory, operator, profile, totals};
use crate::common::{endless_refusal, read, refusal, site, sites, sizes};

#[test]
fn the_gpus_events_are_ordered_by_time_and_the_hosts_left_out() {
    let host = memory(2, 64, 4000, "").replace(r#"Type": 1, "Device Id": 0"#, r#"Type": 0, "Device Id": -1"#);
    let text = profile([memory(3, 512, -70, ""), host, memory(4, 512, 9, ""), memory(1, 512, 70, "")]);
    let trace = read(&text).unwrap();
    assert_eq!((sizes(&trace), trace.format()), (vec![70, -70, 9], Format::Profile));
    assert_eq!(trace.details().seconds, [0.0, 2e-6, 3e-6]);

    let utf16 = Vec::from_iter(text.encode_utf16().flat_map(u16::to_le_bytes));
    let bare_list = &text[text.find("[\n").unwrap()..=text.rfind(']').unwrap()];
    let spelled = text.replace(": 70,", ": 7.0e1,").replace(": -70,", r#": "-70","#).replace('\n', "\r\n");
    for saved in [utf16, bare_list.into(), format!("\u{FEFF}{spelled}").into_bytes()] {
        assert_eq!(read(saved).unwrap(), trace);
    }
}

#[test]
fn what_encloses_an_event_on_its_thread_is_its_stack() {
    let trace = read(profile([
        operator("cpu_op", "aten::empty", 1, 12, 14),
        operator("cpu_op", "aten::mm", 1, 10, 20),
        operator("cpu_op", "elsewhere", 2, 0, 99),
        operator("kernel", "gemm", 1, 0, 99),
        operator("python_function", "<built-in method mm of type object at 0x7f00>", 1, 10, 21),
        operator("python_function", "train.py(42): step", 1, 5, 40),
        memory(13, 8, 1, ""),
        memory(15, 16, 1, ""),
        memory(30, 24, 1, ""),
        memory(50, 32, 1, ""),
    ]));
    let outer = "aten::mm@:0 <built-in method mm of type>@:0 step@train.py:42";
    assert_eq!(sites(&trace.unwrap()), [&format!("aten::empty@:0 {outer}"), outer, "step@train.py:42", ""]);
}

#[test]
fn what_was_live_before_the_profiler_started_is_counted() {
    let trace =
        read(profile([memory(1, 512, 30, &totals(1030, 2048)), memory(2, 1024, -200, &totals(830, 1024))])).unwrap();
    let details = trace.details();
    assert_eq!((sizes(&trace), details.earlier), (vec![200, 800, 30, -200], 2));
    assert_eq!((&details.addresses, &details.held_totals), (&vec![1024, 0, 512], &vec![(3, 2048), (4, 1024)]));
    assert_eq!(details.contradictions, []);
}

#[test]
fn a_total_that_the_events_do_not_reach_is_a_contradiction() {
    let trace = read(profile([memory(1, 512, 30, &totals(30, 99)), memory(2, 1024, 10, &totals(90, 99))])).unwrap();
    assert_eq!(trace.details().contradictions, [Contradiction::PeakLive { stated_bytes: 90 }]);
}

#[test]
fn a_second_free_is_skipped_with_its_totals() {
    let events = [(1, 30, 64), (2, -30, 32), (3, -30, 16)]
        .map(|(time, bytes, held)| memory(time, 512, bytes, &totals(30, held)));
    let trace = read(profile(events)).unwrap();
    assert_eq!((trace.figures().unmatched_frees, &trace.details().held_totals), (1, &vec![(1, 64), (2, 32)]));
}

#[test]
fn with_no_addresses_a_free_is_of_a_block_of_its_size() {
    let events = [5, 7, 5, -5, -9, -5, -7].into_iter().zip(1..).map(|(bytes, time)| memory(time, 0, bytes, ""));
    let trace = read(profile(events).replace(r#""Addr": 0, "#, "")).unwrap();
    assert_eq!(sizes(&trace), [9, 5, 7, 5, -5, -9, -5, -7]);
    assert!(trace.details().addresses.is_empty());
}

#[test]
fn an_out_of_memory_event_is_a_failure_with_its_operator() {
    let failure = memory(3, 0, 900, &totals(30, 64)).replace("[memory]", "[OutOfMemory]");
    let trace = read(profile([memory(1, 512, 30, ""), failure, operator("cpu_op", "aten::cat", 1, 2, 4)])).unwrap();
    let [failure] = &trace.details().failures[..] else { panic!("{trace:?}") };
    assert_eq!((failure.at, failure.size, failure.held_bytes), (1, 900, Some(64)));
    assert_eq!(site(&trace, failure.site.unwrap()), "aten::cat@:0");
}

#[test]
fn a_trace_that_is_cut_off_is_used_and_incomplete() {
    let text = profile([memory(1, 512, 30, ""), memory(2, 1024, 40, "")]);
    let trace = read(&text[..text.rfind("Addr").unwrap()]).unwrap();
    assert_eq!((sizes(&trace), trace.figures().incomplete, trace.figures().cut_off_line), (vec![30], true, Some(4)));
}

#[test]
fn a_name_that_is_not_utf_8_does_no_harm() {
    let text = profile([operator("kernel", "?", 1, 0, 9), memory(1, 512, 30, "")]);
    let bytes = Vec::from_iter(text.bytes().map(|byte| if byte == b'?' { 0xFF } else { byte }));
    assert_eq!(sizes(&read(bytes).unwrap()), [30]);
}

#[test]
fn what_cannot_be_read_is_refused_with_its_cause() {
    let good = || memory(1, 512, 30, "");
    let changed = |from: &str, to: &str| profile([good(), good().replace(from, to)]);
    for (text, cause) in [
        (profile([operator("cpu_op", "aten::mm", 1, 0, 9)]), "profile_memory=True"),
        (profile([good().replace(r#"Type": 1"#, r#"Type": 0"#)]), "no memory events of a CUDA device"),
        (r#"{"segments": []}"#.into(), "JSON with no \"traceEvents\""),
        (r#"{"traceEvents": [{"na"#.into(), "cut off in line 1, before any memory event"),
        (changed(": 30,", ": 30.5,"), "traceEvents[1]: a memory event has no whole number as its \"Bytes\""),
        (changed(": 512,", ": 1.4e19,"), "traceEvents[1]: a memory event's \"Addr\" is not a whole number"),
        (changed("1.5", "null"), "traceEvents[1]: a memory event has no number as its \"ts\""),
        (changed(", \"ts\"", " \"ts\""), "line 4: it is not valid JSON"),
        (profile([good()]).repeat(2), "trailing characters"),
    ] {
        assert!(refusal(&text).contains(cause), "no {cause:?} in {}", refusal(&text));
    }
    assert!(endless_refusal(br#"{"traceEvents": [{"name": ""#, b"x").contains("limit of 16 MiB"));
}
