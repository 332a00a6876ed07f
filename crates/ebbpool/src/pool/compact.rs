//! Compacting: releasing the free pages of partly used handles, with every pointer kept.

use std::collections::BTreeSet;

use super::replace::replace;
use super::reports::Compacted;
use super::state::{OwnStream, PoolInner, State};
use super::{drain, release, shared};
use crate::backing::{Backing, Vmm};
use crate::base::{Range, Result, range};
use crate::central::CentralFreeList;
use crate::policy::offload::{Replacement, Residence};
use crate::resource::{Trimmed, Wait};
use crate::tlsf::MIN_ALIGN;

/// With `movable`, it skips each handle that has live bytes outside those blocks, given by address and size.
///
/// # Safety
/// As for [`Pool::compact`](crate::Pool::compact), for the blocks that may move.
pub(super) unsafe fn compact(pool: &PoolInner, movable: Option<&[(u64, u64)]>) -> Result<Compacted> {
    pool.device().process().check()?;
    let mut guard = pool.lock();
    guard.parts().backing.repair()?;
    drain::flush_all(guard.parts());
    let Trimmed { released_bytes, held_bytes, .. } =
        guard.unlocked(|| pool.driver().synchronize_device().and_then(|()| release::trim(pool, 0, Wait::Yes)))?;
    let mut report = Compacted { released_bytes, held_bytes, ..Default::default() };
    if guard.parts().backing.vmm().is_none() {
        return Ok(report);
    }
    let (stream, fences) = (guard.unlocked(|| pool.own_stream(OwnStream::Copies))?, drain::fences(guard.parts()));
    guard.wait_for(&fences)?;
    let (shared, state) = (shared::ranges(guard.parts()), guard.parts());
    let State { free_list, backing, config, .. } = state;
    let may_move = movable.zip(backing.vmm()).map(|(blocks, vmm)| free_or_in(blocks, vmm, free_list));
    for (handle, kept) in partly_used(backing, free_list, config.page) {
        let copied = range::total(&kept);
        let allowed = may_move.as_ref().is_none_or(|ranges| range::parts_outside(handle, ranges).next().is_none())
            && range::parts_in(handle, &shared).next().is_none();
        let split = (allowed && copied <= state.backing.room_under(state.config.hard_limit)).then(|| {
            let new = kept.iter().map(|&run| (run, Residence::Device)).collect();
            // SAFETY: the caller's contract, and earlier work is over. The other pages are ready in the central free list.
            unsafe { replace(state, &[Replacement { old: handle, new }], stream.driver_stream()) }
        });
        match split {
            Some(Ok(())) => {
                report.released_bytes += handle.len() - copied;
                report.copied_bytes += copied;
            }
            Some(Err(error)) if !error.is_device_full() => return Err(error),
            _ => report.skipped_bytes += handle.len() - copied,
        }
    }
    report.held_bytes = state.backing.held();
    release::follow_soft_limit(guard.parts());
    Ok(report)
}

/// The primary ranges of `blocks`, and all that is free for anyone, sorted.
fn free_or_in(blocks: &[(u64, u64)], vmm: &Vmm, free_list: &CentralFreeList) -> Vec<Range> {
    let blocks = blocks.iter().map(|&(at, size)| Range::new(at, size.next_multiple_of(MIN_ALIGN)));
    let distinct: BTreeSet<_> = blocks.flat_map(|block| vmm.primary_ranges(block)).collect();
    range::merged(distinct.into_iter().chain(free_list.ready().ranges(0)))
}

/// Each handle that has a whole page free, and the runs of its other pages. Those that need least room come first, as
/// each makes room for the next.
fn partly_used(backing: &Backing, free_list: &CentralFreeList, page: u64) -> Vec<(Range, Vec<Range>)> {
    let whole_pages = |run: Range| Range { at: run.at.next_multiple_of(page), end: run.end / page * page }.overlap(run);
    let free: Vec<_> = range::merged(free_list.ready().ranges(0)).into_iter().filter_map(whole_pages).collect();
    let partly_free = backing.segments_over(Range::ALL).filter(|&handle| range::parts_in(handle, &free).count() > 0);
    let mut handles: Vec<(_, Vec<_>)> =
        partly_free.map(|handle| (handle, range::parts_outside(handle, &free).collect())).collect();
    handles.sort_by_key(|(_, kept)| range::total(kept));
    handles
}
