//! One log against another.

use crate::logs::{self, Log, MIB, assert_says};

/// Each block is a label and a size in MiB. One of size 0 is allocated and freed before the peak.
fn log(blocks: &[(&str, u64)]) -> Log {
    let mut log = Log::default();
    for &(label, size) in blocks {
        log.label = label.into();
        let block = log.allocate((size * MIB).max(1));
        if size == 0 {
            log.free(block);
        }
    }
    log
}

fn changes(now: &Log, before: &Log) -> (Vec<(String, u64, u64, bool)>, String) {
    let mut report = now.report();
    report.compare("before.csv", &before.trace());
    let sites = report.verdict().against.clone().unwrap().sites.into_iter();
    (
        sites.map(|one| (one.site, one.other_bytes / MIB, one.bytes / MIB, one.new)).collect(),
        report.verdict().to_string(),
    )
}

#[test]
fn it_says_what_grew_what_is_new_and_what_shrank() {
    let before = log(&[("scratch", 0), ("weights", 8), ("cache", 10), ("gone", 3)]);
    let (sites, words) = changes(&log(&[("weights", 8), ("cache", 30), ("scratch", 2), ("logits", 5)]), &before);
    let expected = [("cache", 10, 30, false), ("logits", 0, 5, true), ("scratch", 0, 2, false), ("gone", 3, 0, false)];
    assert_eq!(sites, expected.map(|(site, before, now, new)| (site.into(), before, now, new)));
    assert_says(&words, &["+24.00 MiB  21.00 MiB  to  45.00 MiB  in all", "logits, which is new", "-3.00 MiB"]);
}

#[test]
fn lines_that_an_edit_has_moved_are_not_new() {
    let before = log(&[("step (a.py:9)", 4), ("step (a.py:10)", 6)]);
    let (sites, _) = changes(&log(&[("step (a.py:10)", 4), ("step (a.py:11)", 7)]), &before);
    assert_eq!(sites, [("step (a.py:11)".into(), 6, 7, false)]);
}

#[test]
fn a_line_that_an_edit_has_added_or_removed_is_the_only_change() {
    for name in [|line| format!("step (a.py:{line})"), |line| format!("a.py:{line}")] {
        let function = |sizes: &[u64]| {
            let names = Vec::from_iter((10..10 + sizes.len()).map(name));
            log(&Vec::from_iter(names.iter().map(String::as_str).zip(sizes.iter().copied())))
        };
        let (short, long) = (function(&[6, 9, 3]), function(&[6, 5, 9, 3]));
        assert_eq!(changes(&long, &short).0, [(name(11), 0, 5, true)]);
        assert_eq!(changes(&short, &long).0, [(name(11), 5, 0, false)]);
        assert_eq!(changes(&function(&[6, 9, 4, 7]), &short).0, [(name(13), 0, 7, true), (name(12), 3, 4, false)]);
    }
}

#[test]
fn a_labels_number_is_no_line() {
    let (sites, _) = changes(&log(&[("layer:2", 4)]), &log(&[("layer:1", 4)]));
    assert_eq!(sites, [("layer:2".into(), 0, 4, true), ("layer:1".into(), 4, 0, false)]);
}

#[test]
fn the_other_logs_device_is_named_if_it_differs() {
    let mut report = log(&[("", 4)]).report();
    report.compare("before.csv", &logs::read(&b"Action,Pointer,Size,Device\nallocate,0x100,8,3\n"[..]));
    assert_says(report.verdict(), &["against device 3 of before.csv"]);
}

#[test]
fn without_call_sites_the_sizes_are_compared() {
    let (sites, words) = changes(&log(&[("", 4), ("", 4), ("", 6)]), &log(&[("weights", 4)]));
    assert_eq!(sites, [("6.00 MiB each".into(), 0, 6, true), ("4.00 MiB each".into(), 4, 8, false)]);
    assert_says(&words, &["by size"]);
}
