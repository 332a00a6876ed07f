//! A caller's pointer with its destructor, which runs once and on a stack of bounded depth.
//!
//! A destructor may free a buffer that wraps other memory, and so run the next destructor, down a chain of any length.
//! Past a few levels, each therefore waits until the one before it has returned.

use std::cell::{Cell, RefCell};
use std::ffi::c_void;
use std::mem::ManuallyDrop;

/// Is told, once and on any thread, that `user` is no longer needed.
pub type ebbpool_destructor = Option<unsafe extern "C" fn(user: *mut c_void)>;

/// How many destructors may run inside one another.
const MAX_DEPTH: usize = 8;

type Call = (unsafe extern "C" fn(*mut c_void), *mut c_void);

// Neither has a destructor, so both work while the thread or the process ends. The list is empty at depth 0.
thread_local! {
    static DEPTH: Cell<usize> = const { Cell::new(0) };
    static DEFERRED: RefCell<ManuallyDrop<Vec<Call>>> = const { RefCell::new(ManuallyDrop::new(Vec::new())) };
}

/// By the caller's contract, any thread may have the pointer.
pub struct UserData(usize, ebbpool_destructor);

impl UserData {
    pub fn new(user: *mut c_void, done: ebbpool_destructor) -> Self {
        Self(user as usize, done)
    }

    pub fn get(&self) -> *mut c_void {
        self.0 as *mut c_void
    }
}

impl Drop for UserData {
    fn drop(&mut self) {
        let Some(done) = self.1 else { return };
        if DEPTH.get() >= MAX_DEPTH {
            return DEFERRED.with_borrow_mut(|calls| calls.push((done, self.get())));
        }
        DEPTH.set(DEPTH.get() + 1);
        let mut calls = vec![(done, self.get())];
        while let Some((done, user)) = calls.pop() {
            // SAFETY: the contract of whoever gave them.
            unsafe { done(user) };
            calls.extend(DEFERRED.with_borrow_mut(|deferred| std::mem::take(&mut **deferred)));
        }
        DEPTH.set(DEPTH.get() - 1);
    }
}
