//! State that the child of a fork makes afresh, as its parent's threads may have held its locks.

use std::marker::PhantomData;
use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::{AcqRel, Acquire};
use std::sync::{Mutex, MutexGuard, PoisonError};

pub struct PerProcess<T>(AtomicPtr<(u32, T)>, PhantomData<T>);

impl<T: Default> PerProcess<T> {
    pub const fn new() -> Self {
        Self(AtomicPtr::new(std::ptr::null_mut()), PhantomData)
    }

    /// It makes a system call, so it is not for a warm path.
    pub fn get(&self) -> &T {
        let me = std::process::id();
        loop {
            let seen = self.0.load(Acquire);
            // SAFETY: what is published is never freed.
            match unsafe { seen.as_ref() } {
                Some((owner, value)) if *owner == me => return value,
                // The loser of a race leaks an empty value.
                _ => _ = self.0.compare_exchange(seen, Box::into_raw(Box::new((me, T::default()))), AcqRel, Acquire),
            }
        }
    }
}

/// Locks `mutex`. Foreign code never runs under our locks, so poison tells us nothing that we can act on.
pub fn locked<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
