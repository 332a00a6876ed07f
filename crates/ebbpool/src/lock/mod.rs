//! Locks.

mod biased;
#[cfg_attr(shuttle, path = "model.rs")]
pub(crate) mod sync;
mod threads;

use std::sync::PoisonError;

pub(crate) use biased::BiasedGuard;
pub use biased::BiasedLock;
use sync::{Mutex, MutexGuard};
pub(crate) use threads::enable_bias;

/// Locks `mutex`. Foreign code never runs under our locks, so poison tells us nothing that we can act on.
pub(crate) fn locked<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
