//! Locks.

use std::cell::UnsafeCell;
use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

/// Locks `mutex`. Foreign code never runs under our locks, so poison tells us nothing that we can act on.
pub(crate) fn locked<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// A lock for the warm path. Unlocking is a plain store, where a mutex needs a second atomic exchange to
/// look for sleepers. So a waiter polls, and backs off to naps if the holder is in the driver or preempted.
pub(crate) struct PollLock<T> {
    held: AtomicBool,
    value: UnsafeCell<T>,
}

// SAFETY: `held` gives one thread at a time the value.
unsafe impl<T: Send> Sync for PollLock<T> {}

impl<T> PollLock<T> {
    pub fn new(value: T) -> Self {
        Self { held: AtomicBool::new(false), value: UnsafeCell::new(value) }
    }

    #[inline(always)]
    pub fn lock(&self) -> PollGuard<'_, T> {
        if self.held.swap(true, Acquire) {
            self.contend();
        }
        PollGuard(self, PhantomData)
    }

    #[cold]
    fn contend(&self) {
        for round in (0..16).chain(std::iter::repeat(16)) {
            match round {
                0..8 => (0..1 << round).for_each(|_| std::hint::spin_loop()),
                8..16 => std::thread::yield_now(),
                _ => std::thread::sleep(Duration::from_micros(20)),
            }
            if !self.held.load(Relaxed) && !self.held.swap(true, Acquire) {
                return;
            }
        }
    }
}

pub(crate) struct PollGuard<'a, T>(&'a PollLock<T>, PhantomData<&'a mut T>);

impl<T> Deref for PollGuard<'_, T> {
    type Target = T;

    #[inline(always)]
    fn deref(&self) -> &T {
        // SAFETY: the guard holds the lock.
        unsafe { &*self.0.value.get() }
    }
}

impl<T> DerefMut for PollGuard<'_, T> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut T {
        // SAFETY: the guard holds the lock.
        unsafe { &mut *self.0.value.get() }
    }
}

impl<T> Drop for PollGuard<'_, T> {
    #[inline(always)]
    fn drop(&mut self) {
        self.0.held.store(false, Release);
    }
}
