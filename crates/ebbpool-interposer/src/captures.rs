//! Announcing every graph capture to the pools, and keeping our own waits out of them.
//!
//! The streams are the caller's, and so alive.

use std::collections::BTreeMap;
use std::ffi::c_int;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex, PoisonError, RwLock};

use ebbpool_capi::*;

use crate::contexts;
use crate::driver::{Opaque, Ordinal, PER_THREAD_STREAM, SUCCESS, Status, fetch};

/// The length of `Captures::open`, which rises before a capture begins.
static OPEN: AtomicUsize = AtomicUsize::new(0);
static CAPTURES: ProcessLocal<Mutex<Captures>> = ProcessLocal::new();

#[derive(Default)]
struct Captures {
    open: Vec<Capture>,
    /// By GPU, a lock that is shared by each wait that would end a capture there.
    waits: BTreeMap<Ordinal, Arc<RwLock<()>>>,
}

#[derive(Clone, Copy, PartialEq)]
struct Capture {
    stream: Opaque,
    context: Opaque,
    context_id: contexts::Id,
    device: Ordinal,
}

fn waits_on(device: Ordinal) -> Arc<RwLock<()>> {
    locked(CAPTURES.get()).waits.entry(device).or_default().clone()
}

unsafe fn describe(stream: Opaque) -> Result<Capture, Status> {
    // SAFETY: the stream is the caller's.
    unsafe {
        let context = contexts::of_stream(stream)?;
        Ok(Capture { stream, context, context_id: contexts::id_of(context)?, device: contexts::device_of(context)? })
    }
}

pub unsafe fn begin(stream: Opaque, call: impl Fn() -> Status) -> Status {
    // SAFETY: the stream is the caller's.
    let is_announced = unsafe { describe(stream) }.is_ok_and(|capture| unsafe { announce(capture) });
    let status = call();
    if is_announced && status != SUCCESS {
        ended(stream);
    } else if !is_announced && status == SUCCESS {
        // Its end will not be known either.
        OPEN.fetch_add(1, SeqCst);
        // SAFETY: it only takes a promise back.
        let _ = unsafe { ebbpool_watch_captures(false) };
    }
    status
}

unsafe fn announce(capture: Capture) -> bool {
    // SAFETY: the stream is the caller's.
    if unsafe { ebbpool_capture_begins(capture.device, capture.stream as _) } != EBBPOOL_OK {
        return false;
    }
    OPEN.fetch_add(1, SeqCst);
    locked(CAPTURES.get()).open.push(capture);
    drop(waits_on(capture.device).write());
    true
}

/// A call that fails may have ended the capture or not.
pub unsafe fn end(stream: Opaque, call: impl Fn() -> Status) -> Status {
    // SAFETY: the stream is the caller's.
    let (was_capturing, status) = (unsafe { is_capturing(stream) } == Ok(true), call());
    // SAFETY: likewise.
    if status == SUCCESS || was_capturing && unsafe { is_capturing(stream) } != Ok(true) {
        ended(stream);
    }
    status
}

/// The capture that began on `stream`, if any, is over.
pub fn ended(stream: Opaque) {
    let context = contexts::current();
    let is_it =
        |capture: &&Capture| capture.stream == stream && (stream > PER_THREAD_STREAM || capture.context == context);
    let found = locked(CAPTURES.get()).open.iter().rev().find(is_it).copied();
    found.into_iter().for_each(forget);
}

fn forget(capture: Capture) {
    let mut captures = locked(CAPTURES.get());
    let Some(index) = captures.open.iter().position(|open| *open == capture) else { return };
    captures.open.remove(index);
    drop(captures);
    OPEN.fetch_sub(1, SeqCst);
    // SAFETY: only the value is used.
    let _ = unsafe { ebbpool_capture_ended(capture.stream as _) };
}

/// Captures end with their context.
pub fn destroy_context(context: Opaque, call: impl Fn() -> Status) -> Status {
    let open = locked(CAPTURES.get()).open.clone();
    let status = call();
    open.into_iter().filter(|capture| status == SUCCESS && capture.context == context).for_each(forget);
    status
}

/// Forgets the captures that a reset has ended.
pub fn notice_resets() {
    if any_is_open() {
        let open = locked(CAPTURES.get()).open.clone();
        // SAFETY: a context that has been destroyed is not in the list.
        open.into_iter()
            .filter(|capture| unsafe { contexts::was_reset(capture.context, capture.context_id) })
            .for_each(forget);
    }
}

/// It fails for the legacy stream while a blocking stream is capturing.
#[inline(always)]
pub unsafe fn is_capturing(stream: Opaque) -> Result<bool, Status> {
    if !any_is_open() {
        return Ok(false);
    }
    // SAFETY: the stream is the caller's.
    unsafe { fetch!(cuStreamIsCapturing(stream => Opaque; _) -> c_int) }.map(|capture| capture != 0)
}

/// Does `wait`, unless a capture is open. None begins on `device` meanwhile, so `wait` must run no hook.
pub fn outside<T>(device: Ordinal, wait: impl FnOnce() -> T) -> Option<T> {
    let waits = waits_on(device);
    let _shared = waits.read().unwrap_or_else(PoisonError::into_inner);
    (!any_is_open()).then(wait)
}

#[inline(always)]
pub fn any_is_open() -> bool {
    OPEN.load(SeqCst) > 0
}
