//! Telling what this process made from what it inherited through `fork`.
//!
//! A child has none of its parent's threads, so an inherited lock may never open. CUDA does not work there, and the host
//! backend's pages are the parent's. So everything inherited asks here first, ignores frees and refuses the rest.

use std::marker::PhantomData;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU32};

use crate::base::sync::{Mutex, MutexGuard, StaticPtr};
use crate::base::{Error, Result, locked};

static FORKS: AtomicU32 = AtomicU32::new(0);

/// The process that made something.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Process(u32);

impl Process {
    pub fn current() -> Self {
        extern "C" fn in_child() {
            FORKS.fetch_add(1, Relaxed);
        }
        // Not a `Once`, which a fork could leave running for ever. To count a fork twice does no harm.
        static WATCHING: AtomicBool = AtomicBool::new(false);
        if !WATCHING.load(Acquire) {
            // SAFETY: the handler only counts.
            WATCHING.store(unsafe { libc::pthread_atfork(None, None, Some(in_child)) } == 0, Release);
        }
        Self(FORKS.load(Relaxed))
    }

    /// The first process to ask this of `cell`, which starts at 0.
    #[inline]
    pub fn first_at(cell: &AtomicU32) -> Self {
        if cell.load(Acquire) == 0 {
            let _ = cell.compare_exchange(0, Self::current().0 + 1, AcqRel, Acquire);
        }
        Self(cell.load(Acquire) - 1)
    }

    #[inline(always)]
    pub fn is_current(self) -> bool {
        self.0 == FORKS.load(Relaxed)
    }

    pub fn check(self) -> Result<()> {
        let why = "this was inherited through fork, and its memory is the parent's: \
                   start the child with spawn or exec, or on the host backend make a new pool in it";
        if self.is_current() { Ok(()) } else { Err(Error::Unavailable(why.into())) }
    }
}

/// A value for a `static`. A child starts with the default, as its parent's threads may have held any lock in it.
pub struct ProcessLocal<T>(StaticPtr<(Process, T)>, PhantomData<T>);

impl<T: Default> ProcessLocal<T> {
    /// It has no value until the first `get`.
    #[allow(clippy::new_without_default, reason = "it is only for statics")]
    pub const fn new() -> Self {
        Self(StaticPtr::new(std::ptr::null_mut()), PhantomData)
    }

    /// This process's value, which is never dropped.
    #[inline]
    pub fn get(&self) -> &T {
        let seen = self.0.load(Acquire);
        // SAFETY: it is null or from `Box::into_raw`, and none is ever freed.
        match unsafe { seen.as_ref() } {
            Some((process, value)) if process.is_current() => value,
            _ => self.replace(seen),
        }
    }

    #[cold]
    fn replace(&self, seen: *mut (Process, T)) -> &T {
        // A thread that loses this race leaks an empty value, once.
        let new = Box::into_raw(Box::new((Process::current(), T::default())));
        let _ = self.0.compare_exchange(seen, new, AcqRel, Acquire);
        self.get()
    }
}

/// A [`ProcessLocal`] that is all behind one lock.
pub(crate) struct PerProcess<T>(ProcessLocal<Mutex<T>>);

impl<T: Default> PerProcess<T> {
    pub const fn new() -> Self {
        Self(ProcessLocal::new())
    }

    pub fn lock(&self) -> MutexGuard<'_, T> {
        locked(self.0.get())
    }
}

/// Has every `fork` hold the lock of the [`PerProcess`] `$shared`, so that the child can pass its value to `$in_child`
/// before `fork` returns there. That lock must never be held around foreign code. It gives a `Result<()>`.
macro_rules! lock_across_forks {
    ($shared:ident: $type:ty, $in_child:path) => {{
        use std::cell::Cell;
        use std::mem::ManuallyDrop;
        use std::sync::atomic::{AtomicBool, Ordering};

        use $crate::base::{Error, MutexGuard};

        std::thread_local! {
            /// The lock, while this thread forks. It has no destructor, so that a thread that is ending can fork too.
            static FORKING: Cell<Option<ManuallyDrop<MutexGuard<'static, $type>>>> = const { Cell::new(None) };
        }
        extern "C" fn before_fork() {
            FORKING.set(FORKING.take().or_else(|| Some(ManuallyDrop::new($shared.lock()))));
        }
        extern "C" fn in_parent() {
            drop(FORKING.take().map(ManuallyDrop::into_inner));
        }
        /// The lock stays shut: the child has a value of its own.
        extern "C" fn in_child() {
            FORKING.take().inspect(|shared| $in_child(shared));
        }
        // Not a `Once`, which a fork could leave running for ever. The handlers may be registered twice.
        static REGISTERED: AtomicBool = AtomicBool::new(false);
        // SAFETY: they take only that lock, which no thread holds while it waits for another.
        let register = || unsafe { libc::pthread_atfork(Some(before_fork), Some(in_parent), Some(in_child)) };
        match if REGISTERED.load(Ordering::Acquire) { 0 } else { register() } {
            0 => Ok(REGISTERED.store(true, Ordering::Release)),
            code => Err(Error::driver("pthread_atfork", code, "out of host memory")),
        }
    }};
}

pub(crate) use lock_across_forks;

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_child_gets_a_new_lock_in_place_of_one_that_was_held_at_the_fork() {
        static COUNT: PerProcess<i32> = PerProcess::new();
        let (mut held, mut status) = (COUNT.lock(), -1);
        *held = 7;
        // SAFETY: the child takes only this lock, and exits. The alarm ends it if it hangs.
        unsafe {
            let child = libc::fork();
            if child == 0 {
                libc::alarm(20);
                libc::_exit(*COUNT.lock());
            }
            libc::waitpid(child, &mut status, 0);
        }
        assert_eq!(status, 0);
    }
}
