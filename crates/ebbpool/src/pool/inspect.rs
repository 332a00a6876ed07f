//! Looking at the whole pool at once: statistics, the layout, what live blocks pin, and the invariant.
//!
//! Where numbers must agree with each other, all arenas are locked together.

use std::cmp::Ordering;

use rustc_hash::FxHashSet;

use super::drain;
use super::reports::{Layout, Span, SpanState, Stats};
use super::state::{PoolInner, State};
use crate::base::{Bytes, Error, OutOfMemory, Range, range};
use crate::central::transfer;
use crate::driver::RawStream;
use crate::policy::Config;
use crate::policy::offload::Residence;
use crate::resource::{ADDRESS_MASK, Trimmed};

pub(super) fn stats(State { streams, free_list, backing, demand, gc, accounts, .. }: &mut State) -> Stats {
    let (mut sum, mut bookkeeping) =
        (streams.unbound(None), backing.bookkeeping_bytes() + free_list.bookkeeping_bytes());
    for arena in &mut Vec::from_iter(streams.arenas().each()) {
        sum.add(arena.counters());
        bookkeeping += arena.bookkeeping_bytes();
    }
    let ([memory_calls, fence_calls, background_calls], totals) =
        (streams.events().driver().counts(), backing.totals());
    let [(collections, collection_time), (early_collections, early_collection_time)] = gc.totals();
    Stats {
        live_bytes: sum.live as u64,
        peak_live_bytes: demand.peak_live().max((sum.peak() as u64).min(totals.peak_mapped)),
        held_bytes: backing.held(),
        peak_held_bytes: totals.peak_held.max(backing.held()),
        released_bytes: totals.released,
        external_bytes: accounts.external(),
        suspended_bytes: backing.bytes_in(Residence::Suspended),
        discarded_bytes: backing.bytes_in(Residence::Discarded),
        spilled_bytes: backing.bytes_in(Residence::Spilled),
        peak_spilled_bytes: totals.peak_spilled,
        spare_host_bytes: backing.vmm().map_or(0, |vmm| vmm.spare_host_bytes()),
        chunked: backing.upstream().is_some(),
        allocations: sum.allocations,
        frees: sum.frees,
        failed_allocations: demand.failures(),
        pages_moved: totals.pages_moved,
        collections,
        early_collections,
        collection_time,
        early_collection_time,
        driver_calls: memory_calls + fence_calls,
        fence_calls,
        background_calls,
        bookkeeping_bytes: bookkeeping as u64,
    }
}

/// It is not sorted.
pub(super) fn layout(State { streams, free_list, backing, .. }: &mut State) -> Layout {
    let (mut arenas, mut spans) = (Vec::from_iter(streams.arenas().each()), Vec::new());
    let delayed = arenas.iter_mut().flat_map(|arena| arena.delayed().iter());
    let freed: FxHashSet<_> = delayed.map(|freed| freed.block.address()).collect();
    let mut add = |range: Range, state, stream| {
        spans.push(Span { address: range.at & ADDRESS_MASK, size: range.len(), state, stream });
    };
    for arena in &mut arenas {
        let stream = arena.stable_stream().map(RawStream::value);
        for (range, address) in arena.heap().live().map(|(range, address)| (range, address & ADDRESS_MASK)) {
            add(range, if freed.contains(&address) { SpanState::Pending } else { SpanState::Live(address) }, stream);
        }
        arena.heap().free_ranges(0).for_each(|range| add(range, SpanState::Free, stream));
    }
    for (index, batch) in free_list.batches().enumerate() {
        batch
            .ranges(0)
            .chain(batch.offloaded(0))
            .for_each(|range| add(range, if index == 0 { SpanState::Free } else { SpanState::Pending }, None));
    }
    let segments =
        backing.segments_over(Range::ALL).map(|segment| Range::new(segment.at & ADDRESS_MASK, segment.len()));
    Layout { units: segments.map(|segment| segment.at..segment.end).collect(), spans }
}

/// The live block in pages that has the byte at `address`.
pub(super) fn find_block(State { streams, backing, .. }: &mut State, address: u64) -> Option<Range> {
    backing.vmm().filter(|vmm| vmm.is_mapped(address))?;
    // The last block to start at or below the address. One in an alias comes in several pieces.
    let mut last = Range::new(0, 0);
    for mut arena in streams.arenas().each() {
        for (piece, start) in arena.heap().live().filter(|&(_, start)| start <= address) {
            match start.cmp(&last.at) {
                Ordering::Greater => last = Range::new(start, piece.len()),
                Ordering::Equal => last.end += piece.len(),
                Ordering::Less => {}
            }
        }
    }
    (address < last.end).then_some(last)
}

/// The bytes of the pages that live blocks touch. A chunk may start anywhere, so its pages count from there.
pub(super) fn touched_bytes(state: &mut State) -> u64 {
    drain::process(state);
    let State { streams, free_list, backing, config: Config { page, .. }, .. } = state;
    let mut arenas = Vec::from_iter(streams.arenas().each());
    let free =
        range::merged(arenas.iter_mut().flat_map(|arena| arena.heap().free_ranges(0)).chain(free_list.all_ranges(0)));
    drop(arenas);
    let touched_in = |segment: Range| {
        let mut counted = 0;
        let new_pages = range::parts_outside(segment, &free).map(|run| {
            let first = std::mem::replace(&mut counted, (run.end - segment.at).div_ceil(*page));
            counted - first.max((run.at - segment.at) / *page)
        });
        segment.len().min(new_pages.sum::<u64>() * *page)
    };
    backing.segments_on_device().map(touched_in).sum()
}

/// What is left after `released_bytes` have gone. It polls no fence, so what a trim had to leave still shows as pending.
pub(super) fn trimmed(State { demand, streams, free_list, backing, .. }: &mut State, released_bytes: u64) -> Trimmed {
    let (live, free) = (demand.census(streams, backing), transfer::free_segments(streams, free_list, backing, 0));
    let in_service: u64 = backing.segments_over(Range::ALL).map(Range::len).sum();
    let free_on_host: u64 = free_list.all_offloaded().map(Range::len).sum();
    Trimmed {
        released_bytes,
        held_bytes: backing.held(),
        pinned_bytes: (in_service - range::total(&free) - free_on_host).saturating_sub(live).min(backing.held()),
        pending_bytes: free.into_iter().filter(|&segment| free_list.age_of(segment) > 0).map(Range::len).sum(),
    }
}

pub(super) fn out_of_memory(state: &mut State, requested_bytes: u64) -> OutOfMemory {
    drain::process(state);
    let (Trimmed { held_bytes, pinned_bytes, .. }, State { demand, streams, backing, config, .. }) =
        (trimmed(state, 0), state);
    let driver = streams.events().driver();
    let memory = driver.memory_call().memory().ok();
    let spilled = backing.bytes_in(Residence::Spilled);
    let sentences = [
        memory.and_then(|memory| driver.device().describe_use(memory, held_bytes)),
        (backing.offloaded() > spilled).then(|| format!("{} is suspended.", Bytes(backing.offloaded() - spilled))),
        (config.spill > 0)
            .then(|| format!("The pool may spill {}, and has spilled {}.", Bytes(config.spill), Bytes(spilled))),
    ];
    OutOfMemory {
        device_use: sentences.into_iter().flatten().reduce(|all, next| format!("{all} {next}")),
        host_free_bytes: None,
        requested_bytes,
        live_bytes: demand.census(streams, backing),
        held_bytes,
        limit_bytes: config.limit,
        pinned_bytes,
        device_free_bytes: memory.map(|memory| memory.free_bytes),
    }
}

/// Adds the pool's figures to an error about host memory, which comes with only its own.
pub(super) fn complete(state: &mut State, error: Error) -> Error {
    match error {
        Error::OutOfMemory(lack) if lack.host_free_bytes.is_some() => {
            OutOfMemory { host_free_bytes: lack.host_free_bytes, ..out_of_memory(state, lack.requested_bytes) }.into()
        }
        other => other,
    }
}

/// The error for a size that no device has.
pub(super) fn oversize_error(pool: &PoolInner, size: u64) -> Error {
    let error = out_of_memory(pool.lock().parts(), size).into();
    count_failure(pool, &error);
    error
}

/// Counts an allocation's last error.
pub(super) fn count_failure(pool: &PoolInner, error: &Error) {
    if matches!(error, Error::OutOfMemory(_)) {
        pool.lock().parts().demand.count_failure();
    }
}

/// Asserts `held = live + free + pending`: that those ranges tile the segments, with no overlap.
pub(super) fn check(State { streams, free_list, backing, config, .. }: &mut State) {
    let mut arenas = Vec::from_iter(streams.arenas().each());
    let central = free_list.all_ranges(0).chain(free_list.all_offloaded());
    let all = range::merged(arenas.iter_mut().flat_map(|arena| arena.heap().check()).chain(central));
    let segments = range::merged(backing.segments_over(Range::ALL));
    assert_eq!(all, segments, "live, free and pending ranges do not tile the held memory");
    assert_eq!(range::total(&segments) + backing.out_of_service(), backing.held() + backing.offloaded());
    let on_host = backing.offloaded_ranges(&[Residence::Spilled, Residence::Suspended, Residence::Discarded]);
    let in_arenas = arenas.iter_mut().filter(|_| !on_host.is_empty()).flat_map(|arena| arena.heap().free_ranges(0));
    let mut usable = in_arenas.chain(free_list.all_ranges(0));
    assert!(usable.all(|free| range::parts_in(free, &on_host).next().is_none()), "host pages could serve a request");
    assert!(backing.held() <= config.hard_limit.max(config.held_at_limit_change), "more is held than the limit allows");
}
