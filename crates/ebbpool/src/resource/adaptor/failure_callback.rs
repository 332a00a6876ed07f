//! Lets the program make room when memory runs out.
//!
//! A thread is in the callback at most once, so a callback that allocates cannot recurse without end.

use std::fmt;

use super::Finally;
use crate::base::{Error, Mutex, OutOfMemory, Result, locked, thread_number};
use crate::driver::Device;
use crate::resource::{Block, FreeError, Resource, Trimmed, Wait, passes_frees_on};
use crate::stream::Stream;

type Callback = dyn Fn(&Failure<'_>) -> Recovery + Send + Sync;

/// Calls you when the upstream is out of memory, so that you can spill, collect garbage or drop a cache.
///
/// The callback runs on the allocating thread, perhaps on several at once, and may allocate, free and trim.
/// If an allocation that it makes runs out of memory too, that one simply fails.
///
/// ```
/// use ebbpool::adaptor::{FailureCallback, Recovery};
/// use ebbpool::{Device, Pool, Resource};
///
/// let device = Device::auto(0)?;
/// let neighbour = Pool::new(&device)?;
/// let resource = FailureCallback::new(Pool::new(&device)?, move |failure| {
///     if failure.attempt == 1 && neighbour.trim(0).is_ok() { Recovery::Retry } else { Recovery::GiveUp }
/// });
/// # Ok::<(), ebbpool::Error>(())
/// ```
pub struct FailureCallback<R> {
    upstream: R,
    callback: Box<Callback>,
    /// The threads that are in the callback.
    recovering: Mutex<Vec<u64>>,
}

wraps_upstream!(FailureCallback);

/// A request that ran out of memory.
#[non_exhaustive]
pub struct Failure<'a> {
    /// What was asked, and what was there.
    pub error: &'a OutOfMemory,
    /// How often this request has failed: 1 the first time.
    pub attempt: u64,
    /// The stream that it is for.
    pub stream: &'a Stream,
    /// The resource that refused it. Calls made on this pass by any adaptors above it.
    pub upstream: &'a dyn Resource,
}

impl fmt::Debug for Failure<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Failure").field("error", self.error).field("attempt", &self.attempt).finish_non_exhaustive()
    }
}

/// What to do about a [`Failure`].
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Recovery {
    /// Ask the upstream again. There is no bound on the number of retries.
    Retry,
    /// Return the error to the caller.
    GiveUp,
}

impl<R: Resource> FailureCallback<R> {
    /// Calls `callback` for each [`Error::OutOfMemory`], and for no other error.
    pub fn new(upstream: R, callback: impl Fn(&Failure<'_>) -> Recovery + Send + Sync + 'static) -> Self {
        Self { upstream, callback: Box::new(callback), recovering: Mutex::default() }
    }

    #[cold]
    fn recover(&self, error: &OutOfMemory, attempt: u64, stream: &Stream) -> Recovery {
        let thread = thread_number();
        if locked(&self.recovering).contains(&thread) {
            return Recovery::GiveUp;
        }
        locked(&self.recovering).push(thread);
        let _leave = Finally(|| locked(&self.recovering).retain(|&other| other != thread));
        (self.callback)(&Failure { error, attempt, stream, upstream: &self.upstream })
    }
}

// SAFETY: the blocks are the upstream's own.
unsafe impl<R: Resource> Resource for FailureCallback<R> {
    fn device(&self) -> &Device {
        self.upstream.device()
    }

    fn allocate_aligned(&self, size: u64, align: u64, stream: &Stream) -> Result<Block> {
        self.device().process().check()?;
        let mut attempt = 1;
        loop {
            match self.upstream.allocate_aligned(size, align, stream) {
                Err(Error::OutOfMemory(error)) if self.recover(&error, attempt, stream) == Recovery::Retry => {
                    attempt += 1;
                }
                result => return result,
            }
        }
    }

    passes_frees_on!(|self, block, how| { how.on(&self.upstream, block) });

    fn trim_with(&self, keep: u64, wait: Wait) -> Result<Trimmed> {
        self.upstream.trim_with(keep, wait)
    }
}
