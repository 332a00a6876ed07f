//! Generated workloads. They use one stream, and a name always gives the same operations.

use std::fmt;
use std::str::FromStr;

use crate::builder::Builder;
use crate::minstd::Minstd;
use crate::{Error, Trace, limits};

const MIB: u64 = 1 << 20;
/// The live bytes at which both named workloads stop allocating.
const CEILING: u64 = 16_000 * MIB;

/// A workload, parsed from its name.
///
/// - `random:N:MAXMIB` is RMM's random-allocations benchmark: 2`N` steps, each of which allocates
///   up to `MAXMIB` MiB or frees a random block, with less than 16,000 MiB live.
/// - `survivors:MAXMIB` fills 16,000 MiB with blocks of up to `MAXMIB` MiB and then frees nineteen
///   of every twenty, which leaves live blocks scattered over all of it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Workload(Kind);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Kind {
    Random { count: u64, max_mib: u64 },
    Survivors { max_mib: u64 },
}

impl Workload {
    /// The 18 `random` workloads that RMM's benchmark runs.
    pub fn grid() -> impl Iterator<Item = Self> {
        [1_000, 10_000, 100_000]
            .into_iter()
            .flat_map(|count| [1, 4, 64, 256, 1024, 4096].map(|max_mib| Self(Kind::Random { count, max_mib })))
    }

    /// Generates its operations.
    pub fn generate(&self) -> Trace {
        match self.0 {
            Kind::Random { count, max_mib } => random(count, max_mib * MIB),
            Kind::Survivors { max_mib } => survivors(max_mib * MIB),
        }
    }
}

impl FromStr for Workload {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self, Error> {
        let number = |what: &str, text: &str, most: u64| {
            text.parse()
                .ok()
                .filter(|n| (1..=most).contains(n))
                .ok_or_else(|| Error::Workload(format!("{what} must be a whole number from 1 to {most}, not {text:?}")))
        };
        let mib = |text| number("MAXMIB", text, limits::WORKLOAD_MIB);
        let lower = name.to_ascii_lowercase();
        match lower.split(':').map(str::trim).collect::<Vec<_>>()[..] {
            ["random", count, max_mib] => Ok(Self(Kind::Random {
                count: number("N", count, limits::WORKLOAD_ALLOCATIONS)?,
                max_mib: mib(max_mib)?,
            })),
            ["survivors", max_mib] => Ok(Self(Kind::Survivors { max_mib: mib(max_mib)? })),
            _ => Err(Error::Workload(format!(
                "{name:?} is not a workload: use random:N:MAXMIB or survivors:MAXMIB, \
                 such as random:1000:64"
            ))),
        }
    }
}

impl fmt::Display for Workload {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.0 {
            Kind::Random { count, max_mib } => write!(f, "random:{count}:{max_mib}"),
            Kind::Survivors { max_mib } => write!(f, "survivors:{max_mib}"),
        }
    }
}

fn random(count: u64, max_size: u64) -> Trace {
    const ALLOCATE_PERCENT: u64 = 73;
    let (mut rng, mut trace) = (Minstd::new(), Builder::default());
    let mut live = Vec::new();
    for _ in 0..2 * count {
        // A size is drawn even for a free, and no percentage while nothing is live, as in RMM.
        let size = 1 + rng.below(max_size);
        let allocate = live.is_empty()
            || (rng.below(100) < ALLOCATE_PERCENT
                && trace.figures().allocations < count
                && trace.live_bytes() + size < CEILING);
        if allocate {
            live.push(trace.allocate(size, 0));
        } else {
            let victim = rng.below(count) as usize % live.len();
            trace.free(live.swap_remove(victim), 0);
        }
    }
    trace.finish()
}

fn survivors(max_size: u64) -> Trace {
    const ONE_IN: usize = 20;
    let (mut rng, mut trace) = (Minstd::new(), Builder::default());
    let mut live = Vec::new();
    while trace.live_bytes() < CEILING {
        live.push(trace.allocate(1 + rng.below(max_size), 0));
    }
    for (index, block) in live.into_iter().enumerate() {
        if index % ONE_IN != 0 {
            trace.free(block, 0);
        }
    }
    trace.finish()
}

/// A steady number of live blocks, of up to 64 KiB each.
///
/// The first `blocks` operations allocate them. Each of the `steps` pairs that follow frees a
/// random one and allocates another in its slot, so that part can be replayed again and again.
///
/// # Panics
/// If `blocks` is 0.
pub fn churn(blocks: u32, steps: u32) -> Trace {
    const MAX_SIZE: u64 = 64 << 10;
    assert!(blocks > 0, "churn needs a block to free");
    let (mut rng, mut trace) = (Minstd::new(), Builder::default());
    let mut live: Vec<_> = (0..blocks).map(|_| trace.allocate(1 + rng.below(MAX_SIZE), 0)).collect();
    for _ in 0..steps {
        trace.free(live.swap_remove(rng.below(blocks.into()) as usize), 0);
        live.push(trace.allocate(1 + rng.below(MAX_SIZE), 0));
    }
    trace.finish()
}
