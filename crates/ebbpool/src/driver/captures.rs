//! Announced graph captures: the times in which nothing on a device may record an event or wait for all of it.
//!
//! Any stream may join a capture at any moment, and the driver tells nobody. So an announcement is for the whole device.
//! A device is *watched* if every capture on it is announced, whoever begins it.

use std::collections::BTreeMap;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::{Arc, PoisonError, Weak};

use crate::base::{AtomicBool, AtomicU64, Error, Mutex, PerProcess, Result, RwLock, locked, thread_number};
use crate::driver::RawStream;

/// Something that touches streams outside the calls that pass them.
pub(crate) trait CaptureListener: Send + Sync {
    /// With `true`, it has stopped doing so by the time that this returns.
    fn pause(&self, paused: bool);
}

/// `state` is taken before any pool's lock, and the others after.
#[derive(Default)]
pub(crate) struct Captures {
    state: Mutex<State>,
    announced: AtomicBool,
    /// How often that has fallen. It goes up just before.
    ends: AtomicU64,
    /// Shared by each wait for the whole device.
    whole_device: RwLock<()>,
    watched: AtomicBool,
    /// Where the captures began that were announced by their stream.
    origins: Mutex<Vec<Origin>>,
}

struct Origin {
    stream: RawStream,
    thread: u64,
}

/// By ordinal. They are apart from the devices, as a capture may begin before its device is opened.
static OF_GPUS: PerProcess<BTreeMap<u32, Arc<Captures>>> = PerProcess::new();
/// A forked child keeps the loaded libraries, and so this too.
static GPUS_ARE_WATCHED: std::sync::atomic::AtomicBool = std::sync::atomic::AtomicBool::new(false);

#[derive(Default)]
struct State {
    announcements: usize,
    listeners: Vec<Weak<dyn CaptureListener>>,
    postponed: Vec<Work>,
}

/// Says whether it succeeded.
type Work = Box<dyn FnMut() -> bool + Send>;

/// A moment, for [`Captures::was_announced_since`].
#[derive(Clone, Copy)]
pub(crate) struct Moment(u64);

impl Captures {
    pub fn of_gpu(ordinal: u32) -> Arc<Self> {
        let mut all = OF_GPUS.lock();
        let captures = all.entry(ordinal).or_default();
        captures.watched.store(GPUS_ARE_WATCHED.load(Acquire), Release);
        captures.clone()
    }

    pub fn watch(&self) {
        self.watched.store(true, Release);
    }

    pub fn are_watched(&self) -> bool {
        self.watched.load(Acquire)
    }

    /// Announces a capture that this thread is about to begin on `stream`.
    pub fn begin(&self, stream: RawStream) {
        self.count(true);
        locked(&self.origins).push(Origin { stream, thread: thread_number() });
    }

    /// Undoes one `begin` for `stream`, and says whether there was any.
    pub fn end(&self, stream: usize) -> bool {
        let is_it = |origin: &Origin| {
            origin.stream.value() == stream && (stream != RawStream::PER_THREAD || origin.thread == thread_number())
        };
        let mut origins = locked(&self.origins);
        let found = origins.iter().rposition(is_it).map(|index| origins.remove(index));
        drop(origins);
        found.map(|_| self.count(false)).is_some()
    }

    /// Calls `work` with the streams on which this thread, and then others, have begun the captures that are still open, as
    /// far as those are known. They stay alive meanwhile.
    pub fn with_origins<T>(&self, work: impl FnOnce(&[RawStream], &[RawStream]) -> T) -> T {
        if !self.is_announced() {
            return work(&[], &[]);
        }
        let (origins, mut own, mut others) = (locked(&self.origins), Vec::new(), Vec::new());
        for Origin { stream, thread } in origins.iter() {
            if *thread == thread_number() {
                own.push(*stream);
            } else if stream.value() != RawStream::PER_THREAD {
                others.push(*stream);
            }
        }
        work(&own, &others)
    }

    #[inline]
    pub fn is_announced(&self) -> bool {
        self.announced.load(Acquire)
    }

    pub fn now(&self) -> Moment {
        Moment(self.ends.load(Acquire))
    }

    /// Whether a capture may be why a call since `moment` was refused. It can be over by the time that anyone asks.
    fn was_announced_since(&self, moment: Moment) -> bool {
        self.is_announced() || self.now().0 != moment.0
    }

    /// Whether `error`, from a call that began at `moment`, may be only because a capture was in the way.
    pub fn explains(&self, error: &Error, moment: Moment) -> bool {
        matches!(error, Error::Unavailable(_)) && self.was_announced_since(moment)
    }

    /// Makes a wait that may need the whole device, and says whether it could. A capture is no reason to fail.
    pub fn wait_if_possible(&self, wait: impl FnOnce() -> Result<()>) -> Result<bool> {
        let start = self.now();
        wait().map(|()| true).or_else(|error| if self.explains(&error, start) { Ok(false) } else { Err(error) })
    }

    pub fn listen(&self, listener: Weak<dyn CaptureListener>) {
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

    /// As `outside`, for a caller who holds a lock. It gives up where it would wait behind an announcement.
    pub fn try_outside<T>(&self, call: impl FnOnce() -> T) -> Option<T> {
        self.whole_device.try_read().ok().filter(|_| !self.is_announced()).map(|_shared| call())
    }

    /// Does `work` now, or else when the last announcement ends. It runs foreign code, so the next cannot be held back
    /// for it. If one begins meanwhile and `work` fails, it is done again after that one.
    pub fn when_over(&self, mut work: Work) {
        loop {
            let mut state = locked(&self.state);
            if state.announcements > 0 {
                return state.postponed.push(work);
            }
            let start = self.now();
            drop(state);
            if work() || !self.was_announced_since(start) {
                return;
            }
        }
    }

    /// Counts an announcement that begins or ends.
    pub fn count(&self, begins: bool) {
        let mut state = locked(&self.state);
        state.announcements = if begins { state.announcements + 1 } else { state.announcements - 1 };
        if state.announcements == usize::from(begins) {
            self.ends.fetch_add((!begins).into(), Release);
            self.announced.store(begins, Release);
            drop(self.whole_device.write());
            let listeners: Vec<_> = state.listeners.iter().filter_map(Weak::upgrade).collect();
            listeners.iter().for_each(|listener| listener.pause(begins));
            let postponed = std::mem::take(&mut state.postponed);
            // Closing or dropping a pool calls its upstream, which is foreign code.
            drop(state);
            postponed.into_iter().for_each(|work| self.when_over(work));
        }
    }
}

/// Promises that every capture on every GPU is announced from now on, and that none is open, or takes that back.
pub fn watch_gpus(watched: bool) {
    let all = OF_GPUS.lock();
    GPUS_ARE_WATCHED.store(watched, Release);
    all.values().for_each(|captures| captures.watched.store(watched, Release));
}

/// Announces a capture that this thread is about to begin on `stream`, of GPU `ordinal`. It needs no open device.
///
/// # Safety
/// `stream` must stay alive until [`capture_ended`].
pub unsafe fn capture_begins(ordinal: u32, stream: usize) {
    // SAFETY: the caller's contract.
    Captures::of_gpu(ordinal).begin(unsafe { RawStream::new(stream) });
}

/// Undoes one [`capture_begins`] for `stream`, and says whether there was any.
pub fn capture_ended(stream: usize) -> bool {
    let all: Vec<_> = OF_GPUS.lock().values().cloned().collect();
    all.iter().any(|captures| captures.end(stream))
}
