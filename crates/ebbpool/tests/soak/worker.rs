//! One thread of a program. It writes every block that it gets, and has the contents checked before each free.

use std::slice;

use ebbpool::{After, Error, Resource, Result, Stream};

use crate::program::{Commons, Plan, Tally};
use crate::rig::faults::exposed;
use crate::rig::{AnyStream, Dice, Filled, Kind, Rig, relocate};
use crate::stacks::Stack;

const MOST_BLOCKS: usize = 24;

pub struct Worker<'a> {
    rig: &'a Rig,
    plan: &'a Plan,
    stack: &'a Stack,
    commons: &'a Commons,
    dice: Dice,
    stream: AnyStream,
    live: Vec<Filled>,
    tally: Tally,
}

impl<'a> Worker<'a> {
    pub fn new(rig: &'a Rig, plan: &'a Plan, stack: &'a Stack, commons: &'a Commons, number: u64) -> Self {
        let mut dice = Dice(plan.seed << 8 | number);
        let stream = rig.stream_of(Kind::ALL[dice.below(4) as usize]);
        Self { rig, plan, stack, commons, dice, stream, live: Vec::new(), tally: Tally::default() }
    }

    pub fn run(mut self) {
        (0..self.plan.steps).for_each(|_| self.step());
        while !self.live.is_empty() {
            self.free();
        }
        self.commons.tally.lock().unwrap().absorb(self.tally);
    }

    fn step(&mut self) {
        match self.dice.below(1000) {
            0..450 if self.live.len() < MOST_BLOCKS => self.allocate(),
            0..850 => self.free(),
            850..890 => self.give_away(),
            890..925 => self.take_over(),
            925..950 => self.rig.lag(&self.stream, self.dice.size(19)),
            950..965 => self.trim(),
            965..973 => self.replace_stream(),
            973..977 => self.capture(),
            977..981 if self.stack.is_bare => self.relocate(),
            981..985 if self.plan.limited => self.change_limit(),
            _ => self.pass_time(),
        }
    }

    /// What `call` gives, unless it fails in a way that the plan allows.
    fn attempt<T>(&mut self, call: impl FnOnce(&Self) -> Result<T>) -> Option<T> {
        match exposed(true, || call(self)) {
            Err(Error::OutOfMemory(_)) => self.tally.add("out of memory", 1),
            Err(Error::Driver(_)) if self.plan.odds.is_some() => {}
            result => return Some(result.unwrap()),
        }
        None
    }

    fn size(&mut self) -> u64 {
        let share = self.plan.limit / self.plan.threads;
        match self.dice.below(16) {
            0 => 1 + self.dice.below(share),
            1..8 => 1 + self.dice.below(share / 8),
            _ => self.dice.size(20),
        }
    }

    fn allocate(&mut self) {
        let (size, bits) = (self.size(), self.dice.below(200));
        let align = if bits < 22 { 1 << bits } else { 256 };
        let block = self.attempt(|me| match align {
            256 => me.stack.top.allocate(size, &me.stream),
            _ => me.stack.top.allocate_aligned(size, align, &me.stream),
        });
        let Some(block) = block else { return self.free() };
        assert_eq!((block.size(), block.address() % align.max(256)), (size, 0));
        self.live.push(self.rig.fill(block, &self.stream));
        self.tally.add("allocations", 1);
    }

    fn pick(&mut self) -> Option<Filled> {
        (!self.live.is_empty()).then(|| self.live.swap_remove(self.dice.below(self.live.len() as u64) as usize))
    }

    fn free(&mut self) {
        let Some(filled) = self.pick() else { return };
        let (own, shared, top): (&Stream, _, _) = (&self.stream, &self.commons.stream, &*self.stack.top);
        // On a GPU, the kernel that `consume` queues compares the contents.
        if self.rig.simulator().is_some() && self.dice.below(24) == 0 {
            assert!(self.rig.is_intact(&filled, own), "{:?}", filled.block);
        }
        self.rig.consume(&filled, own);
        let after = match self.dice.below(40) {
            0 => Some(After::Device),
            1..4 => Some(After::Streams(slice::from_ref(shared))),
            _ => None,
        };
        if after.is_some() {
            shared.wait_for(own).unwrap();
            self.rig.consume(&filled, shared);
        }
        let free = |block| match after {
            Some(after) => top.free_after(block, own, after),
            None => top.free(block, own),
        };
        if let Err(refused) = exposed(true, || free(filled.block)) {
            assert!(matches!(refused.error(), Error::Driver(_)) && self.plan.odds.is_some(), "{refused}");
            free(refused.into_block()).unwrap();
        }
        self.tally.add("frees", 1);
    }

    fn give_away(&mut self) {
        let Some(filled) = self.pick() else { return };
        self.commons.stream.wait_for(&self.stream).unwrap();
        self.rig.consume(&filled, &self.commons.stream);
        let list = if self.dice.below(4) == 0 { &self.commons.garbage } else { &self.commons.offered };
        list.lock().unwrap().push(filled);
    }

    fn take_over(&mut self) {
        let Some(filled) = self.commons.offered.lock().unwrap().pop() else { return };
        self.stream.wait_for(&self.commons.stream).unwrap();
        self.live.push(filled);
        self.tally.add("handed over", 1);
    }

    fn trim(&mut self) {
        let (keep, waits) = (self.dice.below(3) * self.plan.limit / 4, self.dice.below(2) == 0);
        let trimmed = self.attempt(|me| if waits { me.stack.top.trim(keep) } else { me.stack.top.try_trim(keep) });
        self.tally.add("trims", trimmed.is_some_and(|trimmed| trimmed.released_bytes > 0).into());
        self.stack.pool.check();
    }

    /// The old one is destroyed with its work still queued, and its blocks outlive it.
    fn replace_stream(&mut self) {
        self.commons.stream.wait_for(&self.stream).unwrap();
        self.stream = self.rig.stream_of(Kind::Owned);
        self.stream = self.rig.stream_of(Kind::ALL[self.dice.below(4) as usize]);
        self.stream.wait_for(&self.commons.stream).unwrap();
        self.tally.add("streams ended", 1);
    }

    /// The graph is launched after a trim, and destroyed while it still runs.
    fn capture(&mut self) {
        let Ok(_turn) = self.commons.capturing.try_lock() else { return };
        let (rig, pool, stream) = (self.rig, &self.stack.pool, Stream::clone(&self.stream));
        let (graph, result) = rig.capture(&stream, true, || {
            let mut last = None;
            for _ in 0..3 {
                let size = self.size() / 4 + 1;
                let filled = self.attempt(|_| pool.allocate(size, &stream)).map(|block| rig.fill(block, &stream));
                if let Some(before) = filled.and_then(|filled| last.replace(filled)) {
                    rig.consume(&before, &stream);
                    pool.free(before.block, &stream).unwrap();
                }
            }
            last
        });
        self.trim();
        graph.launch(&stream);
        drop(graph);
        if let Some(result) = result {
            rig.consume(&result, &stream);
            pool.free(result.block, &stream).unwrap();
            self.tally.add("captures", 1);
        }
    }

    fn relocate(&mut self) {
        let (mut blocks, budget) = (std::mem::take(&mut self.live), self.dice.below(self.plan.limit / 4));
        let pass = self.attempt(|me| match relocate(&me.stack.pool, &mut blocks, budget, &me.stream) {
            Err(Error::Unavailable(why)) if why.contains("capture") => Ok(0),
            pass => pass.map(|pass| pass.moved_blocks),
        });
        self.tally.add("relocated", pass.unwrap_or(0));
        self.live = blocks;
    }

    fn change_limit(&mut self) {
        let limit = self.plan.limit / 4 * (2 + self.dice.below(4)).min(4);
        self.attempt(|me| me.stack.pool.set_limit(Some(limit.into())));
    }

    /// This thread then stands in for the release thread.
    fn pass_time(&mut self) {
        let Some(sim) = self.rig.simulator() else { return };
        if self.dice.below(2) == 0 {
            return sim.run();
        }
        let (seconds, before) = ([0.3, 4.0, 25.0][self.dice.below(3) as usize], self.stack.pool.stats());
        exposed(true, || self.rig.advance(seconds));
        let after = self.stack.pool.stats();
        let acted = after.background_calls > before.background_calls && after.released_bytes > before.released_bytes;
        self.tally.add("automatic releases", acted.into());
    }
}
