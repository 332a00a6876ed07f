//! The generated workloads, against figures worked out from RMM's own random numbers.

use ebbpool_trace::{Action, Trace, Workload, churn};

fn generate(name: &str) -> Trace {
    name.parse::<Workload>().unwrap().generate()
}

#[test]
fn random_cells_are_those_of_rmms_benchmark() {
    for (name, sum_of_sizes, most_blocks, peak_live_bytes) in [
        ("random:1000:1", 516_054_525, 638, 323_760_572),
        ("random:10000:64", 286_999_706_790, 634, 16_777_214_948),
        ("random:100000:1", 48_663_148_396, 36_071, 16_777_215_997),
        ("random:100000:4096", 179_863_776_314_225, 19, 16_777_201_659),
    ] {
        let trace = generate(name);
        let allocations = trace.ops().iter().filter(|op| op.action == Action::Allocate);
        assert_eq!(allocations.map(|op| op.size).sum::<u64>(), sum_of_sizes, "{name}");
        assert_eq!(trace.slots(), most_blocks, "{name}");
        assert_eq!(trace.figures().peak_live_bytes, peak_live_bytes, "{name}");
    }
}

#[test]
fn every_twentieth_block_survives() {
    let trace = generate("survivors:16");
    let (filled, freed) = trace.ops().split_at(trace.slots());
    let before_last = trace.figures().peak_live_bytes - filled.last().unwrap().size;
    assert!(before_last < 16_000 << 20 && trace.figures().peak_live_bytes >= 16_000 << 20);
    assert!(freed.iter().all(|op| op.action == Action::Free) && freed.is_sorted_by_key(|op| op.slot));
    let survivors: u64 = filled.iter().step_by(20).map(|op| op.size).sum();
    assert_eq!(trace.figures().end_live_bytes, survivors);
}

#[test]
fn churn_refills_the_slot_that_it_has_just_freed() {
    let trace = churn(100, 1000);
    assert_eq!((trace.slots(), trace.ops().len()), (100, 2100));
    for pair in trace.ops()[100..].chunks(2) {
        assert_eq!((pair[0].action, pair[1].action), (Action::Free, Action::Allocate));
        assert_eq!(pair[0].slot, pair[1].slot);
    }
}

#[test]
fn the_grids_names_parse_back() {
    assert_eq!(Workload::grid().count(), 18);
    for cell in Workload::grid() {
        assert_eq!(cell.to_string().parse::<Workload>().unwrap(), cell);
    }
}

#[test]
fn a_bad_name_says_what_is_allowed() {
    for (name, hint) in [
        ("random", "random:N:MAXMIB"),
        ("survivors:1:2", "survivors:MAXMIB"),
        ("random:0:1", "N must be a whole number from 1 to 10000000"),
        ("random:10000001:1", "N must be"),
        ("random:10:1.5", "MAXMIB must be"),
        ("survivors:1048577", "from 1 to 1048576"),
    ] {
        let error = name.parse::<Workload>().unwrap_err().to_string();
        assert!(error.contains(hint), "{name}: {error}");
    }
}
