//! A plain reference model, a list of live blocks, that follows a pool on `sim` and checks it at every step.

use std::collections::BTreeMap;

use ebbpool::sim::{Outcome, Sim};
use ebbpool::{Block, Error, OutOfMemory, Pool, Result, Selection, SpanState, TagScope};

use crate::rig::faults::with_failure;
use crate::rig::{AnyStream, Kind, Rig, compact, overlap, resume, span, suspend};

pub const STREAMS: usize = 4;
pub const TAGS: [&str; 3] = ["a", "b", "c"];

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
    /// How far above the initial size the soft limit is.
    pub soft_parts: Option<u64>,
    pub source: Source,
    pub spill_parts: u64,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Source {
    Pages,
    /// Chunks from the driver.
    Chunks,
    /// Chunks from another pool.
    Pool,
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
    Trim {
        keep_parts: u64,
        wait: bool,
    },
    Compact,
    /// Later blocks get this one of `TAGS`.
    Tag(Option<usize>),
    /// Each set of tags is a mask. With no `tags`, it is all memory.
    Suspend {
        tags: Option<u8>,
        discard: u8,
    },
    Resume {
        tags: Option<u8>,
    },
    /// Hands over the blocks whose place in the list is a set bit of `which`.
    Relocate {
        stream: usize,
        which: u64,
        budget_parts: u64,
        /// Whether to go on until a pass copies nothing.
        to_the_end: bool,
    },
    Advance {
        seconds: f64,
    },
    /// In the next step that takes or returns memory, the `nth` driver call fails, and the `more` after it.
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
    pub aliases_unmapped: u64,
    pub out_of_memory: u64,
    pub failed_calls: u64,
    pub trimmed: u64,
    pub split: u64,
    pub relocated: u64,
    pub released_unasked: u64,
    pub suspended: u64,
    pub zeroed: u64,
    pub refused_resumes: u64,
    pub spilled: u64,
}

struct Live {
    block: Block,
    align: u64,
    /// The stream that may use it.
    stream: usize,
    /// What it holds, unless nobody has used it.
    byte: Option<u8>,
    tag: Option<usize>,
    is_discarded: bool,
}

struct Model<'a> {
    rig: &'a Rig,
    sim: &'a Sim,
    room: u64,
    limit: Option<u64>,
    spill: u64,
    may_leave_the_device: bool,
    pool: Pool,
    upstream: Option<Pool>,
    streams: Vec<AnyStream>,
    live: Vec<Live>,
    allocations: u64,
    peak_live: u64,
    failure: Option<(std::ops::Range<usize>, Outcome)>,
    coverage: &'a mut Coverage,
    tag: Option<(usize, TagScope)>,
}

pub fn run(setup: &Setup, steps: &[Step], coverage: &mut Coverage) {
    let Setup { room, limited, .. } = *setup;
    Rig::sim_of(if limited { 2 * room } else { room }, |rig| {
        let (sim, limit) = (rig.simulator().unwrap(), limited.then_some(room));
        let builder = Pool::builder(&rig.device).initial_size(room / PARTS * setup.initial_parts);
        let builder = limit.into_iter().fold(builder, |builder, limit| builder.limit(limit));
        let soft_limit = setup.soft_parts.map(|parts| room / PARTS * (setup.initial_parts + parts));
        let builder = soft_limit.into_iter().fold(builder, |builder, limit| builder.soft_limit(limit));
        let upstream = (setup.source == Source::Pool).then(|| rig.pool());
        let builder = upstream.iter().fold(builder, |builder, upstream| builder.upstream(upstream.clone()));
        let builder = builder.legacy_ipc(setup.source == Source::Chunks).spill(room / PARTS * setup.spill_parts);
        let pool = setup.slack.into_iter().fold(builder, |builder, slack| builder.slack(slack)).build().unwrap();
        let streams = setup.kinds.iter().map(|&kind| rig.stream_of(kind)).collect();
        let live = Vec::new();
        TAGS.iter().for_each(|tag| drop(pool.tag(tag)));
        let mut model = Model {
            rig,
            sim,
            room,
            limit,
            spill: room / PARTS * setup.spill_parts,
            may_leave_the_device: setup.spill_parts > 0
                || steps.iter().any(|step| matches!(step, Step::Suspend { .. })),
            pool,
            upstream,
            streams,
            live,
            allocations: 0,
            peak_live: 0,
            failure: None,
            coverage,
            tag: None,
        };
        for step in steps {
            model.step(step);
            model.check();
        }
        model.check_that_everything_coalesces();
    });
}

fn is_in(tag: Option<usize>, mask: u8) -> bool {
    tag.is_some_and(|tag| mask >> tag & 1 == 1)
}

fn names(mask: u8) -> impl Iterator<Item = &'static str> {
    (0..TAGS.len()).filter(move |&tag| is_in(Some(tag), mask)).map(|tag| TAGS[tag])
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
            Step::Trim { keep_parts, wait } => self.trim(self.room / PARTS * keep_parts, wait),
            Step::Compact => self.compact(),
            Step::Tag(tag) => self.tag = tag.map(|tag| (tag, self.pool.tag(TAGS[tag]).unwrap())),
            Step::Suspend { tags, discard } => self.suspend(tags, discard),
            Step::Resume { tags } => self.resume(tags),
            Step::Relocate { stream, which, budget_parts, to_the_end } => {
                let budget = self.room / PARTS * budget_parts;
                self.relocate(stream, which, budget);
                if to_the_end {
                    let most = 4 * self.live.len() + 1;
                    assert!((0..most).any(|_| self.relocate(stream, which, budget) == 0), "the passes do not end");
                    assert_eq!(self.relocate(stream, which, budget), 0);
                }
            }
            Step::Advance { seconds } => {
                let released = self.pool.stats().released_bytes;
                self.failing(|model| model.rig.advance(seconds));
                self.coverage.released_unasked += self.pool.stats().released_bytes - released;
            }
            Step::Fail { nth, more, outcome } => self.failure = Some((nth..nth + more + 1, outcome)),
        }
        self.coverage.spilled += self.pool.stats().spilled_bytes;
        self.coverage.moves += u64::from(self.pool.stats().pages_moved > moved);
        self.coverage.aliases_unmapped += u64::from(self.sim.usage().mappings < mappings);
    }

    /// Runs `operation` with the failure that is due, and says whether it met it.
    fn failing<T>(&mut self, operation: impl FnOnce(&mut Self) -> T) -> (T, bool) {
        let (which, outcome) = self.failure.take().unwrap_or((usize::MAX..usize::MAX, Outcome::Proceed));
        let (result, failed) = with_failure(self.sim, which, outcome, || operation(self));
        self.coverage.failed_calls += u64::from(failed.is_some());
        (result, failed.is_some())
    }

    /// The report of `operation`, which must succeed, unless it met a failure. Any damage is repaired.
    fn report<T>(&mut self, operation: impl FnOnce(&mut Self) -> Result<T>) -> Option<T> {
        match self.failing(operation) {
            (Err(Error::Damaged(_)), true) => _ = self.pool.try_trim(u64::MAX).unwrap(),
            (Ok(_) | Err(Error::Driver(_)), true) => {}
            (result, _) => return Some(result.unwrap()),
        }
        None
    }

    fn trim(&mut self, keep: u64, wait: bool) {
        let before = self.sim.usage().held_bytes;
        let trim = if wait { Pool::trim } else { Pool::try_trim };
        let Some(report) = self.report(|model| trim(&model.pool, keep)) else { return };
        self.coverage.trimmed += report.released_bytes;
        assert!(
            report.held_bytes == self.sim.usage().held_bytes && report.held_bytes + report.released_bytes <= before
        );
        let needed = self.live_bytes() + report.pinned_bytes + if wait { 0 } else { report.pending_bytes };
        assert!(report.held_bytes <= keep.max(needed) || (keep > 0 && self.upstream.is_some()), "{report:?}");
    }

    fn compact(&mut self) {
        let Some(report) = self.report(|model| compact(&model.pool)) else {
            // If the driver refused every wait, a copy that is to be thrown away still reads live pages, and `sim` would
            // call the next write to them unordered. A trim first waits for it.
            self.pool.try_trim(u64::MAX).unwrap();
            return;
        };
        self.coverage.split += report.copied_bytes;
        if !self.pool.stats().chunked {
            assert_eq!(report.held_bytes, self.pool.touched_bytes() + report.skipped_bytes);
        }
        self.live.iter().for_each(|live| self.read_back(live));
    }

    fn suspend(&mut self, tags: Option<u8>, discard: u8) {
        let selection = tags.map_or(Selection::all(), |tags| Selection::tags(names(tags))).discard(names(discard));
        let (result, failed) = self.failing(|model| suspend(&model.pool, &selection));
        // As after a compaction.
        self.pool.try_trim(u64::MAX).unwrap();
        assert!(failed || result.as_ref().is_ok_and(|report| tags.is_some() || report.held_bytes == 0), "{result:?}");
        if let Ok(report) = result {
            self.coverage.suspended += report.copied_bytes;
            for live in self.live.iter_mut().filter(|live| is_in(live.tag, discard)) {
                (live.byte, live.is_discarded) = (None, true);
            }
        }
        self.live.iter().for_each(|live| self.read_back(live));
    }

    fn resume(&mut self, tags: Option<u8>) {
        let selection = tags.map_or(Selection::all(), |tags| Selection::tags(names(tags)));
        let away = |pool: &Pool| pool.stats().suspended_bytes + pool.stats().discarded_bytes;
        self.sim.run();
        self.pool.trim(u64::MAX).unwrap();
        let before = away(&self.pool);
        let (result, failed) = self.failing(|model| resume(&model.pool, &selection));
        self.pool.try_trim(u64::MAX).unwrap();
        match result {
            Ok(_) => {
                assert!(tags.is_some() || away(&self.pool) == 0);
                for live in
                    self.live.iter_mut().filter(|live| live.is_discarded && is_in(live.tag, tags.unwrap_or(u8::MAX)))
                {
                    (live.byte, live.is_discarded) = (Some(0), false);
                    self.coverage.zeroed += 1;
                }
            }
            Err(_) if failed => {}
            Err(Error::OutOfMemory(error)) => {
                assert!(away(&self.pool) == before && error.held_bytes + error.requested_bytes > self.room, "{error}");
                self.coverage.refused_resumes += 1;
            }
            Err(error) => panic!("{error}"),
        }
        self.live.iter().for_each(|live| self.read_back(live));
    }

    /// Returns the bytes copied.
    fn relocate(&mut self, stream: usize, which: u64, budget: u64) -> u64 {
        let chosen = |index: usize| which >> (index % 64) & 1 == 1;
        for (_, live) in self.live.iter().enumerate().filter(|&(index, live)| chosen(index) && live.byte.is_some()) {
            self.streams[stream].wait_for(&self.streams[live.stream]).unwrap();
        }
        let report = self.report(|model| {
            let blocks = model.live.iter_mut().enumerate().filter(|&(index, _)| chosen(index));
            model.pool.relocate(blocks.map(|(_, live)| &mut live.block), budget, &model.streams[stream])
        });
        assert!(report.is_none_or(|report| report.copied_bytes <= budget));
        self.coverage.relocated += report.map_or(0, |report| report.moved_blocks);
        for index in (0..self.live.len()).filter(|&index| chosen(index)) {
            let live = &mut self.live[index];
            if report.is_some() || live.byte.is_some() {
                live.stream = stream;
            }
            let live = &self.live[index];
            assert_eq!(live.block.address() % live.align, 0);
            let overlaps = |other: &&Live| overlap(&span(&other.block), &span(&live.block));
            assert_eq!(self.live.iter().filter(overlaps).count(), 1);
            self.read_back(live);
        }
        report.map_or(0, |report| report.copied_bytes)
    }

    fn allocate(&mut self, stream: usize, size: u64, align: u64, used: bool) {
        // The driver's allocations are padded for alignment, and the pool could not be held to the device's figures.
        let align = if self.pool.stats().chunked && self.upstream.is_none() { align.min(256) } else { align };
        let (result, failed) = self.failing(|model| match align {
            256 => model.pool.allocate(size, &model.streams[stream]),
            _ => model.pool.allocate_aligned(size, align, &model.streams[stream]),
        });
        let block = match result {
            Ok(block) => block,
            Err(_) if failed => return,
            Err(Error::OutOfMemory(error)) => return self.check_that_it_is_justified(&error, size),
            Err(error) => panic!("{error}"),
        };
        assert_eq!((block.size(), block.address() % align.max(256)), (size, 0));
        assert!(self.live.iter().all(|other| !overlap(&span(&other.block), &span(&block))), "{block:?} overlaps");
        self.allocations += 1;
        let (byte, tag) = (used.then_some((self.allocations % 199) as u8), self.tag.as_ref().map(|tag| tag.0));
        let live = Live { block, align, stream, byte, tag, is_discarded: false };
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

    /// What the pool has from the device, or from its upstream.
    fn taken_bytes(&self) -> u64 {
        self.upstream.as_ref().map_or(self.sim.usage().held_bytes, |upstream| upstream.stats().live_bytes)
    }

    fn check(&self) {
        self.upstream.iter().for_each(Pool::check);
        assert_eq!(self.sim.violations(), []);
        self.pool.check();
        let stats = self.pool.stats();
        assert_eq!((stats.live_bytes, stats.held_bytes), (self.live_bytes(), self.taken_bytes()));
        assert_eq!((stats.allocations, stats.frees), (self.allocations, self.allocations - self.live.len() as u64));
        assert!(self.peak_live <= stats.peak_live_bytes && stats.peak_held_bytes <= self.room, "{stats:?}");
        assert!(stats.peak_live_bytes <= stats.peak_held_bytes || self.may_leave_the_device, "{stats:?}");
        assert!(
            stats.spilled_bytes <= self.spill
                && stats.suspended_bytes + stats.spilled_bytes <= self.sim.usage().host_bytes
        );
        self.check_layout();
    }

    fn check_layout(&self) {
        let (layout, mut blocks) = (self.pool.layout(), BTreeMap::new());
        let mut units = layout.units.iter().flat_map(|unit| [(unit.start, 1), (unit.end, -1)]).collect::<Vec<_>>();
        for span in &layout.spans {
            units.extend([(span.address, -1), (span.address + span.size, 1)]);
            if let SpanState::Live(address) = span.state {
                *blocks.entry(address).or_default() += span.size;
            }
        }
        units.sort_unstable();
        let balance = |edges: &[(u64, i32)]| edges.iter().map(|edge| edge.1).sum::<i32>();
        assert!(units.chunk_by(|a, b| a.0 == b.0).all(|edges| balance(edges) == 0), "the spans do not tile the units");
        let rounded = self.live.iter().map(|live| (live.block.address(), live.block.size().next_multiple_of(256)));
        assert_eq!(blocks, rounded.collect());
    }

    fn check_that_it_is_justified(&mut self, error: &OutOfMemory, size: u64) {
        self.coverage.out_of_memory += 1;
        assert_eq!((error.requested_bytes, error.live_bytes), (size, self.live_bytes()));
        assert_eq!((error.held_bytes, error.limit_bytes), (self.taken_bytes(), self.limit));
        assert_eq!(error.device_free_bytes, Some(self.rig.device.memory().unwrap().free_bytes));
        if self.may_leave_the_device {
            let room = self.room - error.held_bytes + self.spill - self.pool.stats().spilled_bytes;
            return assert!(size.next_multiple_of(self.rig.device.page_size()) > room, "there was room: {error}");
        }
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
        if self.may_leave_the_device {
            self.pool.trim(u64::MAX).unwrap();
            assert_eq!(self.sim.usage().host_bytes, 0);
        }
        self.allocate(0, self.room, 256, true);
        assert_eq!(self.live_bytes(), self.room);
        self.check();
    }
}
