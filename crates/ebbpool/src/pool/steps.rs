//! The order in which the slow path looks for memory. Each step costs more than the one before.
//!
//! A wait that is queued on a stream ends its overlap with others, and can deadlock behind a send. So while the pool can
//! grow, only the host waits, and only briefly. That bounds the memory of a host that is far ahead of the device.

use std::time::Duration;

use super::placer::{Found, Job, Placer, Stop};
use super::state::State;
use super::{drain, quota};
use crate::backing::{Backing, GrowthPlan};
use crate::base::Range;
use crate::central::{RangeFilter, steal, transfer};
use crate::policy::{CLIENT_ALIGN, Class, ClassLimits, Release};
use crate::stream::Fence;
use crate::tlsf::MIN_ALIGN;
use crate::tuning::{
    BRIEF_WAIT, BUSY_REMAP_FACTOR, EXCHANGE_DIVISOR, FEW_STREAMS, FRAGMENT_BYTES, MANY_STREAMS_DIVISOR,
};

/// Returns from the caller if this found a block.
macro_rules! attempt {
    ($step:expr) => {
        if let Some(block) = $step? {
            return Ok(Some(block));
        }
    };
}

/// What has happened since one request's first search.
#[derive(Default, Clone, Copy)]
pub(super) struct Progress {
    /// Whether the upstream has just refused a chunk.
    pub refused: bool,
    /// Whether large handles have been released for it, as far as that was possible.
    pub exchanged: bool,
    /// How long ago its first brief wait began.
    pub waited: Option<Duration>,
}

/// One run through the steps, under the state lock.
pub(super) struct Steps<'a> {
    state: &'a mut State,
    job: Job,
    progress: Progress,
    /// The request's own class, with no wait.
    own_class: RangeFilter,
    /// Not while the pool holds just its initial size, which is used up first.
    grows_freely: bool,
    /// Whether the request must keep off the large class's handles for as long as there is another way.
    would_pin: bool,
}

impl<'a> Steps<'a> {
    const FOR_PAGES: [fn(&mut Self) -> Found; 13] = [
        Self::refill,
        Self::update_demand,
        Self::steal,
        Self::use_other_class,
        Self::grow_to_target_or_remap,
        Self::grow_to_no_wait_limit,
        Self::wait_briefly,
        Self::remap_while_busy,
        Self::grow_to_growth_limit,
        Self::exchange_handles,
        Self::remap_fragments,
        Self::wait_for_oldest,
        Self::wait_and_remap_fragments,
    ];

    /// Chunks cannot be remapped. But free ones that are too short can go upstream, and a longer one come back.
    const FOR_CHUNKS: [fn(&mut Self) -> Found; 10] = [
        Self::refill,
        Self::update_demand,
        Self::steal,
        Self::grow_to_no_wait_limit,
        Self::wait_briefly,
        Self::use_other_class,
        Self::grow_to_growth_limit,
        Self::exchange_chunks,
        Self::wait_for_oldest,
        Self::wait_and_exchange_chunks,
    ];

    /// `None` means out of memory.
    pub fn run(state: &'a mut State, job: Job, progress: Progress) -> Found {
        let steps: &[_] = if state.backing.upstream().is_some() { &Self::FOR_CHUNKS } else { &Self::FOR_PAGES };
        let own_class = RangeFilter::new(job.owner, job.request.class, job.request.class.min_useful_len());
        let mut search = Self { state, job, progress, own_class, grows_freely: false, would_pin: false };
        steps.iter().find_map(|step| step(&mut search).transpose()).transpose()
    }

    /// Memory that is in no arena, or that has come free since the pool last looked.
    fn refill(&mut self) -> Found {
        let own_class = self.own_class;
        if !quota::reserve(self.state, self.job.owner, self.job.request.size) {
            return Err(Stop::OverLimit);
        }
        attempt!(self.placer().refill(own_class));
        drain::process(self.state);
        self.placer().coalesce(own_class)
    }

    fn update_demand(&mut self) -> Found {
        let State { demand, streams, backing, config, .. } = self.state;
        let wanted = demand.census_on_device(streams, backing) + self.job.request.size;
        self.job.demand = demand.bytes().max(wanted);
        self.grows_freely = backing.held() == 0 || backing.held() > backing.floor();
        // The pool has one budget of short blocks. An arena gets what the others have left, and never nothing.
        let limits = backing.class_limits(&self.job.config, self.job.demand);
        let others: u64 = streams
            .each()
            .filter(|arena| arena.owner() != self.job.owner)
            .map(|mut arena| arena.heap().short_blocks())
            .sum();
        let short_blocks = limits.short_blocks.saturating_sub(others).max(limits.short_blocks / 8);
        streams.arenas().lock(self.job.owner.slot()).heap().set_limits(ClassLimits { short_blocks, ..limits });
        self.would_pin = self.job.request.class == Class::Small && limits.short > limits.small && self.grows_freely;
        if wanted > config.hard_limit { Err(Stop::OverLimit) } else { Ok(None) }
    }

    /// Other streams' memory whose fence has passed. A stream that has spent its steal budget grows first.
    fn steal(&mut self) -> Found {
        let (own_class, Job { request, owner, demand, .. }) = (self.own_class, self.job);
        if self.state.streams.slots().len() > FEW_STREAMS && self.grows_freely {
            attempt!(self.grow(self.no_wait_limit().min(demand + demand / MANY_STREAMS_DIVISOR)));
        }
        let State { streams, free_list, backing, .. } = &*self.state;
        let (victims, span) = steal::victims(streams, free_list, backing, own_class, request);
        if victims.is_empty() {
            return Ok(None);
        }
        if !streams.arenas().lock(owner.slot()).try_spend_steal_budget() {
            attempt!(self.grow_to_no_wait_limit());
        }
        self.flush(victims, &[request.class], own_class.min, |_, range| range.overlap(span).is_some());
        self.placer().coalesce(own_class)
    }

    /// The other size class's memory, if the pool holds much and much of that is idle. A small block takes back only the
    /// pages that the large class has borrowed. If there are none, large handles go, and new pages take their place.
    fn use_other_class(&mut self) -> Found {
        let Job { request, owner, config, demand, .. } = self.job;
        let State { streams, free_list, backing, .. } = &*self.state;
        let (held, small_bytes) = (backing.held(), backing.totals().small_bytes);
        let apart = match self.state.demand.may_borrow(request.class) {
            true => config.separate_classes_limit(demand),
            false => self.no_wait_limit(),
        };
        if self.grows_freely && held + request.len <= apart {
            return Ok(None);
        }
        let (other, mut slots) = (request.class.other(), steal::candidates(streams, owner, request));
        slots.push(owner.slot());
        let central = free_list.ranges(RangeFilter::new(owner, other, FRAGMENT_BYTES).with_waits()).map(Range::len);
        let idle = slots.iter().map(|&slot| steal::idle_bytes(streams, slot, other)).chain(central).sum();
        let is_much = !self.grows_freely || config.should_use_other_class(request, idle, held, small_bytes);
        if is_much {
            self.state.demand.count_borrowing(request.class);
        }
        if self.would_pin {
            attempt!(self.take_back_pages(slots.clone(), &[Class::Large]));
        }
        if !is_much {
            return Ok(None);
        } else if self.exchanges_handles() {
            return self.stop_to_release_large(None);
        }
        self.flush(slots, &[other], FRAGMENT_BYTES, |_, _| true);
        let both_classes = RangeFilter { class: None, ..self.own_class };
        attempt!(self.placer().coalesce(both_classes));
        let may_remap = self.state.backing.upstream().is_none() && self.target_footprint(1).is_some();
        Ok(may_remap.then(|| self.placer().remap(RangeFilter { min: FRAGMENT_BYTES, ..both_classes }).ok()?).flatten())
    }

    /// Growth up to the target footprint, and past that an alias of memory that needs no wait. The alias only saves memory,
    /// so its errors are ignored: a later step succeeds or reports the cause.
    fn grow_to_target_or_remap(&mut self) -> Found {
        let Some(target) = self.grows_freely.then(|| self.target_footprint(1)).flatten() else { return Ok(None) };
        attempt!(self.grow(target));
        Ok(self.remap_without_waiting().unwrap_or(None))
    }

    fn remap_without_waiting(&mut self) -> Found {
        let (scattered, limit) = (RangeFilter { min: FRAGMENT_BYTES, ..self.own_class }, self.no_wait_limit());
        let Job { request, owner, config, .. } = self.job;
        attempt!(self.placer().remap(scattered));
        self.flush(steal::candidates(&self.state.streams, owner, request), &[request.class], FRAGMENT_BYTES, |_, _| {
            true
        });
        self.placer().grow_and_remap(scattered, limit, config.headroom)
    }

    fn grow_to_no_wait_limit(&mut self) -> Found {
        if self.grows_freely { self.grow(self.no_wait_limit()) } else { Ok(None) }
    }

    fn wait_briefly(&mut self) -> Found {
        self.stop_for_brief_wait(self.own_class, false)
    }

    /// While the device has work queued it does not wait for a mapping, so aliases have a larger budget.
    fn remap_while_busy(&mut self) -> Found {
        let is_busy = self.state.free_list.pending_batches() > 0 || self.progress.waited.is_some();
        if !is_busy || self.target_footprint(BUSY_REMAP_FACTOR).is_none() {
            return Ok(None);
        }
        let (scattered, Job { config, demand, .. }) = (RangeFilter { min: FRAGMENT_BYTES, ..self.own_class }, self.job);
        if let Ok(Some(block)) = self.remap_own_class(self.own_class) {
            return Ok(Some(block));
        }
        self.stop_for_brief_wait(scattered, true)?;
        Ok(self.placer().grow_and_remap(scattered, config.growth_limit(demand), config.headroom).unwrap_or(None))
    }

    fn grow_to_growth_limit(&mut self) -> Found {
        self.grow(self.job.config.growth_limit(self.job.demand))
    }

    /// Where the pool cannot grow, a small block first has wholly free large handles make room for its pages.
    fn exchange_handles(&mut self) -> Found {
        if !self.exchanges_handles() {
            return Ok(None);
        }
        attempt!(self.take_back_pages(self.all_slots(), &Class::ALL));
        let timeout = self.state.free_list.remaining(BRIEF_WAIT);
        self.stop_to_release_large(timeout)
    }

    /// Every last fragment that needs no wait, with whatever growth is still allowed. A wait for memory that is still in use
    /// after all that might never end, so the device's headroom comes first.
    fn remap_fragments(&mut self) -> Found {
        if self.room() == 0 {
            return Ok(None);
        }
        attempt!(self.remap_all(self.own_class));
        if self.state.free_list.pending_batches() > 0 { self.take_headroom(self.own_class) } else { Ok(None) }
    }

    /// The pool cannot grow, so the request waits for as long as it takes.
    fn wait_for_oldest(&mut self) -> Found {
        self.oldest_first(self.own_class.with_waits(), false)
    }

    fn wait_and_remap_fragments(&mut self) -> Found {
        attempt!(self.remap_all(self.own_class.with_waits()));
        self.take_headroom(self.own_class.with_waits())
    }

    fn exchange_chunks(&mut self) -> Found {
        if self.room() == 0 || self.progress.refused { Ok(None) } else { self.exchange(self.own_class) }
    }

    fn wait_and_exchange_chunks(&mut self) -> Found {
        self.exchange(self.own_class.with_waits())
    }

    fn exchange(&mut self, filter: RangeFilter) -> Found {
        let (all, owner) = (RangeFilter { class: None, min: MIN_ALIGN, ..filter }, self.job.owner);
        self.flush_all(&Class::ALL, MIN_ALIGN);
        attempt!(self.oldest_first(all, false));
        self.stop_for_brief_wait(all, false)?;
        let State { streams, free_list, graphs, backing, .. } = &*self.state;
        let may_wait =
            filter.waits > 0 || !owner.is_client_arena() && free_list.fences_over(&[Range::ALL], owner).is_empty();
        let is_capturing = graphs.is_capturing() || streams.events().is_capturing();
        if may_wait && !is_capturing && !transfer::free_segments(streams, free_list, backing, 0).is_empty() {
            return Err(Stop::ReleaseChunks);
        }
        self.grow(self.job.config.hard_limit)
    }

    /// Remaps free pages: of the request's class, then of both, then with every fragment.
    fn remap_all(&mut self, filter: RangeFilter) -> Found {
        attempt!(self.remap_own_class(filter));
        for min in [FRAGMENT_BYTES, MIN_ALIGN] {
            let (all, config) = (RangeFilter { class: None, min, ..filter }, self.job.config);
            self.flush_all(&Class::ALL, min);
            attempt!(self.oldest_first(all, true));
            self.stop_for_brief_wait(all, true)?;
            attempt!(self.placer().grow_and_remap(all, config.hard_limit, config.headroom));
        }
        Ok(None)
    }

    fn remap_own_class(&mut self, filter: RangeFilter) -> Found {
        self.flush_all(&[self.job.request.class], FRAGMENT_BYTES);
        self.oldest_first(RangeFilter { min: FRAGMENT_BYTES, ..filter }, true)
    }

    fn take_headroom(&mut self, filter: RangeFilter) -> Found {
        let limit = self.job.config.hard_limit;
        self.placer().grow_and_remap(RangeFilter { class: None, min: MIN_ALIGN, ..filter }, limit, 0)
    }

    /// Serves the request behind the fewest waits that `filter` allows.
    fn oldest_first(&mut self, filter: RangeFilter, remapping: bool) -> Found {
        let (mut placer, serve) = (self.placer(), if remapping { Placer::remap } else { Placer::coalesce });
        attempt!(serve(&mut placer, RangeFilter { waits: 0, ..filter }));
        placer.fewest_waits(filter, remapping).map_or(Ok(None), |filter| serve(&mut placer, filter))
    }

    /// Asks for a brief wait, if that would serve the request where the pool would otherwise grow.
    fn stop_for_brief_wait(&mut self, filter: RangeFilter, remapping: bool) -> Found {
        let (Job { request, owner, config, demand, .. }, room) = (self.job, self.room());
        let State { free_list, backing, .. } = self.state;
        if filter.waits > 0 || room < request.len || free_list.pending_batches() == 0 {
            return Ok(None);
        }
        let timeout = if owner.is_client_arena() { BRIEF_WAIT } else { config.wait_timeout(backing.held(), demand) };
        let Some(timeout) = free_list.remaining(timeout).filter(|&left| self.progress.waited < Some(left)) else {
            return Ok(None);
        };
        let accepts: fn(&Fence) -> bool = match self.state.demand.may_wait_globally() {
            true => Fence::has_event,
            false => |fence| fence.has_event() && !fence.owner().is_client_arena(),
        };
        let filter = self.placer().fewest_waits(RangeFilter { accepts, ..filter.with_waits() }, remapping);
        let fences = filter.map(|filter| self.state.free_list.fences_within(filter)).unwrap_or_default();
        if fences.iter().any(|fence| fence.owner().is_client_arena()) {
            self.state.demand.count_global_wait();
        }
        if fences.is_empty() { Ok(None) } else { Err(Stop::BriefWait(fences, timeout)) }
    }

    /// Serves the request from new memory, if held memory stays within `ceiling`.
    fn grow(&mut self, ceiling: u64) -> Found {
        let (own_class, backing, Job { request, owner, config, .. }) = (self.own_class, &self.state.backing, self.job);
        if backing.upstream().is_none() {
            return self.placer().grow(own_class, ceiling);
        }
        let (min_len, best) = config.chunk_lens(request, backing.held());
        let len = best.min(backing.room_under(ceiling) / min_len * min_len);
        let align = request.align.max(if owner.is_client_arena() { CLIENT_ALIGN } else { MIN_ALIGN });
        let plan = GrowthPlan { class: request.class, len, min_len, align, at: None, handle_len: len };
        if self.progress.refused || len == 0 { Ok(None) } else { Err(Stop::AddChunk(plan)) }
    }

    /// Serves a small block from pages of its own class, wherever `slots` have them among `classes`.
    fn take_back_pages(&mut self, slots: Vec<usize>, classes: &[Class]) -> Found {
        self.flush(slots, classes, FRAGMENT_BYTES, |backing, range| backing.class_of(range) == Class::Small);
        let pages = RangeFilter { class: None, may_pin: false, ..self.own_class };
        self.placer().take_all(pages)
    }

    fn exchanges_handles(&self) -> bool {
        self.would_pin && self.job.config.release != Release::Never
    }

    fn stop_to_release_large(&self, timeout: Option<Duration>) -> Found {
        let bytes = self.job.request.len.max(self.state.backing.totals().small_bytes / EXCHANGE_DIVISOR);
        if self.progress.exchanged { Ok(None) } else { Err(Stop::ReleaseLarge(bytes, timeout)) }
    }

    fn flush_all(&mut self, classes: &[Class], min: u64) {
        self.flush(self.all_slots(), classes, min, |_, _| true);
    }

    fn all_slots(&self) -> Vec<usize> {
        self.state.streams.slots().iter().copied().collect()
    }

    /// Moves the free ranges of `classes` in `slots` to the central free list, except the heap that the request is for.
    fn flush(&mut self, slots: Vec<usize>, classes: &[Class], min: u64, wanted: impl Fn(&Backing, Range) -> bool) {
        let (own, State { streams, free_list, backing, .. }) = (self.job.owner.slot(), &mut *self.state);
        let others: Vec<_> = classes.iter().copied().filter(|&class| class != self.job.request.class).collect();
        for &slot in &slots {
            let mut arena = streams.arenas().lock(slot);
            let took =
                transfer::flush(&mut arena, free_list, if slot == own { &others } else { classes }, min, |range| {
                    wanted(backing, range)
                });
            // Only a pool that has needed an alias gains from a rebalance.
            if took && slot != own && backing.totals().pages_moved > 0 {
                arena.note_steal();
                streams.arenas().lock(own).note_steal();
            }
            // Its thread may have freed one block and allocated the next since the search began.
            drop(arena);
            transfer::drain_delayed_frees(streams, free_list, slot);
        }
        if !slots.is_empty() {
            free_list.poll();
        }
    }

    /// The target footprint, if this request has one and less than `factor` times the remap budget is spent.
    fn target_footprint(&mut self, factor: u64) -> Option<u64> {
        let (Job { request, config, demand, .. }, streams) = (self.job, self.state.streams.slots().len());
        config
            .target_footprint(request, demand, streams)
            .filter(|_| self.state.demand.may_remap(demand, streams, factor))
    }

    fn no_wait_limit(&self) -> u64 {
        self.job.config.no_wait_limit(self.job.demand, self.state.streams.slots().len())
    }

    fn room(&self) -> u64 {
        self.state.backing.room_under(self.job.config.hard_limit)
    }

    fn placer(&mut self) -> Placer<'_> {
        Placer::new(self.state, self.job)
    }
}
