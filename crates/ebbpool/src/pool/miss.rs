//! The miss path: the order in which the pool looks for memory that a stream's arena does not have.
//!
//! Each step costs more than the one before. [`Search`] carries them out.

use std::sync::Arc;

use crate::block::Block;
use crate::error::{Error, Result};
use crate::fit::GRAIN;
use crate::order::{Fence, Tenant};
use crate::range::Range;
use crate::stream::Stream;

use super::Shared;
use super::arena::Identity;
use super::policy;
use super::request::{Class, Request, SMALL};
use super::search::{Found, Progress, Search, Stop};
use super::turn::Turn;
use super::unowned::Reach;

/// How often a request tries again after other threads' transfers or captures, which may never stop coming.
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
        let (mut turn, captures, client) = (self.turn(), self.meter.device.captures(), stream.owner.client);
        let start = captures.now();
        let mut found = self.find_block(&mut turn, request, stream, identity, 0);
        // A capture can be announced after a search has chosen memory that only a wait for the whole device would free.
        if found.as_ref().is_err_and(|error| captures.explains(error, start)) {
            found = self.find_block(&mut turn, request, stream, identity, 0);
        }
        if let Some(leeway) = matches!(found, Ok(None)).then(|| turn.leeway_for(&self.arenas, client)).flatten() {
            found = self.find_block(&mut turn, request, stream, identity, leeway);
        }
        turn.note_peak(&self.arenas, client);
        turn.watch();
        let Some(block) = found? else {
            let mut error = turn.out_of_memory(&self.arenas, request.size);
            if let Error::OutOfMemory(lack) = &mut error {
                turn.blame_limit(&self.arenas, client, lack);
            }
            return Err(error);
        };
        if let Some(backlog) = turn.backlog(block.tenant) {
            let most = turn.policy_for(&self.arenas, client, 0).most.min(turn.reachable);
            // Only to bound the addresses in use, so the block is good even if this fails.
            if turn.room_under(most) < request.len + turn.policy.headroom {
                let _ = turn.wait_unless_capturing(&[backlog]);
            } else if let Some(patience) = turn.left_of(policy::BRIEF_WAIT).filter(|_| backlog.has_event()) {
                turn.wait_briefly(&[backlog], self.meter.device.clock().now(), patience);
            }
        }
        Ok(block)
    }

    /// Searches, and does between searches whatever needs the lock to be let go. `None` means out of memory.
    fn find_block(
        self: &Arc<Self>,
        turn: &mut Turn<'_>,
        request: Request,
        stream: &Stream,
        identity: Identity,
        leeway: u64,
    ) -> Result<Option<Block>> {
        turn.pages.repair()?;
        let (mut seen, mut progress, mut retries) =
            (turn.transfers.completed, Progress { leeway, ..Progress::default() }, 0);
        let mut chunk = None;
        loop {
            let tenant = self.admit(turn, stream, identity)?.tenant;
            let mut search = turn.search(request, stream, tenant, progress);
            let found = match chunk.take() {
                Some(chunk) => search.place_in(&mut self.arenas.lock(tenant.slot()), &[chunk]),
                None => search.run(),
            };
            match found {
                Ok(Some(block)) => return Ok(Some(block)),
                Err(Stop::Failed(error)) if !error.is_device_full() => return Err(error),
                Err(Stop::Chunk(need, best)) => {
                    chunk = self.fetch(turn, [best, need], request, stream, identity)?;
                    progress.refused = chunk.is_none();
                }
                Err(Stop::Room) => {
                    turn.make_room(request.len, stream, tenant)?;
                    (seen, progress.refused) = (turn.transfers.completed, false);
                }
                Err(Stop::Wait(_)) if retries == RETRIES => return Ok(None),
                Err(Stop::Wait(fences)) => retries += usize::from(!turn.wait_unless_capturing(&fences)?),
                Err(Stop::BriefWait(fences, patience)) => {
                    let start = *progress.waiting_since.get_or_insert_with(|| self.meter.device.clock().now());
                    turn.wait_briefly(&fences, start, patience);
                }
                Ok(None) | Err(Stop::Failed(_)) => {
                    // Room that is set aside for another's chunk comes free again if the upstream refuses it.
                    let set_aside = !progress.refused && turn.transfers.arriving > 0;
                    turn.await_transfers();
                    if (turn.transfers.completed == seen && !set_aside) || retries == RETRIES {
                        return Ok(None);
                    }
                    (seen, progress.refused, retries) = (turn.transfers.completed, false, retries + 1);
                }
            }
        }
    }
}

impl Turn<'_> {
    fn search(&mut self, request: Request, stream: &Stream, tenant: Tenant, progress: Progress) -> Search<'_> {
        let (arenas, demand) = (self.arenas(), self.demand);
        let policy = self.policy_for(arenas, tenant.client(), progress.leeway);
        Search { central: self, arenas, tenant, stream: stream.driver_stream(), request, demand, policy, progress }
    }
}

impl Search<'_> {
    /// `None` means out of memory.
    fn run(&mut self) -> Found {
        let (request, policy) = (self.request, self.policy);
        let near = Reach::new(self.tenant, request.class, policy::least_useful(request.class));
        if !self.central.charge(self.arenas, self.tenant, request.size) {
            return Ok(None);
        }

        // 1. Memory that belongs to no stream, or that has come free since we last looked.
        attempt!(self.lease(near));
        self.central.settle(self.arenas);
        attempt!(self.join(near));

        let wanted = self.central.census(self.arenas) + request.size;
        if wanted > self.central.policy.most {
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

        // 4. Memory that a brief wait on the host frees, the other class's if much of that is idle, and a view of such.
        self.wait_briefly(near, false)?;
        let mixed = self.mix().then_some(Reach { class: None, ..near });
        if let Some(mixed) = mixed {
            attempt!(self.join(mixed));
            self.wait_briefly(mixed, false)?;
        }
        let is_busy = self.central.unowned.pending_batches() > 0 || self.progress.waiting_since.is_some();
        if is_busy && self.snug(policy::RATIONS_WHILE_BUSY).is_some() {
            attempt_if_possible!(self.stitch_by_age(near));
            let scattered = Reach { min: SMALL, ..near };
            self.wait_briefly(scattered, true)?;
            attempt_if_possible!(self.grow_and_stitch(scattered, policy.ceiling(self.demand), policy.headroom));
        }

        // 5. Growth, up to the limit or the slack.
        attempt!(self.grow(near, policy.ceiling(self.demand)));

        // 6. Every last fragment that needs no wait, with whatever growth is still allowed.
        let last_resort = if policy.chunked { Self::swap_chunks } else { Self::move_pages };
        if self.central.room_under(policy.most) > 0 && !self.progress.refused {
            attempt!(last_resort(self, near));
            // A wait for memory that is still in use after all that might never end, so the headroom comes first.
            if !policy.chunked && self.central.unowned.pending_batches() > 0 {
                attempt!(self.grow_and_stitch(Reach { class: None, min: GRAIN, ..near }, policy.most, 0));
            }
        }

        // 7. The pool cannot grow: memory behind a wait, oldest first, and then the device's headroom.
        let waiting = Reach { waits: usize::MAX, ..near };
        attempt!(self.by_age(waiting, false));
        if let Some(mixed) = mixed {
            attempt!(self.by_age(Reach { waits: usize::MAX, ..mixed }, false));
        }
        attempt!(last_resort(self, waiting));
        if policy.chunked {
            Ok(None)
        } else {
            self.grow_and_stitch(Reach { class: None, min: GRAIN, ..waiting }, policy.most, 0)
        }
    }

    /// What a snug pool holds, if this request may have a view and fewer than `rations` of them are spent.
    fn snug(&mut self, rations: u64) -> Option<u64> {
        let (streams, central) = (self.central.occupied.len(), &mut *self.central);
        let snug = self.policy.snug(self.request, self.demand, streams)?;
        (central.mappings.spent(central.allocations, self.demand, streams) < rations).then_some(snug)
    }

    /// Serves a long block from scattered memory that needs no wait, once the pool holds all that a `snug` one may.
    fn stitch_without_waiting(&mut self, near: Reach, snug: u64, reasonable: u64) -> Found {
        // What a later pass would add bit by bit, and need other views for, comes now.
        self.fill_up_to(snug)?;
        let scattered = Reach { min: SMALL, ..near };
        attempt!(self.join(near));
        attempt!(self.stitch(scattered));
        self.collect_from(self.approachable(), &[self.request.class], SMALL, Range::ALL);
        self.grow_and_stitch(scattered, reasonable, self.policy.headroom)
    }

    /// Chunks cannot move. But free ones that are too short can go upstream, and a longer one come back.
    fn swap_chunks(&mut self, near: Reach) -> Found {
        self.collect(&Class::ALL, GRAIN);
        let all = Reach { class: None, min: GRAIN, ..near };
        attempt!(self.by_age(all, false));
        self.wait_briefly(all, false)?;
        let is_idle = || {
            !self.tenant.hands_over() && self.central.unowned.fences_over(&[Range::ALL], self.tenant).iter().len() == 0
        };
        if (near.waits > 0 || is_idle())
            && !self.central.is_capturing()
            && !self.central.events.is_capturing()
            && !self.central.free_units(self.arenas, 0).is_empty()
        {
            return Err(Stop::Room);
        }
        self.grow(Reach { waits: 0, ..near }, self.policy.most)
    }

    /// Moves pages: of this class, then of both, then with every fragment.
    fn move_pages(&mut self, near: Reach) -> Found {
        attempt!(self.stitch_by_age(near));
        for min in [SMALL, GRAIN] {
            self.collect(&Class::ALL, min);
            let all = Reach { class: None, min, ..near };
            attempt!(self.by_age(all, true));
            self.wait_briefly(all, true)?;
            attempt!(self.grow_and_stitch(all, self.policy.most, self.policy.headroom));
        }
        Ok(None)
    }

    /// Serves the request from all the free memory of its class, whoever has it.
    fn stitch_by_age(&mut self, near: Reach) -> Found {
        self.collect(&[self.request.class], SMALL);
        self.by_age(Reach { min: SMALL, ..near }, true)
    }

    /// Serves the request behind the fewest waits within `reach`.
    fn by_age(&mut self, reach: Reach, moving: bool) -> Found {
        let serve = if moving { Self::stitch } else { Self::join };
        attempt!(serve(self, Reach { waits: 0, ..reach }));
        self.fewest_waits(reach, moving).map_or(Ok(None), |reach| serve(self, reach))
    }

    /// The least of `reach` that holds the request, oldest batch first. An older fence passes sooner, and a later one
    /// may be behind work that waits for us.
    fn fewest_waits(&self, reach: Reach, moving: bool) -> Option<Reach> {
        let most = reach.waits.min(self.central.unowned.pending_batches());
        let ages: Vec<_> = (1..=most).map(|waits| Reach { waits, ..reach }).collect();
        ages.get(ages.partition_point(|&reach| !self.would_fit(reach, moving))).copied()
    }

    /// Stops the search for a brief wait, if that would serve the request where the pool would otherwise grow.
    fn wait_briefly(&mut self, reach: Reach, moving: bool) -> Result<(), Stop> {
        let central = &mut *self.central;
        let can_grow = reach.waits == 0 && central.room_under(self.policy.most) >= self.request.len;
        if !can_grow || central.unowned.pending_batches() == 0 {
            return Ok(());
        }
        let patience = match self.tenant.hands_over() {
            true => policy::BRIEF_WAIT,
            false => self.policy.patience(central.held(), self.demand),
        };
        let waited = self.progress.waiting_since.map(|start| central.meter.device.clock().now() - start);
        let Some(patience) = central.left_of(patience).filter(|&left| waited < Some(left)) else { return Ok(()) };
        let accepts: fn(&Fence) -> bool = match central.drains.is_affordable(central.allocations) {
            true => Fence::has_event,
            false => |fence| fence.has_event() && !fence.tenant().hands_over(),
        };
        let reach = self.fewest_waits(Reach { waits: usize::MAX, accepts, ..reach }, moving);
        let fences = reach.map(|reach| self.central.unowned.fences_within(reach)).unwrap_or_default();
        if fences.iter().any(|fence| fence.tenant().hands_over()) {
            self.central.drains.charge(self.central.allocations);
        }
        if fences.is_empty() { Ok(()) } else { Err(Stop::BriefWait(fences, patience)) }
    }
}
