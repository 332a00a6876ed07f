//! The live references to counted buffers. A handle is a serial number that is never used again, in a forked child
//! either, so a dead one is always known for what it is.

use std::backtrace::Backtrace;
use std::collections::VecDeque;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, PoisonError};

use ebbpool::internal::{BiasedLock, ProcessLocal};
use ebbpool::{After, Block, Buffer, Compacted, Device, Resource, SharedBuffer, Stream, Trimmed, Wait};
use rustc_hash::FxHashMap;

use crate::runtime::lock::locked;
use crate::runtime::pool::{Freed, ebbpool_pool};
use crate::runtime::status::{EBBPOOL_USE_AFTER_FREE, Failure, Result};
use crate::runtime::streams::ebbpool_stream;

pub type Reference = SharedBuffer<u8, Origin>;

/// With tracking on, where this many of the latest references were freed is remembered.
const REMEMBERED: usize = 1024;

/// Changes only under the lock of the live references.
static NEXT: AtomicU64 = AtomicU64::new(1);

pub struct BufferTable {
    /// Lower handles are a parent process's.
    first: u64,
    live: BiasedLock<FxHashMap<u64, Reference>>,
    freed: Mutex<VecDeque<(u64, Arc<Backtrace>)>>,
}

#[inline]
pub fn buffers() -> &'static BufferTable {
    static TABLE: ProcessLocal<BufferTable> = ProcessLocal::new();
    TABLE.get()
}

impl Default for BufferTable {
    fn default() -> Self {
        Self { first: NEXT.load(Relaxed), live: BiasedLock::new(FxHashMap::default()), freed: Mutex::default() }
    }
}

impl BufferTable {
    #[inline]
    pub fn insert(&self, reference: Reference) -> u64 {
        let mut live = self.live.lock();
        let handle = NEXT.load(Relaxed);
        NEXT.store(handle + 1, Relaxed);
        live.insert(handle, reference);
        handle
    }

    /// A reference of its own, so that the memory outlasts the call even if another thread frees the handle.
    pub fn get(&self, handle: u64) -> Result<Reference> {
        let found = self.live.lock().get(&handle).cloned();
        found.ok_or_else(|| self.explain(handle))
    }

    /// A new reference to `size` bytes of the buffer, from `offset` on.
    pub fn view(&self, handle: u64, offset: usize, size: usize) -> Result<Reference> {
        Ok(self.get(handle)?.view(offset..offset.saturating_add(size))?)
    }

    /// Runs `work` on a live reference, while its pool is not being compacted.
    pub fn with<T>(&self, handle: u64, work: impl FnOnce(&Reference, &ebbpool_pool) -> Result<T>) -> Result<T> {
        let reference = self.get(handle)?;
        let _shared = pool_of(&reference).buffer_lock().read().unwrap_or_else(PoisonError::into_inner);
        work(&reference, pool_of(&reference))
    }

    /// Allocates a buffer. Whatever may block is done through `blocking`.
    ///
    /// # Safety
    /// `stream` is alive.
    pub unsafe fn create(
        &self,
        pool: &ebbpool_pool,
        size: usize,
        stream: ebbpool_stream,
        blocking: impl FnOnce(&mut dyn FnMut()),
    ) -> Result<u64> {
        let origin = || Origin { pool: pool.share(), wrapped: None };
        // SAFETY: the caller's contract, and an origin keeps its pool alive and frees to it.
        let fast = unsafe {
            let cached = pool.streams().cached(stream).filter(|_| pool.log().is_none());
            cached.and_then(|on| Reference::try_new(pool.core(), size, on, origin))
        };
        // SAFETY: the caller's contract.
        let slow = || Ok(Buffer::new(origin(), size, &*unsafe { pool.streams().get(stream) })?.into_shared());
        Ok(self.insert(fast.map_or_else(|| run_blocking(blocking, slow), Ok)?))
    }

    /// Makes a buffer of the caller's memory. `owner` is dropped with the last reference.
    pub fn wrap(
        &self,
        pool: &ebbpool_pool,
        address: u64,
        size: usize,
        stream: &Stream,
        owner: Box<dyn Send + Sync>,
    ) -> Result<u64> {
        let origin = Origin { pool: pool.share(), wrapped: Some((address, owner)) };
        Ok(self.insert(Buffer::new(origin, size, stream)?.into_shared()))
    }

    /// Kills the handle, and says whether that returned memory to the pool. Whatever may block is done through `blocking`.
    pub fn free(&self, handle: u64, blocking: impl FnOnce(&mut dyn FnMut())) -> Result<bool> {
        let found = self.live.lock().remove(&handle);
        if handle >= NEXT.load(Relaxed) {
            return Err(self.explain(handle));
        }
        let Some(reference) = found else { return Ok(false) };
        let (is_ours, tracking) = (!is_wrapped(&reference), pool_of(&reference).is_tracking());
        if tracking || !is_ours || pool_of(&reference).log().is_some() {
            return run_blocking(blocking, || {
                tracking.then(|| self.track(handle));
                Ok(reference.free()? && is_ours)
            });
        }
        let Some(buffer) = reference.into_last() else { return Ok(false) };
        let freed = buffer.try_free(|origin| origin.pool.core());
        match freed.map(|(origin, stream)| (stream, Arc::into_inner(origin.pool))) {
            Ok((None, None)) => Ok(true),
            // Either the free needs the slow path, or this was the last reference to a stream or a pool, whose end may block.
            rest => run_blocking(blocking, || Ok(rest.map(drop).or_else(Buffer::free).map(|()| true)?)),
        }
    }

    /// Remembers that the handle was freed here.
    #[cold]
    fn track(&self, handle: u64) {
        let (site, mut freed) = (Arc::new(Backtrace::force_capture()), locked(&self.freed));
        freed.truncate(REMEMBERED - 1);
        freed.push_front((handle, site));
    }

    /// Compacts `pool`, while no buffer of it can be used. Without `force`, it copies only buffers that were never exported.
    ///
    /// # Safety
    /// With `force`, as for `Pool::compact`.
    pub unsafe fn compact(&self, pool: &ebbpool_pool, force: bool) -> Result<Compacted> {
        let exclusive = pool.buffer_lock().write().unwrap_or_else(PoisonError::into_inner);
        let is_its = |one: &&Reference| std::ptr::eq(pool_of(one), pool) && !is_wrapped(one);
        let mut all: Vec<_> = self.live.lock().values().filter(is_its).map(Reference::whole).collect();
        all.sort_unstable_by_key(Reference::address);
        all.dedup_by_key(|one| one.address());
        all.retain(|one| !one.is_empty() && !one.is_exported());
        let blocks: Vec<_> = all.iter().map(|one| (one.address(), one.len() as u64)).collect();
        // SAFETY: the caller's contract with `force`. Without, these buffers are kept live and out of use.
        let compacted = unsafe { if force { pool.core().compact() } else { pool.core().compact_only(&blocks) } };
        drop(exclusive);
        Ok(compacted?)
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

/// Has `blocking` run `work`. A panic is caught inside, as `blocking` is foreign code.
#[inline(never)]
fn run_blocking<T>(blocking: impl FnOnce(&mut dyn FnMut()), work: impl FnOnce() -> Result<T>) -> Result<T> {
    let (mut work, mut outcome) = (Some(work), None);
    blocking(&mut || {
        if let Some(work) = work.take() {
            outcome =
                Some(catch_unwind(AssertUnwindSafe(work)).unwrap_or_else(|panic| Err(Failure::from_panic(&*panic))));
        }
    });
    outcome.unwrap_or_else(|| Err(Failure::invalid("`blocking` returned without running its work".into())))
}

pub fn pool_of(reference: &Reference) -> &ebbpool_pool {
    &reference.resource().pool
}

pub fn is_wrapped(reference: &Reference) -> bool {
    reference.resource().wrapped.is_some()
}

/// Where one buffer's memory comes from. It makes one allocation in its life.
pub struct Origin {
    pool: Arc<ebbpool_pool>,
    /// The address of memory that is someone else's, and a value whose drop tells them that we are done with it.
    wrapped: Option<(u64, Box<dyn Send + Sync>)>,
}

impl Origin {
    fn free_with(&self, block: Block, stream: &Stream, free: impl FnOnce(Block) -> Freed) -> Freed {
        match self.pool.log() {
            _ if self.wrapped.is_some() => Ok(()),
            Some(log) => log.free(block, stream.as_raw(), free),
            None => free(block),
        }
    }
}

// SAFETY: the memory is the pool's, or whoever wrapped it has vouched for it. A buffer of bytes needs no alignment.
unsafe impl Resource for Origin {
    fn device(&self) -> &Device {
        self.pool.core().device()
    }

    fn allocate_aligned(&self, size: u64, align: u64, stream: &Stream) -> ebbpool::Result<Block> {
        match self.wrapped {
            // SAFETY: the address was checked, and the block is freed nowhere.
            Some((address, _)) => Ok(unsafe { Block::from_raw(address, size) }),
            None => {
                let outcome = self.pool.core().allocate_aligned(size, align, stream);
                self.pool.log_allocation(&outcome, size, stream, None);
                outcome
            }
        }
    }

    fn free(&self, block: Block, stream: &Stream) -> Freed {
        self.free_with(block, stream, |block| self.pool.core().free(block, stream))
    }

    fn free_after(&self, block: Block, stream: &Stream, others: After<'_>) -> Freed {
        self.free_with(block, stream, |block| self.pool.core().free_after(block, stream, others))
    }

    fn trim_with(&self, keep: u64, wait: Wait) -> ebbpool::Result<Trimmed> {
        self.pool.core().trim_with(keep, wait)
    }
}
