//! The lock of the fast path: the one thread that keeps using it takes it with plain loads and stores.
//!
//! An atomic exchange would cost a third of a fast operation, and would also stop the processor from overlapping one
//! operation's cache misses with the next. So the *bias owner* raises its own flag, and then checks that it is still the
//! owner. Any other thread takes `held`, revokes the bias, forces a barrier on all threads, and waits for the flag to
//! fall. After the barrier, either it sees the flag or the owner sees the revocation.

use std::cell::UnsafeCell;
use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};
use std::ptr;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};

use super::sync::{AtomicPtr, AtomicUsize, Cell, back_off, compiler_fence};
use super::threads::{self, Flag};

/// The barrier costs microseconds. After one, a thread must lock this many times running to own the bias.
/// The programs that a model checker can explore are far shorter than that.
const STREAK: u32 = if cfg!(shuttle) { 1 } else { 4096 };

/// For the C interface's table of pointers, and not part of this crate's interface.
#[doc(hidden)]
#[repr(C)]
pub struct BiasedLock<T> {
    /// Changes only under `held`.
    bias_owner: AtomicPtr<Flag>,
    held: AtomicUsize,
    /// Under `held`: the last thread to take it, and how many more times it must.
    streak: Cell<Option<(usize, u32)>>,
    value: UnsafeCell<T>,
}

// SAFETY: one thread at a time has the value, and only the holder of `held` touches `streak`.
unsafe impl<T: Send> Sync for BiasedLock<T> {}

impl<T> BiasedLock<T> {
    pub fn new(value: T) -> Self {
        let (bias_owner, held) = Default::default();
        Self { bias_owner, held, streak: Cell::new(None), value: UnsafeCell::new(value) }
    }

    #[inline(always)]
    pub fn lock(&self) -> BiasedGuard<'_, T> {
        let release = self.enter_by_bias().unwrap_or_else(|| self.enter_by_exchange());
        BiasedGuard { lock: self, release, stays_on_its_thread: PhantomData }
    }

    /// The lock, if this thread can have it with no wait and no barrier.
    #[inline(always)]
    pub(crate) fn try_lock(&self) -> Option<BiasedGuard<'_, T>> {
        let release = self.enter_by_bias().or_else(|| self.enter_if_unbiased())?;
        Some(BiasedGuard { lock: self, release, stays_on_its_thread: PhantomData })
    }

    #[inline(never)]
    fn enter_if_unbiased(&self) -> Option<&AtomicUsize> {
        if self.held.swap(1, Acquire) != 0 {
            return None;
        }
        if self.bias_owner.load(Relaxed).is_null() {
            return Some(self.finish_entry());
        }
        self.held.store(0, Release);
        None
    }

    #[inline(always)]
    fn enter_by_bias(&self) -> Option<&AtomicUsize> {
        let me = threads::flag().filter(|me| me.0.load(Relaxed) == 0)?;
        // A thread that revokes the bias of the lock that this thread has just left may see this store and never the 0 before it.
        me.0.store(ptr::from_ref(self).addr(), Release);
        compiler_fence(SeqCst);
        if ptr::eq(self.bias_owner.load(Relaxed), me) && self.held.load(Acquire) == 0 {
            return Some(&me.0);
        }
        me.0.store(0, Release);
        None
    }

    #[inline(never)]
    fn enter_by_exchange(&self) -> &AtomicUsize {
        wait_until(|| self.held.load(Relaxed) == 0 && self.held.swap(1, Acquire) == 0);
        self.finish_entry()
    }

    /// Under `held`: waits for the bias owner to leave, and counts this one's streak.
    #[inline(always)]
    fn finish_entry(&self) -> &AtomicUsize {
        let me = threads::flag_or_make().map_or(ptr::null_mut(), |me| ptr::from_ref(me).cast_mut());
        let bias_owner = self.bias_owner.load(Relaxed);
        // SAFETY: flags are never freed.
        if let Some(flag) = unsafe { bias_owner.as_ref() } {
            if bias_owner != me {
                self.bias_owner.store(ptr::null_mut(), Relaxed);
                threads::barrier_on_all_threads();
            }
            wait_until(|| flag.0.load(Acquire) != ptr::from_ref(self).addr());
        }
        let to_go = match self.streak.get() {
            None => 0,
            Some((last, to_go)) if last == me.addr() => to_go.saturating_sub(1),
            Some(_) => STREAK,
        };
        self.streak.set(Some((me.addr(), to_go)));
        if to_go == 0 && threads::enable_bias() {
            self.bias_owner.store(me, Relaxed);
        }
        &self.held
    }
}

/// Polls. Nobody is woken, which is what lets unlocking be a plain store.
#[inline(always)]
fn wait_until(mut done: impl FnMut() -> bool) {
    let mut round = 0;
    while !done() {
        back_off(round);
        round = (round + 1).min(16);
    }
}

pub struct BiasedGuard<'a, T> {
    lock: &'a BiasedLock<T>,
    /// The thread's flag, or `held`.
    release: &'a AtomicUsize,
    stays_on_its_thread: PhantomData<*mut T>,
}

impl<T> Deref for BiasedGuard<'_, T> {
    type Target = T;

    #[inline(always)]
    fn deref(&self) -> &T {
        // SAFETY: the guard holds the lock.
        unsafe { &*self.lock.value.get() }
    }
}

impl<T> DerefMut for BiasedGuard<'_, T> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut T {
        // SAFETY: the guard holds the lock.
        unsafe { &mut *self.lock.value.get() }
    }
}

impl<T> Drop for BiasedGuard<'_, T> {
    #[inline(always)]
    fn drop(&mut self) {
        self.release.store(0, Release);
    }
}

#[cfg(all(test, not(shuttle)))]
mod tests {
    use std::hint::black_box;
    use std::thread;
    use std::time::Duration;

    use super::*;

    fn favours_me<T>(lock: &BiasedLock<T>) -> bool {
        threads::flag().is_some_and(|me| ptr::eq(lock.bias_owner.load(Relaxed), me))
    }

    #[test]
    fn the_favour_is_lost_to_a_visitor_and_earned_back() {
        let lock = BiasedLock::new(());
        drop(lock.lock());
        assert_eq!(favours_me(&lock), threads::enable_bias());
        thread::scope(|scope| drop(scope.spawn(|| drop(lock.lock()))));
        (0..STREAK).for_each(|_| drop(lock.lock()));
        assert!(!favours_me(&lock));
        drop(lock.lock());
        assert_eq!(favours_me(&lock), threads::enable_bias());
    }

    #[test]
    fn a_try_fails_while_another_thread_has_the_lock_with_or_without_the_favour() {
        let lock = BiasedLock::new(());
        for _ in 0..2 {
            let _mine = lock.try_lock().unwrap();
            assert!(thread::scope(|scope| scope.spawn(|| lock.try_lock().is_none()).join().unwrap()));
        }
    }

    #[test]
    fn no_update_is_lost_while_the_favour_comes_and_goes() {
        let locks = [BiasedLock::new(0u64), BiasedLock::new(0)];
        let add_one = |count: &mut u64| *count = black_box(*count) + 1;
        thread::scope(|scope| {
            for lock in &locks {
                scope.spawn(move || (0..3_000_000).for_each(|_| add_one(&mut lock.lock())));
            }
            for _ in 0..500 {
                locks.each_ref().map(BiasedLock::lock).iter_mut().for_each(|count| add_one(count));
                thread::sleep(Duration::from_micros(100));
            }
        });
        assert_eq!(locks.each_ref().map(|lock| *lock.lock()), [3_000_500; 2]);
    }
}
