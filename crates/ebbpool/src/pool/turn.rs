//! A turn at the central lock, and letting go of it in the middle.
//!
//! A *transfer* is memory on its way to or from the driver or the upstream, with no lock held. It counts against the
//! limit all the while, so a request that finds no room waits for it and looks again.

use std::ops::{Deref, DerefMut};
use std::sync::PoisonError;

use crate::backend::thread_number;
use crate::lock::locked;
use crate::lock::sync::MutexGuard;

use super::Shared;
use super::central::Central;
use super::table::Arenas;

#[derive(Default)]
pub(super) struct Transfers {
    /// The serial number and the thread of each, oldest first.
    running: Vec<(u64, u64)>,
    started: u64,
    /// Goes up whenever one has changed what the pool holds.
    pub completed: u64,
    pub arriving: u64,
    pub leaving: u64,
}

pub(super) struct Turn<'a> {
    pub shared: &'a Shared,
    guard: Option<MutexGuard<'a, Central>>,
}

impl Shared {
    pub(super) fn turn(&self) -> Turn<'_> {
        Turn { shared: self, guard: Some(locked(&self.central)) }
    }
}

impl<'a> Turn<'a> {
    pub fn arenas(&self) -> &'a Arenas {
        &self.shared.arenas
    }

    /// Anything may change meanwhile.
    pub fn unlocked<T>(&mut self, work: impl FnOnce() -> T) -> T {
        self.guard = None;
        let result = work();
        self.guard = Some(locked(&self.shared.central));
        result
    }

    /// As `unlocked`, for work that does not panic. Those who wait for it wake when this turn next lets go.
    pub fn transfer<T>(&mut self, work: impl FnOnce() -> T) -> T {
        let serial = self.transfers.started;
        self.transfers.started += 1;
        self.transfers.running.push((serial, thread_number()));
        let result = self.unlocked(work);
        self.transfers.running.retain(|&(running, _)| running != serial);
        self.shared.transferred.notify_all();
        result
    }

    /// Waits for the transfers that have started. Not from inside one, as they might be waiting for that.
    pub fn await_transfers(&mut self) {
        let (me, horizon) = (thread_number(), self.transfers.started);
        if self.transfers.running.iter().all(|&(_, thread)| thread != me) {
            let busy = |central: &mut Central| central.transfers.running.first().is_some_and(|&(n, _)| n < horizon);
            let waited = self.guard.take().map(|guard| self.shared.transferred.wait_while(guard, busy));
            self.guard = waited.map(|guard| guard.unwrap_or_else(PoisonError::into_inner));
        }
    }
}

impl Deref for Turn<'_> {
    type Target = Central;

    fn deref(&self) -> &Central {
        self.guard.as_ref().expect("the lock is let go only inside a method")
    }
}

impl DerefMut for Turn<'_> {
    fn deref_mut(&mut self) -> &mut Central {
        self.guard.as_mut().expect("the lock is let go only inside a method")
    }
}
