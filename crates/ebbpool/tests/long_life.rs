//! Nothing grows with the age of a pool. A binary of its own, as it replaces the global allocator.
//!
//! `EBBPOOL_LIFE_OPS` and `EBBPOOL_LIFE_STREAMS` make the runs longer.

use std::sync::Mutex;
use std::thread;
use std::time::Duration;

use ebbpool::sim::Sim;
use ebbpool::{Block, Device, Error, Fencing, Pool, Stream};

const MIB: u64 = 1 << 20;

#[global_allocator]
static HEAP: peak_alloc::PeakAlloc = peak_alloc::PeakAlloc;

/// The heap is the whole process's.
static TURN: Mutex<()> = Mutex::new(());

fn setting(name: &str, default: u64) -> u64 {
    std::env::var(format!("EBBPOOL_LIFE_{name}")).map_or(default, |text| text.parse().expect("a whole number"))
}

fn next(state: &mut u64, bound: u64) -> u64 {
    *state = state.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
    (*state >> 24) % bound
}

/// The most of each thing seen in each tenth of a run.
#[derive(Default)]
struct Watch(Vec<(&'static str, [u64; 10])>);

impl Watch {
    fn note(&mut self, tenth: u64, figures: &[(&'static str, u64)]) {
        self.0.resize(figures.len(), Default::default());
        for ((name, most), &figure) in self.0.iter_mut().zip(figures) {
            (*name, most[tenth as usize]) = (figure.0, most[tenth as usize].max(figure.1));
        }
    }

    /// What leaks steadily is five times as much at the end as after the first fifth.
    fn assert_level(&self) {
        self.0.iter().for_each(|(name, most)| println!("{name}: {most:?}"));
        for (name, most) in &self.0 {
            let early = most[0].max(most[1]);
            assert!(early > 0 && most.iter().all(|&later| later <= 2 * early), "{name} grows: {most:?}");
        }
    }
}

fn figures_of(sim: &Sim, pool: &Pool) -> Vec<(&'static str, u64)> {
    let usage = sim.usage();
    vec![
        ("reserved bytes", usage.reserved_bytes),
        ("handles", usage.handles as u64),
        ("mappings", usage.mappings as u64),
        ("events", usage.events as u64),
        ("bookkeeping bytes", pool.stats().bookkeeping_bytes),
    ]
}

/// A stream that fences lazily, one that does at every free, or a raw one, with the stream that owns it.
fn stream_of(kind: u64, device: &Device) -> (Stream, Stream) {
    let owner = Stream::with_fencing(device, if kind == 1 { Fencing::EveryFree } else { Fencing::Lazy }).unwrap();
    // SAFETY: the two are dropped together.
    (if kind == 2 { unsafe { Stream::raw(device, owner.as_raw()) } } else { owner.clone() }, owner)
}

#[test]
fn a_long_run_at_a_tight_limit_stays_level() {
    const LIMIT: u64 = 512 * MIB;
    /// In these, the arenas fill up with idle aliases.
    const UNWATCHED: u64 = 2_000_000;
    let (_turn, ops) = (TURN.lock(), setting("OPS", 2_000_000));
    let sim = Sim::new(80 << 30);
    let pool = Pool::builder(&sim.device()).limit(LIMIT).build().unwrap();
    let streams = [0, 0, 1, 2].map(|kind| stream_of(kind, &sim.device()));
    let (mut blocks, mut live, mut dice, mut watch) = (Vec::<(Block, usize)>::new(), 0, 1, Watch::default());
    let (mut done, mut refused) = (0, 0);
    while done < UNWATCHED + ops {
        // Most work is on one stream at a time, in small blocks. Large ones take the rest of the limit, on every stream, so
        // that each arena soon has all the idle aliases that it may keep.
        let busy = (done / 20_000 % 2) as usize;
        for _ in 0..2000 {
            let is_large = next(&mut dice, 400) == 0;
            let stream = if is_large || next(&mut dice, 500) == 0 { next(&mut dice, 4) as usize } else { busy };
            let size = 1 + next(&mut dice, if is_large { 40 * MIB } else { 20_000 });
            if blocks.len() < 1 + next(&mut dice, 16_000) as usize && live + size < LIMIT / 100 * 92 {
                match pool.allocate(size, &streams[stream].0) {
                    Err(Error::OutOfMemory(_)) => refused += 1,
                    block => (blocks.push((block.unwrap(), stream)), live += size).0,
                }
            } else if !blocks.is_empty() {
                let (block, own) = blocks.swap_remove(next(&mut dice, blocks.len() as u64) as usize);
                if block.size() > MIB {
                    // SAFETY: the block is live on that stream. The work keeps fences from passing at once.
                    unsafe { streams[own].0.fill(block.address(), block.size(), 0) }.unwrap();
                }
                live -= block.size();
                pool.free(block, &streams[own].0).unwrap();
            }
        }
        sim.run();
        sim.advance(Duration::from_millis(20));
        let stats = pool.stats();
        let figures =
            [figures_of(&sim, &pool), vec![("heap bytes, with the simulator's", HEAP.current_usage() as u64)]];
        if let Some(watched) = done.checked_sub(UNWATCHED) {
            watch.note(watched * 10 / ops, &figures.concat());
        }
        done = stats.allocations + stats.frees;
    }
    let stats = pool.stats();
    println!(
        "{done} operations, {refused} refused, {} pages moved, {} most live",
        stats.pages_moved, stats.peak_live_bytes
    );
    assert!(stats.pages_moved > 1000 && stats.peak_held_bytes == LIMIT, "the limit was not tight: {stats:?}");
    assert_eq!(sim.violations(), []);
    watch.assert_level();
}

/// Each turn is a new thread with a new stream, or with the per-thread default one. It frees the block that the one before
/// left, and leaves one of its own.
fn come_and_go(device: &Device, pool: &Pool, mut look: impl FnMut(u64)) {
    let (turns, mut left) = (setting("STREAMS", 10_000), None);
    for turn in 0..turns {
        let work = || {
            let (stream, _owner) = stream_of(turn % 4, device);
            // SAFETY: every thread has that stream.
            let stream = if turn % 4 == 3 { unsafe { Stream::raw(device, 2) } } else { stream };
            let [used, kept] = [1 + turn % 7 * MIB, 1 + turn % 1000].map(|size| pool.allocate(size, &stream).unwrap());
            // SAFETY: the block is live on that stream.
            unsafe { stream.fill(used.address(), 1, 0) }.unwrap();
            for block in left.replace(kept).into_iter().chain([used]) {
                pool.free(block, &stream).unwrap();
            }
        };
        thread::scope(|scope| scope.spawn(work).join().unwrap());
        if turn % 500 == 499 {
            look(turn * 10 / turns);
        }
    }
}

#[test]
fn streams_and_threads_that_come_and_go_leave_nothing_on_the_device() {
    let (_turn, sim, mut watch) = (TURN.lock(), Sim::new(80 << 30), Watch::default());
    let pool = Pool::builder(&sim.device()).limit(64 * MIB).build().unwrap();
    come_and_go(&sim.device(), &pool, |tenth| {
        watch.note(tenth, &figures_of(&sim, &pool));
        sim.run();
    });
    assert_eq!((sim.violations(), sim.usage().streams), (vec![], 0));
    watch.assert_level();
}

/// The simulator remembers every stream, so the heap is watched on the host backend.
#[test]
fn streams_and_threads_that_come_and_go_leave_nothing_on_the_heap() {
    let (_turn, device, mut watch) = (TURN.lock(), Device::host().unwrap(), Watch::default());
    let (before, pool) = (HEAP.current_usage(), Pool::builder(&device).limit(64 * MIB).build().unwrap());
    come_and_go(&device, &pool, |tenth| watch.note(tenth, &[("heap bytes", (HEAP.current_usage() - before) as u64)]));
    watch.assert_level();
}
