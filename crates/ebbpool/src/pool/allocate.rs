//! The slow path of an allocation, from its checks to the out-of-memory error.

use super::state::{PoolInner, State};
use super::{control, drain, graphs, inspect, pressure, search, spill, tagging};
use crate::arena::Contents;
use crate::base::{Error, OutOfMemory, Result};
use crate::gc::{Collection, hooks};
use crate::policy::Request;
use crate::resource::{Block, check_align};
use crate::stream::{Activity, Running, Stream, identity};

/// How often a request collects again because other threads took what it freed.
const ROUNDS: usize = 16;

#[inline(always)]
pub(super) fn allocate(pool: &PoolInner, size: u64, align: u64, stream: &Stream) -> Result<Block> {
    pool.device().process().check()?;
    let Some(request) = Request::new(size, check_align(align)?) else {
        return if size == 0 { Ok(Block::empty()) } else { Err(inspect::oversize_error(pool, size)) };
    };
    let on = match identity::inspect(pool.driver(), stream)? {
        Activity::Running(on) => on,
        Activity::Capturing(capture) => return graphs::allocate(pool, None, Some(capture), request, stream),
    };
    let arena = pool.arenas().find(on).filter(|arena| !arena.is_over_threshold(request)).or_else(|| {
        pressure::check(pool, size, on);
        pool.arenas().find(on)
    });
    let from_arena = arena.filter(|arena| !arena.is_over_quota(request)).and_then(|mut arena| {
        let request = arena.heap().classify(request);
        let placed = arena.heap().take(request).or_else(|| arena.heap().take_in_alias(request))?;
        Some(arena.issue(placed, request))
    });
    let block = from_arena.map_or_else(|| find_or_spill(pool, request, on), Ok)?;
    pool.hooks().note_allocation();
    Ok(tagging::label(pool, block, Contents::Discardable))
}

#[cold]
fn find_or_spill(pool: &PoolInner, request: Request, on: Running<'_>) -> Result<Block> {
    let outcome = find_or_collect(pool, request, on).or_else(|error| spill::after_failure(pool, error, request, on));
    outcome.inspect_err(|error| inspect::count_failure(pool, error))
}

/// A search, and while that finds no memory: what other processes and finished graphs are done with, a quick collection, a
/// full one, the free memory of other pools, and each callback, with another search after each.
#[cold]
fn find_or_collect(pool: &PoolInner, request: Request, on: Running<'_>) -> Result<Block> {
    let find = || search::find_block(pool, request, on);
    let mut outcome = find();
    // A finalizer could end a capture.
    if oom(&outcome).is_none() || pool.device().captures().is_announced() {
        return control::ask_others(pool, outcome, find);
    }
    pool.lock().parts().accounts.count_retry(on.stream.caller().client);
    if pool.collect_exports() | drain::reap_graphs(pool.lock().parts()) {
        outcome = find();
    }
    for _ in 0..ROUNDS {
        let Some(before) = oom(&outcome).and_then(|_| allocations_if_collectable(pool, request)) else { break };
        let collections = [Collection::Quick, Collection::Full];
        for &collection in &collections[..if spares_full_collection(pool, request, on.stream) { 1 } else { 2 }] {
            let Some(collecting) = oom(&outcome).and_then(|_| pool.hooks().begin(collection)) else { break };
            if collecting.waited() {
                outcome = find();
            }
            if oom(&outcome).is_some() {
                pressure::collect(pool, &collecting, collection);
                outcome = find();
            }
        }
        if oom(&outcome).is_none() || allocations_if_collectable(pool, request) == Some(before) {
            break;
        }
    }
    outcome = control::ask_others(pool, outcome, find);
    for callback in oom(&outcome).map(|_| pool.hooks().callbacks()).unwrap_or_default() {
        let Some(error) = oom(&outcome) else { break };
        hooks::run(|| callback(error));
        outcome = find();
    }
    outcome
}

/// The number of allocations so far, other than by hooks, unless no collection could make room for `request`.
fn allocations_if_collectable(pool: &PoolInner, request: Request) -> Option<u64> {
    let mut guard = pool.lock();
    let could_help = request.size <= guard.parts().config.hard_limit && pool.hooks().has_collector();
    could_help.then(|| inspect::stats(guard.parts()).allocations.wrapping_sub(pool.hooks().own_allocations()))
}

/// A search for the largest batch that fits would otherwise pay for one at each failure, and so would each request that
/// spills.
fn spares_full_collection(pool: &PoolInner, request: Request, stream: &Stream) -> bool {
    let mut guard = pool.lock();
    let can_spill = spill::could_fit(guard.parts(), request);
    let State { accounts, gc, .. } = guard.parts();
    let can_do_without = accounts.find(stream.caller().client).is_some_and(|account| !account.needs_collections);
    (can_do_without || can_spill) && gc.is_full_collection_futile(pool.device().clock().now())
}

fn oom(outcome: &Result<Block>) -> Option<&OutOfMemory> {
    if let Err(Error::OutOfMemory(error)) = outcome { Some(error) } else { None }
}
