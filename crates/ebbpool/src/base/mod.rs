//! What every layer uses: errors, ranges, locks, time, and telling a forked child from its parent.

mod biased;
mod bytes;
pub(crate) mod clock;
pub(crate) mod descriptor;
mod error;
mod fork;
pub(crate) mod range;
#[cfg_attr(shuttle, path = "model.rs")]
pub(crate) mod sync;
mod threads;

use std::sync::PoisonError;
use std::sync::atomic::{self, Ordering::Relaxed};

pub(crate) use biased::BiasedGuard;
pub use biased::BiasedLock;
pub use bytes::Bytes;
pub(crate) use clock::{Clock, ManualClock, Task, Worker};
pub use error::{DriverError, Error, OutOfMemory, Result};
pub use fork::ProcessLocal;
pub(crate) use fork::{PerProcess, Process, lock_across_forks};
pub(crate) use range::{Range, RangeSet};
pub(crate) use sync::{AtomicBool, AtomicU64, Condvar, Mutex, MutexGuard, RwLock, thread_local};
pub(crate) use threads::enable_bias;

/// Locks `mutex`. Foreign code never runs under our locks, so poison tells us nothing that we can act on.
pub(crate) fn locked<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// A number that no other thread has had or will have.
pub(crate) fn thread_number() -> u64 {
    static NEXT: atomic::AtomicU64 = atomic::AtomicU64::new(0);
    thread_local!(static NUMBER: u64 = NEXT.fetch_add(1, Relaxed));
    NUMBER.with(|number| *number)
}
