//! The calls to the resource that chunks come from. It is foreign code, so no lock may be held in them.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use crate::base::{Error, Result};
use crate::driver::{CountedDriver, Peer};
use crate::resource::{Block, Resource, Trimmed, Wait, source};
use crate::stream::Stream;

pub(crate) struct Upstream {
    /// For chunks that no queued work uses. It has no work but waits for the upstream.
    stream: Stream,
    resource: Arc<dyn Resource>,
    /// Whether the user chose it. If not, it is plain device memory.
    is_given: bool,
    driver: Arc<CountedDriver>,
}

impl Upstream {
    pub fn new(driver: Arc<CountedDriver>, given: Option<Arc<dyn Resource>>) -> Result<Self> {
        let is_given = given.is_some();
        let resource = match given {
            Some(resource) => resource,
            None => Arc::new(source::Cuda::new(driver.device())?),
        };
        Ok(Self { stream: Stream::new(driver.device())?, resource, is_given, driver })
    }

    /// A chunk for work on `stream`, or with none, one that no queued work uses. `None` if the upstream is out of memory.
    pub fn allocate(&self, len: u64, align: u64, stream: Option<&Stream>) -> Result<Option<Block>> {
        self.driver.memory_call();
        let block = match contain(|| self.resource.allocate_aligned(len, align, stream.unwrap_or(&self.stream)))? {
            Err(Error::OutOfMemory(_)) => return Ok(None),
            answer => answer?,
        };
        match stream.map_or_else(|| self.stream.synchronize(), |_| Ok(())) {
            Ok(()) => Ok(Some(block)),
            Err(error) => contain(|| self.resource.free(block, &self.stream)).and(Err(error)),
        }
    }

    /// Frees `chunk` on `stream`, or with none, an idle one. It stays only if the upstream refuses it: after a panic it is
    /// gone too. A refusal that a capture explains is no error, as one may have begun since the chunk was chosen.
    pub fn free(&self, chunk: &mut Option<Block>, stream: Option<&Stream>) -> Result<()> {
        let (Some(block), captures) = (chunk.take(), self.driver.device().captures()) else { return Ok(()) };
        let start = captures.now();
        self.driver.memory_call();
        let Err(refused) = contain(|| self.resource.free(block, stream.unwrap_or(&self.stream)))? else {
            return Ok(());
        };
        let (error, block) = refused.into_parts();
        *chunk = Some(block);
        if captures.explains(&error, start) { Ok(()) } else { Err(error) }
    }

    pub fn trim(&self, keep: u64, wait: Wait) -> Result<Trimmed> {
        self.resource.trim_with(keep, wait)
    }

    pub fn share_with(&self, peer: Peer) -> Result<()> {
        if self.is_given {
            return Err(Error::InvalidArgument("this pool's memory is its upstream's: share that instead".into()));
        }
        self.driver.memory_call().enable_peer(peer)
    }
}

/// A panic must not leave others waiting for an operation that never ends.
fn contain<T>(call: impl FnOnce() -> T) -> Result<T> {
    catch_unwind(AssertUnwindSafe(call)).map_err(|_| Error::Unavailable("the pool's upstream panicked".into()))
}
