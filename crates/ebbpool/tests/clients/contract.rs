//! Random programs that are right only by what PyTorch's and CuPy's own allocators promise:
//!
//! 1. A block returns only to its own stream, so a wait before that stream's next allocation is enough.
//! 2. No stream is made to wait for another, so a receive may be pending for as long as the program likes.
//! 3. A new block has no unfinished work, except on its own stream.
//! 4. Memory is released only after all the work on the device.
//!
//! `EBBPOOL_TEST_PROGRAMS` says how many to run, and `EBBPOOL_TEST_SEED` where they start.

use ebbpool::internal::Reuse;
use ebbpool::sim::{Sim, Violation};
use ebbpool::{After, Block, Error, Pool, Release, Stream};

use crate::rig::{Dice, Filled, Rig, Stall};
use crate::{GIB, Lane, MIB, watch};

const STREAMS: usize = 4;
const STEPS: usize = 300;
const MOST_LIVE: usize = 10;
/// The callers: two libraries that cache by stream, one whose frees wait for the device, and the pool's own interface.
const UNORDERED: usize = 2;
const OWN: usize = 3;

/// A way to run the programs without one of the pool's two rules.
#[derive(Clone, Copy, PartialEq)]
enum Without {
    /// The libraries' blocks go through the pool's own interface, which fences only the stream that frees.
    Handovers,
    /// Receives are pending while the pool is at its limit, where streams have to wait.
    RoomToGrow,
}

struct Live {
    filled: Filled,
    caller: usize,
    home: usize,
    /// The stream that used it last, which is behind all that did before.
    user: usize,
}

struct Program<'a> {
    rig: &'a Rig,
    dice: Dice,
    without: Option<Without>,
    pool: Pool,
    /// By caller and stream.
    lanes: Vec<Vec<Lane>>,
    streams: Vec<Stream>,
    live: Vec<Live>,
    /// By caller and stream, the streams that it must wait for before it next allocates.
    debts: [[[bool; STREAMS]; STREAMS]; 2],
    may_receive: bool,
    is_watched: bool,
    /// A receive that the program has yet to send for, and how many more steps that takes.
    receive: Option<(Stall, u64)>,
    /// The streams that are behind the receive.
    blocked: [bool; STREAMS],
}

impl<'a> Program<'a> {
    fn new(rig: &'a Rig, seed: u64, without: Option<Without>) -> Self {
        let mut dice = Dice(seed);
        let limited = without == Some(Without::RoomToGrow) || dice.below(3) == 0;
        let builder = match dice.below(4) {
            _ if limited => rig.builder().limit(160 * MIB),
            0 => rig.builder().slack(0.05),
            _ => rig.builder(),
        };
        // On a GPU the release thread is slow to act by itself.
        let builder = match dice.below(4) {
            0 => builder.soft_limit(32 * MIB),
            1 => builder.release(Release::Immediate),
            _ => builder,
        };
        let (pool, streams) = (builder.build().unwrap(), Vec::from_iter((0..STREAMS).map(|_| rig.stream())));
        let lanes = [Reuse::OnStream, Reuse::OnStream, Reuse::AfterDevice].map(|reuse| {
            let client = pool.client(reuse).unwrap();
            streams.iter().map(|stream| [Lane::new, Lane::raw][dice.below(2) as usize](&client, stream)).collect()
        });
        let (live, debts, blocked) = Default::default();
        let may_receive = !limited || without == Some(Without::RoomToGrow);
        Self {
            rig,
            dice,
            without,
            pool,
            lanes: lanes.into(),
            streams,
            live,
            debts,
            may_receive,
            is_watched: true,
            receive: None,
            blocked,
        }
    }

    /// Stops at the first error, which is then in the violations too.
    fn run(mut self) -> ebbpool::Result<u64> {
        for _ in 0..STEPS {
            if self.receive.take_if(|(_, steps)| std::mem::replace(steps, steps.saturating_sub(1)) == 0).is_some() {
                self.blocked = Default::default();
            }
            let stream = self.pick(STREAMS);
            match self.dice.below(100) {
                0..35 if self.live.len() < MOST_LIVE => self.allocate(stream)?,
                0..55 if !self.live.is_empty() => self.free(stream)?,
                55..80 if !self.live.is_empty() => self.read(stream)?,
                80..86 if !self.blocked[stream] => self.streams[stream].synchronize()?,
                86..89 => _ = self.pool.try_trim(0)?,
                89 if self.receive.is_none() => _ = self.pool.trim(0)?,
                90 if self.receive.is_none() => _ = self.lanes[stream % 3][0].client.trim()?,
                91..94 => self.rig.simulator().into_iter().for_each(|_| self.rig.advance(20.0)),
                94..97 if self.receive.is_none() && self.may_receive => {
                    self.receive = Some((self.rig.stall(&self.streams[stream]), self.dice.below(60)));
                    self.blocked[stream] = true;
                }
                _ => {}
            }
        }
        self.receive = None;
        self.rig.finish_work();
        self.pool.check();
        Ok(self.pool.stats().released_bytes)
    }

    fn pick(&mut self, count: usize) -> usize {
        self.dice.below(count as u64) as usize
    }

    fn wait(&mut self, stream: usize, other: usize) -> ebbpool::Result<()> {
        self.blocked[stream] |= self.blocked[other];
        if stream == other { Ok(()) } else { self.streams[stream].wait_for(&self.streams[other]) }
    }

    fn is_own(&self, caller: usize) -> bool {
        caller == OWN || self.without == Some(Without::Handovers) && caller != UNORDERED
    }

    fn allocate(&mut self, home: usize) -> ebbpool::Result<()> {
        let (caller, bits) = ([0, 0, 0, 1, UNORDERED, OWN][self.pick(6)], [20, 25, 26][self.pick(3)]);
        let size = 1 + self.dice.below(1 << bits);
        for other in 0..STREAMS {
            if self.debts.get_mut(caller).is_some_and(|debts| std::mem::take(&mut debts[home][other])) {
                self.wait(home, other)?;
            }
        }
        // Another stream may be the first to write, behind only what was queued before the allocation.
        let user = if caller != OWN && self.dice.below(3) == 0 { self.pick(STREAMS) } else { home };
        if caller != UNORDERED {
            self.wait(user, home)?;
        }
        let block = match self.is_own(caller) {
            true => self.pool.allocate(size, &self.streams[home]),
            false => self.lanes[caller][home].allocate(size),
        };
        match block {
            Ok(block) => self.live.push(Live { filled: self.rig.fill(block, &self.streams[user]), caller, home, user }),
            Err(Error::OutOfMemory(_)) => {}
            Err(error) => return Err(error),
        }
        Ok(())
    }

    fn read(&mut self, stream: usize) -> ebbpool::Result<()> {
        let index = self.pick(self.live.len());
        let before = std::mem::replace(&mut self.live[index].user, stream);
        self.wait(stream, before)?;
        self.rig.lag(&self.streams[stream], self.dice.below(4_000_000));
        self.rig.consume(&self.live[index].filled, &self.streams[stream]);
        Ok(())
    }

    fn free(&mut self, reader: usize) -> ebbpool::Result<()> {
        if self.dice.below(2) == 0 {
            self.read(reader)?;
        }
        let index = self.pick(self.live.len());
        let Live { filled, caller, home, user } = self.live.swap_remove(index);
        // That free waits on the host, as `cudaFree` does.
        if caller == UNORDERED && !self.is_watched {
            (self.receive, self.blocked) = Default::default();
        }
        let is_recorded = caller == OWN || caller != UNORDERED && self.dice.below(4) == 0;
        if let Some(debts) = self.debts.get_mut(caller).filter(|_| !is_recorded) {
            debts[home][user] = true;
        }
        self.give_back(filled.block, caller, home, &self.streams[user..user + usize::from(is_recorded)])
    }

    fn give_back(&self, block: Block, caller: usize, home: usize, users: &[Stream]) -> ebbpool::Result<()> {
        Ok(match self.is_own(caller) {
            true => self.pool.free_after(block, &self.streams[home], After::Streams(users)),
            false => self.lanes[caller][home].client.free(block, After::Streams(users)),
        }?)
    }
}

fn seeds(usual: u64) -> std::ops::Range<u64> {
    let setting = |name| std::env::var(name).ok().map(|value| value.parse().expect("the setting is a whole number"));
    let first = setting("EBBPOOL_TEST_SEED").unwrap_or(0);
    first..first + setting("EBBPOOL_TEST_PROGRAMS").unwrap_or(usual)
}

/// Runs one program, and returns the bytes that it released.
fn run_watched(rig: &Rig, seed: u64) -> u64 {
    watch(rig);
    let released = Program::new(rig, seed, None).run().unwrap_or_else(|error| panic!("seed {seed}: {error}"));
    assert_eq!(rig.simulator().map(Sim::violations).unwrap_or_default(), [], "seed {seed}");
    released
}

mod random_programs_keep_every_byte_and_never_hang {
    use super::*;

    #[test]
    fn sim() {
        let mut released = 0;
        seeds(150).for_each(|seed| Rig::sim(|rig| released += run_watched(rig, seed)));
        assert!(released > GIB);
    }

    #[test]
    fn cuda() {
        Rig::cuda(|rig| assert!(seeds(20).map(|seed| run_watched(rig, seed)).sum::<u64>() > GIB));
    }
}

#[test]
fn they_do_so_where_captures_are_not_watched_too() {
    for seed in seeds(40) {
        Rig::sim(|rig| {
            (seed % 2 == 0).then(|| rig.simulator().unwrap().use_old_driver());
            let mut program = Program::new(rig, seed, None);
            program.is_watched = false;
            program.run().unwrap();
        });
    }
}

#[test]
fn without_either_rule_the_same_programs_fail() {
    let failures = |without, is_it: fn(&Violation) -> bool| {
        let fails = |&seed: &u64| {
            let sim = Sim::new(80 * GIB);
            sim.watch_captures();
            let _ = Program::new(&Rig::unchecked(&sim), seed, Some(without)).run();
            sim.violations().iter().any(is_it)
        };
        (0..20).filter(fails).count()
    };
    assert!(failures(Without::Handovers, |found| matches!(found, Violation::UnorderedUse { .. })) >= 10);
    assert!(failures(Without::Handovers, |found| matches!(found, Violation::UnmappedInUse { .. })) >= 10);
    assert!(failures(Without::RoomToGrow, |found| *found == Violation::Deadlock) >= 10);
}
