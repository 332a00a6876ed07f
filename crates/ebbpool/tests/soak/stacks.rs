//! What a program allocates from: a pool with a tight limit, and what is stacked on it or under it.

use std::io;
use std::sync::Arc;

use ebbpool::adaptor::{Aligned, FailureCallback, Limit, Logging, Recovery, Statistics, Tracking};
use ebbpool::{Binning, Pool, PoolBuilder, Resource, Result, source};

use crate::{KIB, MIB};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Shape {
    Pages,
    Chunks,
    OverAsync,
    OverPool,
    Adaptors,
    Bins,
}

pub struct Stack {
    pub top: Arc<dyn Resource>,
    /// The pool that has the limit.
    pub pool: Pool,
    /// Whether that is the top, so that its own calls take the top's blocks.
    pub is_bare: bool,
    pub under: Option<Pool>,
}

impl Stack {
    pub fn new(shape: Shape, builder: PoolBuilder, device: &ebbpool::Device) -> Result<Self> {
        let under = (shape == Shape::OverPool).then(|| Pool::new(device)).transpose()?;
        let pool = match (shape, under.clone()) {
            (_, Some(under)) => builder.upstream(under),
            (Shape::OverAsync, _) => builder.upstream(source::Async::new(device)?),
            _ => builder.legacy_ipc(shape == Shape::Chunks),
        }
        .build()?;
        let top: Arc<dyn Resource> = match shape {
            Shape::Adaptors => {
                let limited = Limit::new(Aligned::new(pool.clone(), 4 * KIB)?, u64::MAX)?;
                let once = FailureCallback::new(limited, |failure| match failure.attempt {
                    1 => Recovery::Retry,
                    _ => Recovery::GiveUp,
                });
                Arc::new(Logging::new(Statistics::new(Tracking::new(once)?), io::sink())?)
            }
            Shape::Bins => Arc::new(Binning::new(pool.clone()).fixed_bin(KIB)?.fixed_bin(MIB / 4)?),
            _ => Arc::new(pool.clone()),
        };
        Ok(Self { top, pool, is_bare: !matches!(shape, Shape::Adaptors | Shape::Bins), under })
    }
}
