//! The command as its users run it, on the backends that need no GPU.

use std::fs::{self, File};
use std::io::{self, Write};
use std::process::{Command, Stdio};

use serde_json::{Value, json};

const TRACES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../traces");
const PAGE: u64 = 2 << 20;
const HEADER: &str = "Thread,Time,Action,Pointer,Size,Stream\n";

struct Run {
    status: i32,
    stdout: String,
    stderr: String,
}

impl Run {
    /// Standard output, which must be one JSON value and nothing else.
    #[track_caller]
    fn json(&self, status: i32) -> Value {
        assert_eq!(self.status, status, "{}", self.stderr);
        serde_json::from_str(&self.stdout).unwrap()
    }

    #[track_caller]
    fn refused(&self, status: i32, cause: &str) {
        assert_eq!((self.status, &*self.stdout), (status, ""), "{}", self.stderr);
        assert!(self.stderr.contains(cause), "no {cause:?} in {}", self.stderr);
    }
}

/// It runs among the traces, and sees no GPU on any machine.
fn command(args: &str) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_ebbpool"));
    command.args(args.split_whitespace()).current_dir(TRACES).env("CUDA_VISIBLE_DEVICES", "");
    command
}

fn piped(args: &str, input: impl AsRef<[u8]>) -> Run {
    finish(command(args), input)
}

fn finish(mut command: Command, input: impl AsRef<[u8]>) -> Run {
    let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    // The command may refuse the input without reading it all.
    let _ = child.stdin.take().unwrap().write_all(input.as_ref());
    let output = child.wait_with_output().unwrap();
    Run {
        status: output.status.code().expect("ended by a signal"),
        stdout: String::from_utf8(output.stdout).unwrap(),
        stderr: String::from_utf8(output.stderr).unwrap(),
    }
}

fn run(args: &str) -> Run {
    piped(args, "")
}

#[track_caller]
fn number(report: &Value, key: &str) -> u64 {
    report[key].as_u64().unwrap_or_else(|| panic!("no number {key} in {report:#}"))
}

#[track_caller]
fn assert_has(report: &Value, expected: Value) {
    for (key, value) in expected.as_object().unwrap() {
        assert_eq!(report.get(key), Some(value), "{key} in {report:#}");
    }
}

#[test]
fn a_trace_gives_its_figures_on_each_backend() {
    for backend in ["host", "sim"] {
        let outcome = run(&format!("replay cupy-analytics.csv.xz --backend {backend} --json"));
        let report = outcome.json(0);
        assert_eq!(outcome.stderr, "");
        assert_has(
            &report,
            json!({
                "backend": backend, "allocations": 2220, "frees": 2187, "failed": 0, "streams": 1,
                "recorded_failures": 0, "unmatched_frees": 0, "passes": 5, "limit_bytes": null,
                "peak_live_bytes": 5_836_368_400_u64, "end_live_bytes": 419_891_304,
                "driver_calls_warm": 0, "fence_calls_warm": 0, "driver_held_bytes": null,
            }),
        );
        let rising = ["end_live_bytes", "end_touched_bytes", "end_held_bytes", "peak_held_bytes"];
        assert!(rising.map(|key| number(&report, key)).is_sorted(), "{report:#}");
        assert!(number(&report, "peak_held_bytes") >= number(&report, "peak_live_bytes"));
        assert!(number(&report, "driver_calls_first_pass") > 0 && number(&report, "pages_moved") > 0);
        assert!(report["first_pass_ms"].is_number() && report["warm_ns_per_op"].is_number());
        assert!(report["device_name"].is_string());
    }
}

#[test]
fn several_streams_verify_within_a_tight_limit() {
    for backend in ["host", "sim"] {
        let args = format!("replay cupy-streams.csv.xz --backend {backend} --limit 1.03x --verify --passes 2 --json");
        let report = run(&args).json(0);
        // 1.03 times 3,236,816,657 bytes is 1,589.7 pages.
        assert_has(&report, json!({"streams": 4, "failed": 0, "verified": true, "limit_bytes": 1590 * PAGE}));
        assert!(number(&report, "peak_held_bytes") <= 1590 * PAGE);
    }
}

#[test]
fn a_block_freed_on_another_stream_verifies() {
    let rows =
        (0..50).map(|i| format!("1,0,allocate,0x100,3000000,{}\n1,0,free,0x100,3000000,{}\n", 10 + i % 3, 10 + i % 4));
    let report = piped("replay - --backend sim --verify --json", HEADER.to_owned() + &rows.collect::<String>()).json(0);
    assert_has(&report, json!({"streams": 4, "frees": 50, "end_live_bytes": 0, "end_touched_bytes": 0}));
}

#[test]
fn slack_holds_less() {
    let peak_held = |flags| {
        let report = run(&format!("replay --workload random:1000:256 --backend sim --json {flags}")).json(0);
        number(&report, "peak_held_bytes")
    };
    assert!(peak_held("--slack 1%") < peak_held(""));
}

#[test]
fn one_pass_has_no_warm_figures_and_leaves_its_blocks_live() {
    let report = run("replay --workload survivors:256 --backend host --passes 1 --verify --json").json(0);
    assert_has(&report, json!({"warm_ns_per_op": null, "driver_calls_warm": null, "fence_calls_warm": null}));
    let survivors = number(&report, "allocations") - number(&report, "frees");
    let (live, touched) = (number(&report, "end_live_bytes"), number(&report, "end_touched_bytes"));
    assert!(live > 0 && (live..live + 2 * PAGE * survivors).contains(&touched));
}

#[test]
fn out_of_memory_finishes_the_pass_and_still_prints_the_json() {
    let log = format!(
        "{HEADER}1,0,allocate,0x100,1000,0\n1,0,allocate,0x200,900000000,0\n1,0,free,0x200,900000000,0\n\
         1,0,allocate,0x300,18446744073709000000,0\n1,0,allocate,0x400,24,0\n"
    );
    let outcome = piped("replay - --backend sim --limit 64MiB --verify --json", log);
    assert_has(
        &outcome.json(1),
        json!({
            "allocations": 4, "failed": 2, "passes": 1, "peak_live_bytes": 1024, "end_live_bytes": 1024,
            "limit_bytes": 64 << 20, "warm_ns_per_op": null,
        }),
    );
    assert!(outcome.stderr.contains("out of memory: requested 858.31 MiB"), "{}", outcome.stderr);
}

#[test]
fn a_limit_can_be_a_share_of_the_device() {
    let report = run("replay rmm-26.10.csv --backend sim --limit 25% --json").json(0);
    assert_has(&report, json!({"limit_bytes": 20_u64 << 30, "recorded_failures": 1, "streams": 3}));
}

#[test]
fn standard_input_may_be_compressed() {
    let bytes = fs::read(format!("{TRACES}/cupy-analytics.csv.xz")).unwrap();
    let report = piped("replay - --backend sim --passes 1 --json", bytes).json(0);
    assert_has(&report, json!({"input": "standard input", "allocations": 2220}));
}

#[test]
fn the_log_of_a_crash_replays_and_says_what_was_skipped() {
    let log = format!(
        "{HEADER}1,0,free,0x900,8,0\n1,0,allocate,0x100,700,0\n1,0,allocate,0x100,50,0\n\
         1,0,allocate failure,(nil),99,0\n1,0,fr"
    );
    let outcome = piped("replay - --backend host --json", log);
    assert_has(
        &outcome.json(0),
        json!({
            "unmatched_frees": 1, "missing_frees": 1, "recorded_failures": 1, "cut_off_line": 6,
            "peak_live_bytes": 700, "end_live_bytes": 50,
        }),
    );
    assert_eq!(outcome.stderr.matches("warning: ").count(), 3, "{}", outcome.stderr);
}

#[test]
fn a_log_that_did_not_end_normally_gets_no_cheerful_verdict() {
    let rows = "1,0,allocate,0x100,700,0\n1,0,allocate,0x900,700,0\n1,0,free,0x100,700,0\n";
    let failure = "1,0,allocate failure,(nil),600,0\n";
    for (rows, finding) in
        [("", "no allocation"), (rows, "may have needed more"), (&format!("{rows}{failure}"), "fragmentation")]
    {
        for end in ["\0".into(), "\0".repeat(1 << 20), "1,0,allo\0\0".into(), "1,0,allo".into()] {
            let log = format!("{HEADER}{rows}{end}");
            let verdict = piped("report -", &log).stdout;
            let headline = verdict.lines().next().unwrap();
            assert!(headline.starts_with("The log did not end normally.") && headline.contains(finding), "{verdict}");
            assert!(["fits", "fitted", "completes"].iter().all(|word| !verdict.contains(word)), "{verdict}");
            let replay = piped("replay - --backend sim --json", &log);
            assert_has(&replay.json(0), json!({"incomplete": true, "allocations": rows.matches(",allocate,").count()}));
            assert!(replay.stderr.contains("warning: "));
        }
        assert_has(
            &piped("report - --json", format!("{HEADER}{rows}")).json(0),
            json!({"incomplete": false, "log_complete": true}),
        );
    }
}

#[test]
fn the_log_of_the_first_release_is_read_whole() {
    let expected = json!({
        "allocations": 40, "frees": 39, "recorded_failures": 1, "streams": 2, "unmatched_frees": 0, "missing_frees": 0,
        "peak_live_bytes": 820_000, "end_live_bytes": 1000, "incomplete": false,
    });
    for args in ["replay ebbpool-version-1.csv --backend sim --json", "report ebbpool-version-1.csv --json"] {
        assert_has(&piped(args, "").json(0), expected.clone());
    }
}

#[test]
fn a_lack_of_host_memory_is_an_error_and_no_abort() {
    for args in ["report -", "replay - --backend sim"] {
        let mut limited = Command::new("sh");
        limited.args(["-c", &format!("ulimit -d 32768; exec \"$0\" {args}"), env!("CARGO_BIN_EXE_ebbpool")]);
        let mut child = limited.stdin(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
        let mut input = io::BufWriter::new(child.stdin.take().unwrap());
        input.write_all(HEADER.as_bytes()).unwrap();
        assert!((1..10_000_000).any(|row| writeln!(input, "1,0,allocate,{row},8,0").is_err()));
        let output = child.wait_with_output().unwrap();
        assert_eq!(output.status.code(), Some(3));
        assert!(String::from_utf8_lossy(&output.stderr).contains("out of host memory"));
    }
}

#[test]
fn a_log_with_no_rows_replays_nothing() {
    let outcome = piped("replay - --backend host --limit 1.03x --json", HEADER);
    assert_has(&outcome.json(0), json!({"allocations": 0, "peak_held_bytes": 0, "warm_ns_per_op": null}));
    assert!(outcome.stderr.contains("no allocations"));
}

#[test]
fn of_several_devices_a_replay_needs_one_chosen_and_a_report_takes_the_fullest() {
    let log = "Event Type,Device ID,Address,Stream,Size (bytes)\nAlloc,0,0x100,0,10\nAlloc,1,0x100,0,20\n";
    piped("replay - --backend sim", log).refused(2, "(0, 1); choose one with --log-device");
    let report = piped("replay - --backend sim --log-device 1 --json", log).json(0);
    assert_eq!(number(&report, "peak_live_bytes"), 20);
    let others = json!([{"device": 0, "peak_live_bytes": 10, "recorded_failures": 0}]);
    assert_has(&piped("report - --json", log).json(0), json!({"device": 1, "other_devices": others}));
    assert!(piped("report -", log).stdout.contains("Device 0 had 10 B live at its peak, and no failure."));
    assert_has(&piped("report - --json --log-device 0", log).json(0), json!({"device": 0, "peak_live_bytes": 10}));
}

#[test]
fn with_no_gpu_auto_runs_on_the_host_and_says_so() {
    let outcome = run("replay rmm-26.10.csv");
    assert_eq!(outcome.status, 0);
    assert!(outcome.stderr.contains("no GPU"), "{}", outcome.stderr);
    for text in ["host (operating-system pages: these are not GPU figures)", "237 allocations", "55.15 MiB"] {
        assert!(outcome.stdout.contains(text), "no {text:?} in {}", outcome.stdout);
    }
    run("replay rmm-26.10.csv --backend cuda --json").refused(3, "error: ");
}

#[test]
fn bad_input_or_usage_exits_with_2_and_names_the_cause() {
    for (args, cause) in [
        ("", "Usage"),
        ("replay", "--workload"),
        ("replay rmm-26.10.csv --workload random:10:1", "cannot be used with"),
        ("replay absent.csv --json", "absent.csv: No such file"),
        ("replay random:10:1", "put --workload before it"),
        ("replay .", "directory"),
        ("replay -", "standard input: not an RMM log"),
        ("replay -", "a table of buffer lifetimes: it is empty"),
        ("replay README.md", "not an RMM log"),
        ("replay --workload random:0:1", "N must be"),
        ("replay rmm-26.10.csv --passes 0", "--passes"),
        ("replay rmm-26.10.csv --limit 8G", "1,024"),
        ("replay rmm-26.10.csv --limit 0x", "positive"),
        ("replay rmm-26.10.csv --limit nanx", "positive"),
        ("replay rmm-26.10.csv --slack 3", "such as 3%"),
        ("replay rmm-26.10.csv --backend tpu", "possible values"),
    ] {
        run(args).refused(2, cause);
    }
    piped("replay -", format!("{HEADER}1,0,allocate,1.4E+14,8,0\n")).refused(2, "line 2: Pointer");
}

#[test]
fn help_and_version_succeed() {
    for (args, text) in [("--help", "replay"), ("replay --help", "--verify"), ("--version", env!("CARGO_PKG_VERSION"))]
    {
        let outcome = run(args);
        assert!(outcome.status == 0 && outcome.stdout.contains(text), "{args}");
    }
}

#[test]
fn a_closed_pipe_is_no_error_but_a_full_disk_is() {
    let status = |stdout: Stdio, stderr: Stdio| {
        command("replay rmm-26.10.csv --json").stdout(stdout).stderr(stderr).status().unwrap().code()
    };
    let closed = || io::pipe().unwrap().1.into();
    assert_eq!(status(closed(), closed()), Some(0));
    let full = File::options().write(true).open("/dev/full").unwrap();
    assert_eq!(status(full.into(), Stdio::null()), Some(3));
}

#[test]
fn bench_reports_every_row() {
    let report = run("bench --backend host --json").json(0);
    let column = |table: &str, key: &str| -> Vec<Value> {
        report[table].as_array().unwrap().iter().map(|row| row[key].clone()).collect()
    };
    assert_eq!(report["backend"], "host");
    assert_eq!(column("grid", "failed"), [0; 18]);
    assert_has(&report["grid"][0], json!({"workload": "random:1000:1", "peak_live_bytes": 323_760_572}));
    assert_eq!(column("multi_stream", "streams"), [1, 2, 4]);
    assert_eq!(column("multi_stream", "kernel_ran"), [false; 3]);
    assert_eq!(column("threads", "threads"), [1, 2, 4, 8, 16]);
    assert_eq!(column("live_blocks", "blocks"), [1_000, 100_000]);
    for (table, keys) in [
        ("grid", &["warm_ns_per_op", "first_pass_ms", "driver_calls_warm", "peak_held_bytes"][..]),
        ("multi_stream", &["ms"]),
        ("threads", &["ops_per_s", "speedup"]),
        ("live_blocks", &["ns_per_op", "bookkeeping_bytes_per_block"]),
    ] {
        for key in keys {
            assert!(column(table, key).iter().all(Value::is_number), "{table}.{key}");
        }
    }
}

#[test]
fn each_step_after_the_last_pass_gives_back_more_and_keeps_every_mark() {
    for flags in ["--backend sim", "--backend sim --track", "--backend host"] {
        let after =
            |step| run(&format!("replay --workload survivors:16 --passes 1 --verify --json {flags} --then {step}"));
        let [trim, compact, relocate] = ["trim", "compact", "relocate"].map(|step| after(step).json(0));
        let (held, live) = (|report| number(report, "end_held_bytes"), number(&trim, "end_live_bytes"));
        assert!(held(&trim) < number(&trim, "peak_held_bytes") / 3, "{trim:#}");
        assert_eq!(held(&compact), number(&trim, "end_touched_bytes"));
        assert!(held(&relocate) <= live + live / 50 + 2 * PAGE, "{relocate:#}");
        assert_eq!(number(&relocate, "end_live_bytes"), live);
    }
}

#[test]
fn every_upstream_runs_a_trace_and_gets_it_all_back() {
    for upstream in ["pages", "cuda", "async", "managed", "pinned", "system"] {
        let args =
            format!("replay --workload random:500:8 --backend sim --verify --json --then trim --upstream {upstream}");
        assert_has(&run(&args).json(0), json!({"failed": 0, "end_held_bytes": 0, "chunked": upstream != "pages"}));
    }
}

#[test]
fn only_immediate_release_thrashes() {
    let with =
        |release| run(&format!("replay --workload random:500:8 --backend sim --json --release {release}")).json(0);
    for release in ["auto", "never"] {
        assert_has(&with(release), json!({"driver_calls_warm": 0, "released_bytes": 0}));
    }
    let immediate = with("immediate");
    assert!(number(&immediate, "driver_calls_warm") > number(&immediate, "allocations"), "{immediate:#}");
    assert_eq!(number(&immediate, "end_held_bytes"), 0);
    run("replay --workload random:5:1 --release sometimes").refused(2, "immediate");
}

#[test]
fn check_says_how_to_get_the_python_package() {
    for args in ["check", "check --json"] {
        run(args).refused(2, "pip install");
    }
}

#[test]
fn run_starts_a_python_script_and_says_where_the_hooks_are() {
    let outcome = piped("run - --stats", "import sys; print(sys.argv); sys.exit(7)");
    assert_eq!((outcome.status, &*outcome.stdout), (7, "['-', '--stats']\n"));
    assert!(outcome.stderr.contains("come with the Python package") && outcome.stderr.lines().count() == 1);
    run("run --skip torch true").refused(2, "cannot skip 'torch': choose from driver");
}

#[test]
fn run_passes_on_the_signals_and_descriptors_that_it_got() {
    let show = |prepare: &str, through: &str| {
        let line = format!("{prepare}; exec {through} sh -c 'grep ^SigIgn /proc/self/status; ls /proc/self/fd'");
        let output = Command::new("sh").args(["-c", &line, env!("CARGO_BIN_EXE_ebbpool")]).output().unwrap();
        String::from_utf8(output.stdout).unwrap()
    };
    for prepare in ["true", "trap '' PIPE HUP", "exec <&-"] {
        let plain = show(prepare, "");
        assert!(plain.contains("SigIgn"));
        assert_eq!(show(prepare, r#""$0" run"#), plain, "after {prepare}");
    }
}

#[test]
fn a_report_gives_the_inputs_figures_and_a_limit_that_replay_confirms() {
    for (log, flag) in
        [("rmm-26.10.csv", "--verify"), ("torch-2.11.pickle.xz", "--verify"), ("cupy-analytics.csv.xz", "")]
    {
        let report = run(&format!("report {log} --json")).json(0);
        let limit = number(&report, "smallest_limit_bytes");
        let replay = run(&format!("replay {log} --json --limit {limit} {flag}")).json(0);
        for key in ["allocations", "frees", "recorded_failures", "unmatched_frees", "peak_live_bytes", "end_live_bytes"]
        {
            assert_eq!(number(&report, key), number(&replay, key), "{key} of {log}");
        }
        let sites = report["top_sites"].as_array().unwrap().iter().map(|site| number(site, "bytes"));
        assert_eq!(sites.sum::<u64>(), number(&report, "peak_live_bytes"), "{log}");
    }
}

#[test]
fn a_reports_limit_holds_while_verify_keeps_the_streams_busy() {
    let log = "Action,Pointer,Size,Stream\nallocate,0x10000000,107469735,0\nallocate,0x20000000,13896551,7\n\
        allocate,0x30000000,515942,0\nfree,0x30000000,0,0\nallocate,0x40000000,173583184,7\nfree,0x10000000,0,0\n";
    let limit = number(&piped("report - --json", log).json(0), "smallest_limit_bytes");
    assert!(limit <= 288 << 20, "{limit}");
    for backend in ["host", "sim"] {
        piped(&format!("replay - --json --verify --passes 20 --backend {backend} --limit {limit}"), log).json(0);
    }
}

#[test]
fn a_reports_limit_holds_where_many_busy_streams_keep_small_and_large_blocks() {
    for mut state in [2_u64, 11] {
        let mut below = |bound| {
            state = state * 48_271 % 2_147_483_647;
            state % bound
        };
        let rows = (1..=400_u64).map(|block| {
            let most = [40 << 20, 40 << 20, 1 << 19][below(3) as usize];
            format!("allocate,{:#x},{},{}\n", block << 26, 1 + below(most), below(40))
        });
        let log = format!("Action,Pointer,Size,Stream\n{}", String::from_iter(rows));
        let limit = number(&piped("report - --json", &log).json(0), "smallest_limit_bytes");
        piped(&format!("replay - --json --verify --passes 10 --backend sim --limit {limit}"), &log).json(0);
    }
}

#[test]
fn a_report_compares_its_log_with_another_which_the_page_never_replaces() {
    let log = format!("{HEADER}1,,allocate,0x100,4096,0\n");
    let report = piped("report - --against ebbpool-version-1.csv --json", &log).json(0);
    assert_has(&report["against"], json!({"input": "ebbpool-version-1.csv", "peak_live_bytes": 820_000}));
    assert_eq!(
        report["against"]["sites"][0],
        json!({"site": "4.00 KiB each", "bytes": 4096, "other_bytes": 0, "new": true})
    );
    piped("report - --against -", &log).refused(2, "only one of the two");
    piped("report - --against absent.csv", &log).refused(2, "absent.csv");
    let other = format!("{}/other.csv", env!("CARGO_TARGET_TMPDIR"));
    fs::write(&other, &log).unwrap();
    let refused = command("report rmm-26.10.csv --against").args([&other, "-o", &other]).output().unwrap();
    assert_eq!((refused.status.code(), fs::read_to_string(other).unwrap()), (Some(2), log));
}

#[test]
fn a_page_has_the_verdict_of_the_terminal_and_never_replaces_the_log() {
    let (folder, log) = (env!("CARGO_TARGET_TMPDIR"), format!("{HEADER}1,,allocate,0x100,4096,0\n"));
    let report = |page: &str| {
        let mut command = command("report own.csv -o");
        command.arg(page).current_dir(folder).output().unwrap()
    };
    fs::write(format!("{folder}/own.csv"), &log).unwrap();
    let words = String::from_utf8(report("own.html").stdout).unwrap();
    let page = fs::read_to_string(format!("{folder}/own.html")).unwrap();
    let mut cells = words.lines().flat_map(|line| line.split("  ")).map(|cell| cell.trim_matches([' ', '-', ':']));
    assert!(words.starts_with("4.00 KiB was live") && cells.all(|cell| page.contains(cell)), "{words}");
    for (page, cause) in [("./own.csv", "it is the log"), (".", "is a directory"), ("absent/a.html", "no directory")] {
        let refused = report(page);
        assert!(refused.status.code() == Some(2) && String::from_utf8_lossy(&refused.stderr).contains(cause), "{page}");
    }
    assert_eq!(fs::read_to_string(format!("{folder}/own.csv")).unwrap(), log);
}

#[test]
fn a_running_replay_is_listed_limited_and_trimmed_and_is_gone_once_it_is_killed() {
    struct Killed(std::process::Child);
    impl Drop for Killed {
        fn drop(&mut self) {
            self.0.kill().and_then(|()| self.0.wait()).unwrap();
        }
    }
    let in_group = |args: &str| {
        let mut command = command(args);
        command.env("EBBPOOL_GROUP", format!("test {}", std::process::id()));
        command
    };
    let run = |args: &str| finish(in_group(args), "");
    let replay =
        Killed(in_group("replay --workload random:1000:1 --passes 1000000").stderr(Stdio::null()).spawn().unwrap());
    let pid = replay.0.id();
    let pools = || run("top --json").json(0)["pools"].take();
    let pool = (0..10_000).map(|_| pools()[0].clone()).find(|pool| pool["held_bytes"].as_u64() > Some(0)).unwrap();
    let described = ["pid", "device", "backend", "limit_bytes"].map(|key| pool[key].clone());
    assert_eq!(described, [json!(pid), json!(0), json!("host"), Value::Null]);

    assert_eq!(run(&format!("limit {pid} 64GiB --json")).json(0)["pools"][0]["limit_bytes"], 64u64 << 30);
    let table = run("top").stdout;
    assert!(table.contains("64.00 GiB  ebbpool replay --workload") && !table.contains('\x1b'), "{table}");
    run(&format!("limit {pid} 64")).refused(2, "no room for one page");
    run(&format!("limit {pid} lots")).refused(2, "is not a size");
    run(&format!("trim {pid} --device 1")).refused(2, "no pool on GPU 1");
    assert!(run(&format!("limit {pid} none")).stdout.ends_with("limit none\n"));
    assert!(run(&format!("trim {pid}")).stdout.starts_with("host: released "));

    drop(replay);
    assert_eq!(pools(), json!([]));
    run(&format!("trim {pid}")).refused(2, "has no pool");
}
