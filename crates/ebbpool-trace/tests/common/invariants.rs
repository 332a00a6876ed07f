//! What holds for every trace, whatever the input. The fuzz targets use this too.

use std::collections::HashSet;

use ebbpool_trace::{Action, Details, DeviceChoice, Error, HeapChange, ReadOptions, Trace, limits};

/// Reads `bytes` with details and without, checks that both agree and are sound, and gives the first.
pub fn read_checked(bytes: &[u8], device: DeviceChoice) -> Result<Trace, Error> {
    let mut options = ReadOptions::default();
    options.device = device;
    let plain = ebbpool_trace::read(bytes, &options);
    options.details = true;
    let full = ebbpool_trace::read(bytes, &options);
    match (&plain, &full) {
        (Ok(plain), Ok(full)) => {
            assert!(plain.ops() == full.ops());
            assert_eq!((plain.figures(), plain.format()), (full.figures(), full.format()));
            assert_eq!((plain.device(), plain.other_devices()), (full.device(), full.other_devices()));
            assert_eq!(plain.details(), &Details::default());
            check_ops(full);
            check_details(full);
        }
        (Err(plain), Err(full)) => {
            assert_eq!(plain.to_string(), full.to_string());
            assert!(!full.to_string().contains(char::is_control), "{full:?}");
        }
        _ => panic!("the details decide whether it is read: {:?} and {:?}", plain.is_ok(), full.is_ok()),
    }
    full
}

/// Reads `bytes` with each way to choose a device, and checks that they agree.
#[allow(dead_code, reason = "it is for the fuzz targets")]
pub fn check_every_choice(bytes: &[u8]) {
    let Err(Error::SeveralDevices { found }) = read_checked(bytes, DeviceChoice::Only) else { return };
    if let Ok(picked) = read_checked(bytes, DeviceChoice::FailedOrFullest) {
        assert_eq!(picked.other_devices().len() + 1, found.len());
        assert!(read_checked(bytes, DeviceChoice::Number(picked.device())).unwrap().ops() == picked.ops());
    }
}

pub fn check_ops(trace: &Trace) {
    let figures = trace.figures();
    let mut slots = vec![0; trace.slots()];
    let (mut allocations, mut frees, mut live, mut peak, mut most) = (0, 0, 0_u64, 0, 0);
    for op in trace.ops() {
        assert!(op.size > 0 && usize::from(op.stream) < figures.streams);
        let slot = &mut slots[op.slot as usize];
        if op.action == Action::Allocate {
            assert_eq!(std::mem::replace(slot, op.size), 0);
            (allocations, live) = (allocations + 1, live.checked_add(op.size).unwrap());
        } else {
            assert_eq!(std::mem::take(slot), op.size);
            (frees, live) = (frees + 1, live - op.size);
        }
        (peak, most) = (peak.max(live), most.max(allocations - frees));
    }
    assert_eq!((allocations, frees, most), (figures.allocations, figures.frees, trace.slots() as u64));
    assert_eq!((peak, live), (figures.peak_live_bytes, figures.end_live_bytes));
}

pub fn check_details(trace: &Trace) {
    let (details, figures, ops) = (trace.details(), trace.figures(), trace.ops());
    let allocations = figures.allocations as usize;
    assert!([0, allocations].contains(&details.addresses.len()) && [0, allocations].contains(&details.site_of.len()));
    assert!([0, ops.len()].contains(&details.seconds.len()) && details.seconds.is_sorted());
    assert!(details.seconds.iter().all(|time| time.is_finite()) && details.seconds.first().is_none_or(|&t| t == 0.0));
    assert_eq!(details.streams.len(), figures.streams);
    assert!(ops[..details.earlier].iter().all(|op| op.action == Action::Allocate));

    assert!(details.sites.len() <= limits::SITES && details.frames.len() <= limits::FRAMES);
    assert_eq!(details.sites.iter().collect::<HashSet<_>>().len(), details.sites.len());
    assert_eq!(details.frames.iter().collect::<HashSet<_>>().len(), details.frames.len());
    assert!(details.sites.iter().all(|site| site.len() <= limits::SITE_FRAMES));
    assert!(details.sites.iter().flatten().all(|&frame| (frame as usize) < details.frames.len()));
    let mut sites = details.site_of.iter().copied().chain(details.failures.iter().filter_map(|failure| failure.site));
    assert!(sites.all(|site| (site as usize) < details.sites.len()));

    assert_eq!(details.failures.len(), limits::FAILURES.min(figures.recorded_failures as usize));
    assert!(details.failures.is_sorted_by_key(|failure| failure.at));
    for failure in &details.failures {
        assert!(failure.at <= ops.len() && failure.stream.is_none_or(|stream| usize::from(stream) < figures.streams));
    }
    assert!(details.failures.iter().all(|failure| failure.heap_events <= details.heap.len()));
    assert!(details.heap[..details.earlier_heap].iter().all(|event| event.at == 0));
    assert!(
        details.held_totals.is_sorted_by(|a, b| a.0 < b.0)
            && details.held_totals.iter().all(|total| total.0 <= ops.len())
    );
    check_heap(trace);
}

fn check_heap(trace: &Trace) {
    let (details, mut ops) = (trace.details(), trace.ops().iter());
    let (mut addresses, mut blocks, mut done) = (details.addresses.iter(), vec![None; trace.slots()], 0);
    let mut held: Vec<(u64, u64)> = Vec::new();
    for event in &details.heap {
        assert!(done <= event.at && event.at <= trace.ops().len() && event.size > 0);
        for op in ops.by_ref().take(event.at - std::mem::replace(&mut done, event.at)) {
            blocks[op.slot as usize] = (op.action == Action::Allocate).then(|| (*addresses.next().unwrap(), op.size));
        }
        let (start, end) = (event.address, event.address.checked_add(event.size).unwrap());
        let overlap: u64 = held.iter().map(|&(from, to)| to.min(end).saturating_sub(from.max(start))).sum();
        match event.change {
            HeapChange::Taken => {
                assert_eq!(overlap, 0);
                held.push((start, end));
            }
            HeapChange::Released => {
                assert_eq!(overlap, event.size);
                let sides = held.iter().flat_map(|&(from, to)| [(from, to.min(start)), (from.max(end), to)]);
                held = sides.filter(|(from, to)| from < to).collect();
            }
            _ => assert!(blocks.contains(&Some((event.address, event.size)))),
        }
    }
}
