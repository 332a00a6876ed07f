//! `sync.rs` for `tests/interleavings`: shuttle chooses which thread runs at each of these operations.
//!
//! Each schedule starts with new statics and a new clock, so that its seed alone decides what happens.

use std::any::Any;
pub(crate) use std::cell::Cell;
use std::marker::PhantomData;
use std::ptr;
use std::sync::atomic::Ordering;
use std::sync::{Arc, PoisonError};
use std::time::Duration;

use rustc_hash::FxHashMap;
use shuttle::rand::{Rng, thread_rng};
pub(crate) use shuttle::sync::atomic::{AtomicBool, AtomicPtr, AtomicU64, AtomicUsize, compiler_fence};
pub(crate) use shuttle::sync::{Condvar, Mutex, MutexGuard, RwLock};
pub(crate) use shuttle::thread;
use shuttle::thread::{AccessError, LocalKey, ThreadId};

use super::locked;

type Values = FxHashMap<(usize, Option<ThreadId>), Arc<dyn Any + Send + Sync>>;

/// What stands for the static `name` in this schedule: the copy of one thread, or that of all.
fn value_of<N, T: Any + Send + Sync>(name: &N, thread: Option<ThreadId>, make: impl FnOnce() -> T) -> Arc<T> {
    shuttle::lazy_static! {
        static ref VALUES: std::sync::Mutex<Values> = Default::default();
    }
    let mut values = VALUES.lock().unwrap_or_else(PoisonError::into_inner);
    let value = values.entry((ptr::from_ref(name).addr(), thread)).or_insert_with(|| Arc::new(make()));
    value.clone().downcast().expect("a static has one type")
}

pub(crate) struct StaticPtr<T>(std::sync::atomic::AtomicPtr<()>, PhantomData<fn() -> T>);

impl<T> StaticPtr<T> {
    pub const fn new(first: *mut T) -> Self {
        Self(std::sync::atomic::AtomicPtr::new(first.cast()), PhantomData)
    }

    fn now(&self) -> Arc<std::sync::atomic::AtomicPtr<()>> {
        value_of(self, None, || self.0.load(Ordering::Relaxed).into())
    }

    pub fn load(&self, order: Ordering) -> *mut T {
        self.now().load(order).cast()
    }

    pub fn compare_exchange(&self, old: *mut T, new: *mut T, yes: Ordering, no: Ordering) -> Result<*mut T, *mut T> {
        self.now().compare_exchange(old.cast(), new.cast(), yes, no).map(<*mut ()>::cast).map_err(<*mut ()>::cast)
    }
}

/// A thread-local. As with std's, and unlike shuttle's, one with no destructor can be used in those of the others.
pub(crate) struct Local<T: 'static>(pub &'static LocalKey<T>, pub fn() -> T);

impl<T: Send> Local<T> {
    pub fn try_with<R>(&'static self, work: impl FnOnce(&T) -> R) -> Result<R, AccessError> {
        if std::mem::needs_drop::<T>() {
            return self.0.try_with(work);
        }
        let value = value_of(self, Some(thread::current().id()), || std::sync::Mutex::new(self.1()));
        Ok(work(&value.lock().unwrap_or_else(PoisonError::into_inner)))
    }

    pub fn with<R>(&'static self, work: impl FnOnce(&T) -> R) -> R {
        self.try_with(work).expect("the thread is not ending")
    }
}

impl<T: Send + Copy + Default> Local<Cell<T>> {
    pub fn get(&'static self) -> T {
        self.with(Cell::get)
    }

    pub fn replace(&'static self, value: T) -> T {
        self.with(|cell| cell.replace(value))
    }

    pub fn set(&'static self, value: T) {
        self.replace(value);
    }

    pub fn take(&'static self) -> T {
        self.with(Cell::take)
    }
}

macro_rules! locals {
    ($(static $name:ident: $type:ty = $first:expr);+ $(;)?) => {$(
        static $name: $crate::base::sync::Local<$type> = {
            shuttle::thread_local!(static KEY: $type = $first);
            $crate::base::sync::Local(&KEY, || $first)
        };
    )+};
}
pub(crate) use locals as thread_local;

/// Whether a thread has been unparked. Shuttle's own `park` may wake for no reason, which would hide a lost wake-up.
fn token_of(thread: &thread::Thread) -> Arc<(Mutex<bool>, Condvar)> {
    static TOKEN: u8 = 0;
    value_of(&TOKEN, Some(thread.id()), Default::default)
}

pub(crate) fn unpark(thread: &thread::Thread) {
    let (token, given) = &*token_of(thread);
    *locked(token) = true;
    given.notify_one();
}

pub(crate) fn park() {
    let (token, given) = &*token_of(&thread::current());
    *given.wait_while(locked(token), |token| !*token).unwrap_or_else(PoisonError::into_inner) = false;
}

/// The time is up whenever the thread is next chosen. It may oversleep, so that a short program sees a release fall due.
pub(crate) fn park_timeout(time: Duration) {
    if thread_rng().gen_bool(0.5) {
        thread::yield_now();
    }
    if !std::mem::take(&mut *locked(&token_of(&thread::current()).0)) {
        let slept = time + Duration::from_secs(if thread_rng().gen_bool(0.5) { 30 } else { 0 });
        nanoseconds().fetch_add(slept.as_nanos() as u64, Ordering::Relaxed);
    }
}

fn nanoseconds() -> Arc<std::sync::atomic::AtomicU64> {
    static CLOCK: u8 = 0;
    value_of(&CLOCK, None, Default::default)
}

pub(crate) fn uptime() -> Duration {
    Duration::from_nanos(nanoseconds().load(Ordering::Relaxed))
}

pub(super) fn back_off(_round: i32) {
    thread::yield_now();
}

/// Under shuttle, every thread sees each store at once.
pub(super) fn membarrier(_command: libc::c_int) -> bool {
    true
}

pub(super) fn outwait_store_buffers() {}
