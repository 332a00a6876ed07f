//! A plain reference model, a list of live blocks, that follows a pool on `sim` and checks it at every step.

use ebbpool::sim::{Outcome, Sim};
use ebbpool::{Block, Error, OutOfMemory, Pool};

use crate::failures::with_failure;
use crate::rig::{AnyStream, Kind, Rig, overlap, span};

pub const STREAMS: usize = 4;

/// Sizes are in 65,536ths of the room, so that the same steps press on a pool of any size.
const PARTS: u64 = 1 << 16;

#[derive(Debug, Clone)]
pub struct Setup {
    /// The most that the pool can hold.
    pub room: u64,
    /// Whether that is a limit, or the size of the device.
    pub limited: bool,
    pub slack: Option<f64>,
    pub initial_parts: u64,
    pub kinds: [Kind; STREAMS],
}

#[derive(Debug, Clone, Copy)]
pub enum Amount {
    Bytes(u64),
    Parts(u64),
}

/// `block` counts around the live blocks, so every step is valid in any order.
#[derive(Debug, Clone)]
pub enum Step {
    Allocate {
        stream: usize,
        amount: Amount,
        align: u64,
        used: bool,
    },
    Free {
        block: usize,
        elsewhere: Option<usize>,
    },
    ReadBack {
        block: usize,
    },
    ReplaceStream {
        stream: usize,
        kind: Kind,
    },
    RunDevice,
    /// The next allocation's `nth` driver call fails, and the `more` after it.
    Fail {
        nth: usize,
        more: usize,
        outcome: Outcome,
    },
}

/// What a run got to, so that a property can tell that it was put to the test.
#[derive(Debug, Default)]
pub struct Coverage {
    pub moves: u64,
    pub views_unmapped: u64,
    pub out_of_memory: u64,
    pub failed_calls: u64,
}

struct Live {
    block: Block,
    /// The stream that may use it.
    stream: usize,
    /// What it holds, unless nobody has used it.
    byte: Option<u8>,
}

struct Model<'a> {
    rig: &'a Rig,
    sim: &'a Sim,
    room: u64,
    limit: Option<u64>,
    pool: Pool,
    streams: Vec<AnyStream>,
    live: Vec<Live>,
    allocations: u64,
    peak_live: u64,
    failure: Option<(std::ops::Range<usize>, Outcome)>,
    coverage: &'a mut Coverage,
}

pub fn run(setup: &Setup, steps: &[Step], coverage: &mut Coverage) {
    let Setup { room, limited, .. } = *setup;
    Rig::sim_of(if limited { 2 * room } else { room }, |rig| {
        let (sim, limit) = (rig.simulator().unwrap(), limited.then_some(room));
        let builder = Pool::builder(&rig.device).initial_size(room / PARTS * setup.initial_parts);
        let builder = limit.into_iter().fold(builder, |builder, limit| builder.limit(limit));
        let pool = setup.slack.into_iter().fold(builder, |builder, slack| builder.slack(slack)).build().unwrap();
        let streams = setup.kinds.iter().map(|&kind| rig.stream_of(kind)).collect();
        let live = Vec::new();
        let mut model =
            Model { rig, sim, room, limit, pool, streams, live, allocations: 0, peak_live: 0, failure: None, coverage };
        for step in steps {
            model.step(step);
            model.check();
        }
        model.check_that_everything_coalesces();
    });
}

impl Model<'_> {
    fn step(&mut self, step: &Step) {
        let (moved, mappings) = (self.pool.stats().pages_moved, self.sim.usage().mappings);
        match *step {
            Step::Allocate { stream, amount: Amount::Bytes(size), align, used } => {
                self.allocate(stream, size, align, used);
            }
            Step::Allocate { stream, amount: Amount::Parts(parts), align, used } => {
                self.allocate(stream, self.room / PARTS * parts + parts % 3, align, used);
            }
            Step::Free { .. } | Step::ReadBack { .. } if self.live.is_empty() => {}
            Step::Free { block, elsewhere } => self.free(block % self.live.len(), elsewhere),
            Step::ReadBack { block } => self.read_back(&self.live[block % self.live.len()]),
            Step::ReplaceStream { stream, kind } => self.replace_stream(stream, kind),
            Step::RunDevice => self.sim.run(),
            Step::Fail { nth, more, outcome } => self.failure = Some((nth..nth + more + 1, outcome)),
        }
        self.coverage.moves += u64::from(self.pool.stats().pages_moved > moved);
        self.coverage.views_unmapped += u64::from(self.sim.usage().mappings < mappings);
    }

    fn allocate(&mut self, stream: usize, size: u64, align: u64, used: bool) {
        let (which, outcome) = self.failure.take().unwrap_or((usize::MAX..usize::MAX, Outcome::Proceed));
        let (result, failed) = with_failure(self.sim, which, outcome, || match align {
            256 => self.pool.allocate(size, &self.streams[stream]),
            _ => self.pool.allocate_aligned(size, align, &self.streams[stream]),
        });
        self.coverage.failed_calls += u64::from(failed.is_some());
        let block = match result {
            Ok(block) => block,
            Err(_) if failed.is_some() => return,
            Err(Error::OutOfMemory(error)) => return self.check_that_it_is_justified(&error, size),
            Err(error) => panic!("{error}"),
        };
        assert_eq!((block.size(), block.address() % align.max(256)), (size, 0));
        assert!(self.live.iter().all(|other| !overlap(&span(&other.block), &span(&block))), "{block:?} overlaps");
        self.allocations += 1;
        let live = Live { block, stream, byte: used.then_some((self.allocations % 199) as u8) };
        self.write(&live);
        self.live.push(live);
        self.peak_live = self.peak_live.max(self.live_bytes());
    }

    fn free(&mut self, index: usize, elsewhere: Option<usize>) {
        let mut live = self.live.swap_remove(index);
        let stream = elsewhere.unwrap_or(live.stream);
        if live.byte.is_some() && stream != live.stream {
            self.streams[stream].wait_for(&self.streams[live.stream]).unwrap();
        }
        live.stream = stream;
        self.write(&live);
        self.pool.free(live.block, &self.streams[stream]).unwrap();
    }

    /// Its blocks go to the next stream, and its successor gets its value.
    fn replace_stream(&mut self, stream: usize, kind: Kind) {
        let heir = (stream + 1) % STREAMS;
        for live in self.live.iter_mut().filter(|live| live.stream == stream) {
            if live.byte.is_some() {
                self.streams[heir].wait_for(&self.streams[stream]).unwrap();
            }
            live.stream = heir;
        }
        self.streams.remove(stream);
        self.streams.insert(stream, self.rig.stream_of(kind));
    }

    fn write(&self, live: &Live) {
        if let Some(byte) = live.byte {
            // SAFETY: the block is live on that stream.
            unsafe { self.streams[live.stream].fill(live.block.address(), live.block.size(), byte) }.unwrap();
        }
    }

    fn read_back(&self, live: &Live) {
        let Some(byte) = live.byte else { return };
        for offset in (0..=16).map(|sixteenth| (live.block.size() - 1) * sixteenth / 16) {
            let mut found = [0];
            // SAFETY: the block is live on that stream.
            unsafe { self.streams[live.stream].read(live.block.address() + offset, &mut found) }.unwrap();
            assert_eq!(found, [byte], "{:?} at offset {offset}", live.block);
        }
    }

    fn live_bytes(&self) -> u64 {
        self.live.iter().map(|live| live.block.size()).sum()
    }

    fn check(&self) {
        assert_eq!(self.sim.violations(), []);
        self.pool.check();
        let stats = self.pool.stats();
        assert_eq!((stats.live_bytes, stats.held_bytes), (self.live_bytes(), self.sim.usage().held_bytes));
        assert_eq!((stats.allocations, stats.frees), (self.allocations, self.allocations - self.live.len() as u64));
        assert!([self.peak_live, stats.peak_live_bytes, stats.peak_held_bytes, self.room].is_sorted(), "{stats:?}");
    }

    fn check_that_it_is_justified(&mut self, error: &OutOfMemory, size: u64) {
        self.coverage.out_of_memory += 1;
        assert_eq!((error.requested_bytes, error.live_bytes), (size, self.live_bytes()));
        assert_eq!((error.held_bytes, error.limit_bytes), (self.sim.usage().held_bytes, self.limit));
        assert_eq!(error.device_free_bytes, Some(self.rig.device.memory().unwrap().free_bytes));
        let unmovable = error.live_bytes + error.pinned_bytes;
        assert!((self.pool.touched_bytes()..=error.held_bytes).contains(&unmovable), "{error}");
        assert!(unmovable + size > self.room, "there was room: {error}");
    }

    fn check_that_everything_coalesces(&mut self) {
        self.live.iter().for_each(|live| self.read_back(live));
        while !self.live.is_empty() {
            self.free(0, None);
        }
        assert_eq!(self.pool.touched_bytes(), 0);
        self.failure = None;
        // It fits only if every byte held so far is part of it.
        self.allocate(0, self.room, 256, true);
        assert_eq!(self.live_bytes(), self.room);
        self.check();
    }
}
