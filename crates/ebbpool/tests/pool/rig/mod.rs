//! Runs one case on any backend, with the same words for writing, delaying and checking on each.
//!
//! | | `sim` | `host` | `cuda` |
//! |---|---|---|---|
//! | work | fills, queued until something waits | writes, at once | kernels |
//! | a lost fence shows as | a violation | nothing: there is no queue | wrong contents |

#[allow(dead_code, reason = "only some of the test programs capture")]
pub mod capture;
pub mod faults;
mod gpu;
mod heaps;
mod kinds;
mod line;

use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use ebbpool::sim::{self, Sim, Usage};
use ebbpool::{Block, Device, Error, OutOfMemory, Pool, PoolBuilder, Release, Resource, Stream};
use ebbpool_kernels::marks;

use crate::GIB;
use gpu::Gpu;
pub use heaps::{compact, relocate, resume, suspend};
pub use kinds::{AnyStream, Kind};
pub use line::{Line, Site};

/// Makes the tests `case::backend` from functions that take a [`Rig`], and then any argument given here.
macro_rules! cases {
    (on $backends:tt: $($case:ident $(($argument:expr))?),+ $(,)?) => {$(
        mod $case {
            use super::*;
            cases!(@each $backends |rig| $case(rig $(, $argument)?));
        }
    )+};
    (@each [$($backend:ident),+] $case:expr) => {$(
        #[test]
        fn $backend() {
            // A pointer, so that the rig is compiled once for all cases.
            let case: fn(&crate::rig::Rig) = $case;
            crate::rig::Rig::$backend(case);
        }
    )+};
}

/// About a tenth of a second.
const DELAY_CLOCKS: u64 = 200_000_000;

/// One case's device.
pub struct Rig {
    pub device: Device,
    machine: Machine,
}

enum Machine {
    Sim(Sim),
    Host,
    Cuda(Gpu),
}

/// A live block, and the tag that its contents were made from.
pub struct Filled {
    pub block: Block,
    tag: u64,
    /// Where it was filled, which decides where in it the marks lie.
    origin: u64,
}

impl Filled {
    /// What the whole block holds on `sim`. Unwritten memory there holds a higher value.
    fn byte(&self) -> u8 {
        (self.tag % 199 + 1) as u8
    }
}

/// Holds a stream up until it is dropped.
#[must_use]
pub struct Stall {
    _sim: Option<sim::Gate>,
    _gpu: Option<gpu::Gate>,
}

impl Rig {
    pub fn sim(case: impl FnOnce(&Self)) {
        Self::sim_of(80 * GIB, case);
    }

    /// Runs `case` on a simulated device, which must then have seen nothing wrong and have everything back.
    pub fn sim_of(capacity: u64, case: impl FnOnce(&Self)) {
        Self::on(&Sim::new(capacity), case);
    }

    /// As `sim_of`, on a device of the caller's making.
    pub fn on(sim: &Sim, case: impl FnOnce(&Self)) {
        case(&Self::unchecked(sim));
        assert_eq!(sim.violations().first(), None);
        assert_eq!(sim.usage(), Usage::default(), "something was not given back");
    }

    /// For a case that looks at the violations itself.
    pub fn unchecked(sim: &Sim) -> Self {
        Self { device: sim.device(), machine: Machine::Sim(sim.clone()) }
    }

    pub fn host(case: impl FnOnce(&Self)) {
        case(&Self { device: Device::host().unwrap(), machine: Machine::Host });
    }

    pub fn cuda(case: impl FnOnce(&Self)) {
        let Some((_turn, device, gpu)) = gpu::take_turn() else { return };
        let rig = Self { device, machine: Machine::Cuda(gpu) };
        case(&rig);
        rig.finish_work();
    }

    pub fn simulator(&self) -> Option<&Sim> {
        if let Machine::Sim(sim) = &self.machine { Some(sim) } else { None }
    }

    /// Lets simulated time pass.
    pub fn advance(&self, seconds: f64) {
        self.simulator().unwrap().advance(Duration::from_secs_f64(seconds));
    }

    pub fn builder(&self) -> PoolBuilder {
        Pool::builder(&self.device)
    }

    /// A pool that releases only on request, so that its figures stand still on a real clock too.
    pub fn quiet_pool(&self) -> Pool {
        self.builder().release(Release::Never).build().unwrap()
    }

    pub fn pool(&self) -> Pool {
        Pool::new(&self.device).unwrap()
    }

    pub fn pool_within(&self, limit: u64) -> Pool {
        Pool::builder(&self.device).limit(limit).build().unwrap()
    }

    pub fn stream(&self) -> Stream {
        Stream::new(&self.device).unwrap()
    }

    pub fn legacy_stream(&self) -> Stream {
        // SAFETY: it always exists.
        unsafe { Stream::raw(&self.device, 0) }
    }

    pub fn per_thread_stream(&self) -> Stream {
        // SAFETY: every thread has this stream.
        unsafe { Stream::raw(&self.device, 2) }
    }

    pub fn stream_of(&self, kind: Kind) -> AnyStream {
        AnyStream::new(&self.device, kind)
    }

    /// Allocates a block and fills it.
    #[track_caller]
    pub fn filled(&self, resource: &dyn Resource, size: u64, stream: &Stream) -> Filled {
        self.fill(resource.allocate(size, stream).unwrap(), stream)
    }

    /// Queues the writing of new contents: at both ends of `block` and in each of its pages, at least.
    pub fn fill(&self, block: Block, stream: &Stream) -> Filled {
        static TAGS: AtomicU64 = AtomicU64::new(1);
        let (address, size) = (block.address(), block.size());
        let filled = Filled { block, tag: TAGS.fetch_add(1, Relaxed), origin: address };
        // SAFETY: the block is live, and every case keeps its pool and its streams while it uses them.
        unsafe {
            match &self.machine {
                Machine::Sim(_) => stream.fill(address, size, filled.byte()).unwrap(),
                Machine::Host => marks(address, size, filled.tag)
                    .for_each(|mark| stream.write(mark.address(), mark.bytes()).unwrap()),
                Machine::Cuda(gpu) => gpu.kernels.mark(stream.as_raw(), address, size, filled.tag, 0).unwrap(),
            }
        }
        filled
    }

    /// Queues work that depends on the contents, and does not wait. If they are wrong, the case fails by its end.
    pub fn consume(&self, filled: &Filled, stream: &Stream) {
        let (address, size) = (filled.block.address(), filled.block.size());
        // SAFETY: as in `fill`.
        unsafe {
            match &self.machine {
                // A read would wait. The order of a fill is checked just the same.
                Machine::Sim(_) => stream.fill(address, size, filled.byte()).unwrap(),
                Machine::Host => assert!(self.is_intact(filled, stream)),
                Machine::Cuda(gpu) => {
                    gpu.kernels.check_moved(stream.as_raw(), filled.origin, address, size, filled.tag).unwrap();
                }
            }
        }
    }

    /// Lets all the device's work finish, and says whether the contents are still right. No stall may be held.
    #[must_use]
    pub fn is_intact(&self, filled: &Filled, stream: &Stream) -> bool {
        self.finish_work();
        if let Machine::Cuda(gpu) = &self.machine {
            self.consume(filled, stream);
            return gpu.new_mismatches() == 0;
        }
        marks(filled.origin, filled.block.size(), filled.tag).all(|mark| {
            let found = &mut [0; 8][..mark.bytes().len()];
            // SAFETY: as in `fill`.
            unsafe { stream.read(mark.address() - filled.origin + filled.block.address(), found) }.unwrap();
            if self.simulator().is_some() { found.iter().all(|&b| b == filled.byte()) } else { found == mark.bytes() }
        })
    }

    /// Keeps later work on `stream` from running until the result is dropped.
    pub fn stall(&self, stream: &Stream) -> Stall {
        match &self.machine {
            Machine::Sim(sim) => Stall { _sim: Some(sim.gate(stream).unwrap()), _gpu: None },
            Machine::Host => Stall { _sim: None, _gpu: None },
            Machine::Cuda(gpu) => Stall { _sim: None, _gpu: Some(gpu.gate(stream)) },
        }
    }

    /// Queues a slow kernel that ends by itself. On `sim` all work is slow already.
    pub fn delay(&self, stream: &Stream) {
        self.lag(stream, DELAY_CLOCKS);
    }

    /// As `delay`, for this many of the GPU's clocks.
    pub fn lag(&self, stream: &Stream, clocks: u64) {
        if let Machine::Cuda(gpu) = &self.machine {
            // SAFETY: the stream is alive, and on this device.
            unsafe { gpu.kernels.spin(stream.as_raw(), clocks) }.unwrap();
        }
    }

    /// Lets all the device's work finish, and fails if a kernel found wrong contents.
    pub fn finish_work(&self) {
        match &self.machine {
            Machine::Sim(sim) => sim.run(),
            Machine::Host => {}
            Machine::Cuda(gpu) => assert_eq!(gpu.new_mismatches(), 0, "a kernel found wrong contents"),
        }
    }

    /// Fills `count` blocks of `size`, and returns alternate ones by address: the even, and the odd.
    pub fn stripes(&self, pool: &Pool, count: usize, size: u64, stream: &Stream) -> [Vec<Filled>; 2] {
        let mut blocks: Vec<_> = (0..count).map(|_| self.filled(pool, size, stream)).collect();
        blocks.sort_by_key(|filled| filled.block.address());
        let mut stripes = [Vec::new(), Vec::new()];
        blocks.into_iter().enumerate().for_each(|(i, filled)| stripes[i % 2].push(filled));
        stripes
    }

    /// Frees `block` with a write to it still queued, and returns where it was.
    pub fn free_busy(&self, resource: &dyn Resource, block: Block, stream: &Stream) -> Range<u64> {
        let addresses = span(&block);
        resource.free(self.fill(block, stream).block, stream).unwrap();
        addresses
    }
}

pub fn span(block: &Block) -> Range<u64> {
    block.address()..block.address() + block.size()
}

pub fn overlap(a: &Range<u64>, b: &Range<u64>) -> bool {
    a.start < b.end && b.start < a.end
}

#[track_caller]
pub fn out_of_memory<T: std::fmt::Debug>(result: Result<T, Error>) -> OutOfMemory {
    match result {
        Err(Error::OutOfMemory(error)) => *error,
        other => panic!("expected to run out of memory, but got {other:?}"),
    }
}

/// Repeatable numbers, from a linear congruential generator.
pub struct Dice(pub u64);

impl Dice {
    pub fn below(&mut self, bound: u64) -> u64 {
        self.0 = self.0.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
        (self.0 >> 24) % bound
    }

    /// A size of up to `2^bits` bytes, with every magnitude equally likely.
    pub fn size(&mut self, bits: u64) -> u64 {
        let magnitude = 1 + self.below(bits);
        1 + self.below(1 << magnitude)
    }
}
