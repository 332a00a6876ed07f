//! `cuMemAlloc` and `cuMemFree`: memory that is ready on every stream, and a free that waits for them all.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use ebbpool_capi::*;

use crate::accounts::Source;
use crate::driver::{Opaque, SUCCESS, Status, UNKNOWN, check, fetch, real, status_of};
use crate::gpu::Gpu;
use crate::served::{self, Taken};
use crate::{captures, contexts, mode, pool, room, serving, state};

/// The calls that went to the driver, and their nanoseconds.
static TOTALS: ProcessLocal<[AtomicU64; 2]> = ProcessLocal::new();

/// How many calls of `cuMemAlloc` and `cuMemFree` the driver has had, and their time. They count only under `--stats`.
pub fn plain_calls() -> (u64, Duration) {
    let [calls, time] = TOTALS.get();
    (calls.load(Relaxed), Duration::from_nanos(time.load(Relaxed)))
}

fn timed(call: impl FnOnce() -> Status) -> Status {
    let (start, status) = (mode::times_plain().then(Instant::now), call());
    if let (Some(start), [calls, time]) = (start, TOTALS.get()) {
        calls.fetch_add(1, Relaxed);
        time.fetch_add(start.elapsed().as_nanos() as u64, Relaxed);
    }
    status
}

/// Beside a capture, the driver knows whether the call is allowed.
pub unsafe fn allocate(out: *mut u64, size: u64, call: impl Fn() -> Status) -> Status {
    captures::notice_resets();
    let is_ours = mode::serves_plain() && size > 0 && !out.is_null() && !captures::any_is_open();
    match is_ours.then(|| allocate_idle(size)).flatten() {
        // SAFETY: the pointer is the caller's.
        Some(outcome) => status_of(outcome.map(|address| unsafe { out.write(address) })),
        None => room::retry(|| timed(&call)),
    }
}

fn allocate_idle(size: u64) -> Option<Result<u64, Status>> {
    // SAFETY: it is current.
    let gpu = unsafe { serving::of_context(contexts::current()) }?;
    let (device, source) = (gpu.device(), Source::Plain(gpu.device()));
    // A block in a chunk could have no legacy IPC handle of its own.
    let stream = gpu.has_pages().then(|| gpu.idle_stream().ok())??;
    if state::lock().accounts.get_or_open(source).device().is_none() {
        // SAFETY: it takes nothing.
        pool::outcome(unsafe { ebbpool_expect_peer_copies() }).ok()?;
        state::lock().accounts.get_or_open(source).serve_on(device, None);
    }
    keep_spare_byte(&gpu);
    // SAFETY: the stream is ours, and nobody has seen the block.
    unsafe {
        let outcome = served::allocate(gpu, source, size, stream)?;
        // The stream may have been made to wait for the memory's last user.
        if let Ok(address) = outcome
            && real!(cuStreamSynchronize(stream => Opaque)) != SUCCESS
        {
            let taken = Taken::from(&mut state::lock(), address)?;
            let _ = taken.free(|_| Ok(stream), |gpu, stream| gpu.pool().free_on(address, stream));
            return None;
        }
        Some(outcome)
    }
}

pub unsafe fn free(address: u64, call: impl Fn() -> Status) -> Status {
    let Some(taken) = mode::serves().then(|| Taken::from(&mut state::lock(), address)).flatten() else {
        return if address == 0 { call() } else { timed(call) };
    };
    status_of(match taken.block().source {
        // SAFETY: the stream is ours, and the work on the block is over.
        Source::Plain(_) => taken.free(wait_for_users, |gpu, idle| unsafe { gpu.pool().free_on(address, idle) }),
        Source::MemoryPool(_) => {
            // SAFETY: the caller has waited for the work on the block.
            taken.free(|_| Ok(()), |gpu, ()| pool::outcome(unsafe { ebbpool_free(gpu.pool().get(), address as _) }))
        }
    })
}

/// Waits for every GPU that can reach the memory of `gpu`, and gives its idle stream.
fn wait_for_users(gpu: &Arc<Gpu>) -> Result<Opaque, Status> {
    let peers = state::lock().accounts.get_or_open(Source::Plain(gpu.device())).peers().to_vec();
    for device in peers.into_iter().chain([gpu.device()]) {
        let own = (device == gpu.device()).then_some(&**gpu);
        if let Some(context) = own.map(Gpu::context).or_else(|| contexts::primary(device)) {
            // SAFETY: it takes nothing.
            let synchronize = || captures::outside(device, || check(unsafe { real!(cuCtxSynchronize()) }));
            // SAFETY: the context is primary.
            unsafe { contexts::inside(context, || synchronize().unwrap_or_else(|| free_a_byte(own))) }?;
        }
    }
    gpu.idle_stream()
}

/// That waits for the current context too, and ends a capture only where the program's own free would have.
fn free_a_byte(gpu: Option<&Gpu>) -> Result<(), Status> {
    let spare = gpu.map(|gpu| gpu.spare_byte().swap(0, Relaxed)).filter(|&byte| byte != 0);
    // SAFETY: the byte is ours.
    let freed = spare.map_or_else(new_byte, Ok).and_then(|byte| check(unsafe { real!(cuMemFree_v2(byte => u64)) }));
    gpu.into_iter().for_each(keep_spare_byte);
    freed
}

/// A free must work on a full device too. The context of `gpu` is current.
fn keep_spare_byte(gpu: &Gpu) {
    if gpu.spare_byte().load(Relaxed) == 0 {
        // If two threads do this at once, a byte is lost.
        gpu.spare_byte().store(new_byte().unwrap_or(0), Relaxed);
    }
}

fn new_byte() -> Result<u64, Status> {
    // SAFETY: it takes only a size and its result.
    unsafe { fetch!(cuMemAlloc_v2(_, 1 => u64) -> u64) }
}

/// The driver's own call opens only what its `cuMemAlloc` gave.
pub unsafe fn enable_peer(owner: Opaque, call: impl Fn() -> Status) -> Status {
    let status = call();
    // SAFETY: the context is the caller's.
    let devices =
        check(status).and_then(|()| Ok((unsafe { contexts::device_of(owner) }?, contexts::current_device()?)));
    let Ok((owner, peer)) = devices else { return status };
    state::lock().accounts.get_or_open(Source::Plain(owner)).add_peer(peer);
    if pool::share(owner, peer) { SUCCESS } else { UNKNOWN }
}
