//! Finding or making the pool for a device, a context or a stream, and letting go of one that has ended.

use std::sync::Arc;

use ebbpool_capi::*;

use crate::accounts::Source;
use crate::driver::{Opaque, Ordinal, PER_THREAD_STREAM};
use crate::gpu::Gpu;
use crate::pool::Pool;
use crate::{captures, contexts, state};

/// It starts the device's primary context.
pub fn of_device(device: Ordinal) -> Option<Arc<Gpu>> {
    let known = state::lock().routes.of_device(device).cloned();
    known.and_then(still_serving).or_else(|| {
        let new = Arc::new(Gpu::open(device)?);
        let added = state::lock().routes.add(&new);
        Some(added)
    })
}

/// There is none for a context that is not primary, or not running.
///
/// # Safety
/// `context` is alive, primary, or 0.
pub unsafe fn of_context(context: Opaque) -> Option<Arc<Gpu>> {
    // SAFETY: the caller's contract.
    let id = (context != 0).then(|| unsafe { contexts::id_of(context) }.ok())??;
    let known = {
        let routes = &state::lock().routes;
        (!routes.is_left_to_driver(id)).then(|| routes.of_context(id).cloned())?
    };
    known.filter(|gpu| gpu.pool().is_default()).or_else(|| {
        // SAFETY: the caller's contract.
        let device = unsafe { contexts::device_of(context) }.ok()?;
        let gpu = (contexts::primary(device) == Some(context)).then(|| of_device(device)).flatten();
        if gpu.is_none() {
            state::lock().routes.leave_to_driver(id);
        }
        gpu
    })
}

/// Attaches the stream, if we will see its end.
///
/// # Safety
/// `stream` is alive.
pub unsafe fn of_stream(stream: Opaque) -> Option<Arc<Gpu>> {
    // SAFETY: the caller's contract. Every capture is announced, and the stream is released before it is destroyed.
    unsafe {
        let context =
            if stream <= PER_THREAD_STREAM { contexts::current() } else { contexts::of_stream(stream).ok()? };
        let gpu = of_context(context)?;
        let is_new = state::lock().routes.take_created(stream, gpu.context_id());
        if is_new && ebbpool_stream_attach(gpu.pool().get(), stream as _, 0) == EBBPOOL_OK {
            state::lock().routes.attach(stream, &gpu);
        }
        Some(gpu)
    }
}

/// Lets go of each pool whose context has been reset. That may have happened by a way that we do not see.
pub fn notice_resets() {
    captures::notice_resets();
    let known = state::lock().routes.gpus().to_vec();
    known.into_iter().for_each(|gpu| drop(still_serving(gpu)));
}

fn still_serving(gpu: Arc<Gpu>) -> Option<Arc<Gpu>> {
    if gpu.pool().is_default() && !gpu.was_reset() {
        return Some(gpu);
    }
    // Asking makes the C library forget a pool that has been reset.
    drop(Pool::find(gpu.device()));
    retire(&gpu);
    None
}

/// Its blocks keep the pool until they are freed. A reset frees those from `cuMemAlloc`, and not the stream-ordered ones.
#[cold]
fn retire(gpu: &Arc<Gpu>) {
    let (was_reset, mut state) = (gpu.was_reset(), state::lock());
    if !state.routes.of_device(gpu.device()).is_some_and(|known| Arc::ptr_eq(known, gpu)) {
        return;
    }
    let streams = state.routes.remove(gpu);
    let plain = if was_reset { state.blocks.addresses_from(Source::Plain(gpu.device())) } else { Vec::new() };
    let blocks: Vec<_> = plain.into_iter().filter_map(|address| state.blocks.remove(address)).collect();
    blocks.iter().for_each(|block| state.accounts.credit(block.source, block.size, block.serial));
    state.accounts.restart(gpu.device());
    let has_ended = |its: &Arc<Gpu>| was_reset && its.device() == gpu.device();
    let exports: Vec<_> = state.exports.extract_if(|_, export| has_ended(export.gpu())).collect();
    let lingering: Vec<_> = state.lingering.extract_if(.., |(_, its)| has_ended(its)).collect();
    drop(state);
    streams.into_iter().for_each(|stream| _ = gpu.release_stream(stream));
    drop((blocks, exports, lingering));
    if !was_reset {
        gpu.pool().trim(0, false);
    }
}
