//! Picking one device of several.

use ebbpool_trace::{DeviceChoice, Trace};

use crate::common::invariants::read_checked;
use crate::common::profiler::{memory, profile};
use crate::common::python::{dict, event, list, pickle};

/// The same in every format that has failures: each device has one block, and perhaps a failure after it.
fn inputs(devices: [(u64, bool); 3]) -> [Vec<u8>; 3] {
    let (mut log, mut traces, mut events) = ("Device,Action,Pointer,Size\n".to_owned(), Vec::new(), Vec::new());
    for (device, (size, fails)) in devices.into_iter().enumerate() {
        let count = 1 + usize::from(fails);
        log.extend(
            ["allocate", "allocate failure"][..count].iter().map(|verb| format!("{device},{verb},0x100,{size}\n")),
        );
        traces.push(list(["alloc", "oom"][..count].iter().map(|action| event(action, 256, size))));
        let one = memory(1, 256, size as i64, "").replace("Id\": 0", &format!("Id\": {device}"));
        events.extend(["[memory]", "[OutOfMemory]"][..count].iter().map(|name| one.replace("[memory]", name)));
    }
    [log.into(), pickle(dict([("device_traces", list(traces))])), profile(events).into()]
}

fn peaks(trace: &Trace) -> Vec<(u32, u64)> {
    let others = trace.other_devices().iter().map(|(device, figures)| (*device, figures.peak_live_bytes));
    [(trace.device(), trace.figures().peak_live_bytes)].into_iter().chain(others).collect()
}

#[test]
fn the_fullest_that_failed_is_picked_or_else_the_fullest() {
    for (devices, expected) in [
        ([(10, false), (20, false), (15, false)], [(1, 20), (0, 10), (2, 15)]),
        ([(10, true), (20, false), (15, true)], [(2, 15), (0, 10), (1, 20)]),
        ([(20, false), (20, false), (20, false)], [(0, 20), (1, 20), (2, 20)]),
    ] {
        for input in inputs(devices) {
            assert_eq!(peaks(&read_checked(&input, DeviceChoice::FailedOrFullest).unwrap()), expected);
            assert_eq!(peaks(&read_checked(&input, DeviceChoice::Number(2)).unwrap()), [(2, devices[2].0)]);
        }
    }
    let table = b"id,lower,upper,size,device\na,0,2,10,4\nb,0,1,7,6\nc,0,1,7,6\n";
    assert_eq!(peaks(&read_checked(table, DeviceChoice::FailedOrFullest).unwrap()), [(6, 14), (4, 10)]);
}
