//! Hearing of graph captures by their streams, with no pool at hand, and telling listeners of them.

use std::ffi::c_void;
use std::sync::Mutex;

use ebbpool::internal::{self, ProcessLocal};

use crate::entry::{given, ordinal};
use crate::globals::locked;
use crate::status::{Failure, ebbpool_status};
use crate::streams::ebbpool_stream;

/// Is told that an announcement is about to begin, or that one has ended.
pub type ebbpool_capture_listener = Option<unsafe extern "C" fn(begins: bool, user: *mut c_void)>;

type Listener = (unsafe extern "C" fn(bool, *mut c_void), usize);

static LISTENERS: ProcessLocal<Mutex<Vec<Listener>>> = ProcessLocal::new();
/// One for each open `ebbpool_capture_begins`.
static NOTICES: ProcessLocal<Mutex<Vec<Notice>>> = ProcessLocal::new();

/// The listeners that have heard of an announcement. They hear of its end when this is dropped.
pub(crate) struct Notice(Vec<Listener>);

impl Notice {
    pub fn give() -> Self {
        let notice = Self(locked(LISTENERS.get()).clone());
        notice.tell(true);
        notice
    }

    fn tell(&self, begins: bool) {
        // SAFETY: the promise of whoever added them.
        self.0.iter().for_each(|&(listener, user)| unsafe { listener(begins, user as *mut c_void) });
    }
}

impl Drop for Notice {
    fn drop(&mut self) {
        self.tell(false);
    }
}

/// Adds a listener to all later announcements in the process, for a collector that goes on after its hook has returned.
///
/// It runs with no lock held, on the thread that begins or ends one, and the capture waits for it. Announcements may
/// overlap. It is never removed, so its code and `user` must last. The child of a fork has none.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ebbpool_on_capture(listener: ebbpool_capture_listener, user: *mut c_void) -> ebbpool_status {
    entry!(ebbpool_on_capture(listener, user) {
        given(listener, "listener").map(|listener| locked(LISTENERS.get()).push((listener, user as usize)))
    })
}

/// As `ebbpool_announce_capture`, for all pools on the GPU `device`, present and future, and a capture that this thread is
/// about to begin on `stream`. Call `ebbpool_capture_ended` once it is over, or has failed to begin.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ebbpool_capture_begins(device: i32, stream: ebbpool_stream) -> ebbpool_status {
    entry!(ebbpool_capture_begins(device, stream) {
        let (ordinal, notice) = (ordinal(device)?, Notice::give());
        locked(NOTICES.get()).push(notice);
        // SAFETY: the caller's promise.
        unsafe { internal::capture_begins(ordinal, stream as usize) };
        Ok(())
    })
}

/// Undoes one `ebbpool_capture_begins`. The stream may have been destroyed just now.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ebbpool_capture_ended(stream: ebbpool_stream) -> ebbpool_status {
    entry!(ebbpool_capture_ended(stream) {
        let unknown = || Failure::invalid(format!("no capture has been announced on the stream {stream:p}"));
        internal::capture_ended(stream as usize).then_some(()).ok_or_else(unknown)?;
        // Its listeners run once the lock is let go.
        let _notice = locked(NOTICES.get()).pop();
        Ok(())
    })
}

/// Promises that every capture in the process is announced, whoever begins it, or takes that back. Pools then fence all
/// streams whenever that is useful, so their clients share memory and give it back when idle. It needs CUDA 12.5.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ebbpool_watch_captures(watched: bool) -> ebbpool_status {
    entry!(ebbpool_watch_captures(watched) {
        internal::watch_gpus(watched);
        Ok(())
    })
}
