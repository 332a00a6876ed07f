//! This process's pools that take requests.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::sync::{Arc, Weak};
use std::time::Duration;

use super::message::{PoolStatus, Request};
use crate::base::{Mutex, PerProcess, Result, locked, thread_number};
use crate::driver::{Backend, Device};
use crate::ipc::handle::random;
use crate::resource::Trimmed;
use crate::size::Size;

const NO_THREAD: u64 = u64::MAX;

static POOLS: PerProcess<Vec<Arc<Entry>>> = PerProcess::new();

/// What a request can do to a pool. None of it waits for the device.
pub(crate) trait Controlled: Send + Sync {
    fn usage(&self) -> Usage;
    fn try_trim(&self, keep: u64) -> Result<Trimmed>;
    /// If more is held than the new limit allows, it gives the bytes to trim down to.
    fn set_limit(&self, limit: Option<Size>) -> Result<Option<u64>>;
    /// Releases what it can spare, and says whether another call soon could release more. `since` is the time at which the
    /// first call for this request ended.
    fn give_back(&self, since: Option<Duration>) -> Result<bool>;
}

#[derive(Clone, Copy)]
pub(crate) struct Usage {
    pub live_bytes: u64,
    pub held_bytes: u64,
    pub limit_bytes: Option<u64>,
}

pub(super) struct Entry {
    pool: Weak<dyn Controlled>,
    /// No pool in any process has the same.
    id: u64,
    backend: Backend,
    device: u32,
    gpu: Option<u128>,
    is_removed: AtomicBool,
    /// Held while a request uses the pool, and so before any lock of the pool's.
    in_use: Mutex<()>,
    /// The thread that holds it.
    user: AtomicU64,
}

impl Entry {
    pub fn add(pool: Weak<dyn Controlled>, on: &Device) -> Arc<Self> {
        let (backend, device, gpu) = (on.backend(), on.driver().as_peer().0 as u32, on.driver().uuid());
        let ((is_removed, in_use), user) = (Default::default(), AtomicU64::new(NO_THREAD));
        let entry = Arc::new(Self { pool, id: random(), backend, device, gpu, is_removed, in_use, user });
        POOLS.lock().push(entry.clone());
        entry
    }

    /// Waits for a request that is using the pool, unless that is what closes it, through an upstream's code.
    pub fn remove(&self) {
        POOLS.lock().retain(|entry| entry.id != self.id);
        self.is_removed.store(true, SeqCst);
        if self.user.load(SeqCst) != thread_number() {
            drop(locked(&self.in_use));
        }
    }

    /// Those that `request` is for, oldest first.
    pub fn all_for(request: Request) -> Vec<Arc<Self>> {
        let is_meant = |entry: &&Arc<Self>| match request {
            Request::Act { device, .. } => device.is_none_or(|device| device == entry.device),
            Request::GiveBack { gpu, asker } => entry.gpu == Some(gpu) && entry.id != asker,
        };
        POOLS.lock().iter().filter(is_meant).cloned().collect()
    }

    /// `None` if the pool has closed.
    pub fn with_pool<T>(&self, work: impl FnOnce(&dyn Controlled) -> T) -> Option<T> {
        let _in_use = locked(&self.in_use);
        self.user.store(thread_number(), SeqCst);
        let result = self.pool.upgrade().filter(|_| !self.is_removed.load(SeqCst)).map(|pool| work(&*pool));
        self.user.store(NO_THREAD, SeqCst);
        result
    }

    pub fn status(&self, released_bytes: u64, pending_bytes: u64) -> Option<PoolStatus> {
        let Usage { live_bytes, held_bytes, limit_bytes } = self.with_pool(|pool| pool.usage())?;
        let Self { backend, device, gpu, .. } = *self;
        Some(PoolStatus { backend, device, gpu, live_bytes, held_bytes, limit_bytes, released_bytes, pending_bytes })
    }

    /// `None` if no other process can be using its device's memory.
    pub fn request_for_memory(&self) -> Option<Request> {
        self.gpu.map(|gpu| Request::GiveBack { gpu, asker: self.id })
    }
}
