//! The schedulers, and the device and the checks that every program has.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use ebbpool::sim::{Sim, Usage};
use ebbpool::{Block, Device, Fencing, Pool, PoolBuilder, Release, Stream};
use shuttle::rand::{Rng, thread_rng};
use shuttle::scheduler::{PctScheduler, RandomScheduler};
use shuttle::{Config, MaxSteps, Runner, thread};

pub const PAGE: u64 = 2 << 20;

/// Runs `program` under each scheduler. Its own choices come from the schedule's seed too.
pub fn explore(program: impl Fn(&World) + Copy + Send + Sync + 'static) {
    let setting = |name| std::env::var(name).ok().map(|value| value.parse().expect("the setting is a whole number"));
    let (each, seed) =
        (setting("EBBPOOL_TEST_SCHEDULES").unwrap_or(100) / 4, setting("EBBPOOL_TEST_SEED").unwrap_or(0));
    let mut config = Config::new();
    (config.max_steps, config.silence_warnings) = (MaxSteps::FailAfter(200_000), true);
    let run = move || {
        let sim = Sim::new(1 << 30);
        let world = World { device: sim.device(), sim, allocations: AtomicU64::new(0) };
        program(&world);
        assert_eq!(world.sim.violations(), []);
        assert_eq!(world.sim.usage(), Usage::default(), "something has leaked");
    };
    // The random one switches all the time. PCT switches at a few points, and so lets one thread get far ahead.
    let mut runs = Runner::new(RandomScheduler::new_from_seed(seed as u64, each), config.clone()).run(run);
    for depth in [3, 8, 40] {
        let scheduler = PctScheduler::new_from_seed((seed * 64 + depth) as u64, depth, each);
        runs += Runner::new(scheduler, config.clone()).run(run);
    }
    println!("explored {runs} schedules");
}

pub fn below(end: u64) -> u64 {
    thread_rng().gen_range(0..end)
}

/// Runs each on a thread of its own.
pub fn together<const N: usize>(works: [&(dyn Fn() + Sync); N]) {
    thread::scope(|scope| _ = works.map(|work| scope.spawn(work)));
}

pub struct World {
    pub sim: Sim,
    pub device: Device,
    allocations: AtomicU64,
}

/// A block, and the byte that it is full of.
pub struct Filled(Block, u8);

/// A stream, and what keeps it alive if it is raw.
pub struct AnyStream(Stream, #[expect(dead_code)] Option<Stream>);

impl std::ops::Deref for AnyStream {
    type Target = Stream;

    fn deref(&self) -> &Stream {
        &self.0
    }
}

impl World {
    /// With no release thread.
    pub fn within(&self, pages: u64) -> PoolBuilder {
        Pool::builder(&self.device).limit(pages * PAGE).release(Release::Never)
    }

    /// With a release thread, in one of its modes.
    pub fn releasing_within(&self, pages: u64) -> PoolBuilder {
        match below(3) {
            0 => self.within(pages).release(Release::Auto),
            1 => self.within(pages).release(Release::Auto).soft_limit(PAGE),
            _ => self.within(pages).release(Release::Immediate),
        }
    }

    /// Of any kind.
    pub fn stream(&self) -> AnyStream {
        let kind = below(4);
        let fencing = if kind == 0 { Fencing::EveryFree } else { Fencing::Lazy };
        let stream = Stream::with_fencing(&self.device, fencing).unwrap();
        if kind == 1 {
            // SAFETY: the stream is kept beside it.
            AnyStream(unsafe { Stream::raw(&self.device, stream.as_raw()) }, Some(stream))
        } else {
            AnyStream(stream, None)
        }
    }

    /// Every program stays within its pool's limit, so this must not fail.
    pub fn take(&self, pool: &Pool, size: u64, stream: &Stream) -> Filled {
        self.fill(pool.allocate(size, stream).unwrap(), stream)
    }

    pub fn fill(&self, block: Block, stream: &Stream) -> Filled {
        let byte = self.allocations.fetch_add(1, Relaxed) as u8;
        // SAFETY: simulated memory cannot be corrupted.
        unsafe { stream.fill(block.address(), block.size(), byte) }.unwrap();
        Filled(block, byte)
    }

    /// Queues a last use, which the block's next owner must come after. Only some are read, as that drains the stream.
    pub fn finish(&self, Filled(block, byte): Filled, stream: &Stream) -> Block {
        if below(4) == 0 {
            let mut seen = [!byte];
            // SAFETY: as in `fill`.
            unsafe { stream.read(block.address() + below(block.size()), &mut seen) }.unwrap();
            assert_eq!(seen, [byte]);
        }
        // SAFETY: as in `fill`.
        unsafe { stream.fill(block.address(), block.size(), !byte) }.unwrap();
        block
    }

    pub fn free(&self, pool: &Pool, filled: Filled, stream: &Stream) {
        pool.free(self.finish(filled, stream), stream).unwrap();
        // Some fences pass.
        if below(4) == 0 {
            self.sim.run();
        }
    }

    /// Allocates and frees whole pages, with at most `pages` of them live.
    pub fn churn(&self, pool: &Pool, pages: u64, stream: &Stream) {
        for _ in 0..2 {
            let first = 1 + below(pages);
            let sizes = [first, pages - first].into_iter().filter(|&pages| pages > 0);
            let live: Vec<_> = sizes.map(|pages| self.take(pool, pages * PAGE, stream)).collect();
            live.into_iter().for_each(|filled| self.free(pool, filled, stream));
        }
    }

    /// Fills a pool of four pages and frees every other one, so that a request for two needs an alias.
    pub fn scatter(&self, pool: &Pool, stream: &Stream) -> [Filled; 2] {
        let [a, b, c, d] = [(); 4].map(|()| self.take(pool, PAGE, stream));
        [a, c].into_iter().for_each(|filled| self.free(pool, filled, stream));
        [b, d]
    }

    /// Waits for the release thread to give everything back. If it has missed its wake-up, the steps run out.
    pub fn await_release(&self) {
        while self.sim.usage().held_bytes > 0 {
            self.sim.run();
            thread::yield_now();
        }
    }

    /// For a pool that has had all of the blocks, once they are freed.
    pub fn audit(&self, pool: &Pool) {
        let (stats, count) = (pool.stats(), self.allocations.load(Relaxed));
        assert_eq!((stats.allocations, stats.frees), (count, count));
        self.drain(pool);
    }

    /// For any pool with nothing live.
    pub fn drain(&self, pool: &Pool) {
        pool.check();
        assert_eq!((pool.trim(0).unwrap().held_bytes, self.sim.usage().held_bytes), (0, 0));
        assert_eq!(pool.stats().live_bytes, 0);
    }
}
