//! Relocating: copying blocks out of sparse units, so that those can be released. `packing` chooses the moves.
//!
//! A block changes only after its copy is complete, so a failure at any step leaves it as it was.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use crate::backend::{Await, Work};
use crate::block::Block;
use crate::error::Result;
use crate::order::{Fence, Fences, Tenant};
use crate::packing::{self, Item, Layout, Plan, TOLERANCE};
use crate::range::{self, Range, RangeSet};
use crate::stream::Stream;

use super::arena::Identity;
use super::request::{Class, Request};
use super::turn::Turn;
use super::unowned::Batch;
use super::{Pool, Shared};

/// What one pass of [`Pool::relocate`] did.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Relocated {
    /// How many blocks have a new address.
    pub moved_blocks: u64,
    /// Their sizes. At 0, another pass like this one would do nothing.
    pub copied_bytes: u64,
    /// The blocks that were worth moving, but past the budget, or with no room to go to.
    pub skipped_bytes: u64,
    /// By how much less is held than before.
    pub released_bytes: u64,
    /// What is still held.
    pub held_bytes: u64,
}

/// The units that blocks were packed into. They are not emptied again, which is why the passes come to an end.
#[derive(Default)]
pub(super) struct Packed {
    /// Fresh ones, until they have more free bytes than this, which allows for the blocks that have moved out.
    settled: BTreeMap<Range, u64>,
    /// Those chosen for lack of room, until nothing more can move. That is a *round*.
    promoted: BTreeSet<Range>,
    /// How the last round began.
    round: Option<Round>,
}

#[derive(Clone, Copy)]
struct Round {
    held: u64,
    /// The live bytes, the bytes handed over, and the budget.
    task: [u64; 3],
}

impl Packed {
    /// A round that gained nothing is not followed by another at the same task, which might just undo it.
    fn may_promote(&self, now: Round) -> bool {
        !self.promoted.is_empty() || self.round.is_none_or(|last| now.held < last.held || now.task != last.task)
    }

    /// Only a free may unsettle a unit. Else a block that spans two could creep from page to page for ever.
    fn moved_out(&mut self, range: Range) {
        let units = self.settled.range_mut(..Range::new(range.end, 0)).rev();
        for (most, part) in units.map_while(|(unit, most)| Some((most, unit.overlap(range)?))) {
            *most += part.len();
        }
    }

    fn promote(&mut self, units: Vec<Range>, now: Round) {
        if self.promoted.is_empty() && !units.is_empty() {
            self.round = Some(now);
        }
        self.promoted.extend(units);
    }
}

impl Pool {
    /// Packs `blocks` together with their contents, and trims. **Their addresses may change**, and from then on they
    /// are as if allocated on `stream`. It waits for `stream`, and for the streams that allocated or freed the memory.
    ///
    /// One call copies at most `budget` bytes, and holds up to that much more meanwhile. Call it until it copies
    /// nothing. As for a free, work on the blocks on other streams must be ordered before this point on `stream`.
    /// After an error, every block has its contents, at the address that it now gives.
    ///
    /// ```
    /// # use ebbpool::{Device, Pool, Stream};
    /// # let device = Device::auto(0)?;
    /// # let (pool, stream) = (Pool::new(&device)?, Stream::new(&device)?);
    /// # let mut blocks = vec![pool.allocate(4096, &stream)?];
    /// while pool.relocate(&mut blocks, 256 << 20, &stream)?.copied_bytes > 0 {}
    /// # Ok::<(), ebbpool::Error>(())
    /// ```
    pub fn relocate<'b>(
        &self,
        blocks: impl IntoIterator<Item = &'b mut Block>,
        budget: u64,
        stream: &Stream,
    ) -> Result<Relocated> {
        let (shared, mut blocks) = (
            &self.shared,
            Vec::from_iter(blocks.into_iter().filter(|block| block.size > 0 && block.tenant != Tenant::GRAPH)),
        );
        blocks.iter().try_for_each(|block| shared.issuer.check(block))?;
        let identity = shared.identify(stream)?;
        shared.meter.device.captures().outside(|| Ok(()))?;
        let first = self.trim(0)?;

        let mut pass = Pass { shared, turn: shared.turn(), stream, identity, blocks: &mut blocks, moves: Vec::new() };
        let skipped = pass.place(budget).and_then(|skipped| pass.copy().map(|()| skipped));
        let (moved_blocks, copied_bytes) = pass.finish(skipped.is_ok());
        let skipped_bytes = skipped?;

        let held_bytes = self.trim(0)?.held_bytes;
        let released_bytes = (first.held_bytes + first.released_bytes).saturating_sub(held_bytes);
        Ok(Relocated { moved_blocks, copied_bytes, skipped_bytes, released_bytes, held_bytes })
    }
}

struct Pass<'a, 'b> {
    shared: &'a Arc<Shared>,
    turn: Turn<'a>,
    stream: &'a Stream,
    identity: Identity,
    blocks: &'a mut [&'b mut Block],
    /// The index of a block, and the one that is to take its place.
    moves: Vec<(usize, Block)>,
}

impl Pass<'_, '_> {
    /// Claims the new places, and returns the bytes skipped.
    fn place(&mut self, budget: u64) -> Result<u64> {
        let (arenas, policy) = (&self.shared.arenas, self.turn.policy);
        let homes = |block: &Block| arenas.lock(block.tenant.slot()).heap.homes(block.ticket, Class::of(block.size));
        let items: Vec<_> =
            self.blocks.iter().map(|block| Item { homes: homes(block), align: block.align() }).collect();
        // Each class's spill is rounded up to a page.
        let all_room = (self.turn.room_for(1, policy.most, 0)? / policy.page).saturating_sub(1) * policy.page;
        let task = [self.turn.census(arenas), items.iter().map(Item::len).sum(), budget];
        let (mut room, now) = (all_room, Round { held: self.turn.held(), task });
        loop {
            let Plan { placed, spilled, mut skipped, promoted, holes } =
                packing::plan(&self.layout()?, &items, budget, room, self.turn.packed.may_promote(now));
            self.claim(&placed)?;
            for class in Class::ALL {
                let group = spilled.iter().copied().filter(|&index| Class::of(self.blocks[index].size) == class);
                skipped += self.spill(class, group.map(|index| (index, &items[index])).collect(), &holes)?;
            }
            if !self.moves.is_empty() {
                self.turn.packed.promote(promoted, now);
                return Ok(skipped);
            } else if !spilled.is_empty() {
                room = spilled.iter().map(|&index| items[index].padded()).sum::<u64>() / 2;
            } else if !std::mem::take(&mut self.turn.packed.promoted).is_empty() {
                room = all_room;
            } else {
                return Ok(skipped);
            }
        }
    }

    /// Takes in every free range, so that the plan holds for as long as the lock does.
    fn layout(&mut self) -> Result<Layout> {
        self.turn.collect_all(&self.shared.arenas);
        self.turn.events.record_handover();
        // The host waits now, as it must not with the lock held. What is still in the way afterwards stays where it is.
        let slow: Vec<_> = self.turn.outstanding().into_iter().filter(|fence| !fence.can_be_queued()).collect();
        if !slow.is_empty() {
            self.turn.wait_unless_capturing(&slow)?;
        }
        let usable = self.turn.unowned.batches().filter(|batch| batch.fences.iter().all(Fence::can_be_queued));
        let mut free = usable.flat_map(|batch| batch.ranges(0)).collect();
        let mut units: Vec<_> = self.turn.units_over(Range::ALL).collect();
        range::merge(&mut free);
        units.reverse();
        let Packed { settled, promoted, .. } = &mut self.turn.packed;
        settled.retain(|&unit, &mut most| {
            units.binary_search(&unit).is_ok() && range::parts_in(unit, &free).map(Range::len).sum::<u64>() <= most
        });
        let stays = units.iter().map(|unit| settled.contains_key(unit) || promoted.contains(unit)).collect();
        Ok(Layout { units, free, stays })
    }

    /// Puts `group` side by side in fresh memory, or else returns its bytes.
    fn spill(&mut self, class: Class, group: Vec<(usize, &Item)>, holes: &RangeSet) -> Result<u64> {
        let need = group.iter().map(|(_, item)| item.padded()).sum();
        let fresh = if need > 0 { self.fresh(class, need, holes)? } else { None };
        let Some(fresh) = fresh else { return Ok(group.iter().map(|(_, item)| item.len()).sum()) };
        let mut end = fresh.at;
        let next = |(index, item): (usize, &Item)| {
            end = end.next_multiple_of(item.align) + item.len();
            (index, Range { at: end - item.len(), end })
        };
        self.claim(&group.into_iter().map(next).collect::<Vec<_>>())?;
        for unit in self.turn.units_over(fresh).collect::<Vec<_>>() {
            let free: u64 = self.turn.unowned.batches().map(|batch| batch.bytes_in(unit)).sum();
            self.turn.packed.settled.insert(unit, free + unit.len() / TOLERANCE);
        }
        Ok(0)
    }

    /// At least `need` unowned bytes in a row. They start in one of `holes` if new pages can follow it, so that
    /// one pass goes on where the last one stopped.
    fn fresh(&mut self, class: Class, need: u64, holes: &RangeSet) -> Result<Option<Range>> {
        let (turn, zone) = (&mut self.turn, class.zone());
        let (page, room) = (turn.policy.page, turn.room_under(turn.policy.most));
        let len = need.next_multiple_of(page);
        if turn.policy.chunked {
            let Some(request) = Request::new(len, 0).filter(|_| len <= room) else { return Ok(None) };
            return self.shared.fetch(turn, [len; 2], Request { class, ..request }, self.stream, self.identity);
        }
        let extension = |hole: Range| Range::new(hole.end, need.saturating_sub(hole.len()).next_multiple_of(page));
        let open = |&hole: &Range| hole.len() < need && turn.pages.room_at(zone, hole.end) >= extension(hole).len();
        let hole = holes.at_least(0).rev().find(open);
        let range = hole.map_or_else(|| turn.pages.find_room(zone, len, page), |hole| Ok(extension(hole)))?;
        let handle_len = turn.policy.handle_len(class, turn.demand);
        let grown = if range.len() <= room { turn.grow(class, range, handle_len)? } else { None };
        Ok(grown.map(|grown| Range { at: hole.unwrap_or(grown).at, ..grown }))
    }

    /// Makes each unowned target a block on the stream.
    fn claim(&mut self, targets: &[(usize, Range)]) -> Result<()> {
        let mut arena = self.shared.admit(&mut self.turn, self.stream, self.identity)?;
        let ranges: Vec<_> = targets.iter().map(|&(_, range)| range).collect();
        let fences = self.turn.unowned.fences_over(&ranges, arena.tenant);
        fences.iter().try_for_each(|fence| fence.order_before(self.stream.driver_stream()))?;
        self.turn.unowned.remove(&ranges, drop);
        for &(index, range) in targets {
            let (size, align) = (self.blocks[index].size, self.blocks[index].align());
            let request = Request { size, len: range.len(), align, class: Class::of(size) };
            let ticket = arena.heap.fit(request.class).insert_live(range);
            self.moves.push((index, arena.block((ticket, range.at), request)));
        }
        Ok(())
    }

    /// Copies every block, and waits. The old places then have no users left, not even their previous owners.
    /// The stream gets behind the previous owners of the blocks that stay, too.
    fn copy(&mut self) -> Result<()> {
        let (shared, stream) = (self.shared, self.stream.driver_stream());
        let allocators = BTreeSet::from_iter(self.blocks.iter().map(|block| block.tenant));
        let fence_of = |tenant: Tenant| shared.arenas.lock(tenant.slot()).fence_of(tenant, &self.turn.events);
        let fences: Fences = allocators.into_iter().filter_map(fence_of).collect();
        let (moves, blocks) = (&self.moves, &self.blocks);
        self.turn.unlocked(|| {
            fences.iter().try_for_each(|fence| fence.order_before(stream))?;
            for (index, new) in moves {
                let copy = Work::Copy { to: new.address(), from: Range::new(blocks[*index].address(), new.size) };
                // SAFETY: both are live, and the stream is behind their other users.
                unsafe { shared.meter.memory_call().submit(copy, stream) }?;
            }
            if moves.is_empty() { Ok(()) } else { shared.meter.fence_call().synchronize(Await::Stream(stream)) }
        })
    }

    /// Frees the old places if the blocks were `copied`, and else the new. Returns how many moved, and their bytes.
    fn finish(mut self, copied: bool) -> (u64, u64) {
        let unfinished: Option<Fence> = (!copied).then(|| self.turn.device_fence());
        let fences: Fences = unfinished.into_iter().collect();
        let (mut batch, mut moved) = (Batch::new(fences.clone()), (0, 0));
        for (index, mut spare) in self.moves {
            if copied {
                std::mem::swap(self.blocks[index], &mut spare);
                moved = (moved.0 + 1, moved.1 + spare.size);
            }
            let (class, mut arena) = (Class::of(spare.size), self.shared.arenas.lock(spare.tenant.slot()));
            arena.heap.evict(spare.ticket, class, &fences, |range| {
                batch.insert(class, range);
                if copied {
                    self.turn.packed.moved_out(range);
                }
            });
        }
        self.turn.unowned.add(batch);
        self.turn.ebb.moved();
        self.turn.watch();
        moved
    }
}
