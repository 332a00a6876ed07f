//! The data in the page, against plain sums over the trace.

use ebbpool::sim::Sim;
use ebbpool::{After, Pool, Stream};
use ebbpool_report::Report;
use ebbpool_trace::{Action, Trace};
use serde_json::{Value, json};

use crate::logs::{GIB, Log, MIB, data, data_in, recorded};

fn numbers(list: &Value) -> Vec<u64> {
    list.as_array().unwrap().iter().map(|number| number.as_u64().unwrap()).collect()
}

/// The bytes live at each position.
fn live(trace: &Trace) -> Vec<u64> {
    trace.ops().iter().fold(vec![0], |mut all, op| {
        let last = all[all.len() - 1];
        all.push(if op.action == Action::Allocate { last + op.size } else { last - op.size });
        all
    })
}

#[test]
fn every_moment_of_every_map_has_the_live_bytes_once() {
    for name in ["rmm-26.10.csv", "torch-2.11.pickle.xz", "cupy-streams.csv.xz", "resnet-train.csv.xz"] {
        let trace = recorded(name);
        let (live, slack) = (live(&trace), 512 * trace.slots() as u64);
        let data = data(&Report::of_trace(name, trace).unwrap());
        assert_eq!(data["maps"].as_array().unwrap().len(), 2);
        for map in data["maps"].as_array().unwrap() {
            let moments = numbers(&map["moments"]);
            assert!(moments.contains(&data["peak_at"].as_u64().unwrap()) && moments.len() > 300, "{name}");
            let [from, to, offset, bytes, used] =
                ["from", "to", "offset", "bytes", "live"].map(|key| numbers(&map["runs"][key]));
            for (index, &at) in (0..).zip(&moments).step_by(moments.len() / 100) {
                let mut runs: Vec<_> = (0..from.len()).filter(|&run| (from[run]..to[run]).contains(&index)).collect();
                runs.sort_by_key(|&run| offset[run]);
                assert!(
                    runs.windows(2).all(|pair| offset[pair[0]] + bytes[pair[0]] <= offset[pair[1]]),
                    "{name} at {at}"
                );
                assert!(runs.iter().all(|&run| offset[run] + bytes[run] <= map["length"].as_u64().unwrap()));
                // The pieces of a moved block are rounded, and PyTorch has freed blocks that still wait for a stream.
                let (shown, truth) = (runs.iter().map(|&run| used[run]).sum::<u64>(), live[at as usize]);
                let may_lack = if name.starts_with("torch") && map["is_replay"] == false { truth } else { 0 };
                assert!((truth - may_lack..=truth + slack).contains(&shown), "{name} at {at}: {shown} for {truth}");
            }
        }
    }
}

#[test]
fn the_timeline_keeps_every_peak_and_trough() {
    let trace = recorded("gpt2-train.csv.xz");
    let live = live(&trace);
    let data = data(&Report::of_trace("", trace).unwrap());
    let timeline = &data["timeline"];
    let [step, unit] = ["step", "unit"].map(|key| timeline[key].as_u64().unwrap());
    let buckets = || live[1..].chunks(step as usize).map(|bucket| bucket.iter().map(|bytes| bytes.div_ceil(unit)));
    assert!(step > 1 && buckets().map(|bucket| bucket.max().unwrap()).eq(numbers(&timeline["live_max"])));
    assert!(buckets().map(|bucket| bucket.min().unwrap()).eq(numbers(&timeline["live_min"])));
    let held = numbers(&timeline["held"]);
    assert!(held.len() == buckets().count() && buckets().zip(held).all(|(bucket, held)| bucket.max().unwrap() <= held));
}

#[test]
fn the_peak_and_what_was_never_freed_are_summed_by_label_and_size() {
    let mut log = Log::labelled("weights");
    log.allocate(3 * MIB);
    log.allocate(2 * MIB);
    log.label = "activations".into();
    let blocks = [20 * MIB, 100].map(|size| log.allocate(size));
    log.free(blocks[0]);
    let data = data(&log.report());
    let groups = |moment: &str, by: &str| {
        let groups = data[moment][by].as_array().unwrap().iter();
        Value::from_iter(groups.map(|group| json!([group["name"], group["bytes"], group["blocks"]])))
    };
    assert_eq!(groups("peak", "by_site"), json!([["activations", 20 * MIB + 100, 2], ["weights", 5 * MIB, 2]]));
    assert_eq!(groups("never_freed", "by_site"), json!([["weights", 5 * MIB, 2], ["activations", 100, 1]]));
    assert_eq!(groups("never_freed", "by_size"), json!([["under 1 KiB", 100, 1], ["1 MiB to 4 MiB", 5 * MIB, 2]]));
}

#[test]
fn the_largest_blocks_of_each_listed_moment_are_there_however_long_the_log() {
    for count in [300, 100_001] {
        let mut log = Log::default();
        let blocks = Vec::from_iter((0..count).map(|turn| log.allocate(1 + turn * 7919 % 1009)));
        blocks.into_iter().step_by(2).for_each(|block| log.free(block));
        let (trace, data) = (log.trace(), data(&log.report()));
        assert_eq!(data["blocks"]["has_all"], count == 300);
        let [gaps, life, size] = ["born", "life", "size"].map(|key| numbers(&data["blocks"][key]));
        let births = Vec::from_iter(gaps.iter().scan(0, |at, gap| Some((*at += gap, *at).1)));
        let listed = numbers(&data["listed"]);
        for &at in listed.iter().step_by(listed.len() / 5) {
            let mut truth = vec![0; trace.slots()];
            for op in &trace.ops()[..at as usize] {
                truth[op.slot as usize] = if op.action == Action::Allocate { op.size } else { 0 };
            }
            let is_live =
                |&block: &usize| births[block] <= at && (life[block] == 0 || at < births[block] + life[block]);
            let [truth, shown] =
                [truth, (0..size.len()).filter(is_live).map(|block| size[block]).collect()].map(|mut all| {
                    all.sort_unstable_by(|a, b| b.cmp(a));
                    Vec::from_iter(all.into_iter().take_while(|&size| size > 0).take(20))
                });
            assert_eq!(shown, truth, "at {at} of {count}");
        }
    }
}

#[test]
fn moves_are_marked_and_so_is_the_release_in_a_long_pause() {
    let mut log = Log::default();
    let blocks = [(); 8].map(|()| log.allocate(64 * MIB));
    blocks.into_iter().step_by(2).for_each(|block| log.free(block));
    let large = log.allocate(256 * MIB);
    log.free(large);
    log.seconds = 600;
    log.allocate(1);
    let marks = &data(&log.report())["marks"];
    assert_eq!(marks[0], json!({"at": 13, "kind": "move", "bytes": 256 * MIB}));
    assert_eq!(marks[1], json!({"at": 15, "kind": "release", "bytes": 256 * MIB}));
}

#[test]
fn a_small_block_in_a_large_handle_pins_the_rest_of_it() {
    let device = Sim::new(80 << 30).device();
    let (pool, stream) = (Pool::new(&device).unwrap(), Stream::new(&device).unwrap());
    pool.free(pool.allocate(96 * MIB, &stream).unwrap(), &stream).unwrap();
    let [_lone, gap, _first, _second] = [3, 29, 4, 10].map(|size| pool.allocate(size * MIB, &stream).unwrap());
    pool.free(gap, &stream).unwrap();
    let data = data(&Report::of_pool("", &pool, None).unwrap());
    let pinning = &data["maps"][0]["pinning"];
    let rows = pinning["rows"].as_array().unwrap().iter();
    let found: Vec<_> = rows.map(|row| ["size", "pinned_bytes"].map(|key| row[key].as_u64().unwrap() / MIB)).collect();
    assert_eq!(found, [[3, 29], [4, 9], [10, 9]]);
    assert_eq!(pinning["total_bytes"], pool.trim(0).unwrap().pinned_bytes);
}

#[test]
fn a_pool_with_no_log_gives_its_own_figures_and_free_runs_that_span_handles() {
    let device = Sim::new(80 << 30).device();
    let (pool, stream) = (Pool::builder(&device).limit(GIB).build().unwrap(), Stream::new(&device).unwrap());
    let [first, second, _last] = [100, 100, 2].map(|size| pool.allocate(size * MIB, &stream).unwrap());
    assert!(pool.allocate(2 * GIB, &stream).is_err());
    [first, second].into_iter().for_each(|block| pool.free(block, &stream).unwrap());
    let data = data(&Report::of_pool("", &pool, None).unwrap());
    let figures = ["live_bytes", "peak_live_bytes", "frees", "failures"].map(|key| data["pool"][key].as_u64().unwrap());
    assert_eq!(figures, [2 * MIB, 202 * MIB, 2, 1]);
    let [map] = &data["maps"].as_array().unwrap()[..] else { panic!("a replay would give too small a limit") };
    assert_eq!(map["totals"][0]["largest_free"], 200 * MIB);
}

#[test]
fn a_pool_with_no_log_shows_what_is_pending() {
    let sim = Sim::new(80 << 30);
    let (pool, [stream, other]) =
        (Pool::new(&sim.device()).unwrap(), [(); 2].map(|()| Stream::new(&sim.device()).unwrap()));
    let [_kept, block] = [2, 6].map(|size| pool.allocate(size * MIB, &stream).unwrap());
    let _gate = sim.gate(&other).unwrap();
    pool.free_after(block, &stream, After::Streams(std::slice::from_ref(&other))).unwrap();
    assert_eq!(data(&Report::of_pool("", &pool, None).unwrap())["maps"][0]["totals"][0]["pending"], 6 * MIB);
}

#[test]
fn text_from_a_log_stays_text() {
    let label = "</script><script>alert(1)</script><!--{{data}}&amp;";
    let mut log = Log::labelled(label);
    log.allocate(1);
    let page = log.report().page().unwrap();
    assert_eq!(data_in(&page)["peak"]["by_site"][0]["name"], label);
    let named = Report::of_trace(label, Trace::default()).unwrap().page().unwrap();
    assert!(!page.contains("<script>alert") && !named.contains("<script>alert"));
}

#[test]
fn a_page_stays_under_ten_megabytes_whatever_the_log_holds() {
    let (mut log, mut live, mut dice) = (Log::default(), Vec::new(), 1u64);
    for turn in 0..100_000 {
        dice = dice.wrapping_mul(6364136223846793005).wrapping_add(1);
        log.label = format!("{turn}{}", "<".repeat(250));
        live.push(log.allocate(1 + (dice >> 33) % (64 * MIB)));
        if live.len() > 600 {
            log.free(live.swap_remove((dice >> 20) as usize % 600));
        }
        if turn % 40 == 0 {
            log.fail(1 << 40);
        }
    }
    let page = log.report().page().unwrap();
    assert!((4_000_000..10_000_000).contains(&page.len()), "{}", page.len());
}
