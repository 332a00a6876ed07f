//! Clients: libraries whose own allocator the pool stands in for, and whose programs count on what that one does.
//!
//! Such a program may still read a freed block on any stream, and wait for that only before the allocating stream's next
//! allocation. So each client has its own arena for each stream, a free records nothing, and memory leaves the arena only
//! behind a global fence. A client gets no memory that another stream still uses: the host waits, never the stream.

use super::graph_pool::GraphPool;
use super::pool_ref::PoolRef;
use super::reports::{ClientRange, ClientStats};
use super::{allocate, client_free, client_ranges, drain, quota, release};
use crate::base::{Error, Result};
use crate::driver::Device;
use crate::policy::CLIENT_ALIGN;
use crate::resource::{After, Block, FreeError, Resource, Trimmed, Wait};
use crate::stream::{Caller, Fence, Reuse, Stream};

/// One library's share of a pool. Its blocks are aligned to 512 bytes, and their sizes rounded up to that.
#[derive(Clone)]
pub struct Client {
    pool: PoolRef,
    caller: Caller,
}

impl Client {
    pub(super) fn new(pool: &PoolRef, reuse: Reuse) -> Result<Self> {
        let client = pool.lock()?.parts().accounts.open(pool.inner().device())?;
        Ok(Self { pool: pool.clone(), caller: Caller { client, reuse } })
    }

    /// The device that it is on.
    pub fn device(&self) -> &Device {
        self.pool.inner().device()
    }

    /// A stream that allocates with no driver call, and keeps its own memory for as long as a clone lives.
    ///
    /// # Safety
    /// `raw` must be a stream of the device, and outlive the last clone.
    pub unsafe fn attach(&self, raw: usize) -> Result<Stream> {
        // SAFETY: the caller's contract.
        unsafe { Stream::of_client(self.device(), raw, self.caller, true) }
    }

    /// A stream that may be destroyed before its blocks are freed. Each allocation asks the driver for its id.
    ///
    /// # Safety
    /// As for [`Stream::raw`].
    pub unsafe fn raw(&self, raw: usize) -> Result<Stream> {
        // SAFETY: the caller's contract.
        unsafe { Stream::of_client(self.device(), raw, self.caller, false) }
    }

    /// The fast path of `allocate` alone. It never waits.
    #[inline(always)]
    pub fn try_allocate(&self, size: u64, align: u64, stream: &Stream) -> Option<Block> {
        if is_always_aligned(align) { self.pool.arenas().try_allocate::<false>(rounded(size), stream) } else { None }
    }

    /// The fast path of `free` with no other streams. It never waits, and gives back a block that it could not free.
    #[inline(always)]
    pub fn try_free(&self, block: Block) -> Option<Block> {
        (!self.pool.arenas().try_free::<false>(&block, None)).then_some(block)
    }

    /// Allocates on one of this client's streams, at a multiple of `align`, in `graph_pool` if there is one.
    pub fn allocate(&self, size: u64, align: u64, stream: &Stream, graph_pool: Option<&GraphPool>) -> Result<Block> {
        let align = if is_always_aligned(align) { 1 } else { align };
        let block = match graph_pool {
            Some(graph_pool) => graph_pool.allocate_aligned(rounded(size), align, stream),
            None => allocate::allocate(self.pool.inner(), rounded(size), align, stream),
        };
        block.map_err(|error| error.for_request(size))
    }

    /// As [`GraphPool::allocate_at`].
    pub fn allocate_at(&self, address: u64, size: u64, stream: &Stream, graph_pool: &GraphPool) -> Result<Block> {
        graph_pool.allocate_at(address, rounded(size), stream)
    }

    /// Frees `block`. Its own stream gets it again only after the work now queued on `others`, and no stream is made to
    /// wait. It stays with a graph that this thread is capturing, or that its own stream or one of those may be in.
    #[inline(always)]
    pub fn free(&self, block: Block, others: After<'_>) -> Result<(), FreeError> {
        let is_freed = matches!(others, After::Streams([])) && self.pool.arenas().try_free::<true>(&block, None);
        if is_freed { Ok(()) } else { client_free::free(self.pool.inner(), self.caller, block.by_fields(), others) }
    }

    /// Waits for the whole device if this client has freed anything since its last trim, as `cudaFree` would have. Then
    /// it trims the pool.
    pub fn trim(&self) -> Result<Trimmed> {
        self.pool.inner().collect_exports();
        let (mut guard, client) = (self.pool.lock()?, self.caller.client);
        let frees = guard.parts().streams.counters_of(client).frees;
        if frees != guard.parts().accounts.get(client).frees_at_trim {
            drain::flush_all(guard.parts());
            let everything = Fence::global_for(client, guard.parts().streams.events());
            if guard.wait_for(&[everything])? {
                guard.parts().accounts.get(client).frees_at_trim = frees;
            }
        }
        drop(guard);
        release::trim(self.pool.inner(), 0, Wait::Yes)
    }

    /// Bounds what is live and held for this client, or lifts that. The pool's own limit still holds, and no other
    /// client is affected. If more is held, it trims what needs no wait.
    pub fn set_limit(&self, limit: Option<u64>) -> Result<()> {
        let (mut guard, client) = (self.pool.lock()?, self.caller.client);
        guard.parts().accounts.get(client).limit = limit;
        quota::revoke(guard.parts(), client);
        let most = quota::config_for(guard.parts(), client, 0).hard_limit;
        let is_over = limit.is_some() && guard.parts().backing.held() > most;
        drop(guard);
        if is_over { release::trim(self.pool.inner(), most, Wait::No).map(drop) } else { Ok(()) }
    }

    /// Counts `bytes` that it is about to take from another allocator against its own limit and the pool's, and trims the
    /// pool if that makes room for them.
    pub fn add_external(&self, bytes: u64) -> Result<()> {
        let (mut guard, client) = (self.pool.lock()?, self.caller.client);
        let state = guard.parts();
        if !quota::has_room_for_external(state, client, bytes) {
            return Err(quota::out_of_memory(state, client, bytes));
        }
        state.accounts.get(client).external += bytes;
        quota::revoke(state, client);
        let most = quota::config_for(state, client, 0).hard_limit;
        let is_over = state.backing.held() > most;
        drop(guard);
        let trimmed = if is_over { release::trim(self.pool.inner(), most, Wait::Yes).map(drop) } else { Ok(()) };
        let mut guard = self.pool.lock()?;
        let state = guard.parts();
        let overshoot = is_over.then(|| quota::overshoot(state, client)).flatten().unwrap_or(0);
        if trimmed.is_ok()
            && (!is_over || state.backing.held() <= quota::config_for(state, client, overshoot).hard_limit)
        {
            quota::update_peak(state, client);
            return Ok(());
        }
        state.accounts.get(client).external -= bytes;
        trimmed.and_then(|()| Err(quota::out_of_memory(state, client, bytes)))
    }

    /// Takes back `bytes` of what `add_external` has counted.
    pub fn remove_external(&self, bytes: u64) -> Result<()> {
        let mut guard = self.pool.lock()?;
        let external = &mut guard.parts().accounts.get(self.caller.client).external;
        let too_many = || Error::InvalidArgument(format!("the client has {external} external bytes, not {bytes}"));
        *external = external.checked_sub(bytes).ok_or_else(too_many)?;
        Ok(())
    }

    /// What is held for it, other than its live blocks outside graph pools. It is not sorted.
    pub fn ranges(&self) -> Vec<ClientRange> {
        self.pool.read(|state| client_ranges::all(state, self.caller.client))
    }

    /// The pending ones of `ranges`, which are much quicker to find.
    pub fn pending_ranges(&self) -> Vec<ClientRange> {
        self.pool.read(|state| client_ranges::pending(state, self.caller.client))
    }

    /// Its statistics now. An inherited client has none.
    pub fn stats(&self) -> ClientStats {
        self.pool.read(|state| quota::stats(state, self.caller.client))
    }

    /// Says that its own allocator runs no collector. Its requests then fail with no full collection, for a while after
    /// one that has freed nothing.
    pub fn spare_collections(&self) {
        self.pool.read(|state| state.accounts.get(self.caller.client).needs_collections = false);
    }

    /// Lowers its peak to what is held now.
    pub fn reset_peak(&self) {
        self.pool.read(|state| state.accounts.get(self.caller.client).peak_held = 0);
    }
}

/// Every range of a client's arenas starts at a multiple of `CLIENT_ALIGN`.
#[inline(always)]
fn is_always_aligned(align: u64) -> bool {
    align.is_power_of_two() && align <= CLIENT_ALIGN
}

/// A size that would overflow stays as it is, and is refused as too large.
#[inline(always)]
fn rounded(size: u64) -> u64 {
    size.checked_next_multiple_of(CLIENT_ALIGN).unwrap_or(size)
}
