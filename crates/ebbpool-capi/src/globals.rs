//! What the whole process shares. The child of a fork starts afresh, as its parent's threads may have held any lock.

use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError, Weak};

use ebbpool::Device;
use ebbpool::internal::ProcessLocal;

use crate::choice::Choice;
use crate::log::PoolLog;
use crate::peers::Peers;
use crate::pools::ebbpool_pool;
use crate::references::References;
use crate::status::Result;
use crate::streams::Streams;

#[derive(Default)]
pub struct Globals {
    streams: Mutex<Vec<&'static Streams>>,
    pub default_pools: Mutex<Vec<Arc<ebbpool_pool>>>,
    /// What the variables said when they first led to a default pool.
    pub choice: OnceLock<Choice>,
    /// Those to finish at exit.
    pub logs: Mutex<Vec<Weak<PoolLog>>>,
    pub references: References,
    pub(crate) peers: Peers,
}

#[inline]
pub fn globals() -> &'static Globals {
    static GLOBALS: ProcessLocal<Globals> = ProcessLocal::new();
    GLOBALS.get()
}

impl Globals {
    /// The streams of `device`, which all its pools share.
    pub(crate) fn streams_of(&self, device: &Device) -> Result<&'static Streams> {
        let mut all = locked(&self.streams);
        if let Some(streams) = all.iter().find(|streams| streams.device() == device) {
            return Ok(streams);
        }
        let streams = Box::leak(Box::new(Streams::new(device)?));
        all.push(streams);
        Ok(streams)
    }
}

/// Locks `mutex`. Foreign code never runs under our locks, so poison tells us nothing that we can act on.
#[inline]
pub fn locked<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
