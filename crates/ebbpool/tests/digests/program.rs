//! A random program on one thread, which reaches every operation of a pool. It need not be a correct one.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use ebbpool::internal::{Client, Reuse};
use ebbpool::sim::{Gate, Graph, Sim};
use ebbpool::{After, Block, Fencing, GraphPool, Pool, Resource, Size, Stream};

use crate::MIB;
use crate::recorder::Recorder;
use crate::settings::Setting;

const STEPS: usize = 600;

/// A stream, and the client that it belongs to.
#[derive(Clone)]
struct Caller {
    stream: Stream,
    client: Option<Client>,
    /// The same queue, for the controls of the device.
    queue: Stream,
}

struct Program<'a> {
    recorder: &'a Recorder,
    random: u64,
    sim: Sim,
    pool: Pool,
    /// About how much it tries to keep live.
    scale: u64,
    clients: Vec<Client>,
    callers: Vec<Caller>,
    blocks: Vec<(Block, Caller)>,
    garbage: Arc<Mutex<Vec<(Block, Stream)>>>,
    gates: Vec<Gate>,
    graphs: Vec<Graph>,
    graph_pools: Vec<GraphPool>,
}

pub fn run(recorder: &Recorder, seed: u64) {
    let scale = [32 * MIB, 256 * MIB, 1024 * MIB, 12_288 * MIB][(seed / 9 % 4) as usize];
    let (sim, builder) = Setting::ALL[(seed % 9) as usize].open(80 << 30, scale);
    let (pool, random) = (builder.build().unwrap(), seed.wrapping_mul(0x9e37_79b9_7f4a_7c15));
    let (clients, callers, blocks, garbage, gates, graphs, graph_pools) = Default::default();
    let mut program =
        Program { recorder, random, sim, pool, scale, clients, callers, blocks, garbage, gates, graphs, graph_pools };
    let hooks = program.set_up();
    // Half of the programs only allocate and free, and so get deep into the slow path.
    let kinds = if program.one_in(2) { 100 } else { 78 };
    for step in 0..STEPS {
        program.step(kinds);
        recorder.statistics(&program.pool);
        if step % 100 == 99 {
            recorder.checkpoint(&program.sim, &program.pool);
        }
    }
    hooks.into_iter().for_each(|hook| _ = program.pool.remove_hook(hook));
    program.gates.clear();
    if program.one_in(2) {
        program.free_all();
    }
    let sim = program.sim.clone();
    drop(program);
    recorder.event((sim.usage(), sim.violations()));
}

impl Program<'_> {
    fn below(&mut self, bound: u64) -> u64 {
        self.random = self.random.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1_442_695_040_888_963_407);
        (self.random >> 24) % bound
    }

    fn one_in(&mut self, odds: u64) -> bool {
        self.below(odds) == 0
    }

    fn caller(&mut self) -> Caller {
        let index = self.below(self.callers.len() as u64);
        self.callers[index as usize].clone()
    }

    fn set_up(&mut self) -> Vec<ebbpool::HookId> {
        if !self.one_in(4) {
            self.sim.watch_captures();
        }
        if self.one_in(8) {
            self.sim.use_old_driver();
        }
        if self.one_in(2) {
            self.clients =
                [Reuse::OnStream, Reuse::OnStream, Reuse::AfterDevice].map(|r| self.pool.client(r).unwrap()).into();
        }
        let streams = if self.one_in(40) { 200 } else { 1 + self.below(4) };
        (0..streams).for_each(|_| self.add_caller());
        let odds = [None, None, Some(300), Some(25)][self.below(4) as usize];
        self.recorder.intercept(&self.sim, odds);
        if !self.one_in(3) {
            return Vec::new();
        }
        let (pool, garbage, recorder) = (self.pool.clone(), self.garbage.clone(), self.recorder.clone());
        let collector = self.pool.on_collect(move |collection| {
            recorder.event(collection);
            for (block, stream) in std::mem::take(&mut *garbage.lock().unwrap()) {
                recorder.result(pool.free(block, &stream));
                recorder.result(pool.allocate(256, &stream)).map(|block| pool.free(block, &stream));
            }
        });
        let recorder = self.recorder.clone();
        vec![collector.unwrap(), self.pool.on_out_of_memory(move |error| recorder.event(error)).unwrap()]
    }

    fn add_caller(&mut self) {
        let (device, kind) = (self.sim.device(), self.below(8));
        let fencing = if kind == 0 { Fencing::EveryFree } else { Fencing::Lazy };
        let Ok(queue) = Stream::with_fencing(&device, fencing) else { return };
        let index = self.below(4) as usize;
        let client = self.clients.get(index).filter(|_| kind > 0).cloned();
        let is_raw = kind < 3 || self.callers.len() > 8;
        // SAFETY: the caller keeps `queue` alive.
        let stream = unsafe {
            match &client {
                Some(client) if is_raw => client.raw(queue.as_raw()).unwrap(),
                Some(client) => client.attach(queue.as_raw()).unwrap(),
                None if is_raw && kind > 0 => Stream::raw(&device, queue.as_raw()),
                None => queue.clone(),
            }
        };
        self.callers.push(Caller { stream, client, queue });
    }

    fn step(&mut self, kinds: u64) {
        let (recorder, pool, caller) = (self.recorder, self.pool.clone(), self.caller());
        let live: u64 = self.blocks.iter().map(|(block, _)| block.size()).sum();
        match self.below(kinds) {
            0..40 if live <= self.scale => self.allocate(&caller, None),
            0..70 => self.free(),
            70..73 => self.sim.run(),
            73 => self.gates.extend(self.sim.gate(&caller.queue).ok()),
            74..77 => self.gates.clear(),
            77 if self.one_in(4) => self.free_all(),
            78..82 => {
                let time = Duration::from_millis([5, 600, 4000, 40_000][self.below(4) as usize]);
                self.sim.advance(time);
            }
            82 => _ = recorder.result(pool.trim(self.below(2) * live)),
            83 => _ = recorder.result(pool.try_trim(0)),
            // SAFETY: simulated memory cannot be corrupted.
            84 => _ = recorder.result(unsafe { pool.compact() }),
            85 => {
                let some: Vec<_> = self.blocks.iter().step_by(2).map(|(b, _)| (b.address(), b.size())).collect();
                // SAFETY: as above.
                recorder.result(unsafe { pool.compact_only(&some) });
            }
            86..88 if caller.client.is_none() => {
                let own = self.blocks.iter_mut().filter(|(_, owner)| owner.client.is_none());
                let blocks = own.map(|(block, owner)| (*owner = caller.clone(), block).1);
                recorder.result(pool.relocate(blocks, self.scale / 4, &caller.stream));
            }
            88..91 => self.capture(&caller),
            91 => (self.graphs, self.graph_pools) = Default::default(),
            92 if self.callers.len() > 1 => drop(self.callers.remove(0)),
            92..94 => self.add_caller(),
            94 => {
                let limit = self.one_in(2).then(|| self.scale / 2 + self.below(self.scale));
                match &caller.client {
                    Some(client) => recorder.result(client.set_limit(limit)),
                    None => recorder.result(pool.set_limit(limit.map(Size::Bytes))),
                };
            }
            95 => recorder.event(caller.client.map(|client| (client.trim(), client.stats(), client.reset_peak()))),
            96 => recorder.event((pool.touched_bytes(), pool.limit_bytes(), pool.reset_peaks())),
            97 if self.one_in(8) => _ = recorder.result(pool.share_with(&self.sim.new_peer(1 << 30).device())),
            98 => recorder.event([0, 1 << 40, u64::MAX].map(|size| pool.allocate(size, &caller.stream).map(drop))),
            99 => {
                let graph_pool = self.graph_pools.last().cloned();
                self.allocate(&caller, graph_pool.as_ref());
            }
            _ => {}
        }
    }

    fn allocate(&mut self, caller: &Caller, graph_pool: Option<&GraphPool>) {
        let most = [4096, MIB / 2, self.scale / 64, self.scale / 16, self.scale / 4][self.below(5) as usize];
        let (size, stream) = (1 + self.below(most), &caller.stream);
        let align = if self.one_in(12) { 512 << self.below(14) } else { 256 };
        let block = match (&caller.client, graph_pool) {
            (Some(client), _) => client.allocate(size, align, stream, graph_pool),
            (None, Some(graph_pool)) => graph_pool.allocate_aligned(size, align, stream),
            (None, None) if align == 256 => self.pool.allocate(size, stream),
            (None, None) => self.pool.allocate_aligned(size, align, stream),
        };
        if let Some(block) = self.recorder.result(block) {
            // SAFETY: simulated memory cannot be corrupted.
            let _ = unsafe { caller.queue.fill(block.address(), 1, 0) };
            self.blocks.push((block, caller.clone()));
        }
    }

    fn free(&mut self) {
        let index = self.below(self.blocks.len().max(1) as u64) as usize;
        if index < self.blocks.len() {
            let (block, owner) = self.blocks.swap_remove(index);
            self.free_block(block, &owner);
        }
    }

    fn free_all(&mut self) {
        std::mem::take(&mut self.blocks).into_iter().for_each(|(block, owner)| self.free_block(block, &owner));
    }

    fn free_block(&mut self, block: Block, owner: &Caller) {
        let (other, kind) = (self.caller(), self.below(20));
        let others =
            [if owner.client.is_some() || other.client.is_some() { &other.queue } else { &other.stream }.clone()];
        let after = [After::Device, After::Streams(&others)].get(kind as usize).copied();
        let freed = match (&owner.client, after) {
            (Some(client), _) => client.free(block, after.unwrap_or(After::Streams(&[]))),
            (None, Some(after)) => self.pool.free_after(block, &owner.stream, after),
            _ if kind < 4 => self.pool.free_where_allocated(block),
            _ if kind < 6 => self.pool.free(block, &others[0]),
            _ if kind < 7 && owner.stream.as_raw() == self.callers[0].stream.as_raw() => {
                return self.garbage.lock().unwrap().push((block, owner.queue.clone()));
            }
            _ => self.pool.free(block, &owner.stream),
        };
        self.recorder.result(freed);
    }

    fn capture(&mut self, caller: &Caller) {
        let announcement = (!self.one_in(5)).then(|| self.sim.device().announce_capture());
        if self.one_in(3) {
            self.graph_pools.extend(self.pool.graph_pool());
        }
        let graph_pool = self.graph_pools.last().cloned();
        if self.recorder.result(self.sim.begin_capture(&caller.queue)).is_some() {
            for _ in 0..self.below(12) {
                match self.below(8) {
                    0..3 => self.allocate(caller, graph_pool.as_ref()),
                    3..5 => _ = self.blocks.pop().map(|(block, owner)| self.free_block(block, &owner)),
                    _ => self.step(84),
                }
            }
            self.graphs.extend(self.sim.end_capture(&caller.queue));
        }
        drop(announcement);
        if let (Some(graph_pool), Some((block, owner))) = (graph_pool, self.blocks.pop()) {
            let (address, size) = (block.address(), block.size());
            self.free_block(block, &owner);
            let again = self.recorder.result(graph_pool.allocate_at(address, size, &owner.stream));
            self.blocks.extend(again.map(|block| (block, owner)));
        }
    }
}
