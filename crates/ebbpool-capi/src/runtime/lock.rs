//! Taking a mutex.

use std::sync::{Mutex, MutexGuard, PoisonError};

/// Locks `mutex`. Foreign code never runs under our locks, so poison tells us nothing that we can act on.
#[inline]
pub fn locked<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
