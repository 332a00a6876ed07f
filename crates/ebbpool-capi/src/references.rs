//! The live references to counted buffers. A handle is a serial number that is never used again, in a forked child
//! either, so a dead one is always known for what it is.

use std::backtrace::Backtrace;
use std::collections::VecDeque;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use ebbpool::internal::BiasedLock;
use ebbpool::{After, Block, Device, FreeError, Resource, SharedBuffer, Stream, Trimmed, Wait};
use rustc_hash::FxHashMap;

use crate::globals::locked;
use crate::pools::ebbpool_pool;
use crate::status::{EBBPOOL_USE_AFTER_FREE, Failure, Result};
use crate::user_data::UserData;

pub type Reference = SharedBuffer<u8, Origin>;

/// With tracking on, where this many of the latest references were freed is remembered.
const REMEMBERED: usize = 1024;

/// Changes only under the lock of the live references.
static NEXT: AtomicU64 = AtomicU64::new(1);

pub struct References {
    /// Lower handles are a parent process's.
    first: u64,
    live: BiasedLock<FxHashMap<u64, Reference>>,
    freed: Mutex<VecDeque<(u64, Arc<Backtrace>)>>,
}

impl Default for References {
    fn default() -> Self {
        Self { first: NEXT.load(Relaxed), live: BiasedLock::new(FxHashMap::default()), freed: Mutex::default() }
    }
}

impl References {
    #[inline]
    pub fn add(&self, reference: Reference) -> u64 {
        let mut live = self.live.lock();
        let handle = NEXT.load(Relaxed);
        NEXT.store(handle + 1, Relaxed);
        live.insert(handle, reference);
        handle
    }

    /// A count of its own, so that the memory outlasts the call even if another thread frees the handle.
    pub(crate) fn get(&self, handle: u64) -> Result<Reference> {
        let found = self.live.lock().get(&handle).cloned();
        found.ok_or_else(|| self.explain(handle))
    }

    /// Kills the handle, and returns its reference if it was alive.
    #[inline]
    pub(crate) fn remove(&self, handle: u64) -> Result<Option<Reference>> {
        let found = self.live.lock().remove(&handle);
        if handle < NEXT.load(Relaxed) { Ok(found) } else { Err(self.explain(handle)) }
    }

    /// Remembers that the handle was freed here.
    #[cold]
    pub fn track(&self, handle: u64) {
        let (site, mut freed) = (Arc::new(Backtrace::force_capture()), locked(&self.freed));
        freed.truncate(REMEMBERED - 1);
        freed.push_front((handle, site));
    }

    /// One reference to the whole of each buffer whose memory is `pool`'s own.
    pub fn of(&self, pool: &ebbpool_pool) -> Vec<Reference> {
        let is_its = |one: &&Reference| std::ptr::eq(pool_of(one), pool) && !is_wrapped(one);
        let mut all: Vec<_> = self.live.lock().values().filter(is_its).map(Reference::whole).collect();
        all.sort_unstable_by_key(Reference::address);
        all.dedup_by_key(|one| one.address());
        all
    }

    #[cold]
    fn explain(&self, handle: u64) -> Failure {
        if handle == 0 || handle >= NEXT.load(Relaxed) {
            return Failure::invalid(format!("{handle} is not a buffer"));
        }
        if handle < self.first {
            return Failure::inherited();
        }
        let site = locked(&self.freed).iter().find(|&&(freed, _)| freed == handle).map(|(_, site)| site.clone());
        let detail = site.map_or(". With EBBPOOL_TRACK=1, this says where".into(), |site| format!(" at:\n{site}"));
        Failure::new(EBBPOOL_USE_AFTER_FREE, format!("this buffer has been freed{detail}"))
    }
}

pub fn pool_of(reference: &Reference) -> &ebbpool_pool {
    &reference.resource().pool
}

pub fn is_wrapped(reference: &Reference) -> bool {
    reference.resource().wrapped.is_some()
}

/// Where one buffer's memory comes from. It makes one allocation in its life.
pub struct Origin {
    pub pool: Arc<ebbpool_pool>,
    /// The address of memory that is someone else's, and what tells them that we are done with it.
    pub(crate) wrapped: Option<(u64, UserData)>,
}

type Freed = std::result::Result<(), FreeError>;

impl Origin {
    fn free_with(&self, block: Block, stream: &Stream, free: impl FnOnce(Block) -> Freed) -> Freed {
        match &self.pool.log {
            _ if self.wrapped.is_some() => Ok(()),
            Some(log) => log.rows.free(block, stream.as_raw(), free),
            None => free(block),
        }
    }
}

// SAFETY: the memory is the pool's, or whoever wrapped it has vouched for it. A buffer of bytes needs no alignment.
unsafe impl Resource for Origin {
    fn device(&self) -> &Device {
        self.pool.pool.device()
    }

    fn allocate_aligned(&self, size: u64, align: u64, stream: &Stream) -> ebbpool::Result<Block> {
        match self.wrapped {
            // SAFETY: the address was checked, and the block is freed nowhere.
            Some((address, _)) => Ok(unsafe { Block::from_raw(address, size) }),
            None => {
                let outcome = self.pool.pool.allocate_aligned(size, align, stream);
                self.pool.log_allocation(&outcome, size, stream);
                outcome
            }
        }
    }

    fn free(&self, block: Block, stream: &Stream) -> Freed {
        self.free_with(block, stream, |block| self.pool.pool.free(block, stream))
    }

    fn free_after(&self, block: Block, stream: &Stream, others: After<'_>) -> Freed {
        self.free_with(block, stream, |block| self.pool.pool.free_after(block, stream, others))
    }

    fn trim_with(&self, keep: u64, wait: Wait) -> ebbpool::Result<Trimmed> {
        self.pool.pool.trim_with(keep, wait)
    }
}
