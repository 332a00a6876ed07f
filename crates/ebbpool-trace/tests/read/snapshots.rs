//! Reading PyTorch's snapshots, and the pickles that hold them.

use crate::common::invariants::read_checked;
use crate::common::python::*;
use crate::common::{endless_refusal, read, recorded, refusal, site, sites, sizes};
use ebbpool_trace::HeapChange::{self, Pending, Released, Taken};
use ebbpool_trace::{Contradiction, DeviceChoice, Error, Format, Trace, limits};

const LIVE: &str = "active_allocated";

fn heap(trace: &Trace) -> Vec<(usize, HeapChange, u64, u64)> {
    trace.details().heap.iter().map(|event| (event.at, event.change, event.address, event.size)).collect()
}

/// A snapshot of one allocation, with `value` under a key that is not read.
fn beside(value: Piece) -> Vec<u8> {
    pickle(with(snapshot([], [event("alloc", 0, 7)]), "extra", value))
}

#[test]
fn the_recorded_snapshot_gives_its_figures_and_details() {
    let trace = read(recorded("torch-2.11.pickle.xz")).unwrap();
    let (f, details) = (trace.figures(), trace.details());
    assert_eq!((trace.format(), f.allocations, f.frees, details.earlier), (Format::Snapshot, 177, 156, 4));
    assert_eq!((f.peak_live_bytes, f.end_live_bytes), (342_917_144, 137_394_176));
    assert!(sites(&trace)[4].starts_with("load@/app/sample.py:30 "));
    assert_eq!(details.seconds.len(), 333);
    let [failure] = &details.failures[..] else { panic!("{:?}", details.failures) };
    assert_eq!((failure.size, failure.device_free_bytes), (1 << 40, Some(74_250_846_208)));
    assert_eq!(site(&trace, failure.site.unwrap()), "<module>@/app/sample.py:36");
    let count = |change| details.heap.iter().filter(|event| event.change == change).count();
    assert_eq!((count(Taken) - count(Released), count(Released)), (8, 10));
}

#[test]
fn what_was_live_and_held_before_the_trace_comes_first() {
    let kept = with(block(512, LIVE), "requested_size", int(500));
    let segments = [segment(1024, 1024, [block(512, "inactive"), kept]), segment(4096, 512, [block(40, LIVE)])];
    let at = |event, micros| with(event, "time_us", int(micros));
    let events = [
        at(event("free_completed", 4096, 30), 1_000_000),
        event("segment_free", 4096, 2048),
        event("snapshot", 0, 9),
        event("segment_alloc", 4096, 512),
        at(event("alloc", 4096, 40), 1_500_000),
    ];
    let trace = read(pickle(snapshot(segments, events))).unwrap();
    let details = trace.details();
    assert_eq!((sizes(&trace), details.earlier), (vec![500, 30, -30, 40], 2));
    assert_eq!((&details.addresses, &details.seconds), (&vec![1536, 4096, 4096], &vec![0.0, 0.0, 0.0, 0.5]));
    let expected = [(0, Taken, 1024, 1024), (0, Taken, 4096, 2048), (3, Released, 4096, 2048), (3, Taken, 4096, 512)];
    assert_eq!(heap(&trace), expected);
}

/// The private pool of each range that is taken, and its page in MiB.
fn kinds(segments: impl IntoIterator<Item = Piece>, events: impl IntoIterator<Item = Piece>) -> Vec<(u16, u32)> {
    let trace = read(pickle(snapshot(segments, events))).unwrap();
    let taken = trace.details().heap.iter().filter(|event| event.change == Taken);
    taken.map(|event| (event.kind.private_pool, event.kind.page_bytes >> 20)).collect()
}

#[test]
fn the_page_of_expandable_segments_is_read_from_their_sizes() {
    // Each mapping is a size, and that of the block which it is for.
    let pages = |action: &str, mappings: &[(u64, u64)]| {
        let events = (1..).zip(mappings).flat_map(|(index, (mapped, asked))| {
            [event(action, index << 40, mapped << 20), event("alloc", index << 40, asked << 20)]
        });
        Vec::from_iter(kinds([], events).into_iter().map(|(_, page)| page))
    };
    assert_eq!(pages("segment_alloc", &[(40, 30)]), [0]);
    assert_eq!(pages("segment_map", &[(2, 1), (40, 30), (60, 60)]), [2, 20, 20]);
    assert_eq!(pages("segment_map", &[(200, 200), (400, 390)]), [20, 20]);
    assert_eq!(pages("segment_map", &[(2, 1), (40, 5), (120, 100)]), [2, 40, 40]);
    assert_eq!(pages("segment_map", &[(64, 60), (96, 96)]), [32, 32]);
    assert_eq!(pages("segment_map", &[(6, 5), (20, 20)]), [2, 2]);

    let held = |index: u64, size: u64, class| {
        let segment = segment(index << 40, size << 20, [block(size << 20, "inactive")]);
        with(with(segment, "is_expandable", vec![0x88]), "segment_type", text(class))
    };
    assert_eq!(kinds([held(1, 20, "small"), held(2, 100, "large")], []), [(0, 2), (0, 20)]);
}

#[test]
fn a_segment_is_in_the_private_pool_that_it_is_next_seen_in() {
    let in_pool = |piece, key, id| with(piece, key, list([int(0), int(id)]));
    let held = |address, id| in_pool(segment(address, 64, [block(64, "inactive")]), "segment_pool_id", id);
    let events = [
        event("segment_alloc", 200, 64),
        event("segment_free", 200, 64),
        event("segment_alloc", 200, 64),
        event("segment_alloc", 400, 64),
        in_pool(event("segment_free", 400, 64), "pool_id", 5),
    ];
    let pools =
        Vec::from_iter(kinds([held(100, 9), held(200, 7), held(300, 0)], events).into_iter().map(|kind| kind.0));
    assert_eq!(pools, [1, 0, 0, 2, 3]);
}

#[test]
fn a_heap_that_disagrees_with_the_events_or_itself_is_noted() {
    let trace = read(pickle(snapshot([segment(1024, 1024, [block(512, "inactive")])], [event("alloc", 1024, 300)])));
    let expected = [Contradiction::MissingAtEnd { bytes: 300 }, Contradiction::SegmentSizes { segments: 1 }];
    assert_eq!(trace.unwrap().details().contradictions, expected);
    assert_eq!(read(recorded("torch-2.11.pickle.xz")).unwrap().details().contradictions, []);
}

#[test]
fn a_free_is_pending_only_if_it_does_not_complete_at_once() {
    let events = [("alloc", 0), ("alloc", 8), ("free_requested", 0), ("free_requested", 8), ("free_completed", 8)];
    let segments = [segment(0, 64, [block(8, "active_pending_free")])];
    let trace = read(pickle(snapshot(segments, events.map(|(action, address)| event(action, address, 8))))).unwrap();
    assert_eq!((sizes(&trace), heap(&trace)), (vec![8, 8, -8], vec![(0, Taken, 0, 64), (2, Pending, 0, 8)]));
}

#[test]
fn events_that_contradict_each_other_are_counted_or_clipped() {
    let events = [
        event("segment_map", 0, 100),
        event("segment_map", 50, 100),
        event("segment_unmap", 20, 20),
        event("segment_unmap", 10, 20),
        event("alloc", 64, 1),
        event("alloc", 64, 2),
        event("free_completed", 64, 2),
        event("free_completed", 64, 2),
    ];
    let trace = read(pickle(snapshot([segment(64, 8, [block(8, LIVE)])], events))).unwrap();
    let f = trace.figures();
    assert_eq!((sizes(&trace), f.missing_frees, f.unmatched_frees), (vec![1, -1, 2, -2, 8], 1, 1));
    assert_eq!(heap(&trace), [(0, Taken, 0, 100), (0, Taken, 100, 50), (0, Released, 20, 20), (0, Released, 10, 10)]);
}

#[test]
fn the_oldest_snapshot_is_a_list_of_segments_with_histories() {
    let history = list([dict([("real_size", int(100)), ("frames", list([frame("f")]))])]);
    let old = |state| with(block(512, state), "history", history.clone());
    let trace = read(pickle(list([segment(4096, 2048, [old("inactive"), old(LIVE), block(1024, LIVE)])]))).unwrap();
    assert_eq!((sizes(&trace), sites(&trace)), (vec![100, 1024], vec!["f@a.py:3".into(), String::new()]));
    assert_eq!(trace.details().addresses, [4608, 5120]);
}

#[test]
fn only_devices_that_were_used_count() {
    let traces = || list([list([event("snapshot", 0, 0)]), list([]), list([event("alloc", 0, 7)])]);
    assert_eq!(sizes(&read(pickle(dict([("device_traces", traces())]))).unwrap()), [7]);
    let other = with(segment(0, 9, [block(9, LIVE)]), "device", int(5));
    let two = pickle(dict([("segments", list([other])), ("device_traces", traces())]));
    assert!(matches!(read(&two), Err(Error::SeveralDevices { found }) if found == [2, 5]));
    assert_eq!([2, 5].map(|device| sizes(&read_checked(&two, DeviceChoice::Number(device)).unwrap())), [[7], [9]]);
    assert!(matches!(read_checked(&two, DeviceChoice::Number(0)), Err(Error::NoSuchDevice { asked: 0, .. })));
}

#[test]
fn equal_stacks_are_one_site_whether_or_not_the_pickle_shares_them() {
    let stacks = [
        keep(list([keep(frame("f")), frame("g")])),
        kept(1),
        list([kept(0), frame("g")]),
        list([frame("g"), kept(0)]),
        list(vec![kept(0); 5000]),
    ];
    let events = stacks.into_iter().zip(0..).map(|(stack, index)| with(event("alloc", index, 1), "frames", stack));
    let trace = read(pickle(snapshot([], events))).unwrap();
    let details = trace.details();
    assert_eq!((&details.site_of, details.frames.len()), (&vec![0, 0, 0, 1, 2], 2));
    assert_eq!(details.sites, [vec![0, 1], vec![1, 0], vec![0; limits::SITE_FRAMES]]);
}

#[test]
fn every_spelling_of_a_number_a_string_and_a_dict_is_read() {
    let size = |key: &[u8], number: &[u8]| {
        let event = [&event("alloc", 0, 1), key, number, b"s"].concat();
        read(pickle(snapshot([], [event]))).map(|trace| trace.figures().peak_live_bytes)
    };
    for key in [&b"\x8c\x04size"[..], b"U\x04sizeq\x01", b"T\x04\0\0\0sizer\0\0\0\0", b"\x8d\x04\0\0\0\0\0\0\0size"] {
        assert_eq!(size(key, b"K\xff").unwrap(), 255);
    }
    for (number, value) in
        [(&b"M\xff\xff"[..], 65_535), (b"J\0\0\0\x40", 1 << 30), (b"\x8b\x05\0\0\0\0\0\0\0\x01", 1 << 32)]
    {
        assert_eq!(size(&text("size"), number).unwrap(), value);
    }
    for number in [&b"J\xff\xff\xff\xff"[..], b"\x8a\x09\0\0\0\0\0\0\0\0\x01", b"G\x40\0\0\0\0\0\0\0", b"\x88"] {
        let error = size(&text("size"), number).unwrap_err().to_string();
        assert!(error.starts_with("the snapshot: device_traces[0][0]: \"size\" is not a whole number"), "{error}");
    }
    for class in
        [b"ccollections\nOrderedDict\n".into(), [text("collections"), text("OrderedDict"), vec![0x93]].concat()]
    {
        let ordered = [&class, &b")R"[..], &event("alloc", 0, 7)[1..]].concat();
        assert_eq!(sizes(&read(pickle(snapshot([], [ordered]))).unwrap()), [7]);
    }
}

#[test]
fn what_is_not_a_snapshot_in_plain_data_is_refused_with_its_cause() {
    let shared_blocks = with(segment(0, 1, []), "blocks", list(vec![block(1, LIVE); 50]));
    let many_keys = (0..limits::PICKLE_KEYS).fold(event("alloc", 0, 1), |event, _| with(event, "k", int(0)));
    for (bytes, expected) in [
        (beside(b"cmath\nsqrt\nK\x04\x85R".into()), "it asks for \"math.sqrt\"; a snapshot is plain data"),
        (beside([text("torch"), text("device"), vec![0x93]].concat()), "it asks for \"torch.device\""),
        (beside(b"N)R".into()), "it asks for a call"),
        (beside(b"}}b".into()), "it asks for a Python object"),
        (beside(b"\x8d\xff\xff\xff\xff\xff\xff\xff\x7f".into()), "bytes in a string"),
        (beside(b"Nr\xff\xff\xff\xff".into()), "damaged"),
        (beside(kept(0)), "damaged"),
        ([beside(int(0)), beside(int(0))].concat(), "more follows its end"),
        (pickle(list([int(1)])), "it is a Python pickle with no \"segments\""),
        (b"(dp0\n.".into(), "protocol 0 or 1"),
        (pickle(snapshot([], [dict([("action", text("alloc"))])])), "device_traces[0][0]: it has no \"addr\""),
        (pickle(snapshot([segment(0, 1, [int(1)])], [])), "segments[0]: blocks[0]: it is not a dict"),
        (pickle(snapshot([], [event("alloc", u64::MAX, 1)])), "end past 64 bits"),
        (pickle(snapshot([], [many_keys])), "limit of 256 keys"),
        (pickle(snapshot([keep(shared_blocks)].into_iter().chain(vec![kept(0); 50]), [])), "listed over and over"),
    ] {
        let error = refusal(bytes);
        assert!(error.contains(expected), "{expected}: {error}");
    }
    let whole = beside(int(0));
    assert!((2..whole.len()).all(|length| refusal(&whole[..length]).contains("ends early")));
}

#[test]
fn cycles_doubling_and_depth_cost_nothing() {
    let cycle = [keep(list([])), kept(0), b"a".into()].concat();
    let doubling = list([keep(list([]))].into_iter().chain((0..200).map(|at| keep(list([kept(at), kept(at)])))));
    let deep = [vec![b']'; 300_000], vec![b'a'; 299_999]].concat();
    for value in [cycle, doubling, deep] {
        let trace = read(pickle(snapshot([], [with(event("alloc", 0, 7), "frames", value)]))).unwrap();
        assert_eq!((sizes(&trace), sites(&trace)), (vec![7], vec![]));
    }
}

#[test]
fn endless_opcodes_are_refused_at_a_limit() {
    for (unit, expected) in [
        (&b"("[..], "64 nested levels"),
        (b"}", "in no list or dict"),
        (b"}a", "8 bytes of memory for each byte read"),
        (b"Na", "make no dict"),
        (b"(e", "make no dict"),
        (b"\x85", "make no dict"),
        (b"\x94", "make no dict"),
        (b"\x80\x04", "make no dict"),
        (b"\0", "opcode 0x00"),
    ] {
        let error = endless_refusal(b"\x80\x04]", unit);
        assert!(error.contains(expected), "{unit:?}: {error}");
    }
}
