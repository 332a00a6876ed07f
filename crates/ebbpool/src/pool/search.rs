//! Finding memory for a request: it runs the steps, and between runs does whatever needs the lock to be let go.

use super::placer::{Job, Placer, Stop};
use super::state::{PoolInner, State, StateGuard};
use super::steps::{Progress, Steps};
use super::{background, binding, grow, quota, release};
use crate::base::Result;
use crate::policy::Request;
use crate::resource::Block;
use crate::stream::{OwnerId, Running};
use crate::tuning::BRIEF_WAIT;

/// How often a request tries again after other threads' growths, releases or captures, which may never stop coming.
const RETRIES: usize = 64;

/// It runs no hook.
#[cold]
pub(super) fn find_block(pool: &PoolInner, request: Request, on: Running<'_>) -> Result<Block> {
    let (mut guard, captures, client) = (pool.lock(), pool.device().captures(), on.stream.caller().client);
    let start = captures.now();
    let mut found = search(&mut guard, request, on, 0);
    // A capture can be announced after a search has chosen memory that only a wait for the whole device would free.
    if found.as_ref().is_err_and(|error| captures.explains(error, start)) {
        found = search(&mut guard, request, on, 0);
    }
    if let Some(overshoot) = matches!(found, Ok(None)).then(|| quota::overshoot(guard.parts(), client)).flatten() {
        found = search(&mut guard, request, on, overshoot);
    }
    quota::update_peak(guard.parts(), client);
    background::after_change(&mut guard);
    let block = found?.ok_or_else(|| quota::out_of_memory(guard.parts(), client, request.size))?;
    throttle(&mut guard, block.owner, request);
    Ok(block)
}

/// `None` means out of memory. The pool may pass the limit of the stream's client by `overshoot`.
fn search(guard: &mut StateGuard<'_>, request: Request, on: Running<'_>, overshoot: u64) -> Result<Option<Block>> {
    guard.parts().backing.repair()?;
    let (clock, mut changes) = (guard.pool().device().clock(), guard.parts().backing.totals().changes);
    let (mut new_chunk, mut first_wait, mut refused, mut retries) = (None, None, false, 0);
    let (mut classified, mut exchanged, mut has_waited) = (None, false, false);
    loop {
        let mut arena = binding::bind(guard, on)?;
        let (owner, request, state) =
            (arena.owner(), *classified.get_or_insert(arena.heap().classify(request)), guard.parts());
        drop(arena);
        let (config, demand) = (quota::config_for(state, owner.client(), overshoot), state.demand.bytes());
        let job = Job { request, owner, stream: on.stream.driver_stream(), config, demand };
        let found = match new_chunk.take() {
            Some(chunk) => Placer::new(state, job).place_in(&[chunk]),
            None => Steps::run(
                state,
                job,
                Progress { refused, exchanged, waited: first_wait.map(|start| clock.now() - start) },
            ),
        };
        match found {
            Ok(Some(block)) => return Ok(Some(block)),
            Err(Stop::Failed(error)) if !error.is_device_full() => return Err(error),
            Err(Stop::AddChunk(plan)) => {
                new_chunk = grow::grow(guard, plan, Some(on))?;
                refused = new_chunk.is_none();
            }
            Err(Stop::ReleaseChunks) => {
                release::make_room(guard, request.len, on.stream, owner)?;
                (changes, refused) = (guard.parts().backing.totals().changes, false);
            }
            Err(Stop::ReleaseLarge(bytes, timeout)) => {
                release::exchange(guard, bytes, timeout);
                (changes, exchanged) = (guard.parts().backing.totals().changes, true);
            }
            Err(Stop::Wait(_)) if retries == RETRIES => return Ok(None),
            Err(Stop::Wait(fences)) => {
                (!std::mem::replace(&mut has_waited, true)).then(|| state.accounts.count_retry(owner.client()));
                retries += usize::from(!guard.wait_for(&fences)?);
            }
            Err(Stop::BriefWait(fences, timeout)) => {
                guard.wait_briefly(&fences, *first_wait.get_or_insert(clock.now()), timeout)
            }
            Ok(None) | Err(Stop::OverLimit | Stop::Failed(_)) => {
                // Room that is set aside for another thread's growth comes free again if that fails.
                let may_come_free = !refused && state.backing.growing() > 0;
                guard.await_in_flight();
                let before = std::mem::replace(&mut changes, guard.parts().backing.totals().changes);
                if (changes == before && !may_come_free) || retries == RETRIES {
                    return Ok(None);
                }
                (refused, retries) = (false, retries + 1);
            }
        }
    }
}

/// Lets a stream catch up if its retired aliases pile up. That only bounds the addresses in use, so a failure is no error.
fn throttle(guard: &mut StateGuard<'_>, owner: OwnerId, request: Request) {
    let (clock, state) = (guard.pool().device().clock(), guard.parts());
    let Some(backlog) = state.retired.backlog(owner) else { return };
    let (config, State { backing, free_list, .. }) = (quota::config_for(state, owner.client(), 0), state);
    if backing.room_under(backing.capacity(Some(config.hard_limit))) < request.len + config.headroom {
        let _ = guard.wait_for(&[backlog]);
    } else if let Some(timeout) = free_list.remaining(BRIEF_WAIT).filter(|_| backlog.has_event()) {
        guard.wait_briefly(&[backlog], clock.now(), timeout);
    }
}
