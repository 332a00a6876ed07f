//! The details of a log, and of a heap that kept none.

use crate::common::{invariants, read, site, sites, sizes};
use ebbpool_trace::{Format, HeapBlock, HeapChange, Trace, limits};

fn seconds(times: &[&str]) -> Vec<f32> {
    let rows = times.iter().zip(1..).map(|(time, index)| format!("{time};allocate;{index:#x};1\n"));
    let trace = read("Time;Action;Pointer;Size\n".to_owned() + &rows.collect::<String>()).unwrap();
    assert_eq!(trace.ops().len(), times.len());
    trace.details().seconds.clone()
}

#[test]
fn a_log_gives_addresses_streams_failures_and_labels() {
    let trace = read(
        "Thread,Time,Action,Pointer,Size,Stream,Label
7,10:00:00.000000,allocate failure,(nil),99,0x55aa,early
7,10:00:01.000000,allocate,0x100,10,0x0,
8,10:00:01.500000,allocate,0x200,20,0x2,\"<b>, c\"
7,10:00:02.000000,free,0x100,10,0x55aa,ignored
7,10:00:03.000000,allocate,0x200,30,0x0,\"<b>, c\"
7,10:00:04.000000,allocate,(nil),77,0x66,
",
    )
    .unwrap();
    let details = trace.details();
    assert_eq!((trace.format(), sizes(&trace)), (Format::Log, vec![10, 20, -10, -20, 30]));
    assert_eq!(details.addresses, [0x100, 0x200, 0x200]);
    assert_eq!(details.seconds, [0.0, 0.5, 1.0, 2.0, 2.0]);
    assert_eq!(details.streams, ["0x0", "0x2 of thread 8", "0x55aa"]);
    assert_eq!(sites(&trace), ["", "<b>, c@:0", "<b>, c@:0"]);
    let failures = details.failures.iter().map(|f| (f.at, f.size, f.stream, f.line, f.site.map(|s| site(&trace, s))));
    let expected = [(0, 99, Some(2), Some(2), Some("early@:0".into())), (5, 77, None, Some(7), None)];
    assert_eq!(failures.collect::<Vec<_>>(), expected);
}

#[test]
fn the_twelve_column_log_gives_locations_and_times() {
    let log = "Event Type,Device ID,Address,Stream,Size (bytes),Free Memory,Total Memory,\
               Current Allocs,Start,End,Elapsed,Location
Alloc,0,0x100,0,1000,0,0,1,1.5,1.6,1e-05,src/a.cu:12
Alloc,0,0x200,0,7,0,0,1,1.75e0,1.8,1e-05,f<int, int>.cu:2
";
    let trace = read(log).unwrap();
    assert_eq!(sites(&trace), ["@src/a.cu:12", "@f<int, int>.cu:2"]);
    assert_eq!(trace.details().seconds, [0.0, 0.25]);
    assert!(crate::common::refusal(log.replace("1000", "1,000")).starts_with("line 2: the header has 12 columns"));
}

#[test]
fn time_runs_on_past_midnight_and_never_back() {
    assert_eq!(seconds(&["09:15:01:250000", "09:15:02:000000"]), [0.0, 0.75]);
    let midnight = ["23:59:59.000000", "00:00:00.500000", "23:59:59.900000", "00:00:01.000000"];
    assert_eq!(seconds(&midnight), [0.0, 1.5, 1.5, 2.0]);
    assert_eq!(seconds(&["02:59:59.0", "02:00:00.0", "02:00:05.0"]), [0.0, 0.0, 5.0]);
    assert_eq!(seconds(&["08:00:00.0", "23:00:00.0", "08:00:00.0"]), [0.0, 54_000.0, 86_400.0]);
}

#[test]
fn a_mangled_time_costs_only_the_times() {
    for time in ["14:54.7", "5:14:55 AM", "05:14:55", "0.2187", "", "#####", "25:00:00.0", "05:14:54.0123456789"] {
        assert_eq!(seconds(&["05:14:54.000001", time, "05:14:56.000001"]), [0.0; 0], "{time}");
    }
}

#[test]
fn sites_failures_and_names_past_their_limits_are_summed_up() {
    let mut log = format!("Action,Pointer,Size,Label\nallocate,0x1,1,{}\n", "x".repeat(5000));
    for index in 0..limits::SITES.max(limits::FAILURES) + 10 {
        log += &format!("allocate,0x2,1,{index}\nallocate failure,0x0,1,\n");
    }
    let trace = read(log + "allocate failure,0x0,7,\nallocate,0x2,1,\nallocate,0x2,1,5\n").unwrap();
    let sites = sites(&trace);
    assert_eq!(sites[0], "x".repeat(limits::NAME_BYTES) + "...@:0");
    assert_eq!(sites[sites.len() - 3..], ["(others, past the limit)@:0", "", "5@:0"]);
    assert_eq!(trace.details().failures.len(), limits::FAILURES);
    assert_eq!(trace.details().failures.last().unwrap().size, 7);
}

#[test]
fn a_heap_is_a_trace_of_earlier_blocks() {
    let blocks = [HeapBlock::new(0, 10, "a"), HeapBlock::new(16, 0, "b"), HeapBlock::new(32, 20, "c")];
    let trace = Trace::from_heap(&[0..100, 50..200], blocks).unwrap();
    invariants::check_ops(&trace);
    invariants::check_details(&trace);
    let details = trace.details();
    assert_eq!((trace.format(), sizes(&trace), details.earlier), (Format::Heap, vec![10, 20], 2));
    assert_eq!((&details.addresses, &details.streams), (&vec![0, 32], &vec!["a".to_owned(), "c".to_owned()]));
    let heap: Vec<_> = details.heap.iter().map(|event| (event.at, event.change, event.address, event.size)).collect();
    assert_eq!(heap, [(0, HeapChange::Taken, 0, 100), (0, HeapChange::Taken, 100, 100)]);
    let too_much = [HeapBlock::new(0, u64::MAX, "a"), HeapBlock::new(1, 1, "a")];
    assert!(Trace::from_heap(&[], too_much).unwrap_err().to_string().contains("64 bits"));
}
