//! The miss path: the order in which the pool looks for memory that a stream's arena does not have.
//!
//! Each step costs more than the one before. [`Search`] carries them out.

use std::sync::Arc;

use crate::block::Block;
use crate::error::Result;
use crate::fit::GRAIN;
use crate::lock::locked;
use crate::order::Fence;
use crate::stream::Stream;

use super::Shared;
use super::arena::Identity;
use super::policy;
use super::request::{Class, Request, SMALL};
use super::search::Search;
use super::unowned::Reach;

/// Returns from the caller if a step found a block.
macro_rules! attempt {
    ($step:expr) => {
        if let Some(block) = $step? {
            return Ok(Some(block));
        }
    };
}

impl Shared {
    #[cold]
    pub(super) fn miss(self: &Arc<Self>, request: Request, stream: &Stream, identity: Identity) -> Result<Block> {
        let (mut central, arenas) = (locked(&self.central), &self.arenas);
        let (tenant, demand) = (self.admit(&mut central, stream, identity)?.tenant, central.demand);
        let stream = stream.driver_stream();
        let block = match (Search { central: &mut central, arenas, tenant, stream, request, demand }).run() {
            Ok(Some(block)) => block,
            Err(error) if !error.is_device_full() => return Err(error),
            _ => return Err(central.out_of_memory(arenas, request.size)),
        };
        let backlog = central.backlog(tenant);
        drop(central);
        // Only to bound the addresses in use, so the block is good even if this fails.
        let _ = backlog.as_ref().map(Fence::synchronize);
        Ok(block)
    }
}

impl Search<'_> {
    /// `None` means out of memory.
    fn run(&mut self) -> Result<Option<Block>> {
        let (request, policy) = (self.request, self.central.policy);
        let near = Reach {
            tenant: self.tenant,
            class: Some(request.class),
            waits: 0,
            min: policy::least_useful(request.class),
        };

        // 1. Memory that belongs to no stream, or that has come free since we last looked. Large blocks of
        // several streams pack better if they go to the lowest free run, whoever has it.
        let lowest_first = request.class == Class::Large && self.shares_addresses();
        if !lowest_first {
            attempt!(self.lease(near));
        }
        self.central.settle(self.arenas);
        if !lowest_first {
            attempt!(self.join(near));
        }

        let wanted = self.central.census(self.arenas) + request.size;
        if wanted > policy.most {
            return Ok(None);
        }
        self.demand = self.central.demand.max(wanted);
        let held = self.central.pages.held();
        let reasonable = policy.reasonable(self.demand, self.central.occupied.len());
        // An initial size is used up before the pool grows.
        let may_grow = held == 0 || held > policy.initial;

        // 2. Other streams' memory whose fence has passed, unless this stream has been taking it too often.
        let (lenders, span) = self.lenders(near);
        if !lenders.is_empty() && !self.pay_ration() {
            attempt!(self.join(near));
            if may_grow {
                attempt!(self.grow(near, reasonable));
            }
        }
        self.collect_from(lenders, &[request.class], near.min, span);
        attempt!(self.join(near));

        // 3. Growth, while held memory is reasonable.
        if may_grow {
            attempt!(self.grow(near, reasonable));
        }

        // 4. Memory behind a wait, and the other class's if much of that is idle.
        attempt!(self.by_age(near, false));
        if self.mix() {
            attempt!(self.by_age(Reach { class: None, ..near }, false));
        }

        // 5. Growth, up to the limit or the slack.
        attempt!(self.grow(near, policy.ceiling(self.demand)));

        // 6. Moving pages: of this class, then of both, then with every last fragment.
        self.collect(&[request.class], SMALL);
        attempt!(self.by_age(Reach { min: SMALL, ..near }, true));
        for min in [SMALL, GRAIN] {
            self.collect(&Class::ALL, min);
            let all = Reach { class: None, min, ..near };
            attempt!(self.by_age(all, true));
            attempt!(self.grow_and_stitch(Reach { waits: usize::MAX, ..all }));
        }
        Ok(None)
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
