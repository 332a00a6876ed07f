//! Spilling: a request that would fail takes all that is free on the device, and host pages for the rest.

use std::io::{self, Write};

use super::placer::{Job, Placer, Stop};
use super::state::{PoolInner, State, StateGuard};
use super::{background, binding, drain, inspect, offloaded, quota};
use crate::base::{Bytes, Error, Result};
use crate::central::RangeFilter;
use crate::driver::Backend;
use crate::policy::Request;
use crate::policy::offload::Residence;
use crate::resource::Block;
use crate::stream::Running;
use crate::tlsf::MIN_ALIGN;

/// Serves the request if `error` is a lack of memory that the pool may spill for. Otherwise that stands.
#[cold]
pub(super) fn after_failure(pool: &PoolInner, error: Error, request: Request, on: Running<'_>) -> Result<Block> {
    let mut guard = pool.lock();
    if !matches!(error, Error::OutOfMemory(_)) || !could_fit(guard.parts(), request) {
        return Err(error);
    }
    let found = spill(&mut guard, request, on);
    background::after_change(&mut guard);
    // The attempt may have changed the figures.
    let client = on.stream.caller().client;
    let found = found.and_then(|block| block.ok_or_else(|| quota::out_of_memory(guard.parts(), client, request.size)));
    let State { backing, config, .. } = guard.parts();
    let (most, has_spilled) = (config.spill, backing.bytes_in(Residence::Spilled) > 0);
    drop(guard);
    // A simulated device is no slower for it.
    if has_spilled && pool.device().backend() != Backend::Sim && pool.is_first_spill() {
        let what = "is full, so the pool spills to host memory, where kernels are much slower";
        let _ = writeln!(io::stderr(), "ebbpool: {} {what}. It may spill {}", pool.device().name(), Bytes(most));
    }
    found
}

pub(super) fn could_fit(State { config, demand, streams, backing, .. }: &mut State, request: Request) -> bool {
    let elsewhere = backing.offloaded() - backing.bytes_in(Residence::Spilled);
    let most = config.hard_limit.max(backing.held()).saturating_add(config.spill).saturating_add(elsewhere);
    config.spill > 0 && demand.census(streams, backing) + request.size <= most
}

fn spill(guard: &mut StateGuard<'_>, request: Request, on: Running<'_>) -> Result<Option<Block>> {
    // Device memory that is still in use is worth the wait, as a block stays on the host for its whole life.
    drain::flush_all(guard.parts());
    let fences = drain::fences(guard.parts());
    guard.wait_for(&fences)?;
    guard.parts().backing.repair()?;
    offloaded::release_free(guard.parts());

    let mut arena = binding::bind(guard, on)?;
    let (owner, request, state) = (arena.owner(), arena.heap().classify(request), guard.parts());
    drop(arena);
    if !quota::reserve(state, owner, request.size) {
        return Ok(None);
    }
    let (config, demand) = (quota::config_for(state, owner.client(), 0), state.demand.bytes());
    let job = Job { request, owner, stream: on.stream.driver_stream(), config, demand };
    // For this one request, what is free of the spilled pages is as good as any other memory.
    let State { free_list, backing, .. } = state;
    let closed = backing.offloaded_ranges(&[Residence::Suspended, Residence::Discarded]);
    free_list.set_offloaded(closed, |range| backing.class_of(range));
    let found =
        Placer::new(state, job).spill(RangeFilter { class: None, ..RangeFilter::new(owner, request.class, MIN_ALIGN) });
    offloaded::follow(state);
    quota::update_peak(state, owner.client());
    match found {
        Ok(block) => Ok(block),
        Err(Stop::Failed(error)) if !error.is_device_full() => Err(inspect::complete(state, error)),
        Err(_) => Ok(None),
    }
}
