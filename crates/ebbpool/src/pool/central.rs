//! What the streams share: the held memory, and the free ranges that are in no arena.
//!
//! Locks are taken in this order: `Central`, the directory of raw streams, arenas, the supply of events.
//! Only the holder of `Central` may lock two arenas at once.

use std::collections::{BTreeSet, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use crate::chunks::Chunks;
use crate::meter::Meter;
use crate::order::{Events, Fence, Fences, Source, Tenant, Timeline};
use crate::pages::{Pages, ViewId};
use crate::range::Range;

use super::arena::Arena;
use super::ebb::Ebb;
use super::graphs::Graphs;
use super::policy::{self, Policy};
use super::quota::Account;
use super::ration::{Drains, Mappings};
use super::reclaim::Reclaim;
use super::relocate::Packed;
use super::request::Class;
use super::stats::Tally;
use super::table::Arenas;
use super::turn::Transfers;
use super::unowned::{Batch, Unowned};
use super::views::View;

pub(super) struct Central {
    pub meter: Arc<Meter>,
    pub events: Arc<Events>,
    pub policy: Policy,
    /// One of these two stays empty.
    pub pages: Pages,
    pub chunks: Chunks<Class>,
    pub transfers: Transfers,
    pub ebb: Ebb,
    pub packed: Packed,
    pub reclaim: Reclaim,
    pub graphs: Graphs,
    /// Fences on all streams at once.
    device_timeline: Timeline,
    /// What was held and what the device had free, together, when it was last asked.
    pub reachable: u64,
    pub unowned: Unowned,
    /// The slots whose arenas have a stream.
    pub occupied: BTreeSet<usize>,
    /// How many streams there have been.
    pub tenants: u64,
    /// Views that are out of use, and are unmapped once their fences pass.
    retired_views: VecDeque<View>,
    /// The tally of the streams that are gone.
    pub departed: Tally,
    /// The most that is known to have been live at once: never above the true peak, nor above what a release left.
    pub demand: u64,
    /// As of the last census.
    pub allocations: u64,
    /// The count of allocations before which the pool does not start afresh.
    pub next_fresh_start: u64,
    pub mappings: Mappings,
    pub drains: Drains,
    /// A fence that a brief wait gave up on, and the time that such waits have wasted since.
    pub late: Option<(Fence, Duration)>,
    /// One for each client.
    pub accounts: Vec<Account>,
    /// Never below the true peak, as of the last census.
    pub peak_live: u64,
    pub peak_held: u64,
    /// The bytes grown for small blocks.
    pub small_bytes: u64,
    pub failed_allocations: u64,
    pub pages_moved: u64,
    pub released_bytes: u64,
}

impl Central {
    pub fn new(meter: Arc<Meter>, policy: Policy, shareable: bool) -> Self {
        let events = Events::new(meter.clone());
        Self {
            device_timeline: Timeline::new(Tenant::DEVICE, Source::Marks, events.clone()),
            events,
            reclaim: Reclaim::default(),
            graphs: Graphs::default(),
            reachable: u64::MAX,
            pages: Pages::new(meter.clone(), policy.most, shareable),
            chunks: Chunks::new(),
            transfers: Transfers::default(),
            ebb: Ebb::default(),
            packed: Packed::default(),
            meter,
            policy,
            unowned: Unowned::default(),
            occupied: BTreeSet::new(),
            tenants: 0,
            retired_views: VecDeque::new(),
            departed: Tally::default(),
            demand: 0,
            allocations: 0,
            next_fresh_start: 0,
            mappings: Mappings::default(),
            drains: Drains::default(),
            late: None,
            accounts: Vec::new(),
            peak_live: 0,
            peak_held: 0,
            small_bytes: 0,
            failed_allocations: 0,
            pages_moved: 0,
            released_bytes: 0,
        }
    }

    /// Brings the peaks up to date, and returns the live bytes.
    pub fn census(&mut self, arenas: &Arenas) -> u64 {
        let mut locked: Vec<_> = self.occupied.iter().map(|&slot| arenas.lock(slot)).collect();
        let (mut sum, mut active) = (self.departed, 2 * usize::from(self.departed.restart()));
        for arena in &mut locked {
            sum.add(&arena.tally);
            active += usize::from(arena.tally.restart());
        }
        // The streams' peaks add up to the true one if only one stream did anything.
        let peak = (sum.highest() as u64).min(self.peak_held);
        self.ebb.saw_live(sum.peak as u64);
        (self.peak_live, self.allocations) = (self.peak_live.max(peak), sum.allocations);
        self.demand = self.demand.max(if active > 1 { sum.live as u64 } else { peak.min(self.held()) });
        sum.live as u64
    }

    /// Does all that needs no waiting: takes in deferred frees, and acts on the fences that have passed.
    pub fn settle(&mut self, arenas: &Arenas) {
        let mut next = self.occupied.first().copied();
        while let Some(slot) = next {
            self.take_deferred(arenas, slot);
            next = self.occupied.range(slot + 1..).next().copied();
        }
        self.reap_graphs(arenas);
        self.poll();
        self.unmap_retired_views();
        let _ = self.pages.do_chores();
    }

    /// Makes ready the free ranges whose fences have passed, and starts the hand-over that others wait for.
    pub fn poll(&mut self) {
        self.events.record_handover();
        self.unowned.poll();
    }

    /// Takes in the blocks that were freed on `slot`'s stream and could not go straight back to its heap.
    ///
    /// Each waits for that stream, and also for the one that allocated it: the freeing stream need never have
    /// waited for the block's previous owner.
    pub fn take_deferred(&mut self, arenas: &Arenas, slot: usize) {
        let mut arena = arenas.lock(slot);
        if arena.deferred.is_empty() {
            return;
        }
        // Drained, not taken, so that the warm path keeps the vector.
        let mut deferred: Vec<_> = arena.deferred.drain(..).collect();
        let (tenant, shared) = (arena.tenant, (!arena.fences_every_free()).then(|| arena.fence()));
        drop(arena);
        if shared.is_some() {
            deferred.sort_by_key(|freed| freed.block.tenant);
        }
        for group in deferred.chunk_by(|a, b| shared.is_some() && a.block.tenant == b.block.tenant) {
            let allocator = group[0].block.tenant;
            let mut home = arenas.lock(allocator.slot());
            let freer = shared.clone().unwrap_or_else(|| group[0].fence.clone());
            let is_covered = allocator == tenant && !tenant.hands_over();
            let previous = if is_covered { None } else { home.fence_of(allocator, &self.events) };
            let fences: Fences = freer.into_iter().chain(previous).collect();
            let mut batch = Batch::new(fences.clone());
            for freed in group {
                let class = Class::of(freed.block.size);
                home.heap.evict(freed.block.ticket, class, &fences, |range| batch.insert(class, range));
            }
            self.unowned.add(batch);
        }
    }

    /// Takes `arena`'s free ranges that have at least `min` bytes and overlap `span`, behind a fence on its
    /// stream. Says whether there were any.
    pub fn collect(&mut self, arena: &mut Arena, classes: &[Class], min: u64, span: Range) -> bool {
        let mut batch = None;
        for &class in classes {
            let free = arena.heap.fit(class).free_ranges(min);
            let listing: Vec<_> = free.filter(|free| free.range.overlap(span).is_some()).collect();
            if !listing.is_empty() {
                let batch = batch.get_or_insert_with(|| Batch::new(arena.fence().into_iter().collect()));
                arena.heap.fit(class).surrender(&listing, |range| batch.insert(class, range));
            }
        }
        batch.map(|batch| self.unowned.add(batch)).is_some()
    }

    /// Takes in every free range of every stream.
    pub fn collect_all(&mut self, arenas: &Arenas) {
        self.settle(arenas);
        for slot in self.occupied.clone() {
            self.collect(&mut arenas.lock(slot), &Class::ALL, 0, Range::ALL);
        }
    }

    /// A fence for memory whose last use is not known.
    pub fn device_fence(&mut self) -> Fence {
        self.device_timeline.fence_device()
    }

    /// Retires `arena`'s idle views, oldest first, until at most `keep` are left.
    pub fn retire_views(&mut self, arena: &mut Arena, keep: usize) {
        let mut fence = None;
        while let Some(mut view) = arena.heap.views.evict(keep, policy::IDLE_VIEW_SPAN * self.held()) {
            view.fences.extend(fence.get_or_insert_with(|| arena.fence()).clone());
            self.retired_views.push_back(view);
        }
    }

    /// Keeps new blocks out of views that have lost some of their memory.
    pub fn spoil_views(&mut self, arenas: &Arenas, mut ids: Vec<ViewId>) {
        ids.sort_unstable();
        for mut arena in arenas.all().take_while(|_| !ids.is_empty()).map(|arena| arena.lock()) {
            arena.heap.views.spoil(&ids);
            self.retire_views(&mut arena, policy::IDLE_VIEWS);
        }
    }

    /// Stops at the first view that must still wait, and sends it to the back so that it holds up no other.
    fn unmap_retired_views(&mut self) {
        while let Some(mut view) = self.retired_views.pop_front() {
            if !view.fences.settle(Fence::poll) {
                return self.retired_views.push_back(view);
            }
            // SAFETY: the view has no block and is in no arena, and its users' fences have passed.
            unsafe { self.pages.unmap_view(view.id, view.range) };
        }
    }

    /// A fence for `tenant`'s thread to wait for, if its stream is so far behind that retired views pile up.
    pub fn backlog(&self, tenant: Tenant) -> Option<Fence> {
        let fences = self.retired_views.iter().flat_map(|view| view.fences.iter());
        let mut own = fences.filter(|fence| fence.tenant() == tenant && !fence.known_passed());
        own.clone().nth(policy::RETIRED_VIEWS).and(own.next()).cloned()
    }

    /// The fences of all the queued work that may use a free range or a retired view.
    pub fn outstanding(&self) -> Vec<Fence> {
        let views = self.retired_views.iter().map(|view| &view.fences);
        self.unowned.batches().map(|batch| &batch.fences).chain(views).flat_map(Fences::iter).cloned().collect()
    }
}
