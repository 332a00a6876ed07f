//! Telling the process's listeners when the announcement of a graph capture begins and ends.

use std::sync::Mutex;

use ebbpool::internal::{self, ProcessLocal};

use crate::runtime::lock::locked;
use crate::runtime::status::{Failure, Result};
use crate::runtime::streams::ebbpool_stream;

/// Is called with no lock held, and with `true` at a beginning.
type Listener = &'static (dyn Fn(bool) + Sync);

static LISTENERS: ProcessLocal<Mutex<Vec<Listener>>> = ProcessLocal::new();
/// One for each `begin` that has not ended.
static NOTICES: ProcessLocal<Mutex<Vec<Notice>>> = ProcessLocal::new();

/// The listeners that have been told of a beginning. Dropping this tells them of the end.
pub struct Notice(Vec<Listener>);

impl Notice {
    pub fn begin() -> Self {
        let notice = Self(locked(LISTENERS.get()).clone());
        notice.0.iter().for_each(|listener| listener(true));
        notice
    }
}

impl Drop for Notice {
    fn drop(&mut self) {
        self.0.iter().for_each(|listener| listener(false));
    }
}

pub fn listen(listener: impl Fn(bool) + Sync + 'static) {
    locked(LISTENERS.get()).push(Box::leak(Box::new(listener)));
}

/// # Safety
/// `stream` is a live stream of the GPU `ordinal`.
pub unsafe fn begin(ordinal: u32, stream: ebbpool_stream) {
    let notice = Notice::begin();
    locked(NOTICES.get()).push(notice);
    // SAFETY: the caller's contract.
    unsafe { internal::capture_begins(ordinal, stream as usize) };
}

pub fn end(stream: ebbpool_stream) -> Result<()> {
    if !internal::capture_ended(stream as usize) {
        return Err(Failure::invalid(format!("no capture has been announced on the stream {stream:p}")));
    }
    // The binding makes its listeners run after the lock is released.
    let _notice = locked(NOTICES.get()).pop();
    Ok(())
}
