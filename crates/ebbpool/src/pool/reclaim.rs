//! Getting dead blocks back from a collector: early, when pressure is high, and on the way to an out-of-memory error.
//!
//! Streams share no counter. So each arena has a mark, at its share of the way to high pressure, and a request that would
//! pass it leaves the warm path to look at the whole pool.

use std::sync::Arc;
use std::time::Duration;

use crate::block::Block;
use crate::error::{Error, OutOfMemory, Result};
use crate::pacing::Pacer;
use crate::stream::Stream;

use super::Shared;
use super::arena::Identity;
use super::hooks::{self, Collecting, Collection};
use super::request::Request;
use super::turn::Turn;

/// While pressure is high, it is looked at again after one part in this many of the capacity.
const STEP: u64 = 64;

/// How often a request starts the ladder again because other threads took what it freed.
const ROUNDS: usize = 16;

#[derive(Default)]
pub(super) struct Reclaim {
    pacer: Pacer,
    /// Whether arenas have marks.
    pub watching: bool,
    /// The most that has been seen live since the marks were lowered.
    highest: u64,
    pub collections: u64,
    pub early_collections: u64,
    pub time: Duration,
    pub early_time: Duration,
}

impl Turn<'_> {
    pub fn watch_pressure(&mut self) {
        self.reclaim.watching = self.policy.pressure < 1.0;
        self.lower_marks();
    }

    /// Makes every stream look at the pressure again. Marks only rise by themselves.
    pub fn lower_marks(&mut self) {
        if self.reclaim.watching {
            self.lower_all_marks();
        }
    }

    fn lower_all_marks(&mut self) {
        self.reclaim.highest = 0;
        for &slot in &self.occupied {
            self.arenas().lock(slot).pressure_mark = i64::MIN;
        }
    }

    /// The bytes by which `live` is short of high pressure.
    fn leeway(&self, live: u64) -> u64 {
        ((self.capacity() as f64 * self.policy.pressure) as u64).saturating_sub(live)
    }
}

impl Shared {
    /// Starts afresh or collects if that is due, for a request that would pass its arena's mark or has no arena, and
    /// sets the next mark.
    #[cold]
    pub(super) fn relieve(&self, size: u64, stream: &Stream, identity: Identity) {
        // The mark stays low, so that each of a hook's allocations is counted.
        if hooks::is_running() || self.meter.device.captures().is_announced() {
            return;
        }
        let mut turn = self.turn();
        if let Some(tenant) = self.find(stream, identity).map(|arena| arena.tenant) {
            turn.charge(&self.arenas, tenant, size);
        }
        if self.find(stream, identity).is_some_and(|mut arena| arena.take_look()) {
            turn.start_afresh_if_empty();
        }
        let room = turn.reclaim.watching.then(|| size + self.look(&mut turn, size));
        if let Some(mut arena) = self.find(stream, identity) {
            let mark = room.map_or(i64::MAX, |room| arena.tally.live.saturating_add_unsigned(room));
            arena.set_pressure_mark(mark);
        }
    }

    /// Collects if that is due, and returns each stream's share of the way from `size` more bytes to the next look.
    fn look(&self, turn: &mut Turn<'_>, size: u64) -> u64 {
        let is_due = |turn: &Turn<'_>| turn.reclaim.pacer.allows(self.meter.device.clock().now());
        let mut live = turn.census(&self.arenas) + size;
        if turn.leeway(live) == 0 && is_due(turn) {
            turn.unlocked(|| {
                // Another thread may have collected since we asked.
                let right = self.hooks.begin(Collection::Early).filter(|_| is_due(&self.turn()));
                right.map(|right| self.collect(&right, Collection::Early))
            });
            live = turn.census(&self.arenas) + size;
        }
        let share = turn.leeway(live).max(turn.capacity() / STEP) / turn.occupied.len().max(1) as u64;
        // The others' shares are of a longer way. Only a new high cuts them, or streams that take turns would never be warm.
        if live > turn.reclaim.highest {
            turn.reclaim.highest = live;
            for mut arena in turn.occupied.iter().map(|&slot| self.arenas.lock(slot)) {
                arena.pressure_mark = arena.pressure_mark.min(arena.tally.live.saturating_add_unsigned(share));
            }
        }
        share
    }

    fn collect(&self, collecting: &Collecting<'_>, collection: Collection) {
        let (clock, mut turn) = (self.meter.device.clock(), self.turn());
        turn.lower_all_marks();
        let before = turn.census(&self.arenas);
        drop(turn);
        let start = clock.now();
        collecting.run(collection);
        let (end, mut turn) = (clock.now(), self.turn());
        let (freed, capacity) = (before.saturating_sub(turn.census(&self.arenas)), turn.capacity());
        let (reclaim, took) = (&mut turn.reclaim, end - start);
        reclaim.collections += 1;
        reclaim.time += took;
        if collection == Collection::Early {
            reclaim.early_collections += 1;
            reclaim.early_time += took;
            reclaim.pacer.collected(end, took, freed, capacity);
        }
        turn.lower_marks();
    }

    /// A miss, and if that finds no memory, each hook in turn and another try.
    #[cold]
    pub(super) fn miss_or_reclaim(
        self: &Arc<Self>,
        request: Request,
        stream: &Stream,
        identity: Identity,
    ) -> Result<Block> {
        let mut outcome = self.miss(request, stream, identity);
        // A finalizer could end a capture.
        if self.meter.device.captures().is_announced() {
            return outcome.inspect_err(|error| self.count(error));
        }
        if lack(&outcome).is_some() && self.turn().reap_all_graphs(&self.arenas) {
            outcome = self.miss(request, stream, identity);
        }
        for _ in 0..ROUNDS {
            let Some(allocations) = lack(&outcome).and_then(|_| self.worth_collecting(request)) else { break };
            for collection in [Collection::Quick, Collection::Full] {
                let Some(collecting) = lack(&outcome).and_then(|_| self.hooks.begin(collection)) else { break };
                if collecting.waited {
                    outcome = self.miss(request, stream, identity);
                }
                if lack(&outcome).is_some() {
                    self.collect(&collecting, collection);
                    outcome = self.miss(request, stream, identity);
                }
            }
            if lack(&outcome).is_none() || self.worth_collecting(request) == Some(allocations) {
                break;
            }
        }
        for callback in lack(&outcome).map(|_| self.hooks.callbacks()).unwrap_or_default() {
            let Some(lack) = lack(&outcome) else { break };
            hooks::run(|| callback(lack));
            outcome = self.miss(request, stream, identity);
        }
        outcome.inspect_err(|error| self.count(error))
    }

    /// Counts an allocation's last error.
    pub(super) fn count(&self, error: &Error) {
        self.turn().failed_allocations += u64::from(matches!(error, Error::OutOfMemory(_)));
    }

    /// The error for a size that no device has.
    pub(super) fn refuse(&self, size: u64) -> Error {
        let mut turn = self.turn();
        turn.failed_allocations += 1;
        turn.out_of_memory(&self.arenas, size)
    }

    /// The count of allocations so far, other than by hooks, unless no collection could make room for `request`.
    fn worth_collecting(&self, request: Request) -> Option<u64> {
        let turn = self.turn();
        let allocations = || turn.stats(&self.arenas).allocations.wrapping_sub(self.hooks.own_allocations());
        (request.size <= turn.policy.most && self.hooks.has_collector()).then(allocations)
    }
}

fn lack(outcome: &Result<Block>) -> Option<&OutOfMemory> {
    if let Err(Error::OutOfMemory(lack)) = outcome { Some(lack) } else { None }
}
