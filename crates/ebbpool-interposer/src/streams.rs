//! Following each stream from its creation to its end, so that it can be attached in between.

use std::sync::Arc;

use crate::driver::{Opaque, SUCCESS, Status, real};
use crate::gpu::Gpu;
use crate::{captures, contexts, mode, room, serving, state};

pub unsafe fn create(out: *mut Opaque, call: impl Fn() -> Status) -> Status {
    let status = room::retry(call);
    if status == SUCCESS && mode::serves() {
        // It may have the value of an attached stream that a reset has ended.
        serving::notice_resets();
        // SAFETY: the driver has written it.
        let (stream, context) = (unsafe { *out }, contexts::current_id());
        state::lock().routes.create(stream, context);
    }
    status
}

pub unsafe fn destroy(stream: Opaque, call: impl Fn() -> Status) -> Status {
    // SAFETY: the stream is the caller's, and only its value is used afterwards.
    let was_capturing = unsafe { captures::is_capturing(stream) } == Ok(true);
    let attached = mode::serves().then(|| state::lock().routes.destroy(stream)).flatten();
    if let Some(gpu) = attached {
        destroy_lingering();
        if !gpu.release_stream(stream) {
            state::lock().lingering.push((stream, gpu));
            return SUCCESS;
        }
    }
    let status = call();
    if was_capturing && status == SUCCESS {
        captures::ended(stream);
    }
    status
}

fn destroy_lingering() {
    let mut lingering = std::mem::take(&mut state::lock().lingering);
    let is_needed = |(stream, gpu): &(Opaque, Arc<Gpu>)| {
        // SAFETY: the program has given the stream up, and now the pools have too.
        gpu.release_stream(*stream).then(|| unsafe { real!(cuStreamDestroy_v2(*stream => Opaque)) }).is_none()
    };
    lingering.retain(is_needed);
    state::lock().lingering.append(&mut lingering);
}
