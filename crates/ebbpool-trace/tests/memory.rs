//! The memory that reading takes, as the allocator counts it. There is one test, so that no other disturbs the count.

mod common;

use common::python::*;
use ebbpool_trace::ReadOptions;
use peak_alloc::PeakAlloc;

#[global_allocator]
static COUNTED: PeakAlloc = PeakAlloc;

/// The bytes that the trace keeps, and the most that reading it took.
fn cost(input: &[u8], details: bool, ops: usize) -> (usize, usize) {
    let mut options = ReadOptions::default();
    options.details = details;
    COUNTED.reset_peak_usage();
    let before = COUNTED.current_usage();
    let trace = ebbpool_trace::read(input, &options).unwrap();
    assert_eq!(trace.ops().len(), ops);
    (COUNTED.current_usage() - before, COUNTED.peak_usage() - before)
}

#[test]
fn an_operation_keeps_16_bytes_and_32_with_details() {
    const OPS: usize = 50_000;
    /// For the names of the streams, and a few sites.
    const FIXED: usize = 16 << 10;
    // Only allocations, which cost the most.
    let rows = (1..=OPS).map(|index| format!("10:00:00.{index:06},allocate,{index:#x},1,label {}\n", index % 10));
    let log = "Time,Action,Pointer,Size,Label\n".to_owned() + &rows.collect::<String>();
    let with_frames = |depth: u32| {
        let events = (0..OPS as u64).map(|index| {
            let frames = (0..depth).map(|at| if index == 0 { keep(frame(&at.to_string())) } else { kept(at) });
            with(with(event("alloc", index, 1), "time_us", int(index)), "frames", list(frames))
        });
        pickle(snapshot([], events))
    };
    let snapshot = with_frames(60);

    for input in [log.as_bytes(), &snapshot] {
        assert!((16 * OPS..16 * OPS + FIXED).contains(&cost(input, false, OPS).0));
        assert!((32 * OPS..32 * OPS + FIXED).contains(&cost(input, true, OPS).0));
    }
    // The equal lists of frames are kept once.
    assert!(cost(&snapshot, true, OPS).1 < cost(&with_frames(1), true, OPS).1 + 60 * OPS);
}
