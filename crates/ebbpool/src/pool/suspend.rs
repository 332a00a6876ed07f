//! Suspending and resuming: putting host pages in the place of live device pages, and back, with every pointer kept.

use super::replace::replace;
use super::reports::{Resumed, Suspended};
use super::selection::{Selected, Selection};
use super::state::{OwnStream, PoolInner, State, StateGuard};
use super::{background, control, drain, inspect, offloaded, pressure, quota, release, shared};
use crate::arena::{Contents, Label};
use crate::backing::host_handles;
use crate::base::{Error, Range, Result, range};
use crate::driver::{Await, RawStream, Work};
use crate::gc::Collection;
use crate::policy::offload::{Piece, Replacement, Residence, lens_in, pieces_over, replacement};
use crate::resource::Wait;
use crate::stream::ClientId;

/// # Safety
/// As for [`Pool::suspend_with`](crate::Pool::suspend_with).
pub(super) unsafe fn suspend(pool: &PoolInner, selection: &Selection) -> Result<Suspended> {
    let (mut guard, selected) = begin(pool, selection)?;
    let stream = quiesce(&mut guard, true)?;
    let state = guard.parts();
    // From here on no arena has a free range or gets one, so what is live now is all that can be on a page.
    state.streams.set_offloading(true);
    drain::flush_all(state);
    // SAFETY: the caller's contract, and earlier work is over.
    let report = unsafe { move_out(state, &selected, stream) };
    end(&mut guard, report)
}

/// With no room, it collects and then asks the other pools, as a request does. Each attempt holds what `exclude` gives.
///
/// # Safety
/// As for [`Pool::resume_with`](crate::Pool::resume_with).
pub(super) unsafe fn resume<T>(pool: &PoolInner, selection: &Selection, exclude: impl Fn() -> T) -> Result<Resumed> {
    let attempt = || {
        let _exclusion = exclude();
        // SAFETY: the caller's contract.
        unsafe { try_resume(pool, selection) }
    };
    let mut outcome = attempt();
    if matches!(outcome, Err(Error::OutOfMemory(_))) && pool.hooks().has_collector() {
        pool.hooks()
            .begin(Collection::Full)
            .inspect(|collecting| pressure::collect(pool, collecting, Collection::Full));
        outcome = attempt();
    }
    control::ask_others(pool, outcome, attempt)
}

unsafe fn try_resume(pool: &PoolInner, selection: &Selection) -> Result<Resumed> {
    let (mut guard, selected) = begin(pool, selection)?;
    let state = guard.parts();
    let (mut report, was_offloaded) = (Ok(Resumed::default()), state.backing.offloaded() > 0);
    if was_offloaded || !discarded_ranges(state, &selected).is_empty() {
        let need = lens_in(Residence::Device, &plan_in(state, &selected, |_| true)).sum();
        let is_short = room(state, need, state.config.headroom)? < need;
        let stream = quiesce(&mut guard, is_short)?;
        // SAFETY: the caller's contract, and earlier work is over.
        report = unsafe { move_in(guard.parts(), &selected, stream) };
    }
    let backing = &mut guard.parts().backing;
    if report.is_ok() && was_offloaded && selected.is_everything() {
        backing.pages().release_spares(false);
    }
    let (held_bytes, spilled_bytes) = (backing.held(), backing.bytes_in(Residence::Spilled));
    end(&mut guard, report.map(|report| Resumed { held_bytes, spilled_bytes, ..report }))
}

/// Makes the host handles that a suspend would need now. That is slow, so it holds no lock meanwhile.
pub(super) fn prepare(pool: &PoolInner, selection: &Selection) -> Result<()> {
    let (mut guard, selected) = begin(pool, selection)?;
    let state = guard.parts();
    drain::process(state);
    let (shared, pieces) = outgoing(state, &selected);
    let plan = plan_out(state, &pieces, &shared);
    let lens = state.backing.pages().missing_host_handles(lens_in(Residence::Suspended, &plan));
    let (lens, mut made) = (lens, Vec::new());
    let mut missing = lens.iter().sum();
    let outcome = guard.unlocked(|| {
        lens.into_iter().try_for_each(|len| {
            host_handles::check_room(pool.driver(), missing)?;
            missing -= len;
            host_handles::create(pool.driver(), len).map(|handle| made.push(handle))
        })
    });
    guard.parts().backing.pages().add_spares(made, outcome.is_ok());
    outcome.map_err(|error| inspect::complete(guard.parts(), error))
}

fn begin<'a>(pool: &'a PoolInner, selection: &Selection) -> Result<(StateGuard<'a>, Selected)> {
    pool.device().process().check()?;
    pool.device().captures().outside(|| Ok(()))?;
    let mut guard = pool.lock();
    let why =
        "this pool has chunks, and only pages can leave the device: use a pool with no upstream and without legacy_ipc";
    guard.parts().backing.vmm().ok_or_else(|| Error::Unavailable(why.into()))?.retry_queued()?;
    let selected = selection.resolve(&guard.parts().tags)?;
    Ok((guard, selected))
}

/// Waits for the device, and returns the stream for the copies. Idle aliases go, as each would have to be swapped too.
fn quiesce(guard: &mut StateGuard<'_>, trims: bool) -> Result<RawStream> {
    let (pool, State { streams, retired, backing, .. }) = (guard.pool(), guard.parts());
    streams.arenas().each().for_each(|mut arena| retired.take_from(&mut arena, 0, backing));
    drain::flush_all(guard.parts());
    let stream = guard.unlocked(|| {
        pool.driver().synchronize_device()?;
        trims.then(|| release::trim(pool, 0, Wait::Yes)).transpose()?;
        pool.own_stream(OwnStream::Copies)
    })?;
    let fences = drain::fences(guard.parts());
    guard.wait_for(&fences)?;
    guard.await_in_flight();
    drain::process(guard.parts());
    Ok(stream.driver_stream())
}

fn end<T>(guard: &mut StateGuard<'_>, outcome: Result<T>) -> Result<T> {
    let state = guard.parts();
    offloaded::follow(state);
    // The scratch addresses keep their page tables, which take device memory.
    state.backing.pages().unreserve();
    let outcome = outcome.map_err(|error| inspect::complete(state, error));
    background::after_change(guard);
    outcome
}

unsafe fn move_out(state: &mut State, selected: &Selected, stream: RawStream) -> Result<Suspended> {
    let (shared, pieces) = outgoing(state, selected);
    let plan = plan_out(state, &pieces, &shared);
    let missing = state.backing.pages().missing_host_handles(lens_in(Residence::Suspended, &plan));
    host_handles::check_room(state.streams.events().driver(), missing.iter().sum())?;

    // The pages that stay need a new handle before the old one goes. Where there is no room for those, the others make it.
    let need = lens_in(Residence::Device, &plan).sum();
    let (mut fits, before) = (need == 0 || room(state, need, 0)? >= need, state.backing.bytes_in(Residence::Suspended));
    let later = loop {
        let is_first = |one: &Replacement| fits || one.new.iter().all(|new| new.1 != Residence::Device);
        let (first, later): (Vec<_>, Vec<_>) = plan.iter().cloned().partition(is_first);
        // SAFETY: the caller's contract. The pages with no new handle are in the central free list.
        match unsafe { replace(state, &first, stream) } {
            Err(error) if error.is_device_full() && fits && need > 0 => fits = false,
            outcome => break outcome.map(|()| later)?,
        }
    };
    let mut discarded_bytes = 0;
    for_each_label(state, |ranges, label| {
        if label.contents != Contents::Discarded
            && destination(selected, &shared, ranges, Some(*label)) == Residence::Discarded
        {
            label.contents = Contents::Discarded;
            discarded_bytes += range::total(ranges);
        }
    });
    // SAFETY: as above.
    unsafe { replace_where_possible(state, later, 0, stream) }?;

    let State { backing, accounts, .. } = state;
    let wanted =
        range::merged(pieces.iter().filter(|piece| piece.wanted != Residence::Device).map(|piece| piece.range));
    let (mut shared_bytes, mut skipped_bytes) = (0, 0);
    for handle in backing.segments_on_device() {
        let left: u64 = range::parts_in(handle, &wanted).map(Range::len).sum();
        *if range::parts_in(handle, &shared).next().is_some() { &mut shared_bytes } else { &mut skipped_bytes } += left;
    }
    let copied_bytes = backing.bytes_in(Residence::Suspended).saturating_sub(before);
    let (held_bytes, external_bytes) = (backing.held(), accounts.external());
    Ok(Suspended { copied_bytes, discarded_bytes, held_bytes, shared_bytes, skipped_bytes, external_bytes })
}

unsafe fn move_in(state: &mut State, selected: &Selected, stream: RawStream) -> Result<Resumed> {
    let (plan, before) = (plan_in(state, selected, |residence| residence != Residence::Spilled), state.backing.held());
    let need = lens_in(Residence::Device, &plan).sum();
    // SAFETY: the caller's contract. The pages with no new handle are in the central free list.
    match (need == 0 || room(state, need, 0)? >= need).then(|| unsafe { replace(state, &plan, stream) }) {
        Some(Ok(())) => {}
        Some(Err(error)) if !error.is_device_full() => return Err(error),
        _ => return Err(quota::out_of_memory(state, ClientId::NONE, need)),
    }
    let spilled = plan_in(state, selected, |residence| residence == Residence::Spilled);
    // SAFETY: as above.
    unsafe { replace_where_possible(state, spilled, state.config.headroom, stream) }?;

    let (zeros, driver) = (discarded_ranges(state, selected), state.streams.events().driver());
    // SAFETY: they are live and mapped, and no other work uses them.
    let fill = |&to: &Range| unsafe { driver.memory_call().submit(Work::Fill { to, byte: 0 }, stream) };
    let filled = zeros.iter().try_for_each(fill);
    let wait = || driver.fence_call().synchronize(Await::Stream(stream));
    if let Err(error) = filled.and_then(|()| if zeros.is_empty() { Ok(()) } else { wait() }) {
        state.backing.pages().await_later(stream);
        return Err(error);
    }
    for_each_label(state, |_, label| {
        if label.contents == Contents::Discarded && selected.has(Some(label.tag)) {
            label.contents = Contents::Discardable;
        }
    });
    let restored_bytes = state.backing.held().saturating_sub(before);
    Ok(Resumed { restored_bytes, zeroed_bytes: range::total(&zeros), ..Resumed::default() })
}

/// The ranges that must stay in place, and where each live piece is to go.
fn outgoing(state: &mut State, selected: &Selected) -> (Vec<Range>, Vec<Piece>) {
    let shared = shared::ranges(state);
    let pieces = live_pieces(state, |block, label| destination(selected, &shared, block, label));
    (shared, pieces)
}

/// A block is discarded whole or not at all, so one that is partly `shared` is kept.
fn destination(selected: &Selected, shared: &[Range], block: &[Range], label: Option<Label>) -> Residence {
    let is_shared = || block.iter().any(|&range| range::parts_in(range, shared).next().is_some());
    match selected.destination(label) {
        Residence::Discarded if is_shared() => Residence::Suspended,
        wanted => wanted,
    }
}

/// What takes the place of each handle that has something to suspend. One that is on the host changes only to go whole.
fn plan_out(State { backing, config, .. }: &State, pieces: &[Piece], shared: &[Range]) -> Vec<Replacement> {
    let movable = backing.segments_over(Range::ALL).filter(|&handle| range::parts_in(handle, shared).next().is_none());
    let is_worth_it = |Replacement { old, new }: &Replacement| match backing.residence(*old) {
        Residence::Device => new.is_empty() || new.iter().any(|new| new.1 != Residence::Device),
        Residence::Suspended => new.iter().all(|new| new.1 == Residence::Discarded),
        // The device may never have room for what was spilled, so no resume may depend on that.
        Residence::Spilled | Residence::Discarded => false,
    };
    movable.map(|handle| replacement(handle, config.page, pieces)).filter(is_worth_it).collect()
}

/// The same for each handle off the device that has something `selected`, and is in a place that `from` accepts.
fn plan_in(state: &mut State, selected: &Selected, from: impl Fn(Residence) -> bool) -> Vec<Replacement> {
    let (shared, pieces) = (shared::ranges(state), live_pieces(state, |_, _| Residence::Device));
    let State { backing, config, .. } = state;
    let comes_back = |&handle: &Range| {
        let residence = backing.residence(handle);
        let is_shared = residence == Residence::Spilled && range::parts_in(handle, &shared).next().is_some();
        let is_selected = pieces_over(handle, &pieces).iter().any(|piece| selected.has(piece.tag));
        residence != Residence::Device && from(residence) && is_selected && !is_shared
    };
    backing
        .segments_over(Range::ALL)
        .filter(comes_back)
        .map(|handle| replacement(handle, config.page, &pieces))
        .collect()
}

/// All that is live, by address.
fn live_pieces(state: &mut State, destination: impl Fn(&[Range], Option<Label>) -> Residence) -> Vec<Piece> {
    let State { streams, free_list, backing, .. } = state;
    let (mut known, mut pieces) =
        (Vec::from_iter(free_list.all_ranges(0).chain(free_list.all_offloaded())), Vec::new());
    let piece = |range, block: &[Range], label: Option<Label>| Piece {
        range,
        tag: label.map(|label| label.tag),
        wanted: destination(block, label),
    };
    for mut arena in streams.arenas().each() {
        known.extend(arena.heap().free_ranges(0));
        arena.heap().for_each_label(|ranges, label| {
            pieces.extend(ranges.iter().map(|&range| piece(range, ranges, Some(*label))))
        });
    }
    let known = range::merged(known.into_iter().chain(pieces.iter().map(|piece| piece.range)));
    let untagged = backing.segments_over(Range::ALL).flat_map(|handle| range::parts_outside(handle, &known));
    pieces.extend(untagged.map(|range| piece(range, &[], None)));
    pieces.sort_unstable_by_key(|piece| piece.range);
    pieces
}

fn discarded_ranges(state: &mut State, selected: &Selected) -> Vec<Range> {
    let mut all = Vec::new();
    for_each_label(state, |ranges, label| {
        all.extend(ranges.iter().filter(|_| label.contents == Contents::Discarded && selected.has(Some(label.tag))));
    });
    all
}

fn for_each_label(State { streams, .. }: &mut State, mut visit: impl FnMut(&[Range], &mut Label)) {
    streams.arenas().each().for_each(|mut arena| arena.heap().for_each_label(&mut visit));
}

/// How much more may be held, with `headroom` left on the device.
fn room(state: &mut State, need: u64, headroom: u64) -> Result<u64> {
    let limit = quota::config_for(state, ClientId::NONE, 0).hard_limit;
    state.backing.room_for(need, limit, headroom)
}

/// Replaces handles one at a time, and skips those that have no room or that the driver refuses.
unsafe fn replace_where_possible(
    state: &mut State,
    plan: Vec<Replacement>,
    headroom: u64,
    stream: RawStream,
) -> Result<()> {
    for one in plan.chunks(1) {
        let need = lens_in(Residence::Device, one).sum();
        let fits = room(state, need, headroom).is_ok_and(|room| room >= need);
        // SAFETY: the caller's contract.
        if let Some(Err(error @ Error::Damaged(_))) = fits.then(|| unsafe { replace(state, one, stream) }) {
            return Err(error);
        }
    }
    Ok(())
}
