//! The ways to place a request that its arena could not serve: in a range from the central free list, in ranges joined
//! together, in new pages, or in an alias. Each returns a block, or leaves all memory as usable as it was.

use std::time::Duration;

use super::state::State;
use crate::arena::{AliasSlice, ArenaGuard};
use crate::backing::{Backing, GrowthPlan};
use crate::base::{Error, Range, Result, range};
use crate::central::{Batch, CentralFreeList, Demand, RangeFilter, RetiredAliases};
use crate::driver::RawStream;
use crate::policy::alias_plan::Run;
use crate::policy::offload::Residence;
use crate::policy::{CLIENT_ALIGN, Class, Config, Request, alias_plan};
use crate::resource::Block;
use crate::stream::{Fence, OwnerId};
use crate::tlsf::MIN_ALIGN;
use crate::tuning::IDLE_ALIASES;

/// Why a search ended early. All but the last two ask for something that needs the lock to be let go.
pub(super) enum Stop {
    AddChunk(GrowthPlan),
    /// Free chunks are to go back upstream, to make room for a longer one.
    ReleaseChunks,
    /// So many bytes of large handles are to go, with a wait of at most so long, to make room for pages.
    ReleaseLarge(u64, Option<Duration>),
    /// The host is to wait for these fences, as the pool cannot grow.
    Wait(Vec<Fence>),
    /// The host is to give these fences so long, from the request's first such wait, before the pool grows.
    BriefWait(Vec<Fence>, Duration),
    /// Live bytes alone would pass a limit.
    OverLimit,
    Failed(Error),
}

impl From<Error> for Stop {
    fn from(error: Error) -> Self {
        Self::Failed(error)
    }
}

/// A block, or `None` if this way has none.
pub(super) type Found = Result<Option<Block>, Stop>;

/// A request, with who makes it and the terms that it is served on.
#[derive(Clone, Copy)]
pub(super) struct Job {
    pub request: Request,
    pub owner: OwnerId,
    pub stream: RawStream,
    /// The pool's, under the limit of the owner's client.
    pub config: Config,
    /// Demand, with this request.
    pub demand: u64,
}

/// It keeps the requester's arena locked, so that the free ranges that it has listed stay free.
pub(super) struct Placer<'a> {
    job: Job,
    streams: usize,
    arena: ArenaGuard<'a>,
    free_list: &'a mut CentralFreeList,
    backing: &'a mut Backing,
    retired: &'a mut RetiredAliases,
    demand: &'a mut Demand,
}

impl<'a> Placer<'a> {
    pub fn new(State { streams, free_list, backing, retired, demand, .. }: &'a mut State, job: Job) -> Self {
        Self {
            job,
            streams: streams.slots().len(),
            arena: streams.arenas().lock(job.owner.slot()),
            free_list,
            backing,
            retired,
            demand,
        }
    }

    /// Serves the request from the arena, or from one range of the central free list.
    pub fn refill(&mut self, filter: RangeFilter) -> Found {
        let request = self.job.request;
        if let Some(placed) = self.arena.heap().take(request) {
            return Ok(Some(self.arena.issue(placed, request)));
        }
        self.place_in(self.find(filter).as_slice())
    }

    /// As `refill`, or from neighbouring ranges that are listed apart.
    pub fn coalesce(&mut self, filter: RangeFilter) -> Found {
        let refilled = self.refill(filter)?;
        if refilled.is_some() || self.free_list.ranges(filter).next().is_none() {
            return Ok(refilled);
        }
        let runs = self.free_runs(filter);
        self.place_in(&runs)
    }

    /// As `refill`, after all that `filter` admits has moved to the arena, so that the next requests need not come here.
    pub fn take_all(&mut self, filter: RangeFilter) -> Found {
        let runs = self.free_runs(filter);
        self.move_to_arena(&runs)?;
        self.place_in(&runs)
    }

    /// Extends a free range, or else uses new pages alone, if held memory stays within `ceiling`.
    pub fn grow(&mut self, filter: RangeFilter, ceiling: u64) -> Found {
        let (Job { request, config, demand, .. }, runs) = (self.job, self.free_runs(filter));
        let whole = request.len.next_multiple_of(config.page);
        let extension = |run: Range| {
            let end = run.at.next_multiple_of(request.align) + request.len;
            let need = end.saturating_sub(run.end).next_multiple_of(config.page);
            (need <= whole && self.backing.room_at(request.class, run.end) >= need.max(1)).then_some((need, run))
        };
        let (need, run) = runs.into_iter().filter_map(extension).min().map_or((whole, None), |(n, run)| (n, Some(run)));
        let step = config.growth_step(request, self.backing.held(), demand);
        let room = self.backing.room_for(need, ceiling, config.headroom)?;
        let Some(grown) = self.add_pages(run.map(|run| run.end), need, step, room)? else { return Ok(None) };
        self.place_in(&[Range { end: grown.end, ..run.unwrap_or(grown) }])
    }

    /// As `coalesce`, or from scattered ranges, mapped side by side in an alias.
    pub fn remap(&mut self, filter: RangeFilter) -> Found {
        self.try_remap(filter).map(Result::ok)
    }

    /// As `remap`, with new pages for what is missing, if that stays within `ceiling` and leaves `headroom` on the device.
    pub fn grow_and_remap(&mut self, filter: RangeFilter, ceiling: u64, headroom: u64) -> Found {
        loop {
            let need = match self.try_remap(filter)? {
                Ok(block) => return Ok(Some(block)),
                Err(shortfall) => shortfall.next_multiple_of(self.job.config.page),
            };
            let room = self.backing.room_for(need, ceiling, headroom)?;
            if self.add_pages(None, need, need, room)?.is_none() {
                return Ok(None);
            }
        }
    }

    /// As `grow_and_remap`, with host pages for what the device lacks, if the pool may spill that much more. It takes the
    /// headroom only if that is not enough.
    pub fn spill(&mut self, filter: RangeFilter) -> Found {
        let (Job { request: Request { class, align, .. }, config, demand, .. }, mut may_grow) = (self.job, true);
        let mut headroom = config.headroom;
        loop {
            let need = match self.try_remap(filter)? {
                Ok(block) => return Ok(Some(block)),
                Err(shortfall) => shortfall.next_multiple_of(config.page),
            };
            let room = if may_grow { self.backing.room_for(config.page, config.hard_limit, headroom)? } else { 0 };
            let on_device = need.min(config.whole_pages(room));
            if need - on_device > config.spill.saturating_sub(self.backing.bytes_in(Residence::Spilled)) {
                if std::mem::take(&mut headroom) == 0 {
                    return Ok(None);
                }
            } else if on_device > 0 {
                may_grow = self.add_pages(None, on_device, on_device, room)?.is_some();
            } else {
                let plan = GrowthPlan {
                    class,
                    len: need,
                    min_len: need,
                    align,
                    at: None,
                    handle_len: config.handle_len(class, demand),
                };
                self.free_list.add(Batch::of(None, class, self.backing.spill(plan)?));
            }
        }
    }

    /// The block, or the bytes by which the free ranges fall short.
    fn try_remap(&mut self, filter: RangeFilter) -> Result<Result<Block, u64>, Stop> {
        let (request, free) = (self.job.request, self.free_runs(filter));
        if let Some(block) = self.place_in(&free)? {
            return Ok(Ok(block));
        }
        let slice = match self.arena.heap().aliases().find(&free, request) {
            Some(slice) => slice,
            None => match self.plan(&free) {
                Ok(pieces) => self.map_alias(&pieces)?,
                Err(shortfall) => return Ok(Err(shortfall)),
            },
        };
        let pieces = self.arena.heap().aliases().pieces(slice).to_vec();
        self.move_to_arena(&pieces)?;
        let placed = self.arena.heap().claim_slice(slice, request.class);
        self.retired.take_from(&mut self.arena, IDLE_ALIASES, self.backing);
        Ok(Ok(self.arena.issue(placed, request)))
    }

    /// The least of `filter` that would hold the request, oldest batch first. An older fence passes sooner, and a later one
    /// may be behind work that waits for us.
    pub fn fewest_waits(&mut self, filter: RangeFilter, remapping: bool) -> Option<RangeFilter> {
        let most = filter.waits.min(self.free_list.pending_batches());
        let filters: Vec<_> = (1..=most).map(|waits| RangeFilter { waits, ..filter }).collect();
        filters.get(filters.partition_point(|&filter| !self.would_fit(filter, remapping))).copied()
    }

    /// Whether `coalesce`, or `remap` if `remapping`, would find a block.
    fn would_fit(&mut self, filter: RangeFilter, remapping: bool) -> bool {
        let request = self.job.request;
        let single = self.find(filter).and_then(|run| self.usable(run));
        single.is_some_and(|run| run.len() >= request.padded()) && !remapping || {
            let free = self.free_runs(filter);
            free.iter().any(|run| run.place(request.len, request.align).is_some())
                || remapping && self.plan(&free).is_ok()
        }
    }

    /// The pieces of `free` to map side by side, or the bytes by which they fall short.
    fn plan(&self, free: &[Range]) -> Result<Vec<Range>, u64> {
        let run =
            |&range: &Range| Run::new(range, self.backing.segment_at(range.at), self.backing.segment_at(range.end - 1));
        alias_plan::plan(
            free.iter().filter_map(run).collect(),
            self.job.request.len,
            self.job.request.align > MIN_ALIGN,
        )
    }

    /// Maps the handles under `pieces` side by side, and returns the slice that shows just the pieces.
    fn map_alias(&mut self, pieces: &[Range]) -> Result<AliasSlice> {
        // First, so that a driver that keeps refusing is not asked for ever.
        self.demand.count_remap();
        let under = |address| self.backing.segment_at(address);
        let sources: Vec<_> = pieces.iter().map(|p| Range { at: under(p.at).at, end: under(p.end - 1).end }).collect();
        let offsets = Range::new(pieces[0].at - sources[0].at, self.job.request.len);
        let alias = self.backing.map_alias(&sources, self.job.request.align)?;
        Ok(self.arena.heap().aliases().add(alias, sources, offsets))
    }

    /// Grows by `need` bytes at least and by `step` if there is `room`, at `at` or anywhere.
    fn add_pages(&mut self, at: Option<u64>, need: u64, step: u64, room: u64) -> Result<Option<Range>> {
        let Job { request: Request { class, align, .. }, config, demand, .. } = self.job;
        if need > room || room < config.page {
            return Ok(None);
        }
        let vacant = at.map_or(u64::MAX, |at| self.backing.room_at(class, at));
        let len = need.max(step).min(config.whole_pages(room)).min(vacant);
        let capacity = self.backing.capacity(Some(config.hard_limit));
        let handle_len = config.handle_len_for(self.job.request, self.backing.held(), capacity, demand);
        let mut growth = self.backing.begin_growth(GrowthPlan { class, len, min_len: len, align, at, handle_len })?;
        growth.run(None);
        Ok(self.backing.commit_growth(growth)?.inspect(|&range| self.free_list.add(Batch::of(None, class, range))))
    }

    fn find(&self, filter: RangeFilter) -> Option<Range> {
        let found = self.free_list.find(filter, self.job.request);
        found.filter(|&range| filter.may_pin || self.backing.class_of(range) == Class::Small)
    }

    /// The arena's free ranges and the central ones that `filter` admits, merged and by address.
    fn free_runs(&mut self, filter: RangeFilter) -> Vec<Range> {
        let admitted = |&range: &Range| filter.may_pin || self.backing.class_of(range) == Class::Small;
        let tlsf = self.arena.heap().tlsf(self.job.request.class);
        let short_top = tlsf.top().filter(|top| top.len() < filter.min);
        let own = tlsf.free_ranges(filter.min).map(Range::from).chain(short_top);
        range::merged(own.chain(self.free_list.ranges(filter).filter(admitted)))
            .into_iter()
            .filter_map(|run| self.usable(run))
            .collect()
    }

    /// The part of `run` that the arena may have. A client's has only aligned ranges, so the fast path aligns by itself.
    fn usable(&self, run: Range) -> Option<Range> {
        let align = if self.job.owner.is_client_arena() { CLIENT_ALIGN } else { MIN_ALIGN };
        Range { at: run.at.next_multiple_of(align), end: run.end / align * align }.overlap(run)
    }

    /// Places the block in the lowest of the free `runs` that holds it. The arena gets more than the block, so that the next
    /// request need not come here.
    pub fn place_in(&mut self, runs: &[Range]) -> Found {
        let Job { request, owner, config, .. } = self.job;
        let usable = runs.iter().filter_map(|&run| self.usable(run));
        let fits = usable.filter_map(|run| Some((run, run.place(request.len, request.align)?)));
        let Some((run, block)) = fits.min() else { return Ok(None) };
        let wanted = Range {
            end: run.end.min(block.end + config.refill_extra(request, self.arena.counters().allocations, self.streams)),
            ..run
        };
        let [needed, extra] = [block, wanted].map(|range| self.free_list.fences_over(&[range], owner));
        // The extra memory is never worth a wait of its own.
        let is_free_of_charge = extra.iter().all(|fence| needed.iter().any(|have| have.covers(fence)));
        let taken = if is_free_of_charge && !self.arena.fences_every_free() { wanted } else { block };
        if self.move_to_arena(&[taken])? && self.backing.room_at(request.class, taken.end) > 0 {
            self.arena.heap().tlsf(request.class).set_frontier(taken.end);
        }
        let placed = self.arena.heap().claim(block, request.class);
        Ok(Some(self.arena.issue(placed, request)))
    }

    /// Moves whatever the central free list has of `ranges` into the arena, and says whether there was any. The stream waits
    /// for their fences first, so that its own later fences cover them. For a client, the host has to.
    fn move_to_arena(&mut self, ranges: &[Range]) -> Result<bool, Stop> {
        let Job { request: Request { class, .. }, owner, stream, .. } = self.job;
        let (fences, mut ranges) = (self.free_list.fences_over(ranges, owner), ranges.to_vec());
        if !fences.can_be_queued_for(owner) {
            return Err(Stop::Wait(self.free_list.each_fence_over(&ranges, owner)));
        }
        fences.order_before(stream)?;
        if !fences.is_empty() {
            self.arena.mark(stream)?;
            // Fragments left behind would never merge, and would keep their batches alive.
            if class == Class::Small && !self.arena.fences_every_free() {
                ranges.extend(self.free_list.covered_by(&fences, class, owner));
            }
        }
        let (tlsf, mut any) = (self.arena.heap().tlsf(class), false);
        self.free_list.remove(&ranges, |range| {
            tlsf.insert(range);
            any = true;
        });
        Ok(any)
    }
}
