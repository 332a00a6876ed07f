//! Work that repeats settles: it stops asking the driver for memory, and holds little more than it needs.

use std::fs::File;

use ebbpool::{Block, Pool, Stats, Stream};
use ebbpool_trace::{Action, ReadOptions, Trace, Workload};

use crate::MIB;
use crate::rig::Rig;

cases!(on [sim]:
    a_later_pass_of_a_random_workload_makes_no_driver_call,
    a_recorded_trace_holds_little_and_its_third_pass_makes_no_driver_call,
    several_streams_hold_little_and_their_fourth_pass_makes_only_fences,
    a_churn_of_long_blocks_soon_stops_mapping_aliases,
    streams_that_take_turns_with_one_block_soon_stop_taking_it_from_each_other,
    size_classes_that_take_turns_soon_stop_taking_memory_from_each_other,
    every_limit_a_little_above_the_peak_serves_pass_after_pass,
);

/// The statistics after each of `PASSES` of `trace`.
fn passes<const PASSES: usize>(rig: &Rig, trace: &Trace) -> [Stats; PASSES] {
    passes_in(rig, &rig.pool(), trace)
}

fn passes_in<const PASSES: usize>(rig: &Rig, pool: &Pool, trace: &Trace) -> [Stats; PASSES] {
    let streams = Vec::from_iter((0..trace.figures().streams).map(|_| rig.stream()));
    let passes = [(); PASSES].map(|()| {
        let mut slots: Vec<Option<(Block, &Stream)>> = (0..trace.slots()).map(|_| None).collect();
        for op in trace.ops() {
            let (slot, stream) = (&mut slots[op.slot as usize], &streams[usize::from(op.stream)]);
            match op.action {
                Action::Allocate => *slot = Some((pool.allocate(op.size, stream).unwrap(), stream)),
                Action::Free => pool.free(slot.take().unwrap().0, stream).unwrap(),
            }
        }
        slots.into_iter().flatten().for_each(|(block, stream)| pool.free(block, stream).unwrap());
        streams.iter().for_each(|stream| stream.synchronize().unwrap());
        pool.stats()
    });
    assert!(
        passes[0].driver_calls > 0 && passes[PASSES - 1].allocations == PASSES as u64 * trace.figures().allocations
    );
    passes
}

/// The calls about memory, and those about fences, in each of `passes` but the first.
fn later_calls(passes: &[Stats]) -> Vec<(u64, u64)> {
    let calls: Vec<_> =
        passes.iter().map(|stats| (stats.driver_calls - stats.fence_calls, stats.fence_calls)).collect();
    calls.windows(2).map(|pair| (pair[1].0 - pair[0].0, pair[1].1 - pair[0].1)).collect()
}

fn recorded(name: &str) -> Trace {
    let file = File::open(format!("{}/../../traces/{name}.csv.xz", env!("CARGO_MANIFEST_DIR"))).unwrap();
    ebbpool_trace::read(file, &ReadOptions::default()).unwrap()
}

fn generated(name: &str) -> Trace {
    name.parse::<Workload>().unwrap().generate()
}

fn a_later_pass_of_a_random_workload_makes_no_driver_call(rig: &Rig) {
    for name in ["random:1000:64", "random:10000:1"] {
        assert_eq!(later_calls(&passes::<3>(rig, &generated(name))), [(0, 0); 2], "{name}");
    }
}

fn a_recorded_trace_holds_little_and_its_third_pass_makes_no_driver_call(rig: &Rig) {
    for name in ["cupy-analytics", "resnet-train"] {
        let trace = recorded(name);
        let (passes, peak) = (passes::<4>(rig, &trace), trace.figures().peak_live_bytes);
        assert_eq!(later_calls(&passes[1..]), [(0, 0); 2], "{name}");
        assert!(passes[3].peak_held_bytes <= peak + peak / 20, "{name}: {:?}", passes[3]);
    }
}

fn several_streams_hold_little_and_their_fourth_pass_makes_only_fences(rig: &Rig) {
    let trace = recorded("cupy-streams");
    let (passes, peak) = (passes::<8>(rig, &trace), trace.figures().peak_live_bytes);
    let calls = later_calls(&passes[2..]);
    assert!(calls.iter().all(|&(memory, fences)| memory == 0 && fences < 200), "{calls:?}");
    assert!(passes[7].peak_held_bytes <= peak / 10 * 13 + 96 * MIB, "{:?}", passes[7]);
}

fn a_churn_of_long_blocks_soon_stops_mapping_aliases(rig: &Rig) {
    let trace = generated("random:10000:256");
    let passes = passes::<3>(rig, &trace);
    let moved = passes[2].pages_moved * rig.device.page_size();
    assert!((1..trace.figures().peak_live_bytes).contains(&moved), "{moved}");
    assert_eq!(later_calls(&passes[1..]), [(0, 0)]);
}

fn streams_that_take_turns_with_one_block_soon_stop_taking_it_from_each_other(rig: &Rig) {
    for (count, size) in [(2, 4096), (2, 8 * MIB), (2, 20 * MIB), (4, 10 * MIB)] {
        let (pool, streams) = (rig.pool(), Vec::from_iter((0..count).map(|_| rig.stream())));
        let turns = || {
            for stream in streams.iter().cycle().take(4000) {
                pool.free(pool.allocate(size, stream).unwrap(), stream).unwrap();
            }
            pool.stats().driver_calls
        };
        assert_eq!(turns(), turns(), "{count} streams, {size} bytes");
    }
}

fn size_classes_that_take_turns_soon_stop_taking_memory_from_each_other(rig: &Rig) {
    let (pool, stream) = (rig.pool(), rig.stream());
    let _weights = pool.allocate(4096 * MIB, &stream).unwrap();
    let turns = || {
        for size in [MIB, 20 * MIB].into_iter().cycle().take(8) {
            let blocks = Vec::from_iter((0..900 * MIB / size).map(|_| pool.allocate(size, &stream).unwrap()));
            blocks.into_iter().for_each(|block| pool.free(block, &stream).unwrap());
        }
        pool.stats().driver_calls
    };
    assert_eq!(turns(), turns());
    assert!(pool.stats().held_bytes >= (4096 + 1800) * MIB, "each class has its own memory");
}

fn every_limit_a_little_above_the_peak_serves_pass_after_pass(rig: &Rig) {
    for (name, step) in [("gpt2-train", 3), ("cupy-analytics", 1)] {
        let trace = recorded(name);
        let peak = trace.figures().peak_live_bytes;
        for thousandths in (20..30).step_by(2 * step) {
            let limit = peak + peak / 1000 * thousandths + 32 * MIB;
            assert!(passes_in::<3>(rig, &rig.pool_within(limit), &trace)[2].peak_held_bytes <= limit);
        }
    }
}
