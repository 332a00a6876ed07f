//! The frees that cannot go to one stream's arena: after several streams or the whole device, by the block alone, during a
//! capture, or of a graph's memory.

use std::sync::Arc;

use crate::backend::{CaptureId, RawStream};
use crate::block::{Block, FreeError};
use crate::error::Result;
use crate::order::{Fences, Tenant};
use crate::resource::After;
use crate::stream::Stream;

use super::central::Central;
use super::graph_memory::{Lane, Users};
use super::request::Class;
use super::table::Arenas;
use super::tenancy::State;
use super::turn::Turn;
use super::unowned::Batch;
use super::{Pool, Shared};

/// The streams that may still use a block.
#[derive(Clone, Copy)]
pub(super) enum Used<'a> {
    WhereAllocated,
    On(&'a Stream, After<'a>),
}

/// Their work, and a stream for each of its captures.
#[derive(Default)]
pub(super) struct Found {
    pub users: Users,
    capturing: Vec<RawStream>,
}

impl Pool {
    /// Frees `block` after the work now queued on the stream that allocated it. If that was a raw stream, or is gone,
    /// it is after all the work now queued on the device.
    #[inline(always)]
    pub fn free_where_allocated(&self, block: Block) -> Result<(), FreeError> {
        if self.shared.process.is_current()
            && let Some(arena) = self.shared.arenas.get(block.tenant.slot())
        {
            let mut arena = arena.lock();
            if arena.warm_free_key != Stream::NO_KEY && arena.issued(&block) {
                arena.put_back(block);
                return Ok(());
            }
        }
        self.shared.free_behind(block.by_fields(), Used::WhereAllocated)
    }

    /// Frees `block` after the work now queued on `stream` and on `others`. No stream is made to wait: the memory is
    /// set aside until all of them have passed this point, or until another request has to have it.
    pub fn free_after(&self, block: Block, stream: &Stream, others: After<'_>) -> Result<(), FreeError> {
        self.shared.free_behind(block, Used::On(stream, others))
    }
}

impl Shared {
    #[cold]
    pub(super) fn free_behind(self: &Arc<Self>, block: Block, used: Used<'_>) -> Result<(), FreeError> {
        if block.size == 0 || !self.process.is_current() {
            return Ok(());
        }
        let mut turn = self.turn();
        let found = self.issuer.check(&block).and_then(|()| self.find_users(&mut turn, &block, used));
        let (keeper, mut users) = match found.and_then(|found| Ok((found.keeper(&mut turn, &block)?, found.users))) {
            Ok(found) => found,
            Err(error) => return Err(FreeError::new(error, block)),
        };
        if keeper.is_some() && turn.predates(&block, &users) {
            turn.add_device_in_capture(&mut users);
        }
        match &keeper {
            _ if block.tenant == Tenant::GRAPH => {
                let streams = match used {
                    Used::WhereAllocated => Some(Vec::new()),
                    Used::On(stream, After::Streams(others)) => {
                        Some(others.iter().chain([stream]).map(Lane::of).collect())
                    }
                    Used::On(_, After::Device) => None,
                };
                turn.graphs.get(block.ticket).put_back(block.address(), streams.as_deref(), users);
            }
            Some((id, _)) => turn.graphs.get(*id).keep(block, &users),
            None => turn.set_aside(&self.arenas, block, users.fences),
        }
        turn.watch();
        Ok(())
    }

    fn find_users(self: &Arc<Self>, turn: &mut Turn<'_>, block: &Block, used: Used<'_>) -> Result<Found> {
        let mut found = Found::default();
        match used {
            Used::WhereAllocated if block.tenant == Tenant::GRAPH => found.users.unfenced = true,
            Used::WhereAllocated => {
                let mut arena = self.arenas.lock(block.tenant.slot());
                let stream = arena.lasting_stream_of(block);
                match (stream, stream.map(|stream| self.announced_capture_of(stream)).transpose()?.flatten()) {
                    (Some(stream), Some(capture)) => found.captures(capture, stream),
                    (Some(stream), None) => arena.mark(stream).map(|()| found.users.fences.extend(arena.fence()))?,
                    (None, _) => found.users.fences.extend([turn.device_fence()]),
                }
            }
            Used::On(stream, After::Streams(others)) => {
                for stream in others.iter().chain([stream]) {
                    match self.inspect(stream)? {
                        State::Capturing(capture) => found.captures(capture, stream.driver_stream()),
                        State::Running(identity) => {
                            let mut arena = self.admit(turn, stream, identity)?;
                            arena.mark(stream.driver_stream())?;
                            found.users.fences.extend(arena.fence());
                        }
                    }
                }
            }
            Used::On(stream, After::Device) => match self.capture_of(stream)? {
                Some(capture) => {
                    found.captures(capture, stream.driver_stream());
                    turn.add_device_in_capture(&mut found.users);
                }
                None => found.users.fences.extend([turn.device_fence()]),
            },
        }
        Ok(found)
    }
}

impl Found {
    pub fn captures(&mut self, capture: CaptureId, stream: RawStream) {
        self.users.captures.push(capture);
        self.capturing.push(stream);
    }

    /// The graph pool that keeps `block` for the graphs being captured, which may all use it, and a count of that.
    pub fn keeper(&self, central: &mut Central, block: &Block) -> Result<Option<(u32, Arc<()>)>> {
        let (mut id, mut keeper) = ((block.tenant == Tenant::GRAPH).then_some(block.ticket), None);
        for (&capture, &stream) in self.users.captures.iter().zip(&self.capturing) {
            id = Some(keeper.insert(central.hold_graph_pool(id, Some(capture), stream)?).0);
        }
        Ok(keeper)
    }
}

impl Central {
    /// Whether `block` may have work from before the captures of `users`, which can no longer be fenced on their streams.
    pub fn predates(&mut self, block: &Block, users: &Users) -> bool {
        block.tenant != Tenant::GRAPH || self.graphs.get(block.ticket).predates(block.address(), &users.captures)
    }

    /// Adds all work on the device to `users`, while a stream captures. Only an announcement can promise that fence.
    fn add_device_in_capture(&mut self, users: &mut Users) {
        if self.events.is_paused() { users.fences.extend([self.device_fence()]) } else { users.unfenced = true }
    }

    /// Frees `block` behind `fences`, and behind its previous owner.
    pub fn set_aside(&mut self, arenas: &Arenas, block: Block, mut fences: Fences) {
        let mut home = arenas.lock(block.tenant.slot());
        if fences.iter().all(|fence| fence.tenant() != block.tenant) {
            fences.extend(home.fence_of(block.tenant, &self.events));
        }
        let (class, mut batch) = (Class::of(block.size), Batch::new(fences.clone()));
        home.heap.evict(block.ticket, class, &fences, |range| batch.insert(class, range));
        if home.issued(&block) {
            home.tally.freed(block.size);
        } else {
            self.departed.freed(block.size);
            if let Some(account) = self.find_account(block.tenant.client()) {
                account.departed.freed(block.size);
            }
        }
        drop(home);
        self.unowned.add(batch);
    }
}
