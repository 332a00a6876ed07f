//! Requests to a pool from the same user's other processes: the command's, and those of pools that are about to fail.
//!
//! A process with a registered pool listens on a socket whose name others can look up. A connection carries one request and
//! its answer. Both ends check the other's user, and neither waits for the other without a bound.

mod client;
mod directory;
mod message;
mod registry;
mod server;

use std::sync::{Arc, Weak};

pub use client::{Answer, list_pools, send_to_process};
pub use message::{Action, PoolStatus};
pub(crate) use registry::{Controlled, Usage};

use crate::driver::{Backend, Device};
use directory::Group;
use registry::Entry;

/// A pool's place among those that other processes can reach.
pub(crate) struct Registration {
    entry: Arc<Entry>,
    group: Group,
}

impl Registration {
    /// `None` for a simulated device, or if the system refuses the socket or the thread. A pool works without them.
    pub fn new(pool: Weak<dyn Controlled>, device: &Device) -> Option<Self> {
        let group = (device.backend() != Backend::Sim).then(server::start_once)??;
        Some(Self { entry: Entry::add(pool, device), group })
    }

    /// On its return, no request is using the pool, and none will.
    pub fn withdraw(&self) {
        self.entry.remove();
    }

    /// Asks the other pools on this one's GPU for their free memory. It calls `answered` for each process that has any such
    /// pool, until that returns false or the time is up.
    pub fn ask_others(&self, answered: impl FnMut() -> bool) {
        if let Some(request) = self.entry.request_for_memory() {
            client::ask_for_memory(self.group, request, answered);
        }
    }
}
