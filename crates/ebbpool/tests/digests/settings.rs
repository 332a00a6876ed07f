//! The settings that each scenario runs under.

use ebbpool::sim::Sim;
use ebbpool::source::Async;
use ebbpool::{Pool, PoolBuilder, Release};

use crate::MIB;

#[derive(Debug, Clone, Copy)]
pub enum Setting {
    Default,
    Limit,
    SmallDevice,
    Slack,
    SoftLimit,
    InitialSize,
    Chunks,
    LimitedChunks,
    OverDriverPool,
}

impl Setting {
    pub const ALL: [Self; 9] = {
        use Setting::*;
        [Default, Limit, SmallDevice, Slack, SoftLimit, InitialSize, Chunks, LimitedChunks, OverDriverPool]
    };

    /// A device and a pool for work that has about `peak` bytes live.
    pub fn open(self, capacity: u64, peak: u64) -> (Sim, PoolBuilder) {
        let tight = peak + peak * 3 / 100 + 4 * MIB;
        let sim = match self {
            Self::SmallDevice => Sim::new(tight),
            Self::LimitedChunks => Sim::without_pages(capacity),
            _ => Sim::new(capacity),
        };
        let builder = Pool::builder(&sim.device());
        let builder = match self {
            Self::Default | Self::SmallDevice => builder,
            Self::Limit => builder.limit(tight),
            Self::Slack => builder.slack(0.03).release(Release::Never),
            Self::SoftLimit => builder.soft_limit(peak / 4 * 3),
            Self::InitialSize => builder.initial_size(peak / 2),
            Self::Chunks => builder.legacy_ipc(true).initial_size(peak / 8),
            Self::LimitedChunks => builder.limit(tight),
            Self::OverDriverPool => {
                builder.upstream(Async::new(&sim.device()).unwrap()).soft_limit(peak).limit(2 * tight)
            }
        };
        (sim, builder)
    }
}
