//! The ways to serve a request that missed: lease a range, join ranges, grow, or stitch a view.
//!
//! Each either returns a block or leaves all live and free memory as usable as it was.

use std::time::Duration;

use crate::backend::RawStream;
use crate::block::Block;
use crate::error::{Error, Result};
use crate::fit::GRAIN;
use crate::order::{Fence, Tenant};
use crate::pages::stitch::{self, Run};
use crate::range::{self, Range};

use super::arena::Arena;
use super::central::Central;
use super::policy::{self, Policy};
use super::request::{CLIENT_GRAIN, Class, Request};
use super::table::Arenas;
use super::unowned::Reach;
use super::views::Window;

/// Why a search ended early.
pub(super) enum Stop {
    /// It wants a chunk of this length at least, and of that at best. No lock may be held meanwhile.
    Chunk(u64, u64),
    /// It wants free chunks to go back upstream, to make room for a larger one.
    Room,
    /// It wants the host to wait for these fences, as the pool cannot grow.
    Wait(Vec<Fence>),
    /// It wants the host to give these fences so long, from the request's first such wait, before the pool grows.
    BriefWait(Vec<Fence>, Duration),
    Failed(Error),
}

impl From<Error> for Stop {
    fn from(error: Error) -> Self {
        Self::Failed(error)
    }
}

/// A block, or `None` if this way has none.
pub(super) type Found = Result<Option<Block>, Stop>;

/// What has happened since one request's first search.
#[derive(Default, Clone, Copy)]
pub(super) struct Progress {
    /// Whether the upstream has just refused a chunk.
    pub refused: bool,
    /// When its first brief wait began.
    pub waiting_since: Option<Duration>,
    /// By how much it may take the pool past its client's limit.
    pub leeway: u64,
}

pub(super) struct Search<'a> {
    pub central: &'a mut Central,
    pub arenas: &'a Arenas,
    pub tenant: Tenant,
    pub stream: RawStream,
    pub request: Request,
    /// Peak demand, with this request.
    pub demand: u64,
    /// The pool's, under the limit of the tenant's client.
    pub policy: Policy,
    pub progress: Progress,
}

impl Search<'_> {
    /// Serves the request from the arena, or from one unowned range.
    pub fn lease(&mut self, reach: Reach) -> Found {
        let mut arena = self.arenas.lock(self.tenant.slot());
        if let Some(block) = arena.take(self.request) {
            return Ok(Some(block));
        }
        let range = self.central.unowned.fit(reach, self.request);
        self.place_in(&mut arena, range.as_slice())
    }

    /// As `lease`, or from neighbouring ranges with different owners.
    pub fn join(&mut self, reach: Reach) -> Found {
        let leased = self.lease(reach)?;
        if leased.is_some() || self.central.unowned.ranges(reach).next().is_none() {
            return Ok(leased);
        }
        let mut arena = self.arenas.lock(self.tenant.slot());
        let runs = self.survey(&mut arena, reach);
        self.place_in(&mut arena, &runs)
    }

    /// Serves the request by extending a free range, or else from new memory alone, if held memory stays
    /// within `ceiling`.
    pub fn grow(&mut self, reach: Reach, ceiling: u64) -> Found {
        if self.policy.chunked {
            let (need, best) = self.policy.chunk_lens(self.request, self.central.held());
            let allowed = self.central.room_under(ceiling) / need * need;
            return if self.progress.refused || allowed == 0 {
                Ok(None)
            } else {
                Err(Stop::Chunk(need, best.min(allowed)))
            };
        }
        let mut arena = self.arenas.lock(self.tenant.slot());
        let Request { len, align, class, .. } = self.request;
        let page = self.policy.page;
        let extension = |run: Range| {
            let need = (run.at.next_multiple_of(align) + len).saturating_sub(run.end).next_multiple_of(page);
            (need <= len.next_multiple_of(page) && self.central.pages.room_at(class.zone(), run.end) >= need.max(1))
                .then_some((need, run))
        };
        let site = self.survey(&mut arena, reach).into_iter().filter_map(extension).min();
        let need = site.map_or(len.next_multiple_of(page), |(need, _)| need);
        let step = self.policy.step(self.request, self.central.held(), self.demand);
        let room = self.central.room_for(need, ceiling, self.policy.headroom)?;
        let Some(grown) = self.add_memory(site.map(|(_, run)| run.end), need, step, room)? else { return Ok(None) };
        self.place_in(&mut arena, &[Range { at: site.map_or(grown.at, |(_, run)| run.at), end: grown.end }])
    }

    /// Grows by as many whole handles as there is room for under `ceiling`. It takes none from a device that is too
    /// short for all of them, where the request may be about to fail.
    pub fn fill_up_to(&mut self, ceiling: u64) -> Result<()> {
        let handle = self.policy.handle_len(self.request.class, self.demand);
        let room = self.central.room_for(handle, ceiling, self.policy.headroom)?;
        if room == self.central.room_under(ceiling) {
            self.add_memory(None, handle, room / handle * handle, room)?;
        }
        Ok(())
    }

    /// As `join`, or from scattered ranges, seen side by side in a view.
    pub fn stitch(&mut self, reach: Reach) -> Found {
        self.try_stitch(reach).map(Result::ok)
    }

    /// As `stitch`, with new memory for what is missing, if that stays within `ceiling` and leaves `headroom` free on the
    /// device.
    pub fn grow_and_stitch(&mut self, reach: Reach, ceiling: u64, headroom: u64) -> Found {
        loop {
            let need = match self.try_stitch(reach)? {
                Ok(block) => return Ok(Some(block)),
                Err(shortfall) => shortfall.next_multiple_of(self.policy.page),
            };
            let room = self.central.room_for(need, ceiling, headroom)?;
            if self.add_memory(None, need, need, room)?.is_none() {
                return Ok(None);
            }
        }
    }

    /// The block, or the bytes by which the free ranges fall short.
    fn try_stitch(&mut self, reach: Reach) -> Result<Result<Block, u64>, Stop> {
        let mut arena = self.arenas.lock(self.tenant.slot());
        let (request, free) = (self.request, self.survey(&mut arena, reach));
        if let Some(block) = self.place_in(&mut arena, &free)? {
            return Ok(Ok(block));
        }
        let window = match arena.heap.views.find(&free, request) {
            Some(window) => window,
            None => match self.plan(&free) {
                Ok(pieces) => self.map_view(&mut arena, &pieces)?,
                Err(shortfall) => return Ok(Err(shortfall)),
            },
        };
        let pieces = arena.heap.views.pieces(window).to_vec();
        self.acquire(&mut arena, &pieces)?;
        let placed = arena.heap.claim_window(window, request.class);
        self.central.retire_views(&mut arena, policy::IDLE_VIEWS);
        Ok(Ok(arena.issue(placed, request)))
    }

    /// Whether `join`, or `stitch` if `moving`, would find a block.
    pub fn would_fit(&self, reach: Reach, moving: bool) -> bool {
        let fitting = self.central.unowned.fit(reach, self.request).and_then(|run| self.usable(run));
        fitting.is_some_and(|run| run.len() >= self.request.padded()) && !moving || {
            let free = self.survey(&mut self.arenas.lock(self.tenant.slot()), reach);
            free.iter().any(|run| run.place(self.request.len, self.request.align).is_some())
                || moving && self.plan(&free).is_ok()
        }
    }

    fn plan(&self, free: &[Range]) -> Result<Vec<Range>, u64> {
        let run = |&range: &Range| Some(Run { range, whole: self.central.pages.boundaries(range)? });
        stitch::plan(free.iter().filter_map(run).collect(), self.request.len, self.request.align > GRAIN)
    }

    /// Maps the handles under `pieces` side by side, and returns the window that shows just the pieces.
    fn map_view(&mut self, arena: &mut Arena, pieces: &[Range]) -> Result<Window> {
        // First, so that a driver that keeps refusing is not asked for ever.
        self.central.mappings.charge(self.central.allocations);
        let pages = &mut self.central.pages;
        let under = |address| pages.handles_over(Range::new(address, 1)).next().expect("free ranges are mapped");
        let segments: Vec<_> = pieces.iter().map(|p| Range { at: under(p.at).at, end: under(p.end - 1).end }).collect();
        let offsets = Range::new(pieces[0].at - segments[0].at, self.request.len);
        let view = pages.map_view(&segments, self.request.align)?;
        self.central.pages_moved += view.1.len() / self.policy.page;
        Ok(arena.heap.views.add(view, segments, offsets))
    }

    /// Grows by `need` bytes at least and `step` if there is `room`, at `at` or anywhere.
    fn add_memory(&mut self, at: Option<u64>, need: u64, step: u64, room: u64) -> Result<Option<Range>> {
        let (central, class) = (&mut *self.central, self.request.class);
        let page = self.policy.page;
        if need > room || room < page {
            return Ok(None);
        }
        let len = need.max(step).min(room / page * page);
        let range = match at {
            Some(at) => Range::new(at, len.min(central.pages.room_at(class.zone(), at))),
            None => central.pages.find_room(class.zone(), len, self.request.align)?,
        };
        central.grow(class, range, self.policy.handle_len(class, self.demand))
    }

    /// The arena's free ranges and the unowned ones within `reach`, merged and by address.
    fn survey(&self, arena: &mut Arena, reach: Reach) -> Vec<Range> {
        let fit = arena.heap.fit(self.request.class);
        let short_top = fit.top().filter(|top| top.len() < reach.min);
        let own = fit.free_ranges(reach.min).map(Range::from).chain(short_top);
        let mut runs = own.chain(self.central.unowned.ranges(reach)).collect();
        range::merge(&mut runs);
        if self.tenant.hands_over() {
            runs = runs.into_iter().filter_map(|run| self.usable(run)).collect();
        }
        runs
    }

    /// The part of `run` that the arena may have. A client's has only whole multiples of its grain, so that the warm path
    /// aligns its blocks by itself.
    fn usable(&self, run: Range) -> Option<Range> {
        let grain = if self.tenant.hands_over() { CLIENT_GRAIN } else { GRAIN };
        Range { at: run.at.next_multiple_of(grain), end: run.end / grain * grain }.overlap(run)
    }

    /// Places the block in the lowest of the free `runs` that holds it. The arena gets more than
    /// the block, so that the next request need not come here.
    pub fn place_in(&mut self, arena: &mut Arena, runs: &[Range]) -> Found {
        let Request { len, align, class, .. } = self.request;
        let fits =
            runs.iter().filter_map(|&run| self.usable(run)).filter_map(|run| Some((run, run.place(len, align)?)));
        let Some((run, block)) = fits.min() else { return Ok(None) };
        let lease = if arena.fences_every_free() {
            block
        } else {
            let wanted = Range { end: run.end.min(block.end + self.policy.surplus(self.request)), ..run };
            // The surplus is never worth a wait of its own.
            let waits = |range| self.central.unowned.fences_over(&[range], self.tenant);
            let needed = waits(block);
            let free_of_charge = waits(wanted).iter().all(|fence| needed.iter().any(|have| have.covers(fence)));
            if free_of_charge { wanted } else { block }
        };
        if self.acquire(arena, &[lease])? && self.central.pages.room_at(class.zone(), lease.end) > 0 {
            arena.heap.fit(class).set_frontier(lease.end);
        }
        let placed = arena.heap.claim(block, class);
        Ok(Some(arena.issue(placed, self.request)))
    }

    /// Moves the unowned parts of `ranges` into the arena, and says whether there were any. The stream waits
    /// for their fences first, so that its own later fences cover them. For a client, the host does.
    fn acquire(&mut self, arena: &mut Arena, ranges: &[Range]) -> Result<bool, Stop> {
        let fences = self.central.unowned.fences_over(ranges, self.tenant);
        if fences.iter().any(|fence| self.tenant.hands_over() || !fence.can_be_queued()) {
            return Err(Stop::Wait(self.central.unowned.each_fence_over(ranges, self.tenant)));
        }
        fences.iter().try_for_each(|fence| fence.order_before(self.stream))?;
        let mut ranges = ranges.to_vec();
        if fences.iter().next().is_some() {
            arena.mark(self.stream)?;
            // Fragments left behind would never merge, and would keep their batches alive.
            if self.request.class == Class::Small && !arena.fences_every_free() {
                ranges.extend(self.central.unowned.covered_by(&fences, self.request.class, self.tenant));
            }
        }
        let (fit, mut any) = (arena.heap.fit(self.request.class), false);
        self.central.unowned.remove(&ranges, |range| {
            fit.insert(range);
            any = true;
        });
        Ok(any)
    }
}
