//! What the verdict says, on logs whose truth is known.

use ebbpool::Pool;
use ebbpool::sim::Sim;
use ebbpool_report::{Cause, Report};

use crate::logs::{self, GIB, Log, MIB, assert_says, completes, recorded};

#[test]
fn the_log_of_a_crash_gives_its_peak_its_cause_and_what_was_skipped() {
    let text = "Thread,Time,Action,Pointer,Size,Stream\n\
        7,23:59:59.000000,free,0x7000,4096,0x0\n\
        7,23:59:59.100000,allocate,0x10000000,314572800,0x0\n\
        7,23:59:59.200000,allocate,0x30000000,512,0x0\n\
        8,23:59:59.300000,allocate,(nil),0,0x2\n\
        8,23:59:59.900000,allocate,0x40000000,314572800,0x2\n\
        7,00:00:00.100000,free,0x10000000,314572800,0x0\n\
        8,00:00:00.200000,free,0x40000000,314572800,0x2\n\
        7,00:00:00.300000,allocate failure,(nil),524288000,0x0\n\
        7,00:00:00.400000,fr";
    let report = Report::of_trace("crash.csv", logs::read(text.as_bytes())).unwrap();
    let verdict = report.verdict();
    assert_eq!((verdict.peak_live_bytes, verdict.end_live_bytes), (600 * MIB + 512, 512));
    assert_eq!((verdict.input.unmatched_frees, verdict.input.cut_off_line), (1, Some(10)));
    assert_eq!(verdict.smallest_limit_bytes, Some(606 * MIB));
    let [failure] = &verdict.failures[..] else { panic!("{verdict:?}") };
    assert_eq!((failure.cause, failure.line, failure.served), (Cause::Fragmentation, Some(9), true));
    let start = "did not end normally. It ran out of memory by fragmentation";
    assert_says(verdict, &[start, "would have served that request.\n", "1 free of a pointer", "cut off in line 10"]);
    assert!(!verdict.input.log_complete);
}

#[test]
fn a_failure_is_fragmentation_just_when_no_more_was_needed_than_had_been_live_before() {
    let mut log = Log::default();
    let blocks = [(); 3].map(|()| log.allocate(10 * MIB));
    log.fail(1);
    log.free(blocks[0]);
    log.free(blocks[2]);
    log.fail(20 * MIB);
    log.fail(20 * MIB + 1);
    log.allocate(100 * MIB);
    log.fail(u64::MAX);
    let report = log.report();
    let found: Vec<_> = report.verdict().failures.iter().map(|one| (one.cause, one.available_bytes / MIB)).collect();
    use Cause::*;
    assert_eq!(found, [(Exhaustion, 30), (Fragmentation, 30), (Exhaustion, 30), (Exhaustion, 110)]);
    assert!(report.verdict().to_string().starts_with("Of 4 failures, fragmentation caused 1 and exhaustion caused 3."));
}

#[test]
fn it_does_not_claim_to_fit_what_ebbpool_fails_on_too() {
    let mut log = Log::default();
    let blocks: Vec<_> = (0..64).map(|_| log.allocate(MIB)).collect();
    blocks.into_iter().step_by(2).for_each(|block| log.free(block));
    log.fail(16 * MIB);
    let report = log.report();
    let words = report.verdict().to_string();
    assert_eq!(report.verdict().failures[0].cause, Cause::Fragmentation);
    assert_eq!((report.verdict().saved, report.verdict().needed_bytes), (Some(false), Some(64 * MIB)));
    assert_says(&words, &["ebbpool would not have saved it", "ebbpool needs a limit of 80.00 MiB to serve it"]);
}

#[test]
fn it_does_not_claim_to_fit_in_more_than_the_program_had() {
    let mut log = Log::default();
    let blocks: Vec<_> = (0..10_000).map(|_| log.allocate(8)).collect();
    blocks.into_iter().for_each(|block| log.free(block));
    log.fail(1000);
    assert_says(log.report().verdict(), &["by fragmentation", "would not have saved it", "needs a limit of 4.00 MiB"]);
}

#[test]
fn a_later_peak_is_not_charged_to_a_failure_that_the_program_handled() {
    let mut log = Log::default();
    let block = log.allocate(800 * MIB);
    log.free(block);
    log.fail(700 * MIB);
    log.allocate(2 * GIB);
    let report = log.report();
    assert_eq!(report.verdict().failures[0].served_limit_bytes, Some(800 * MIB));
    let headline =
        "it needed 700.00 MiB, and at its peak 2.00 GiB. ebbpool would have saved it. The program made 1 allocation";
    assert_says(report.verdict(), &[headline]);
}

#[test]
fn the_last_failure_is_judged_and_shown_however_many_came_before() {
    let mut log = Log::default();
    let block = log.allocate(100 * MIB);
    log.free(block);
    (0..1500).for_each(|_| log.fail(MIB));
    log.fail(GIB);
    let report = log.report();
    let parts = [
        "Of 1,000 failures judged, fragmentation caused 999",
        "At line 1,504, a request for 1.00 GiB",
        "501 failures only",
    ];
    assert_says(report.verdict(), &parts);
    assert_eq!(logs::data(&report)["failures"][999]["size"], GIB);
}

#[test]
fn exhaustion_is_not_explained_by_two_equal_figures_or_by_zero() {
    let mut log = Log::default();
    log.fail(MIB);
    log.allocate(GIB);
    log.fail(MIB);
    let words = log.report().verdict().to_string();
    assert!(words.contains("nothing came before it") && words.contains("a little more than the 1.00 GiB"), "{words}");
}

#[test]
fn a_running_pool_is_not_compared_with_itself_and_names_no_line() {
    let pool = Pool::builder(&Sim::new(80 << 30).device()).limit(4 * MIB).build().unwrap();
    let rows = (1..=4).map(|block| format!("allocate,{block},{MIB}\n")).collect::<String>();
    let log = format!("Action,Pointer,Size\n{rows}free,1,0\nfree,3,0\nallocate failure,0,{}\n", 2 * MIB);
    let words = Report::of_pool("", &pool, Some(&mut log.as_bytes())).unwrap().verdict().to_string();
    assert!(
        words.contains("After operation 6, a request")
            && words.contains("and it had 4.00 MiB.\n")
            && !words.contains("saved"),
        "{words}"
    );
}

#[test]
fn a_snapshot_gives_what_pytorch_held() {
    let report = Report::of_trace("", recorded("torch-2.11.pickle.xz")).unwrap();
    assert_eq!(report.verdict().recorded_peak_held_bytes, Some(622 * MIB));
    assert_eq!(report.verdict().failures[0].cause, Cause::Exhaustion);
    let words = report.verdict().to_string();
    assert_says(
        &words,
        &["it needed 1.00 TiB. ebbpool would not have saved it.\n", "Check the size", "held 526.00 MiB, 1.61 times"],
    );
    assert!(!words.contains("completes"), "{words}");
}

#[test]
fn the_ten_largest_sites_are_named_as_plain_text() {
    let mut log = Log::default();
    for size in 1..=12 {
        log.label = format!("site {size}\x1b[2J\u{202E}");
        (0..2).for_each(|_| _ = log.allocate(size * MIB));
    }
    let report = log.report();
    let sites = Vec::from_iter(report.verdict().top_sites.iter().map(|one| (one.site.clone(), one.sum.bytes / MIB)));
    assert_eq!(
        sites,
        Vec::from_iter((3..=12).rev().map(|size| (format!("site {size}\\u{{1b}}[2J\\u{{202e}}"), 2 * size)))
    );
    assert_says(report.verdict(), &["24.00 MiB  15%  2 blocks  site 12\\u{1b}", "6.00 MiB   4%            all others"]);
}

#[test]
fn blocks_on_top_of_each_other_get_a_warning() {
    let log = "Action,Pointer,Size\nallocate,0x1000,4096\nallocate,0x1c00,4096\n";
    let report = Report::of_trace("", logs::read(log.as_bytes())).unwrap();
    assert_says(report.verdict(), &["Warning: At the peak, 1.00 KiB of the live blocks lay on top of others."]);
}

#[test]
fn the_limit_is_close_to_the_peak_and_it_and_larger_ones_complete_many_passes() {
    for (name, step) in [("rmm-26.10.csv", 1), ("torch-2.11.pickle.xz", 1), ("cupy-streams.csv.xz", 13)] {
        let trace = recorded(name);
        let limit = Report::of_trace(name, trace.clone()).unwrap().verdict().smallest_limit_bytes.unwrap();
        let peak = trace.figures().peak_live_bytes;
        assert!(limit <= peak + peak / 25 + 8 * MIB, "{name}: {limit}");
        for pages in (0..40).step_by(step) {
            assert!(
                completes(&trace, limit + pages * 2 * MIB, if pages == 0 { 30 } else { 6 }),
                "{name}: {limit} + {pages}"
            );
        }
    }
}

#[test]
fn sizes_past_any_device_are_reported_without_a_replay() {
    let mut log = Log::default();
    log.allocate(1 << 62);
    log.fail(1 << 63);
    let report = log.report();
    assert_eq!((report.verdict().smallest_limit_bytes, report.verdict().peak_live_bytes), (None, 1 << 62));
    assert!(report.page().unwrap().contains("is not replayed"));
}

#[test]
fn an_empty_log_has_a_page() {
    assert!(Log::default().report().page().unwrap().contains("The file has no allocation."));
}

#[test]
fn keeping_less_live_is_advised_only_where_that_much_is_live() {
    for (live, is_advised) in [(0, false), (10 * MIB, true)] {
        let text = format!("Action,Pointer,Size\nallocate,0x100,{live}\nallocate failure,0x0,{MIB}\n");
        let report = Report::of_trace("log", logs::read(text.as_bytes())).unwrap();
        assert_eq!(report.verdict().to_string().contains("Keep at least 1.00 MiB less live"), is_advised);
    }
}
