//! Which arenas have a stream, and the counters of the streams that are gone. It is part of the pool's state.

use std::collections::BTreeSet;
use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::arena::Arena;
use super::counters::Counters;
use super::table::{ArenaGuard, ArenaTable};
use crate::resource::Block;
use crate::stream::{ClientId, EventPool, Fence, FenceSource, OwnerId, Running, Timeline};

pub(crate) struct StreamRegistry {
    arenas: Arc<ArenaTable>,
    events: Arc<EventPool>,
    device_timeline: Timeline,
    bound: BTreeSet<usize>,
    /// How many streams there have been.
    serial: u64,
    unbound: Counters,
    unbound_by_client: FxHashMap<ClientId, Counters>,
    over_soft_limit: bool,
    tagging: bool,
    offloading: bool,
}

impl StreamRegistry {
    pub fn new(arenas: Arc<ArenaTable>, events: Arc<EventPool>) -> Self {
        let device_timeline = Timeline::new(OwnerId::DEVICE, FenceSource::Marks, events.clone());
        let (bound, serial, unbound, unbound_by_client, over_soft_limit, tagging, offloading) = Default::default();
        Self {
            arenas,
            events,
            device_timeline,
            bound,
            serial,
            unbound,
            unbound_by_client,
            over_soft_limit,
            tagging,
            offloading,
        }
    }

    pub fn arenas(&self) -> &ArenaTable {
        &self.arenas
    }

    pub fn events(&self) -> &Arc<EventPool> {
        &self.events
    }

    /// A fence on all streams, for memory whose last use is not known.
    pub fn fence_device(&mut self) -> Fence {
        self.device_timeline.fence_device()
    }

    /// The slots whose arenas have a stream.
    pub fn slots(&self) -> &BTreeSet<usize> {
        &self.bound
    }

    /// Locks each of those arenas in turn.
    pub fn each(&self) -> impl Iterator<Item = ArenaGuard<'_>> {
        self.bound.iter().map(|&slot| self.arenas.lock(slot))
    }

    pub fn each_of(&self, client: ClientId) -> impl Iterator<Item = ArenaGuard<'_>> {
        self.each().filter(move |arena| arena.owner().client() == client)
    }

    pub fn bind(&mut self, arena: &mut Arena, slot: usize, on: Running<'_>) {
        self.serial += 1;
        self.bound.insert(slot);
        arena.bind(OwnerId::new(slot, self.serial).of(on.stream.caller().client), on, &self.events);
        arena.gate().set_over_soft_limit(self.over_soft_limit);
        arena.gate().set_tagging(self.tagging);
        arena.gate().set_offloading(self.offloading);
    }

    pub fn unbind(&mut self, arena: &mut Arena) {
        let (owner, counters) = (arena.owner(), arena.unbind());
        self.update_retired(owner, |retired| retired.add(&counters));
        self.bound.remove(&owner.slot());
    }

    /// Counts the free of a block whose stream is gone.
    pub fn count_retired_free(&mut self, block: &Block) {
        self.update_retired(block.owner, |retired| retired.freed(block.size));
    }

    fn update_retired(&mut self, owner: OwnerId, update: impl Fn(&mut Counters)) {
        update(&mut self.unbound);
        update(self.unbound_by_client.entry(owner.client()).or_default());
    }

    /// The counters of the streams that are gone: all of them, or one client's.
    pub fn unbound(&self, client: Option<ClientId>) -> Counters {
        client.map_or(self.unbound, |client| self.unbound_by_client.get(&client).copied().unwrap_or_default())
    }

    pub fn counters_of(&self, client: ClientId) -> Counters {
        let mut sum = self.unbound(Some(client));
        self.each_of(client).for_each(|mut arena| sum.add(arena.counters()));
        sum
    }

    /// The sum of all counters at one moment, and whether its peak is exact, as it is if only one stream did anything.
    pub fn census(&mut self) -> (Counters, bool) {
        let (mut sum, mut active) = (self.unbound, 2 * usize::from(self.unbound.end_census()));
        for arena in &mut Vec::from_iter(self.each()) {
            sum.add(arena.counters());
            active += usize::from(arena.counters().end_census());
        }
        (sum, active <= 1)
    }

    /// The sum of all counters. It holds up one stream at a time.
    pub fn sample(&mut self) -> Counters {
        let mut sum = self.unbound;
        self.unbound.end_sample();
        for mut arena in self.each() {
            sum.add(arena.counters());
            arena.counters().end_sample();
        }
        sum
    }

    /// Sends allocations down the slow path for just as long as a tag is open.
    pub fn set_tagging(&mut self, tagging: bool) {
        if std::mem::replace(&mut self.tagging, tagging) != tagging {
            self.each().for_each(|mut arena| arena.gate().set_tagging(tagging));
        }
    }

    /// Sends frees down the slow path for just as long as there are host pages.
    pub fn set_offloading(&mut self, offloading: bool) {
        if std::mem::replace(&mut self.offloading, offloading) != offloading {
            self.each().for_each(|mut arena| arena.gate().set_offloading(offloading));
        }
    }

    /// Sends frees down the slow path for just as long as the pool is `over` its soft limit.
    pub fn set_over_soft_limit(&mut self, over: bool) {
        if std::mem::replace(&mut self.over_soft_limit, over) != over {
            self.each().for_each(|mut arena| arena.gate().set_over_soft_limit(over));
        }
    }
}
