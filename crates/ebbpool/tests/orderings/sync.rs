//! What the lock takes from the rest of its crate, in loom's terms.
//!
//! `membarrier` turns a compiler fence on another thread into a full one. So here both are full fences.

use std::any::Any;
use std::cell::RefCell;
use std::collections::HashMap;
use std::convert::Infallible;
use std::marker::PhantomData;
use std::mem::ManuallyDrop;
use std::rc::Rc;
use std::sync::atomic::Ordering::{self, SeqCst};

pub use loom::cell::Cell;
pub use loom::sync::atomic::{AtomicPtr, fence as compiler_fence};
use loom::sync::{Mutex, MutexGuard};
use loom::thread::{self, JoinHandle, ThreadId};

use crate::threads::Flag;

#[derive(Default)]
pub struct AtomicUsize(loom::sync::atomic::AtomicUsize);

impl AtomicUsize {
    pub fn new(value: usize) -> Self {
        Self(value.into())
    }

    pub fn load(&self, order: Ordering) -> usize {
        self.0.load(order)
    }

    pub fn store(&self, value: usize, order: Ordering) {
        self.0.store(value, order);
    }

    /// Writes nothing if the value is there already. Loom would let that write land after another thread's later store,
    /// which no processor does to an exchange, and the lock would stay shut.
    pub fn swap(&self, value: usize, order: Ordering) -> usize {
        self.0.fetch_update(order, order, |old| (old != value).then_some(value)).unwrap_or(value)
    }
}

pub fn membarrier(_command: libc::c_int) -> bool {
    compiler_fence(SeqCst);
    true
}

/// Loom has no time, and its `membarrier` never fails.
pub fn outwait_store_buffers() {
    unreachable!()
}

pub fn back_off(_round: i32) {
    thread::yield_now();
}

type Locals = HashMap<(usize, ThreadId), (bool, Rc<dyn Any>)>;

std::thread_local! {
    /// Each with whether it has a destructor. Loom's own all go at once, so that no destructor could use another.
    /// Those that a failure leaves are not dropped, as that needs loom.
    static LOCALS: RefCell<ManuallyDrop<Locals>> = RefCell::default();
}

/// Runs one schedule's first thread.
pub fn run(case: fn()) {
    // Made here, or loom would order the other threads after the one that makes it.
    let _ = &*SPARE;
    case();
    end_thread();
    LOCALS.with_borrow_mut(|locals| locals.clear());
}

pub fn spawn<T: 'static>(work: impl FnOnce() -> T + 'static) -> JoinHandle<T> {
    thread::spawn(|| {
        let result = work();
        end_thread();
        result
    })
}

fn end_thread() {
    let me = thread::current().id();
    let ending = |&(_, thread): &(usize, ThreadId), (drops, _): &mut (bool, _)| thread == me && *drops;
    drop(LOCALS.with_borrow_mut(|locals| locals.extract_if(ending).collect::<Vec<_>>()));
}

pub struct Local<T>(pub fn() -> T);

impl<T: 'static> Local<T> {
    fn mine(&'static self) -> Rc<T> {
        let key = (std::ptr::from_ref(self).addr(), thread::current().id());
        let make = || (std::mem::needs_drop::<T>(), Rc::new(self.0()) as Rc<dyn Any>);
        LOCALS.with_borrow_mut(|locals| locals.entry(key).or_insert_with(make).1.clone()).downcast().unwrap()
    }

    pub fn try_with<R>(&'static self, work: impl FnOnce(&T) -> R) -> Result<R, Infallible> {
        Ok(work(&self.mine()))
    }
}

impl<T: Copy + Default> Local<std::cell::Cell<T>> {
    pub fn get(&'static self) -> T {
        self.mine().get()
    }

    pub fn set(&'static self, value: T) {
        self.mine().set(value);
    }

    pub fn take(&'static self) -> T {
        self.mine().take()
    }
}

macro_rules! locals {
    ($(static $name:ident: $type:ty = $first:expr;)+) => {
        $(static $name: $crate::sync::Local<$type> = $crate::sync::Local(|| $first);)+
    };
}
pub(crate) use locals as thread_local;

type Flags = Vec<&'static Flag>;

loom::lazy_static! {
    static ref SPARE: Mutex<Flags> = Mutex::default();
}

/// The lock has one, for spare flags.
pub struct PerProcess<T>(PhantomData<T>);

impl PerProcess<Flags> {
    pub const fn new() -> Self {
        Self(PhantomData)
    }

    pub fn lock(&self) -> MutexGuard<'_, Flags> {
        SPARE.lock().unwrap()
    }
}
