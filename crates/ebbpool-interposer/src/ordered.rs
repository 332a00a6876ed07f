//! `cuMemAllocAsync`, `cuMemAllocFromPoolAsync` and `cuMemFreeAsync`.
//!
//! In a capture they make the graph's own nodes, so the driver gets them.

use std::ffi::c_uint;
use std::sync::Arc;

use crate::accounts::Source;
use crate::driver::{INVALID_VALUE, OUT_OF_MEMORY, Opaque, PER_THREAD_STREAM, Status, check, fetch, real, status_of};
use crate::gpu::Gpu;
use crate::served::{self, Taken};
use crate::state::State;
use crate::{captures, contexts, memory_pools, mode, room, serving, state};

#[inline(always)]
pub unsafe fn allocate(
    out: *mut u64,
    size: u64,
    pool: Option<Opaque>,
    stream: Opaque,
    call: impl Fn() -> Status,
) -> Status {
    // SAFETY: the arguments are the caller's.
    unsafe {
        let is_ours = mode::serves() && size > 0 && !out.is_null() && captures::is_capturing(stream) == Ok(false);
        let outcome = is_ours.then(|| allocate_known(size, pool, stream).or_else(|| allocate_slow(size, pool, stream)));
        outcome
            .flatten()
            .map_or_else(|| room::retry(call), |outcome| status_of(outcome.map(|address| out.write(address))))
    }
}

#[inline(always)]
fn context_for(stream: Opaque) -> contexts::Id {
    if stream <= PER_THREAD_STREAM { contexts::current_id() } else { 0 }
}

#[inline(always)]
unsafe fn allocate_known(size: u64, pool: Option<Opaque>, stream: Opaque) -> Option<Result<u64, Status>> {
    let (current, mut state) = (context_for(stream), state::lock());
    let State { routes, accounts, .. } = &mut *state;
    let gpu = routes.of_stream(stream, current)?;
    let source = Source::MemoryPool(pool.or_else(|| routes.current_pool(gpu.device()))?);
    let account = accounts.get(source)?;
    let gpu = (account.is_served_on(gpu.device()) && account.has_room_for(size)).then(|| gpu.clone())?;
    drop(state);
    // SAFETY: the stream is the caller's, and its route says which context it is in.
    gpu.pool().is_default().then(|| unsafe { served::allocate(gpu, source, size, stream) })?
}

#[inline(never)]
unsafe fn allocate_slow(size: u64, pool: Option<Opaque>, stream: Opaque) -> Option<Result<u64, Status>> {
    // SAFETY: the arguments are the caller's.
    unsafe {
        let gpu = serving::of_stream(stream)?;
        let (device, source) = (gpu.device(), Source::MemoryPool(memory_pools::resolve(pool, gpu.device())?));
        if !state::lock().accounts.get(source).filter(|account| account.is_served_on(device))?.has_room_for(size) {
            return Some(Err(OUT_OF_MEMORY));
        }
        served::allocate(gpu, source, size, stream)
    }
}

#[inline(always)]
pub unsafe fn free(address: u64, stream: Opaque, call: impl Fn() -> Status) -> Status {
    if !mode::serves() {
        return call();
    }
    let (current, mut state) = (context_for(stream), state::lock());
    let Some(taken) = Taken::from(&mut state, address) else {
        drop(state);
        return call();
    };
    let is_known = state.routes.of_stream(stream, current).is_some_and(|gpu| Arc::ptr_eq(gpu, &taken.block().gpu));
    drop(state);
    // SAFETY: the stream is the caller's, and the result is that or one of ours that waits for it.
    let order = |gpu: &Arc<Gpu>| unsafe {
        match captures::is_capturing(stream)? {
            // A graph can free only what a graph has allocated.
            true => Err(INVALID_VALUE),
            false if is_known => Ok(stream),
            false => stream_after(gpu, stream),
        }
    };
    // SAFETY: as above.
    status_of(taken.free(order, |gpu, stream| unsafe { gpu.pool().free_on(address, stream) }))
}

/// A stream that the pool of `gpu` can use, and that is now behind all the work on `stream`.
#[inline(never)]
unsafe fn stream_after(gpu: &Gpu, stream: Opaque) -> Result<Opaque, Status> {
    const NO_TIMING: c_uint = 2;
    // SAFETY: the stream is the caller's, and the event is ours.
    unsafe {
        let context = contexts::of_stream(stream)?;
        if gpu.was_reset() {
            // Its pool can record no fence, and unmaps everything once its last block is gone.
            return check(real!(cuStreamSynchronize(stream => Opaque))).map(|()| 0);
        }
        if context == gpu.context() {
            drop(serving::of_stream(stream));
            return Ok(stream);
        }
        let relay = gpu.relay_stream()?;
        contexts::inside(context, || {
            let event = fetch!(cuEventCreate(_, NO_TIMING => c_uint) -> Opaque)?;
            let waits = check(real!(cuEventRecord(event => Opaque, stream => Opaque)))
                .and_then(|()| check(real!(cuStreamWaitEvent(relay => Opaque, event => Opaque, 0 => c_uint))));
            let _ = real!(cuEventDestroy_v2(event => Opaque));
            waits.map(|()| relay)
        })
    }
}
