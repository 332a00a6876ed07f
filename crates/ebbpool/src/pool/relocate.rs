//! Relocating: copying blocks out of sparse segments, so that those can be released. `policy::defrag` chooses the moves.
//!
//! A block changes only after its copy is complete, so a failure at any step leaves it as it was.

use std::collections::BTreeSet;

use super::reports::Relocated;
use super::state::{PoolInner, State, StateGuard};
use super::{background, binding, drain, grow, release};
use crate::arena::class_of;
use crate::backing::GrowthPlan;
use crate::base::{Range, RangeSet, Result, range};
use crate::central::{Batch, transfer};
use crate::driver::{Await, Work};
use crate::policy::defrag::{Item, Plan, Round};
use crate::policy::{CLIENT_ALIGN, Class, Request, defrag};
use crate::resource::{Block, Wait};
use crate::stream::{Fences, OwnerId, Running, Stream, identity};
use crate::tlsf::MIN_ALIGN;

pub(super) fn relocate(
    pool: &PoolInner,
    mut blocks: Vec<&mut Block>,
    budget: u64,
    stream: &Stream,
) -> Result<Relocated> {
    blocks.retain(|block| block.size > 0 && block.owner != OwnerId::GRAPH);
    blocks.iter().try_for_each(|block| pool.arenas().resource_id().check(block))?;
    let on = identity::identify(pool.driver(), stream)?;
    pool.device().captures().outside(|| Ok(()))?;
    let first = release::trim(pool, 0, Wait::Yes)?;

    let mut pass = Pass { guard: pool.lock(), on, blocks, moves: Vec::new() };
    let skipped = pass.place(budget).and_then(|skipped| pass.copy().map(|()| skipped));
    let (moved_blocks, copied_bytes) = pass.finish(skipped.is_ok());
    let skipped_bytes = skipped?;

    let held_bytes = release::trim(pool, 0, Wait::Yes)?.held_bytes;
    let released_bytes = (first.held_bytes + first.released_bytes).saturating_sub(held_bytes);
    Ok(Relocated { moved_blocks, copied_bytes, skipped_bytes, released_bytes, held_bytes })
}

struct Pass<'a> {
    guard: StateGuard<'a>,
    on: Running<'a>,
    blocks: Vec<&'a mut Block>,
    /// The index of a block, and the one that is to take its place.
    moves: Vec<(usize, Block)>,
}

impl Pass<'_> {
    /// Claims the new places, and returns the bytes skipped.
    fn place(&mut self, budget: u64) -> Result<u64> {
        let State { streams, backing, demand, config, .. } = self.guard.parts();
        let ranges = |block: &Block| streams.arenas().lock(block.owner.slot()).heap().primary_ranges(block);
        let items: Vec<_> = self.blocks.iter().map(|block| Item::new(ranges(block), block.align())).collect();
        // Each class's fresh memory is rounded up to a page.
        let all_room = config.whole_pages(backing.room_for(1, config.hard_limit, 0)?).saturating_sub(config.page);
        let task = [demand.census(streams, backing), items.iter().map(Item::len).sum(), budget];
        let (mut room, now) = (all_room, Round { held: backing.held(), task });
        loop {
            let Plan { placed, unplaced, mut skipped, promoted, holes } =
                defrag::plan(&self.layout()?, &items, budget, room, self.guard.parts().defrag.may_promote(now));
            self.claim(&placed)?;
            for class in Class::ALL {
                let group = unplaced.iter().copied().filter(|&index| class_of(self.blocks[index]) == class);
                skipped += self.move_to_fresh(class, group.map(|index| (index, &items[index])).collect(), &holes)?;
            }
            if !self.moves.is_empty() {
                self.guard.parts().defrag.promote(promoted, now);
                return Ok(skipped);
            } else if !unplaced.is_empty() {
                room = unplaced.iter().map(|&index| items[index].padded()).sum::<u64>() / 2;
            } else if self.guard.parts().defrag.end_round() {
                room = all_room;
            } else {
                return Ok(skipped);
            }
        }
    }

    /// Takes in every free range, so that the plan holds for as long as the lock does.
    fn layout(&mut self) -> Result<defrag::Layout> {
        drain::flush_all(self.guard.parts());
        self.guard.parts().streams.events().record_global_fence();
        // The host waits now, as it must not with the lock held. What is still in the way afterwards stays where it is.
        let slow: Vec<_> =
            drain::fences(self.guard.parts()).into_iter().filter(|fence| !fence.can_be_queued()).collect();
        if !slow.is_empty() {
            self.guard.wait_for(&slow)?;
        }
        let State { free_list, backing, defrag, .. } = self.guard.parts();
        let usable = free_list.batches().filter(|batch| batch.fences().can_be_queued_for(OwnerId::NONE));
        let free = range::merged(usable.flat_map(|batch| batch.ranges(0)));
        let mut segments: Vec<_> = backing.segments_over(Range::ALL).collect();
        segments.reverse();
        Ok(defrag::Layout { stays: defrag.stays(&segments, &free), segments, free })
    }

    /// Puts `group` side by side in new memory, or else returns its bytes.
    fn move_to_fresh(&mut self, class: Class, group: Vec<(usize, &Item)>, holes: &RangeSet) -> Result<u64> {
        let need = group.iter().map(|(_, item)| item.padded()).sum();
        let new = if need > 0 { self.grow(class, need, holes)? } else { None };
        let Some(new) = new else { return Ok(group.iter().map(|(_, item)| item.len()).sum()) };
        let mut end = new.at;
        let next = |(index, item): (usize, &Item)| {
            end = end.next_multiple_of(self.blocks[index].align()) + item.len();
            (index, Range { at: end - item.len(), end })
        };
        self.claim(&group.into_iter().map(next).collect::<Vec<_>>())?;
        let State { free_list, backing, defrag, .. } = self.guard.parts();
        backing.segments_over(new).for_each(|segment| defrag.packed(segment, free_list.bytes_in(segment)));
        Ok(0)
    }

    /// At least `need` free bytes in a row. They start in one of `holes` if new pages can follow it, so that one pass goes
    /// on where the last one stopped.
    fn grow(&mut self, class: Class, need: u64, holes: &RangeSet) -> Result<Option<Range>> {
        let State { backing, demand, config, .. } = self.guard.parts();
        let beyond = |start: u64| (need - start).next_multiple_of(config.page);
        let hole = holes
            .at_least(0)
            .rev()
            .find(|hole| hole.len() < need && backing.room_at(class, hole.end) >= beyond(hole.len()));
        let (len, at) = (beyond(hole.map_or(0, Range::len)), hole.map(|hole| hole.end));
        if len > backing.room_under(config.hard_limit) {
            return Ok(None);
        }
        let align = if self.on.stream.caller().is_client() { CLIENT_ALIGN } else { MIN_ALIGN };
        let plan =
            GrowthPlan { class, len, min_len: len, align, at, handle_len: config.handle_len(class, demand.bytes()) };
        let grown = grow::grow(&mut self.guard, plan, Some(self.on))?;
        Ok(grown.map(|grown| Range { at: hole.unwrap_or(grown).at, ..grown }))
    }

    /// Makes each target, which is in the central free list, a block on the stream.
    fn claim(&mut self, targets: &[(usize, Range)]) -> Result<()> {
        let mut arena = binding::bind(&mut self.guard, self.on)?;
        let (free_list, ranges) =
            (&mut self.guard.parts().free_list, Vec::from_iter(targets.iter().map(|target| target.1)));
        free_list.fences_over(&ranges, arena.owner()).order_before(self.on.stream.driver_stream())?;
        free_list.remove(&ranges, drop);
        for &(index, range) in targets {
            let (size, align) = (self.blocks[index].size, self.blocks[index].align());
            let request = Request { size, len: range.len(), align, class: class_of(self.blocks[index]) };
            let node = arena.heap().tlsf(request.class).insert_live(range);
            self.moves.push((index, arena.block((node, range.at), request)));
        }
        Ok(())
    }

    /// Copies every block, and waits. The old places then have no users left, not even those from before the blocks. The
    /// stream gets behind the previous users of the blocks that stay, too.
    fn copy(&mut self) -> Result<()> {
        let (driver, stream, streams) =
            (self.guard.pool().driver(), self.on.stream.driver_stream(), &self.guard.parts().streams);
        let fence_of = |owner: OwnerId| streams.arenas().lock(owner.slot()).fence_of(owner, streams.events());
        let fences: Fences =
            BTreeSet::from_iter(self.blocks.iter().map(|block| block.owner)).into_iter().filter_map(fence_of).collect();
        self.guard.unlocked(|| {
            fences.order_before(stream)?;
            for (index, new) in &self.moves {
                let copy = Work::Copy { to: new.address(), from: Range::new(self.blocks[*index].address(), new.size) };
                // SAFETY: both are live, and the stream is behind their other users.
                unsafe { driver.memory_call().submit(copy, stream) }?;
            }
            if self.moves.is_empty() { Ok(()) } else { driver.fence_call().synchronize(Await::Stream(stream)) }
        })
    }

    /// Frees the old places if the blocks were `copied`, and else the new. Returns how many moved, and their bytes.
    fn finish(mut self, copied: bool) -> (u64, u64) {
        let State { streams, free_list, defrag, decay, .. } = self.guard.parts();
        let (mut batch, mut moved) = (Batch::new((!copied).then(|| streams.fence_device())), (0, 0));
        for (index, mut spare) in self.moves {
            if copied {
                std::mem::swap(self.blocks[index], &mut spare);
                let label = streams.arenas().lock(spare.owner.slot()).heap().label(&spare);
                label.inspect(|&label| {
                    streams.arenas().lock(self.blocks[index].owner.slot()).heap().set_label(self.blocks[index], label)
                });
                moved = (moved.0 + 1, moved.1 + spare.size);
            }
            transfer::move_block(&mut streams.arenas().lock(spare.owner.slot()), &spare, &mut batch);
        }
        batch.ranges(0).filter(|_| copied).for_each(|range| defrag.moved_out(range));
        free_list.add(batch);
        *decay.releasable() = None;
        background::after_change(&mut self.guard);
        moved
    }
}
