//! Legacy IPC handles of pool memory. The driver makes none for pages, so they are ours, and only we can open them.

use std::ops::Range;
use std::sync::Arc;

use ebbpool_capi::*;

use crate::driver::{INVALID_HANDLE, INVALID_VALUE, OUT_OF_MEMORY, Ordinal, SUCCESS, Status, UNKNOWN, status_of};
use crate::exports::{self, Export};
use crate::state::State;
use crate::{contexts, pointers, pool, room, serving, state};

/// `CUipcMemHandle`.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Handle([u8; 64]);

pub unsafe fn get_handle(out: *mut Handle, address: u64, call: impl Fn() -> Status) -> Status {
    let Some((range, device)) = pointers::block_at(address).filter(|_| !out.is_null()) else { return call() };
    let handle = export_of(range, device).and_then(|export| export.handle());
    // SAFETY: the pointer is the caller's.
    status_of(handle.map(|handle| unsafe { out.write(Handle(handle.bytes)) }))
}

fn export_of(range: Range<u64>, device: Ordinal) -> Result<Arc<Export>, Status> {
    let known_in = |state: &State| state.exports.get(&range.start).filter(|export| *export.range() == range).cloned();
    let known = known_in(&state::lock());
    if let Some(known) = known {
        return Ok(known);
    }
    forget_freed();
    let new = Arc::new(Export::new(serving::of_device(device).ok_or(INVALID_VALUE)?, range.clone())?);
    let mut state = state::lock();
    // Another thread may have been first, and its handle must go on working.
    let export = known_in(&state).unwrap_or_else(|| new.clone());
    let replaced = state.exports.insert(range.start, export.clone());
    drop(state);
    drop(replaced);
    Ok(export)
}

/// We hear of no free through a library's hook. So each time that the exports have doubled, we look.
fn forget_freed() {
    let state = state::lock();
    if state.exports.len() < state.sweep_at {
        return;
    }
    let all: Vec<_> = state.exports.values().cloned().collect();
    drop(state);
    for export in all {
        let range = export.range();
        if pointers::block_at(range.start).is_none_or(|(now, _)| now != *range) {
            let exports = &mut state::lock().exports;
            if exports.get(&range.start).is_some_and(|now| Arc::ptr_eq(now, &export)) {
                exports.remove(&range.start);
            }
        }
    }
    let mut state = state::lock();
    state.sweep_at = 2 * state.exports.len() + 64;
}

pub unsafe fn open(out: *mut u64, Handle(bytes): Handle, call: impl Fn() -> Status) -> Status {
    if out.is_null() || ebbpool::IpcHandle::from_bytes(&bytes).is_err() {
        return room::retry(call);
    }
    let opened = contexts::current_device().and_then(|device| {
        let gpu = serving::of_device(device).ok_or(UNKNOWN)?;
        exports::import(&gpu, &ebbpool_ipc_handle { bytes }, gpu.idle_stream()?).map_err(|status| {
            pool::explain("an IPC handle cannot be opened");
            if status == EBBPOOL_OUT_OF_MEMORY { OUT_OF_MEMORY } else { INVALID_HANDLE }
        })
    });
    status_of(opened.map(|(range, buffer)| {
        state::lock().imports.entry(range.start).or_default().push((range.end, buffer));
        // SAFETY: the pointer is the caller's.
        unsafe { out.write(range.start) }
    }))
}

pub fn close(address: u64, call: impl Fn() -> Status) -> Status {
    let mut state = state::lock();
    let closed = state.imports.get_mut(&address).and_then(Vec::pop);
    if state.imports.get(&address).is_some_and(Vec::is_empty) {
        state.imports.remove(&address);
    }
    drop(state);
    closed.map_or_else(call, |_| SUCCESS)
}
