//! Announced graph captures: the times in which nothing on a device may record an event or wait for all of it.
//!
//! Any stream may join a capture at any moment, and the driver tells nobody. So an announcement is for the whole device.

use std::fmt;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::{PoisonError, Weak};

use crate::device::Device;
use crate::error::{Error, Result};
use crate::lock::locked;
use crate::lock::sync::{AtomicBool, Mutex, RwLock};

/// Something that touches streams outside the calls that pass them.
pub(crate) trait Listener: Send + Sync {
    /// With `true`, it has stopped doing so by the time that this returns.
    fn pause(&self, paused: bool);
}

/// `state` is taken before any pool's lock, and `whole_device` after.
#[derive(Default)]
pub(crate) struct Captures {
    state: Mutex<State>,
    announced: AtomicBool,
    /// Shared by each wait for the whole device.
    whole_device: RwLock<()>,
}

#[derive(Default)]
struct State {
    announcements: usize,
    listeners: Vec<Weak<dyn Listener>>,
    put_off: Vec<Box<dyn FnOnce() + Send>>,
}

impl Captures {
    #[inline]
    pub fn is_announced(&self) -> bool {
        self.announced.load(Acquire)
    }

    pub fn listen(&self, listener: Weak<dyn Listener>) {
        let State { announcements, listeners, .. } = &mut *locked(&self.state);
        listener.upgrade().filter(|_| *announcements > 0).inspect(|listener| listener.pause(true));
        listeners.retain(|listener| listener.strong_count() > 0);
        listeners.push(listener);
    }

    /// Makes a call that would end any capture, unless one is announced.
    pub fn outside<T>(&self, call: impl FnOnce() -> Result<T>) -> Result<T> {
        let _shared = self.whole_device.read().unwrap_or_else(PoisonError::into_inner);
        let why = "this has to wait for the whole device, which would end the graph capture: do it after the capture";
        if self.is_announced() { Err(Error::Unavailable(why.into())) } else { call() }
    }

    /// Does `work` now, or else when the last announcement ends.
    pub fn when_over(&self, work: impl FnOnce() + Send + 'static) {
        let mut state = locked(&self.state);
        if state.announcements > 0 {
            return state.put_off.push(Box::new(work));
        }
        drop(state);
        work();
    }

    fn count(&self, begins: bool) {
        let mut state = locked(&self.state);
        state.announcements = if begins { state.announcements + 1 } else { state.announcements - 1 };
        if state.announcements == usize::from(begins) {
            self.announced.store(begins, Release);
            drop(self.whole_device.write());
            let listeners: Vec<_> = state.listeners.iter().filter_map(Weak::upgrade).collect();
            listeners.iter().for_each(|listener| listener.pause(begins));
            let put_off = std::mem::take(&mut state.put_off);
            // Closing or dropping a pool calls its upstream, which is foreign code.
            drop(state);
            put_off.into_iter().for_each(|work| work());
        }
    }
}

/// Lets any stream of a device capture a graph, until it is dropped. See [`Device::announce_capture`].
#[must_use = "the announcement ends when it is dropped"]
pub struct Announcement(Device);

impl Device {
    /// Tells every pool on this device that a graph capture is about to begin. Drop the result once it has ended.
    ///
    /// Meanwhile attached streams may capture too, and no pool does anything on any thread that could end the capture. So
    /// calls are slower, no hook runs, and what a stream frees serves only that stream until the end.
    ///
    /// A raw stream may capture with no announcement, if it is non-blocking and nothing meanwhile needs the whole device: as
    /// [`After::Device`](crate::After::Device) does on another stream, or compacting, or dropping a pool.
    pub fn announce_capture(&self) -> Result<Announcement> {
        self.process().check()?;
        self.captures().count(true);
        Ok(Announcement(self.clone()))
    }
}

impl Drop for Announcement {
    fn drop(&mut self) {
        if !self.0.is_inherited() {
            self.0.captures().count(false);
        }
    }
}

impl fmt::Debug for Announcement {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Announcement").field(&self.0).finish()
    }
}
