//! Random mixtures of captures, launches, trims and ordinary work. The simulated device is the judge.

use ebbpool::{After, Error, GraphPool, Pool, Resource, Stream};

use crate::rig::capture::Graph;
use crate::rig::{AnyStream, Dice, Filled, Kind, Rig};
use crate::{MIB, assert_all_returns};

/// Every graph is captured and launched on the first stream. The second joins captures, and the third never does.
struct World<'a> {
    rig: &'a Rig,
    dice: Dice,
    announced: bool,
    pool: Pool,
    shared: GraphPool,
    streams: [AnyStream; 3],
    /// Ordinary blocks, each with its stream.
    blocks: Vec<(Filled, usize)>,
    /// Blocks that outlived the captures that allocated them.
    results: Vec<Filled>,
    graphs: Vec<Graph>,
}

fn pick<T>(dice: &mut Dice, from: &mut Vec<T>) -> Option<T> {
    (!from.is_empty()).then(|| from.swap_remove(dice.below(from.len() as u64) as usize))
}

impl World<'_> {
    fn allocate(&mut self, shared: bool, stream: usize) -> Option<Filled> {
        let resource: &dyn Resource = if shared { &self.shared } else { &self.pool };
        match resource.allocate(self.dice.size(24), &self.streams[stream]) {
            Err(Error::OutOfMemory(_)) => None,
            block => Some(self.rig.fill(block.unwrap(), &self.streams[stream])),
        }
    }

    fn free(&mut self, filled: Filled, stream: usize, may_use_device: bool) {
        let (pool, stream): (_, &Stream) = (&self.pool, &self.streams[stream]);
        self.rig.consume(&filled, stream);
        match self.dice.below(4) {
            0 if may_use_device => pool.free_after(filled.block, stream, After::Device),
            1 => pool.free_after(filled.block, stream, After::Streams(&[])),
            _ => pool.free(filled.block, stream),
        }
        .unwrap();
    }

    /// Ordinary work on `stream`, or the freeing of one of its blocks.
    fn work(&mut self, stream: usize, may_use_device: bool) {
        match self.blocks.iter().position(|&(_, own)| own == stream).filter(|_| self.dice.below(2) == 0) {
            Some(index) => {
                let (filled, _) = self.blocks.remove(index);
                self.free(filled, stream, may_use_device);
            }
            None => {
                let filled = self.allocate(false, stream);
                self.blocks.extend(filled.map(|filled| (filled, stream)));
            }
        }
    }

    fn step_in_capture(&mut self, shared: bool, live: &mut Vec<(Filled, usize)>) {
        let stream = self.dice.below(2) as usize;
        match self.dice.below(10) {
            0..3 => live.extend(self.allocate(shared, stream).map(|filled| (filled, stream))),
            3..5 => pick(&mut self.dice, live).into_iter().for_each(|(filled, own)| self.free(filled, own, true)),
            5 => {
                let earlier =
                    self.blocks.iter().position(|&(_, own)| own == 0).map(|index| self.blocks.remove(index).0);
                earlier.or_else(|| self.results.pop()).into_iter().for_each(|filled| self.free(filled, 0, true));
            }
            // Unannounced, a request that fails may need the whole device, and so may a trim that waits.
            6 | 7 if self.announced => self.work(2, true),
            8 if self.announced => drop(self.pool.trim(0).unwrap()),
            8 => drop(self.pool.try_trim(0).unwrap()),
            _ => self.rig.advance(3.0),
        }
    }

    fn capture(&mut self) {
        let (rig, first, shared) = (self.rig, Stream::clone(&self.streams[0]), self.dice.below(2) == 0);
        let (graph, ()) = rig.capture(&first, self.announced, || {
            let mut live = Vec::new();
            self.streams[1].wait_for(&first).unwrap();
            // Unannounced, the pool hears of a capture only now.
            live.extend(self.allocate(shared, 0).map(|filled| (filled, 0)));
            (0..self.dice.below(25)).for_each(|_| self.step_in_capture(shared, &mut live));
            first.wait_for(&self.streams[1]).unwrap();
            self.results.extend(live.into_iter().map(|(filled, _)| filled));
        });
        self.graphs.push(graph);
    }

    fn step(&mut self) {
        match self.dice.below(16) {
            0 | 1 => self.capture(),
            2..5 => pick(&mut self.dice, &mut self.graphs).into_iter().for_each(|graph| {
                graph.launch(&self.streams[0]);
                self.graphs.push(graph);
            }),
            5 | 6 => drop(pick(&mut self.dice, &mut self.graphs)),
            7 | 8 => pick(&mut self.dice, &mut self.results).into_iter().for_each(|filled| self.free(filled, 0, true)),
            9 => drop(self.pool.trim(0).unwrap()),
            10 => self.rig.advance(20.0),
            11 => self.shared = self.pool.graph_pool().unwrap(),
            12 => self.rig.simulator().unwrap().run(),
            roll => self.work(roll as usize - 13, true),
        }
        self.pool.check();
    }
}

#[test]
fn captures_launches_trims_and_ordinary_work_mix() {
    for seed in 0..96 {
        Rig::sim(|rig| {
            let (mut dice, announced) = (Dice(seed), seed % 3 != 0);
            let streams = [announced, announced, true]
                .map(|any| rig.stream_of(if any { Kind::ALL[dice.below(4) as usize] } else { Kind::Raw }));
            let pool = rig.builder().limit((32 * MIB) << dice.below(4)).legacy_ipc(seed % 4 == 0).build().unwrap();
            let (shared, (blocks, results, graphs)) = (pool.graph_pool().unwrap(), Default::default());
            let mut world = World { rig, dice, announced, pool, shared, streams, blocks, results, graphs };
            for step in 0..200 {
                world.step();
                assert_eq!(rig.simulator().unwrap().violations().first(), None, "seed {seed}, step {step}");
            }
            let results = world.results.into_iter().map(|filled| (filled, 0));
            for (filled, stream) in world.blocks.into_iter().chain(results) {
                world.pool.free(filled.block, &world.streams[stream]).unwrap();
            }
            drop((world.graphs, world.shared));
            assert_all_returns(rig, &world.pool);
        });
    }
}
