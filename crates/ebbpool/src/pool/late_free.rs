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
use super::graph_memory::Users;
use super::graphs::key;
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

/// Their work, and the stream of it that is capturing.
#[derive(Default)]
struct Found {
    users: Users,
    capturing: Option<RawStream>,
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
        // A graph that may use a block from before its capture keeps it.
        let keeper = found.and_then(|Found { users, capturing }| {
            let stream = capturing.filter(|_| block.tenant != Tenant::GRAPH);
            Ok((stream.map(|stream| turn.hold_graph_pool(None, users.capture, stream)).transpose()?, users))
        });
        match keeper {
            Err(error) => return Err(FreeError::new(error, block)),
            Ok((Some((id, _holder)), mut users)) => {
                // The capturing stream's work from before its capture can no longer be fenced on it.
                users.unfenced = !turn.events.is_paused();
                users.fences.extend((!users.unfenced).then(|| turn.device_fence()));
                turn.graphs.get(id).wait_for(&users);
                turn.graphs.get(id).owned.push(block);
            }
            Ok((None, users)) if block.tenant == Tenant::GRAPH => {
                let streams = match used {
                    Used::WhereAllocated => Some(Vec::new()),
                    Used::On(stream, After::Streams(others)) => Some(others.iter().chain([stream]).map(key).collect()),
                    Used::On(_, After::Device) => None,
                };
                turn.graphs.get(block.ticket).put_back(block.address(), streams.as_deref(), users);
            }
            Ok((None, users)) => turn.set_aside(&self.arenas, block, users.fences),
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
                let stream = arena.tenancy.as_ref().and_then(|tenancy| tenancy.stream).filter(|_| arena.issued(block));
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
            Used::On(stream, After::Device) => {
                stream.check_device(&self.meter.device)?;
                found.users.fences.extend([turn.device_fence()]);
            }
        }
        Ok(found)
    }
}

impl Found {
    fn captures(&mut self, capture: CaptureId, stream: RawStream) {
        (self.users.capture, self.capturing) = (Some(capture), Some(stream));
    }
}

impl Central {
    /// Frees `block` behind `fences`, and behind its previous owner.
    pub fn set_aside(&mut self, arenas: &Arenas, block: Block, mut fences: Fences) {
        let mut home = arenas.lock(block.tenant.slot());
        if fences.iter().all(|fence| fence.tenant() != block.tenant) {
            fences.extend(home.fence_of(block.tenant));
        }
        let (class, mut batch) = (Class::of(block.size), Batch::new(fences.clone()));
        home.heap.evict(block.ticket, class, &fences, |range| batch.insert(class, range));
        if home.issued(&block) { &mut home.tally } else { &mut self.departed }.freed(block.size);
        drop(home);
        self.unowned.add(batch);
    }
}
