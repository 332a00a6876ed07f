//! Clients: libraries whose own allocator the pool stands in for, and whose programs count on what that one does.
//!
//! Such a program may still read a freed block on any stream, and wait for that only before the allocating stream's next
//! allocation. So each client has its own arena for each stream, a free records nothing, and memory leaves the arena only
//! behind a fence on all streams. A client gets no memory that another stream still uses: the host waits, never the stream.

use std::sync::Arc;

use crate::backend::RawStream;
use crate::block::{Block, FreeError};
use crate::device::Device;
use crate::error::{Error, Result};
use crate::order::{ClientId, Fence, Tenant};
use crate::resource::{After, Resource, Trimmed, Wait};
use crate::stream::{Owner, Reuse, Stream};

use super::arena::Deferred;
use super::late_free::Found;
use super::quota::Account;
use super::request::CLIENT_GRAIN;
use super::turn::Turn;
use super::{GraphPool, Pool, Shared};

/// One library's share of a pool. Its blocks are aligned to 512 bytes, and their sizes rounded up to that.
#[derive(Clone)]
pub struct Client {
    pool: Pool,
    owner: Owner,
}

/// A client's figures at one moment.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct ClientStats {
    /// The rounded sizes of its live blocks, and all the memory of its graphs.
    pub live_bytes: u64,
    /// What the pool holds, less what is live or cached for others.
    pub held_bytes: u64,
    /// The most that `held_bytes` has been.
    pub peak_held_bytes: u64,
    /// Its own limit, if it has one.
    pub limit_bytes: Option<u64>,
}

impl Pool {
    /// A new client, whose figures last as long as the pool. For the C interface, and not part of this crate's.
    #[doc(hidden)]
    pub fn client(&self, reuse: Reuse) -> Result<Client> {
        self.shared.process.check()?;
        let mut turn = self.shared.turn();
        let too_many = || Error::Unavailable("the pool has 255 clients already: reuse one".into());
        let client = ClientId::after(turn.accounts.len()).ok_or_else(too_many)?;
        // SAFETY: the legacy stream always exists.
        let chunks = unsafe { Stream::of_client(self.device(), 0, Owner { client, reuse: Reuse::AfterDevice }, true) }?;
        turn.accounts.push(Account::new(chunks));
        Ok(Client { pool: self.clone(), owner: Owner { client, reuse } })
    }
}

impl Client {
    /// The device that it is on.
    pub fn device(&self) -> &Device {
        self.pool.device()
    }

    /// A stream that allocates with no driver call, and keeps its own memory for as long as a clone lives.
    ///
    /// # Safety
    /// `raw` must be a stream of the device, and outlive the last clone.
    pub unsafe fn attach(&self, raw: usize) -> Result<Stream> {
        // SAFETY: the caller's promise.
        unsafe { Stream::of_client(self.device(), raw, self.owner, true) }
    }

    /// A stream that may be destroyed before its blocks are freed. Each allocation asks the driver for its id.
    ///
    /// # Safety
    /// As for [`Stream::raw`].
    pub unsafe fn raw(&self, raw: usize) -> Result<Stream> {
        // SAFETY: the caller's promise.
        unsafe { Stream::of_client(self.device(), raw, self.owner, false) }
    }

    /// The warm path of `allocate` alone.
    #[inline(always)]
    pub fn allocate_warm(&self, size: u64, align: u64, stream: &Stream) -> Option<Block> {
        if comes_by_itself(align) { self.pool.allocate_warm(rounded(size), stream) } else { None }
    }

    /// Allocates on one of this client's streams, at a multiple of `align`, in `graph_pool` if there is one.
    pub fn allocate(&self, size: u64, align: u64, stream: &Stream, graph_pool: Option<&GraphPool>) -> Result<Block> {
        let align = if comes_by_itself(align) { 1 } else { align };
        let resource: &dyn Resource = graph_pool.map_or(&self.pool, |graph_pool| graph_pool);
        resource.allocate_aligned(rounded(size), align, stream).map_err(|error| error.for_request(size))
    }

    /// As [`GraphPool::allocate_at`].
    pub fn allocate_at(&self, address: u64, size: u64, stream: &Stream, graph_pool: &GraphPool) -> Result<Block> {
        graph_pool.allocate_at(address, rounded(size), stream)
    }

    /// Frees `block`. Its own stream gets it again only after the work now queued on `others`, and no stream is made to
    /// wait. It stays with a graph that this thread is capturing, or that its own stream or one of those may be in.
    #[inline(always)]
    pub fn free(&self, block: Block, others: After<'_>) -> Result<(), FreeError> {
        let shared = &self.pool.shared;
        if matches!(others, After::Streams([]))
            && shared.process.is_current()
            && let Some(arena) = shared.arenas.get(block.tenant.slot())
        {
            let mut arena = arena.lock();
            if arena.warm_free_key != Stream::NO_KEY && arena.issued(&block) {
                arena.put_back(block);
                return Ok(());
            }
            if arena.defers_warm && arena.issued(&block) {
                arena.tally.freed(block.size);
                arena.deferred.push(Deferred { block, fence: None });
                return Ok(());
            }
        }
        shared.free_for(self.owner, block.by_fields(), others)
    }

    /// Waits for the whole device if this client has freed anything since its last trim, as `cudaFree` would have. Then
    /// it trims the pool.
    pub fn trim(&self) -> Result<Trimmed> {
        let shared = &self.pool.shared;
        shared.process.check()?;
        let mut turn = shared.turn();
        let frees = turn.tally_of(&shared.arenas, self.owner.client).frees;
        if frees != turn.account(self.owner.client).frees_at_trim {
            turn.collect_all(&shared.arenas);
            let everything = Fence::handover(Tenant::DEVICE.of(self.owner.client), &turn.events);
            if turn.wait_unless_capturing(&[everything])? {
                turn.account(self.owner.client).frees_at_trim = frees;
            }
        }
        drop(turn);
        shared.trim(0, Wait::Yes)
    }

    /// Bounds what is live and held for this client, or lifts that. The pool's own limit still holds, and no other
    /// client is affected. If more is held, it trims what needs no wait.
    pub fn set_limit(&self, limit: Option<u64>) -> Result<()> {
        let shared = &self.pool.shared;
        shared.process.check()?;
        let mut turn = shared.turn();
        turn.set_client_limit(&shared.arenas, self.owner.client, limit);
        let most = turn.policy_for(&shared.arenas, self.owner.client, 0).most;
        let is_over = limit.is_some() && turn.held() > most;
        drop(turn);
        if is_over { shared.trim(most, Wait::No).map(drop) } else { Ok(()) }
    }

    /// Its figures now. An inherited client has none.
    pub fn stats(&self) -> ClientStats {
        let shared = &self.pool.shared;
        if shared.process.is_current() {
            shared.turn().client_stats(&shared.arenas, self.owner.client)
        } else {
            ClientStats::default()
        }
    }

    /// Lowers its peak to what is held now.
    pub fn reset_peak(&self) {
        if self.pool.shared.process.is_current() {
            self.pool.shared.turn().account(self.owner.client).peak_held = 0;
        }
    }
}

/// Every range of a client's arenas starts at a multiple of the grain.
#[inline(always)]
fn comes_by_itself(align: u64) -> bool {
    align.is_power_of_two() && align <= CLIENT_GRAIN
}

/// A size that would overflow stays as it is, and is refused as too large.
#[inline(always)]
fn rounded(size: u64) -> u64 {
    size.checked_next_multiple_of(CLIENT_GRAIN).unwrap_or(size)
}

impl Shared {
    #[cold]
    fn free_for(self: &Arc<Self>, owner: Owner, block: Block, others: After<'_>) -> Result<(), FreeError> {
        if block.size == 0 || !self.process.is_current() {
            return Ok(());
        }
        let mut turn = self.turn();
        let mut find = || {
            self.issuer.check(&block)?;
            let mut found = self.named_users(&turn, owner, others)?;
            let is_alone = found.users.captures.is_empty();
            self.meter.device.captures().with_origins(|own, others| {
                for stream in self.unnamed_users(&turn, owner, &block, [own, others]) {
                    self.meter.fence_call().capture_of(stream)?.inspect(|&capture| found.captures(capture, stream));
                }
                Ok((found.keeper(&mut turn, &block)?, found.users, is_alone))
            })
        };
        // Another thread may end its capture just as it is given the block.
        let (keeper, mut users, is_alone) = match find().or_else(|_| find()) {
            Ok(found) => found,
            Err(error) => return Err(FreeError::new(error, block)),
        };
        let everything = Tenant::DEVICE.of(owner.client);
        if keeper.is_some() && turn.predates(&block, &users) {
            users.fences.extend([Fence::handover(everything, &turn.events)]);
        }
        let is_alone = is_alone && users.fences.iter().len() == 0;
        match &keeper {
            _ if block.tenant == Tenant::GRAPH => {
                turn.graphs.get(block.ticket).put_back(block.address(), is_alone.then_some(&[]), users);
            }
            Some((id, _)) => turn.graphs.get(*id).keep(block, &users),
            None if owner.reuse == Reuse::AfterDevice => {
                let fence = Fence::handover(everything, &turn.events);
                turn.set_aside(&self.arenas, block, users.fences);
                // Where it cannot be recorded, this waits as `cudaFree` would have. The block is free even if that fails.
                turn.events.record_handover();
                let _ = (!fence.has_event()).then(|| turn.wait_unless_capturing(&[fence]));
            }
            None => {
                let mut home = self.arenas.lock(block.tenant.slot());
                if is_alone && home.issued(&block) {
                    home.put_back(block);
                } else {
                    drop(home);
                    turn.set_aside(&self.arenas, block, users.fences);
                }
            }
        }
        turn.watch();
        Ok(())
    }

    /// The streams whose captures may have used `block`, among its own and those on which captures began.
    fn unnamed_users(
        &self,
        turn: &Turn<'_>,
        owner: Owner,
        block: &Block,
        origins: [&[RawStream]; 2],
    ) -> Vec<RawStream> {
        let [own, others] = origins;
        if !self.meter.device.captures().is_announced() {
            return Vec::new();
        }
        // A graph pool that the program made lasts as long as the program says.
        if block.tenant == Tenant::GRAPH {
            return if turn.graphs.is_implicit(block.ticket) { [own, others].concat() } else { Vec::new() };
        }
        // No graph can count on what `cudaFree` was given.
        if owner.reuse == Reuse::AfterDevice {
            return Vec::new();
        }
        let mut home = self.arenas.lock(block.tenant.slot());
        match (home.lasting_stream_of(block), home.reuses_beside_capture(block)) {
            (stream, true) => Vec::from_iter(stream),
            (Some(stream), false) => [own, &[stream]].concat(),
            (None, false) if home.runs_beside_capture(block) => own.to_vec(),
            // A raw stream cannot be asked, as it may be gone.
            (None, false) => [own, others].concat(),
        }
    }

    /// What a block that `others` have used waits for before its own stream may have it, and their captures.
    fn named_users(&self, turn: &Turn<'_>, owner: Owner, others: After<'_>) -> Result<Found> {
        let mut found = Found::default();
        let mut is_unknown = matches!(others, After::Device);
        for stream in if let After::Streams(streams) = others { streams } else { &[] } {
            stream.check_device(&self.meter.device)?;
            let stream = stream.driver_stream();
            match self.fence_on_user(turn, owner, stream) {
                Some(fence) => found.users.fences.extend([fence]),
                None => match self.meter.fence_call().capture_of(stream)? {
                    Some(capture) => found.captures(capture, stream),
                    None => is_unknown = true,
                },
            }
        }
        found.users.fences.extend(is_unknown.then(|| Fence::handover(Tenant::DEVICE.of(owner.client), &turn.events)));
        Ok(found)
    }

    /// A fence on that one stream, so that a slow one holds back no other's blocks. None while any stream may capture.
    fn fence_on_user(&self, turn: &Turn<'_>, owner: Owner, stream: RawStream) -> Option<Fence> {
        let id = (!turn.events.is_paused()).then(|| self.meter.fence_call().identify(stream))?.ok()?;
        Fence::on_stream(Tenant::user(id).of(owner.client), stream, &turn.events).ok()
    }
}
