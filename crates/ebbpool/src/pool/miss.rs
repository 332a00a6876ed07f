//! The miss path: the order in which the pool looks for memory that a stream's arena does not have.
//!
//! Each step costs more than the one before. [`Search`] carries them out.

use std::sync::Arc;

use crate::block::Block;
use crate::error::Result;
use crate::fit::GRAIN;
use crate::order::{Fence, Tenant};
use crate::range::Range;
use crate::stream::Stream;

use super::Shared;
use super::arena::Identity;
use super::policy::{self, Policy};
use super::request::{Class, Request, SMALL};
use super::search::{Search, Stop};
use super::turn::Turn;
use super::unowned::Reach;

/// How often a request tries again after other threads' transfers, which may never stop coming.
const RETRIES: usize = 64;

/// Returns from the caller if a step found a block.
macro_rules! attempt {
    ($step:expr) => {
        if let Some(block) = $step? {
            return Ok(Some(block));
        }
    };
}

/// As `attempt`, for a step that only saves memory. If it fails, a later one may not, or will report the cause.
macro_rules! attempt_if_possible {
    ($step:expr) => {
        if let Ok(Some(block)) = $step {
            return Ok(Some(block));
        }
    };
}

impl Shared {
    #[cold]
    pub(super) fn miss(self: &Arc<Self>, request: Request, stream: &Stream, identity: Identity) -> Result<Block> {
        let (mut turn, captures) = (self.turn(), self.meter.device.captures());
        let start = captures.now();
        let mut found = self.find_block(&mut turn, request, stream, identity);
        // A capture can be announced after a search has chosen memory that only a wait for the whole device would free.
        if found.as_ref().is_err_and(|error| captures.explains(error, start)) {
            found = self.find_block(&mut turn, request, stream, identity);
        }
        turn.watch();
        let Some(block) = found? else { return Err(turn.out_of_memory(&self.arenas, request.size)) };
        let backlog = turn.backlog(block.tenant);
        drop(turn);
        // Only to bound the addresses in use, so the block is good even if this fails.
        let _ = backlog.as_ref().map(Fence::synchronize);
        Ok(block)
    }

    /// Searches, and does between searches whatever needs the lock to be let go. `None` means out of memory.
    fn find_block(
        self: &Arc<Self>,
        turn: &mut Turn<'_>,
        request: Request,
        stream: &Stream,
        identity: Identity,
    ) -> Result<Option<Block>> {
        turn.pages.repair()?;
        let (mut seen, mut refused, mut retries) = (turn.transfers.completed, false, 0);
        loop {
            let tenant = self.admit(turn, stream, identity)?.tenant;
            match turn.search(request, stream, tenant, refused).run() {
                Ok(Some(block)) => return Ok(Some(block)),
                Err(Stop::Failed(error)) if !error.is_device_full() => return Err(error),
                Err(Stop::Chunk(need, best)) => match self.fetch(turn, [best, need], request, stream, identity)? {
                    Some((tenant, chunk)) => {
                        let mut arena = self.arenas.lock(tenant.slot());
                        return turn.search(request, stream, tenant, false).place_in(&mut arena, &[chunk]);
                    }
                    None => refused = true,
                },
                Err(Stop::Room) => {
                    turn.make_room(request.len, stream, tenant)?;
                    (seen, refused) = (turn.transfers.completed, false);
                }
                Ok(None) | Err(Stop::Failed(_)) => {
                    // Room that is set aside for another's chunk comes free again if the upstream refuses it.
                    let set_aside = !refused && turn.transfers.arriving > 0;
                    turn.await_transfers();
                    if (turn.transfers.completed == seen && !set_aside) || retries == RETRIES {
                        return Ok(None);
                    }
                    (seen, refused, retries) = (turn.transfers.completed, false, retries + 1);
                }
            }
        }
    }
}

impl Turn<'_> {
    fn search(&mut self, request: Request, stream: &Stream, tenant: Tenant, refused: bool) -> Search<'_> {
        let (arenas, demand) = (self.arenas(), self.demand);
        Search { central: self, arenas, tenant, stream: stream.driver_stream(), request, demand, refused }
    }
}

impl Search<'_> {
    /// `None` means out of memory.
    fn run(&mut self) -> Result<Option<Block>, Stop> {
        let (request, policy) = (self.request, self.central.policy);
        let near = Reach {
            tenant: self.tenant,
            class: Some(request.class),
            waits: 0,
            min: policy::least_useful(request.class),
        };

        // 1. Memory that belongs to no stream, or that has come free since we last looked.
        attempt!(self.lease(near));
        self.central.settle(self.arenas);
        attempt!(self.join(near));

        let wanted = self.central.census(self.arenas) + request.size;
        if wanted > policy.most {
            return Ok(None);
        }
        self.demand = self.central.demand.max(wanted);
        let held = self.central.held();
        let reasonable = policy.reasonable(self.demand, self.central.occupied.len());
        // An initial size is used up before the pool grows.
        let may_grow = held == 0 || held > policy.initial;

        // 2. Other streams' memory whose fence has passed, unless this stream has been taking it too often.
        let (lenders, span) = self.lenders(near);
        if !lenders.is_empty() {
            if !self.pay_ration() && may_grow {
                attempt!(self.grow(near, reasonable));
            }
            self.collect_from(lenders, &[request.class], near.min, span);
            attempt!(self.join(near));
        }

        // 3. Growth while the pool is snug, a view if that needs no wait, and growth while held memory is reasonable.
        if may_grow {
            if let Some(snug) = self.snug(1) {
                attempt!(self.grow(near, snug));
                attempt_if_possible!(self.stitch_without_waiting(near, snug, reasonable));
            }
            attempt!(self.grow(near, reasonable));
        }

        // 4. Memory behind a wait, the other class's if much of that is idle, and a view behind a wait.
        attempt!(self.by_age(near, false));
        if self.mix() {
            attempt!(self.by_age(Reach { class: None, ..near }, false));
        }
        if self.central.unowned.pending_batches() > 0 && self.snug(policy::RATIONS_WHILE_BUSY).is_some() {
            attempt_if_possible!(self.stitch_by_age(near));
        }

        // 5. Growth, up to the limit or the slack.
        attempt!(self.grow(near, policy.ceiling(self.demand)));

        // 6. Every last fragment, and then the device's headroom.
        if policy.chunked { self.swap_chunks(near) } else { Ok(self.move_pages(near)?) }
    }

    /// What a snug pool holds, if this request may have a view and fewer than `rations` of them are spent.
    fn snug(&mut self, rations: u64) -> Option<u64> {
        let (streams, central) = (self.central.occupied.len(), &mut *self.central);
        let snug = central.policy.snug(self.request, self.demand, streams)?;
        (central.mappings.spent(central.allocations, self.demand, streams) < rations).then_some(snug)
    }

    /// Serves a long block from scattered memory that needs no wait, once the pool holds all that a `snug` one may.
    fn stitch_without_waiting(&mut self, near: Reach, snug: u64, reasonable: u64) -> Result<Option<Block>> {
        // What a later pass would add bit by bit, and need other views for, comes now.
        self.fill_up_to(snug)?;
        let scattered = Reach { min: SMALL, ..near };
        attempt!(self.join(near));
        attempt!(self.stitch(scattered));
        self.collect_from(self.approachable(), &[self.request.class], SMALL, Range::ALL);
        self.grow_and_stitch(scattered, reasonable, self.central.policy.headroom)
    }

    /// Chunks cannot move. But free ones that are too short can go upstream, and a longer one come back.
    fn swap_chunks(&mut self, near: Reach) -> Result<Option<Block>, Stop> {
        self.collect(&Class::ALL, GRAIN);
        attempt!(self.by_age(Reach { class: None, min: GRAIN, ..near }, false));
        if !self.central.is_capturing() && !self.central.free_units(self.arenas, 0).is_empty() {
            return Err(Stop::Room);
        }
        self.grow(near, self.central.policy.most)
    }

    /// Moves pages: of this class, then of both, then with every fragment.
    fn move_pages(&mut self, near: Reach) -> Result<Option<Block>> {
        let Policy { most, headroom, .. } = self.central.policy;
        attempt!(self.stitch_by_age(near));
        for min in [SMALL, GRAIN] {
            self.collect(&Class::ALL, min);
            let all = Reach { class: None, min, ..near };
            attempt!(self.by_age(all, true));
            attempt!(self.grow_and_stitch(Reach { waits: usize::MAX, ..all }, most, headroom));
        }
        self.grow_and_stitch(Reach { class: None, min: GRAIN, waits: usize::MAX, ..near }, most, 0)
    }

    /// Serves the request from all the free memory of its class, whoever has it.
    fn stitch_by_age(&mut self, near: Reach) -> Result<Option<Block>> {
        self.collect(&[self.request.class], SMALL);
        self.by_age(Reach { min: SMALL, ..near }, true)
    }

    /// Serves the request behind the fewest waits, oldest batch first. An older fence passes sooner, and a
    /// later one may be behind work that waits for us.
    fn by_age(&mut self, reach: Reach, moving: bool) -> Result<Option<Block>> {
        let serve = if moving { Self::stitch } else { Self::join };
        attempt!(serve(self, Reach { waits: 0, ..reach }));
        let ages: Vec<_> = (1..=self.central.unowned.pending_batches()).map(|waits| Reach { waits, ..reach }).collect();
        match ages.get(ages.partition_point(|&reach| !self.would_fit(reach, moving))) {
            Some(&reach) => serve(self, reach),
            None => Ok(None),
        }
    }
}
