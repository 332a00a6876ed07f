//! Reading RMM logs: every version, the ways that people save them, and what is refused.

use std::io::Write;

use crate::common::{endless_refusal, recorded, refusal};
use ebbpool_trace::{Action, DeviceChoice, Error, ReadOptions, Trace, limits};
use flate2::Compression;
use flate2::write::GzEncoder;

const HEADER: &str = "Thread,Time,Action,Pointer,Size,Stream\n";
const LOG: &str = "Thread,Time,Action,Pointer,Size,Stream
7,10:00:00.000001,allocate,0x7a00,3000,0x0
7,10:00:00.000002,allocate,0x7b00,500,0x55aa
7,10:00:00.000003,free,0x7a00,3000,0x55aa
7,10:00:00.000004,allocate,0x7a00,70,0x0
";

fn read(bytes: impl AsRef<[u8]>) -> Result<Trace, Error> {
    ebbpool_trace::read(bytes.as_ref(), &ReadOptions::default())
}

fn rows(rows: &[&str]) -> Trace {
    read(format!("Thread,Action,Pointer,Size,Stream\n{}\n", rows.join("\n"))).unwrap()
}

fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::fast());
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}

fn each_line(change: impl Fn(&str) -> String) -> String {
    LOG.lines().map(|line| change(line) + "\n").collect()
}

#[test]
fn slots_are_reused_and_a_free_keeps_its_own_stream() {
    let trace = read(LOG).unwrap();
    let ops: Vec<_> = trace.ops().iter().map(|op| (op.action, op.size, op.slot, op.stream)).collect();
    let (allocate, free) = (Action::Allocate, Action::Free);
    assert_eq!(ops, [(allocate, 3000, 0, 0), (allocate, 500, 1, 1), (free, 3000, 0, 1), (allocate, 70, 0, 0)]);
    let figures = trace.figures();
    assert_eq!((figures.peak_live_bytes, figures.end_live_bytes, figures.streams), (3500, 570, 2));
}

#[test]
fn the_recorded_traces_give_their_figures() {
    for (name, expected) in [
        ("actor-learner.csv.xz", (6_275, 6_268, 0, 9_471_970_304, 137_363_456, 3)),
        ("cupy-analytics.csv.xz", (2_220, 2_187, 0, 5_836_368_400, 419_891_304, 1)),
        ("cupy-imaging.csv.xz", (2_877, 2_877, 0, 2_707_979_264, 0, 3)),
        ("cupy-solver.csv.xz", (22_821, 22_821, 0, 11_038_303_497, 0, 1)),
        ("cupy-streams.csv.xz", (6_372, 6_372, 0, 3_236_816_657, 0, 4)),
        ("detector-train.csv.xz", (46_569, 46_566, 0, 21_821_366_144, 68_157_440, 1)),
        ("diffusion-sample.csv.xz", (13_232, 13_232, 0, 3_067_877_376, 0, 1)),
        ("experts-train.csv.xz", (53_767, 53_764, 0, 18_109_616_712, 68_157_440, 1)),
        ("graph-train.csv.xz", (16_927, 16_925, 0, 6_173_809_864, 67_108_864, 2)),
        ("gpt2-train.csv.xz", (68_336, 68_333, 0, 38_751_844_240, 68_157_440, 1)),
        ("llama-generate.csv.xz", (88_849, 88_848, 0, 8_709_419_672, 33_554_432, 1)),
        ("llama-lora.csv.xz", (49_831, 49_829, 0, 15_929_418_288, 67_108_864, 1)),
        ("recommender-train.csv.xz", (15_043, 15_040, 0, 8_297_295_360, 68_157_440, 1)),
        ("resnet-train.csv.xz", (23_188, 23_185, 0, 10_949_044_639, 68_157_440, 1)),
        ("rmm-26.10.csv", (237, 234, 1, 57_830_895, 19_199_992, 3)),
    ] {
        let trace = read(recorded(name)).unwrap();
        let f = trace.figures();
        let found = (f.allocations, f.frees, f.recorded_failures, f.peak_live_bytes, f.end_live_bytes, f.streams);
        assert_eq!(found, expected, "{name}");
        assert_eq!((f.unmatched_frees, f.missing_frees, f.cut_off_line), (0, 0, None), "{name}");
    }
}

#[test]
fn the_ways_that_people_save_a_log_give_the_same_trace() {
    let utf16 = |mark: &str, bytes: fn(u16) -> [u8; 2]| -> Vec<u8> {
        mark.encode_utf16().chain(LOG.encode_utf16()).flat_map(bytes).collect()
    };
    let reversed = each_line(|line| line.rsplit(',').collect::<Vec<_>>().join(","));
    let (first_half, second_half) = LOG.split_at(90);
    let variants: Vec<(&str, Vec<u8>)> = vec![
        ("byte-order mark", format!("\u{feff}{LOG}").into()),
        ("UTF-16LE", utf16("\u{feff}", u16::to_le_bytes)),
        ("UTF-16BE", utf16("\u{feff}", u16::to_be_bytes)),
        ("UTF-16 with no mark", utf16("", u16::to_le_bytes)),
        ("CRLF", LOG.replace('\n', "\r\n").into()),
        ("CR", LOG.replace('\n', "\r").into()),
        ("no last line end", LOG.trim_end().into()),
        ("semicolons", LOG.replace(',', ";").into()),
        ("tabs", LOG.replace(',', "\t").into()),
        ("spaces", LOG.replace(',', " , ").into()),
        ("quotes", each_line(|line| format!("\"{}\"", line.replace(',', "\",\""))).into()),
        ("quotes after spaces", each_line(|line| format!("\"{}\"", line.replace(',', "\", \""))).into()),
        ("capitals", LOG.to_uppercase().into()),
        ("column order", reversed.into()),
        ("extra column", each_line(|line| format!("{line},\"a, \"\"b\"\"\"")).into()),
        ("line break in a note", each_line(|line| format!("{line},note")).replace("aa,note", "aa,\"a\nb\"").into()),
        ("index column", each_line(|line| format!(",{line}")).into()),
        ("trailing separator", each_line(|line| format!("{line},")).into()),
        ("blank lines", LOG.replace('\n', "\n\n  \n,,,,,\n").into()),
        ("title lines", format!("sep=,\nThe \"big run, Tuesday\n\n{LOG}").into()),
        ("repeated header", LOG.replace("0x55aa\n", &format!("0x55aa\n\u{feff}{HEADER}")).into()),
        ("deallocate", LOG.replace("free", "deallocate").into()),
        ("no thread column", each_line(|line| line.split_once(',').unwrap().1.into()).into()),
        ("decimal streams", LOG.replace("0x55aa", "21930").replace("0x0", "0").into()),
        ("gzip", gzip(LOG.as_bytes())),
        ("gzip in two members", [gzip(first_half.as_bytes()), gzip(second_half.as_bytes())].concat()),
    ];
    let expected = read(LOG).unwrap();
    for (name, bytes) in variants {
        assert_eq!(read(bytes).unwrap_or_else(|error| panic!("{name}: {error}")), expected, "{name}");
    }
}

#[test]
fn a_log_cut_anywhere_in_its_last_line_keeps_the_rest() {
    let log = LOG.replace("0x0", "0x66");
    for last in ["7,10:00:00.000005,allocate,0x7c00,123456,0x55aa", "7,10:00:00.000005,free,0x7b00,500,\"0x77\""] {
        for (length, nuls) in (1..last.len()).flat_map(|length| [0, 1, 4000, 300_000].map(|nuls| (length, nuls))) {
            let trace = read(format!("{log}{}{}", &last[..length], "\0".repeat(nuls))).unwrap();
            assert_eq!(trace.ops(), read(&log).unwrap().ops(), "cut at {length}, with {nuls} NULs");
            assert_eq!(trace.figures().cut_off_line, Some(6), "cut at {length}, with {nuls} NULs");
        }
    }
    let whole = read(&log).unwrap();
    for nuls in [1, 4000, 65_536, 300_000] {
        let left = read(format!("{log}{}", "\0".repeat(nuls))).unwrap();
        assert_eq!((left.ops(), left.figures().cut_off_line), (whole.ops(), None));
        assert!(left.figures().incomplete && !whole.figures().incomplete);
    }
}

#[test]
fn a_last_number_that_may_be_short_is_used_and_pointed_out() {
    for (log, expected) in [
        ("Action,Pointer,Size\nallocate,0x1,40", (1, Some(2), None)),
        ("Action,Pointer,Size\nallocate,0x1,40\nfree,0x1,4", (2, None, None)),
        ("Action,Pointer,Size,Note\nallocate,0x1,40,ab", (1, None, None)),
        ("Action,Pointer,Size,Stream\nallocate,0x1,40,0x55\nallocate,0x2,40,0x7", (2, Some(3), None)),
        ("Action,Pointer,Size,Stream\nallocate,0x1,4,0x55\nallocate,0x2,4,0\nfree,0x1,4,0", (3, Some(4), None)),
        ("Pointer,Size,Action\n0x1,40,allocat", (0, None, Some(2))),
        ("Size,Action,Pointer,Note\n,free,0x7f,seen\n", (0, None, Some(2))),
    ] {
        let trace = read(log).unwrap();
        assert_eq!((trace.ops().len(), trace.figures().unended_line, trace.figures().cut_off_line), expected, "{log}");
    }
}

#[test]
fn a_cut_off_line_is_still_known_after_a_spreadsheet_has_padded_it() {
    let trace = read(format!("{LOG}7,10:00:00.000005,free,0x7b,,\r\n")).unwrap();
    assert_eq!((trace.ops().len(), trace.figures().cut_off_line), (4, Some(6)));
}

#[test]
fn what_cannot_be_replayed_is_counted() {
    let trace = rows(&[
        "1,free,0x900,64,0",
        "1,allocate,(nil),0,0",
        "1,free,(nil),0,0",
        "1,allocate,0x0,4096,0",
        "1,allocate failure,(nil),18446744073709551615,0",
        "1,allocate,0x100,10,0",
        "1,allocate,0x100,0,0",
        "1,free,0x100,0,0",
        "1,allocate,0x100,30,0",
    ]);
    let f = trace.figures();
    assert_eq!((f.unmatched_frees, f.recorded_failures, f.missing_frees), (1, 2, 1));
    assert_eq!((f.allocations, f.frees, f.peak_live_bytes), (2, 1, 30));
}

#[test]
fn streams_0_and_1_are_one_and_stream_2_is_one_for_each_thread() {
    let trace = rows(&[
        "1,allocate,0x100,1,0",
        "2,allocate,0x200,1,0x1",
        "1,allocate,0x300,1,0x2",
        "2,allocate,0x400,1,0x2",
        "1,allocate,0x500,1,2",
    ]);
    assert_eq!(trace.ops().iter().map(|op| op.stream).collect::<Vec<_>>(), [0, 0, 1, 2, 1]);
}

#[test]
fn the_twelve_column_log_is_read_one_device_at_a_time() {
    let log = "Event Type,Device ID,Address,Stream,Size (bytes),Free Memory,Total Memory,\
               Current Allocs,Start,End,Elapsed,Location
Alloc,0,0x100,0,100,0,0,1,0.1,0.2,1e-05,a.cu:1
Alloc,3,0x100,0,7,0,0,1,0.1,0.2,1e-05,f<int, int>.cu:2
Realloc,0,0x100,0,250,0,0,1,0.1,0.2,1e-05,a.cu:3
Free,0,0x100,0,0,0,0,0,0.1,0.2,1e-05,a.cu:4
Alloc,0,0x100,0,99";
    let of_device = |device| {
        let mut options = ReadOptions::default();
        options.device = DeviceChoice::Number(device);
        ebbpool_trace::read(log.as_bytes(), &options).map(|trace| trace.figures().clone())
    };
    let f = of_device(0).unwrap();
    assert_eq!((f.allocations, f.frees, f.missing_frees), (2, 2, 0));
    assert_eq!((f.peak_live_bytes, f.end_live_bytes, f.cut_off_line), (250, 0, Some(6)));
    assert_eq!(of_device(3).unwrap().end_live_bytes, 7);
    assert!(matches!(of_device(1), Err(Error::NoSuchDevice { asked: 1, .. })));
    assert_eq!(refusal(log), "the log has rows of several devices (0, 3)");
}

#[test]
fn a_doubtful_row_is_refused_with_its_line_and_cause() {
    for (from, to, expected) in [
        ("0x7b00", "1.4E+14", "line 3: Pointer \"1.4E+14\" may have lost digits"),
        (",500,", ",5,000,", "line 3: the header has 6 columns, but this row has 7"),
        (",500,0x55aa", "", "line 3: the header has 6 columns, but this row has 4"),
        (",500,", ",,", "line 3: Size \"\""),
        (",500,", ",-500,", "line 3: Size \"-500\""),
        (",500,", ",18446744073709551615,", "line 3: Size 18446744073709551615 takes"),
        (",70,", ",n/a,", "line 5: Size \"n/a\""),
        ("free", "fr\x1bee", "line 4: Action \"fr\\u{1b}ee\""),
        ("Size", "Bytes", "line 1: the header has no Size column"),
        ("Time", "Address", "line 1: the header has \"Pointer\" twice"),
    ] {
        for line_end in ["\n", "\r\n", "\r"] {
            let log = LOG.replace(from, to).replace('\n', line_end);
            for log in [&log, log.trim_end()] {
                let error = refusal(log);
                assert!(error.starts_with(expected), "{to:?} with {line_end:?}: {error}");
            }
        }
    }
    assert!(refusal(LOG.replace("0x7b00", "\"0x7b00")).starts_with("line 3: a quote is opened"));
    assert!(refusal(LOG.replace(HEADER, "") + LOG).starts_with("line 1: no header comes before"));
}

#[test]
fn other_files_are_named_for_what_they_are() {
    for (bytes, expected) in [
        (b"PK\x03\x04....".to_vec(), "spreadsheet"),
        (gzip(&gzip(LOG.as_bytes())), "compressed twice"),
        (b"hello\n".to_vec(), "no header"),
        (Vec::new(), "empty"),
    ] {
        let error = refusal(bytes);
        assert!(error.starts_with("not an RMM log") && error.contains(expected), "{error}");
    }
}

#[test]
fn damaged_compression_is_never_taken_for_a_shorter_log() {
    let log = recorded("rmm-26.10.csv");
    let two_members = [gzip(&log[..20_000]), gzip(&log[20_000..])].concat();
    for (bytes, step) in [(recorded("cupy-analytics.csv.xz"), 499), (gzip(&log), 17), (two_members, 17)] {
        let whole = read(&bytes).unwrap();
        // Damage near the end is the likeliest to run the decoder off it.
        for index in (0..bytes.len()).step_by(step).chain(bytes.len() - 80..bytes.len()) {
            let mut damaged = bytes.clone();
            damaged[index] ^= 1 << (index % 8);
            assert!(read(damaged).ok().is_none_or(|trace| trace == whole), "byte {index} of {}", bytes.len());
        }
    }
}

#[test]
fn compressed_data_that_is_cut_short_gives_the_lines_before_the_cut() {
    for bytes in [recorded("resnet-train.csv.xz"), gzip(&recorded("rmm-26.10.csv"))] {
        let whole = read(&bytes).unwrap();
        for tenths in 4..10 {
            let trace = read(&bytes[..bytes.len() * tenths / 10]).unwrap();
            let (f, used) = (trace.figures(), trace.ops().len());
            assert!(used > 0 && whole.ops().starts_with(trace.ops()) && f.compression_cut, "{tenths} tenths");
            assert_eq!(f.cut_off_line, Some(used as u64 + f.recorded_failures + 2), "{tenths} tenths");
        }
        assert!(refusal(&bytes[..12]).contains("ends early"));
    }
}

#[test]
fn endless_input_is_refused_at_a_limit() {
    let endless = |start: &str, byte| endless_refusal(start.as_bytes(), &[byte]);
    assert!(endless("", b'x').contains("no header"));
    assert!(endless("", b'\n').contains("no header"));
    assert!(endless(LOG, b'x').starts_with("line 6: no row ends within the limit of 64 KiB"));
    assert!(endless(LOG, b'\n').contains("64 KiB"));
    assert!(endless(LOG, b',').contains("1024 columns"));
    assert!(endless("", 0).contains("no header"));
    assert!(endless(LOG, 0).contains("64 KiB"));
    for filler in [" \n", ",,,,,\r\n", HEADER] {
        assert!(endless_refusal(LOG.as_bytes(), filler.as_bytes()).contains("16 MiB of blank rows"), "{filler:?}");
    }
    let devices: String = (0..=limits::DEVICES).map(|device| format!("free,0x1,1,{device}\n")).collect();
    assert!(refusal(format!("Action,Pointer,Size,Device\n{devices}")).contains("limit of 1024 devices"));
}

#[test]
fn streams_are_limited() {
    let log = |streams: usize| -> String {
        let rows = (0..streams).map(|index| format!("1,0,allocate,{0:#x},1,{0:#x}\n", index + 16));
        HEADER.to_owned() + &rows.collect::<String>()
    };
    assert_eq!(read(log(limits::STREAMS)).unwrap().figures().streams, limits::STREAMS);
    assert!(refusal(log(limits::STREAMS + 1)).contains("limit of 4096 streams"));
}
