//! The slow path of a client's free. It records nothing on the block's own stream, which may be gone or capturing.

use std::sync::Arc;

use super::state::{PoolInner, State};
use super::{background, offloaded};
use crate::base::Result;
use crate::central::transfer;
use crate::driver::RawStream;
use crate::graph::{GraphPools, Users};
use crate::resource::{After, Block, FreeError};
use crate::stream::{Caller, ClientId, EventPool, Fence, OwnerId, Reuse};

#[cold]
pub(super) fn free(pool: &PoolInner, caller: Caller, block: Block, others: After<'_>) -> Result<(), FreeError> {
    if block.size == 0 || pool.device().is_inherited() {
        return Ok(());
    }
    let mut guard = pool.lock();
    let is_plain = block.owner != OwnerId::GRAPH && pool.arenas().resource_id().check(&block).is_ok();
    let is_offloaded = is_plain && offloaded::touches(guard.parts(), &block);
    let State { graphs, streams, free_list, .. } = guard.parts();
    let mut find = || {
        pool.arenas().resource_id().check(&block)?;
        let mut users = named_users(streams.events(), caller.client, others)?;
        let names_no_capture = users.captures.is_empty();
        pool.device().captures().with_origins(|own, others| {
            for stream in possible_captures(pool, graphs, caller.reuse, &block, [own, others]) {
                users.captures.extend(pool.driver().fence_call().capture_of(stream)?.map(|capture| (capture, stream)));
            }
            Ok((graphs.retain_for(&block, &users)?, users, names_no_capture))
        })
    };
    // Another thread may end its capture just as it is given the block.
    let (keeper, mut users, names_no_capture) = match find().or_else(|_| find()) {
        Ok(found) => found,
        Err(error) => return Err(FreeError::new(error, block)),
    };
    if keeper.is_some() && graphs.predates(&block, &users) {
        users.fences.extend([Fence::global_for(caller.client, streams.events())]);
    }
    let is_alone = names_no_capture && users.fences.is_empty();
    match graphs.free(block, keeper.as_ref(), is_alone.then_some(&[]), &users) {
        Some(block) if caller.reuse == Reuse::AfterDevice => {
            let fence = Fence::global_for(caller.client, streams.events());
            transfer::free_fenced(streams, free_list, block, users.fences);
            // Where it cannot be recorded, this waits as `cudaFree` would have. The block is free even if that fails.
            streams.events().record_global_fence();
            let _ = (!fence.has_event()).then(|| guard.wait_for(&[fence]));
        }
        Some(block) if is_alone && !is_offloaded && pool.arenas().lock(block.owner.slot()).issued(&block) => {
            pool.arenas().lock(block.owner.slot()).free_to_heap(&block);
        }
        Some(block) => transfer::free_fenced(streams, free_list, block, users.fences),
        None => {}
    }
    background::after_change(&mut guard);
    Ok(())
}

/// The streams whose captures may have used `block`, among its own and those on which this thread, and others, began one.
fn possible_captures(
    pool: &PoolInner,
    graphs: &GraphPools,
    reuse: Reuse,
    block: &Block,
    [own, others]: [&[RawStream]; 2],
) -> Vec<RawStream> {
    if !pool.device().captures().is_announced() {
        return Vec::new();
    }
    // A graph pool that the program made lasts as long as the program says.
    if block.owner == OwnerId::GRAPH {
        return if graphs.is_implicit(block.index) { [own, others].concat() } else { Vec::new() };
    }
    // No graph can count on what `cudaFree` was given.
    if reuse == Reuse::AfterDevice {
        return Vec::new();
    }
    let arena = Some(pool.arenas().lock(block.owner.slot())).filter(|arena| arena.issued(block));
    match arena.map(|mut arena| (arena.stable_stream(), arena.reuses_beside_capture(), arena.runs_beside_capture())) {
        Some((stream, true, _)) => Vec::from_iter(stream),
        Some((Some(stream), ..)) => [own, &[stream]].concat(),
        Some((.., true)) => own.to_vec(),
        // A raw stream cannot be asked, as it may be gone.
        _ => [own, others].concat(),
    }
}

/// What a block that `others` have used waits for before its own stream may have it. Each stream gets a fence of its own,
/// so that a slow one holds back no other's blocks, unless any stream may be capturing.
fn named_users(events: &Arc<EventPool>, client: ClientId, others: After<'_>) -> Result<Users> {
    let (driver, mut users, mut needs_all) = (events.driver(), Users::default(), matches!(others, After::Device));
    for stream in if let After::Streams(streams) = others { streams } else { &[] } {
        stream.check_device(driver.device())?;
        let stream = stream.driver_stream();
        let id = (!events.is_paused()).then(|| driver.fence_call().identify(stream).ok()).flatten();
        match id.and_then(|id| Fence::on_stream(OwnerId::user(id).of(client), stream, events).ok()) {
            Some(fence) => users.fences.extend([fence]),
            None => match driver.fence_call().capture_of(stream)? {
                Some(capture) => users.captures.push((capture, stream)),
                None => needs_all = true,
            },
        }
    }
    users.fences.extend(needs_all.then(|| Fence::global_for(client, events)));
    Ok(users)
}
