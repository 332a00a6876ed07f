//! Allocating for CUDA graphs, and pausing for their captures.
//!
//! A capturing stream is never recorded on or made to wait. A graph pool's memory comes through a stream of the pool's own,
//! which the host waits for, so it has no earlier user left by the time of the first launch.

use super::state::{OwnStream, PoolInner, State};
use super::{control, drain, inspect, search, spill, tagging};
use crate::arena::Contents;
use crate::base::{Error, Result};
use crate::central::transfer;
use crate::driver::{CaptureId, CaptureListener};
use crate::graph::StreamKey;
use crate::policy::Request;
use crate::resource::Block;
use crate::stream::{Fences, Identity, OwnerId, Running, Stream};
use crate::tlsf::MIN_ALIGN;

/// Allocates in graph pool `id`, or in the capture's own.
pub(super) fn allocate(
    pool: &PoolInner,
    id: Option<u32>,
    capture: Option<CaptureId>,
    request: Request,
    stream: &Stream,
) -> Result<Block> {
    let (mut guard, key) = (pool.lock(), StreamKey::of(stream));
    let State { graphs, accounts, streams, backing, .. } = guard.parts();
    let (id, _reference) = graphs.retain(id, capture, stream.driver_stream())?;
    // Chunks may touch, and no block may span two.
    let gap = backing.upstream().map_or(0, |_| MIN_ALIGN);
    let len = (request.padded() + gap).next_multiple_of(pool.device().page_size());
    let of_client = accounts.find(stream.caller().client).map(|account| account.graph_stream.clone());
    streams.events().record_global_fence();
    let mut spills = false;
    loop {
        if let Some(address) = guard.parts().graphs.get(id).allocate(request, key, capture) {
            return Ok(block_in(pool, id, address, request));
        }
        capture.inspect(|_| guard.parts().graphs.count_waiting(true));
        let block = guard.unlocked(|| idle_block(pool, len, of_client.as_ref(), spills));
        capture.inspect(|_| guard.parts().graphs.count_waiting(false));
        match block {
            Ok(block) => guard.parts().graphs.get(id).add(block, len - gap, key, capture),
            Err(error) => {
                let fences = guard.parts().graphs.get(id).pending_fences(key);
                let may_retry = matches!(error, Error::OutOfMemory(_)) && capture.is_none();
                let has_waited = may_retry && !fences.is_empty() && guard.wait_for(&fences)?;
                let State { graphs, streams, free_list, config, .. } = guard.parts();
                let mut tries_spilling = || {
                    config.spill > 0 && matches!(error, Error::OutOfMemory(_)) && !std::mem::replace(&mut spills, true)
                };
                if !(has_waited || may_retry && graphs.shrink(id, streams, free_list) || tries_spilling()) {
                    drop(guard);
                    inspect::count_failure(pool, &error);
                    return Err(error.for_request(request.size));
                }
            }
        }
    }
}

pub(super) fn block_in(pool: &PoolInner, id: u32, address: u64, request: Request) -> Block {
    Block { owner: OwnerId::GRAPH, ..pool.arenas().resource_id().issue(address, request.size, id) }
}

/// A block that no queued work uses. It runs no hook, as a finalizer could end the capture.
fn idle_block(pool: &PoolInner, len: u64, of_client: Option<&Stream>, spills: bool) -> Result<Block> {
    let stream = of_client.map_or_else(|| pool.own_stream(OwnStream::GraphBlocks), Ok)?;
    let request = Request::new(len, MIN_ALIGN).ok_or_else(|| inspect::out_of_memory(pool.lock().parts(), len))?;
    let on = Running { stream, identity: Identity::Registered(stream.key()) };
    let find = || search::find_block(pool, request, on);
    let block = match control::ask_others(pool, find(), find) {
        Err(error) if spills => spill::after_failure(pool, error, request, on),
        found => found,
    }?;
    if let Err(error) = of_client.map_or_else(|| stream.synchronize(), |_| Ok(())) {
        let mut guard = pool.lock();
        let State { streams, free_list, .. } = guard.parts();
        transfer::free_fenced(streams, free_list, block, Fences::default());
        return Err(error);
    }
    Ok(tagging::label(pool, block, Contents::AlwaysKept))
}

impl CaptureListener for PoolInner {
    fn pause(&self, paused: bool) {
        let mut guard = self.lock();
        let state = guard.parts();
        // While fences can still be recorded, so that the capture and other streams can have this memory. A pool that has
        // closed has no stream.
        if paused && !state.streams.slots().is_empty() {
            drain::reap_graphs(state);
            drain::flush_all(state);
            state.streams.events().record_global_fence();
        }
        paused.then(|| state.streams.events().pause());
        // This also waits for a record that another thread has begun.
        state.streams.each().for_each(|mut arena| arena.pause(paused));
        if !paused {
            state.graphs.pin_all();
            state.streams.events().resume();
            state.streams.events().record_global_fence();
        }
    }
}
