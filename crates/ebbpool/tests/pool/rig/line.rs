//! One line of the conformance suite: how to make a resource, and how it may differ from a pool.

use ebbpool::adaptor::Limit;
use ebbpool::{Device, Pool, PoolBuilder, Resource, Result, Stream};

use super::{Rig, Stall};

/// What a resource is made from.
pub struct Site {
    pub device: Device,
    /// The most that it may give out. A tight limit is how a case forces memory to be reused, and to run out.
    pub limit: Option<u64>,
}

impl Site {
    /// A pool that keeps to the limit.
    pub fn pool(&self) -> Result<Pool> {
        self.builder().build()
    }

    pub fn builder(&self) -> PoolBuilder {
        self.limit.into_iter().fold(Pool::builder(&self.device), |builder, limit| builder.limit(limit))
    }

    /// Keeps a resource that has no limit of its own to this one.
    pub fn limited<R: Resource>(&self, resource: R) -> Result<Limit<R>> {
        Limit::new(resource, self.limit.unwrap_or(u64::MAX))
    }
}

type Make = fn(&Site) -> Result<Box<dyn Resource>>;

pub struct Line {
    make: Make,
    blocking_free: bool,
    pub new_addresses: bool,
    pub overhead: u64,
}

impl Line {
    pub const fn new(make: Make) -> Self {
        Self { make, blocking_free: false, new_addresses: false, overhead: 0 }
    }

    /// Its calls may wait for queued work, so cases slow its streams down and never stall them.
    pub const fn blocking_free(self) -> Self {
        Self { blocking_free: true, ..self }
    }

    /// It need not give a freed address out again, even at its limit.
    pub const fn new_addresses(self) -> Self {
        Self { new_addresses: true, ..self }
    }

    /// It needs a limit this much above the sizes of two large blocks. With 16 MiB or more, nothing forces it to
    /// reuse memory, so it needs `new_addresses` too.
    pub const fn overhead(self, overhead: u64) -> Self {
        Self { overhead, ..self }
    }

    /// A new resource, with room for `room` live bytes and little more.
    pub fn open(&self, rig: &Rig, room: Option<u64>) -> Box<dyn Resource> {
        (self.make)(&Site { device: rig.device.clone(), limit: room.map(|room| room + self.overhead) }).unwrap()
    }

    /// Keeps later work on `stream` from running for as long as the resource can bear.
    #[must_use]
    pub fn hold_up(&self, rig: &Rig, stream: &Stream) -> Option<Stall> {
        if self.blocking_free {
            rig.delay(stream);
            return None;
        }
        Some(rig.stall(stream))
    }
}
