//! The slow path of a free by the pool's own callers. Each finds the work that may still use the block.

use super::state::{PoolInner, State, StateGuard};
use super::{background, binding, offloaded};
use crate::arena::StreamRegistry;
use crate::base::Result;
use crate::central::transfer;
use crate::graph::{StreamKey, Users};
use crate::resource::{After, Block, FreeError};
use crate::stream::{Activity, OwnerId, Running, Stream, identity};

/// Frees on one stream. Unless that is capturing, or the block is a graph's or a client's, it needs no state lock.
#[inline(never)]
pub(super) fn on_stream(pool: &PoolInner, block: Block, stream: &Stream) -> Result<(), FreeError> {
    if block.size == 0 || pool.device().is_inherited() {
        return Ok(());
    }
    let is_plain = block.owner != OwnerId::GRAPH && !block.owner.is_client_arena();
    let on = match pool.arenas().resource_id().check(&block).and_then(|()| identity::inspect(pool.driver(), stream)) {
        Ok(Activity::Running(on)) if is_plain => on,
        Ok(_) => return after(pool, block, Some((stream, After::Streams(&[])))),
        Err(error) => return Err(FreeError::new(error, block)),
    };
    let arena = pool.arenas().find(on).map_or_else(|| binding::bind(&mut pool.lock(), on), Ok);
    let mut arena = match arena.and_then(|mut arena| arena.mark(stream.driver_stream()).map(|()| arena)) {
        Ok(arena) => arena,
        Err(error) => return Err(FreeError::new(error, block)),
    };
    if arena.gate().is_offloading() {
        drop(arena);
        return beside_host_pages(pool, block, on);
    }
    let may_release = arena.gate().is_over_soft_limit()
        && (arena.fences_every_free()
            || !arena.issued(&block)
            || arena.heap().may_empty(&block, pool.device().page_size()));
    arena.free(block);
    drop(arena);
    if may_release {
        background::after_change(&mut pool.lock());
    }
    Ok(())
}

/// Only under the state lock is it known whether the block is on host pages.
#[cold]
fn beside_host_pages(pool: &PoolInner, block: Block, on: Running<'_>) -> Result<(), FreeError> {
    let mut guard = pool.lock();
    let stays = !offloaded::touches(guard.parts(), &block);
    let Some(mut arena) = pool.arenas().find(on).filter(|_| stays) else {
        drop(guard);
        return after(pool, block, Some((on.stream, After::Streams(&[]))));
    };
    if let Err(error) = arena.mark(on.stream.driver_stream()) {
        return Err(FreeError::new(error, block));
    }
    arena.free(block);
    drop(arena);
    background::after_change(&mut guard);
    Ok(())
}

/// Frees after the work on a stream and on others. With no `used`, after the work on the stream that allocated.
#[cold]
pub(super) fn after(pool: &PoolInner, block: Block, used: Option<(&Stream, After<'_>)>) -> Result<(), FreeError> {
    if block.size == 0 || pool.device().is_inherited() {
        return Ok(());
    }
    let mut guard = pool.lock();
    let users = pool.arenas().resource_id().check(&block).and_then(|()| find_users(&mut guard, &block, used));
    let State { graphs, streams, free_list, .. } = guard.parts();
    let (keeper, mut users) = match users.and_then(|users| Ok((graphs.retain_for(&block, &users)?, users))) {
        Ok(found) => found,
        Err(error) => return Err(FreeError::new(error, block)),
    };
    if keeper.is_some() && graphs.predates(&block, &users) {
        add_device_during_capture(streams, &mut users);
    }
    let keys = match used {
        None => Some(Vec::new()),
        Some((stream, After::Streams(others))) => Some(others.iter().chain([stream]).map(StreamKey::of).collect()),
        Some((_, After::Device)) => None,
    };
    if let Some(block) = graphs.free(block, keeper.as_ref(), keys.as_deref(), &users) {
        transfer::free_fenced(streams, free_list, block, users.fences);
    }
    background::after_change(&mut guard);
    Ok(())
}

fn find_users(guard: &mut StateGuard<'_>, block: &Block, used: Option<(&Stream, After<'_>)>) -> Result<Users> {
    let (pool, mut users) = (guard.pool(), Users::default());
    match used {
        None if block.owner == OwnerId::GRAPH => users.unfenced = true,
        None => {
            let mut arena = pool.arenas().lock(block.owner.slot());
            match arena.stable_stream().filter(|_| arena.issued(block)) {
                Some(stream) => match identity::announced_capture_of(pool.driver(), stream)? {
                    Some(capture) => users.captures.push((capture, stream)),
                    None => arena.mark(stream).map(|()| users.fences.extend(arena.fence()))?,
                },
                None => users.fences.extend([guard.parts().streams.fence_device()]),
            }
        }
        Some((stream, After::Streams(others))) => {
            for stream in others.iter().chain([stream]) {
                match identity::inspect(pool.driver(), stream)? {
                    Activity::Capturing(capture) => users.captures.push((capture, stream.driver_stream())),
                    Activity::Running(on) => {
                        let mut arena = binding::bind(guard, on)?;
                        arena.mark(stream.driver_stream())?;
                        users.fences.extend(arena.fence());
                    }
                }
            }
        }
        Some((stream, After::Device)) => match identity::capture_of(pool.driver(), stream)? {
            Some(capture) => {
                users.captures.push((capture, stream.driver_stream()));
                add_device_during_capture(&mut guard.parts().streams, &mut users);
            }
            None => users.fences.extend([guard.parts().streams.fence_device()]),
        },
    }
    Ok(users)
}

/// Adds all work on the device to `users`. Only for an announced capture can that fence be deferred to its end.
fn add_device_during_capture(streams: &mut StreamRegistry, users: &mut Users) {
    if streams.events().is_paused() { users.fences.extend([streams.fence_device()]) } else { users.unfenced = true }
}
