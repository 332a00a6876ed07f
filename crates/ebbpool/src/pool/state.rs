//! A pool's parts, and the one lock that all but the arenas are behind.
//!
//! Locks are taken in this order: the device's announcements, the state, the table of raw streams, arenas, the event pool.
//! Only the holder of the state lock may lock two arenas at once. No lock is held in foreign code, or while the host waits
//! for the device: a wait that is queued behind a message could otherwise hold up the thread that must send it. Only a
//! compaction, a suspend and a resume wait with it held, for their own copies.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, OnceLock, PoisonError, Weak};
use std::time::Duration;

use super::accounts::Accounts;
use super::decay::Decay;
use super::tags::Tags;
use crate::arena::{ArenaTable, StreamRegistry};
use crate::backing::Backing;
use crate::base::{Condvar, Mutex, MutexGuard, Range, Result, Worker, locked, thread_number};
use crate::central::{CentralFreeList, Demand, RetiredAliases};
use crate::driver::{CountedDriver, Device};
use crate::gc::{GcTrigger, Hooks};
use crate::graph::GraphPools;
use crate::ipc::control::Registration;
use crate::ipc::{Importer, ipc_collect};
use crate::policy::{Config, defrag};
use crate::stream::{EventPool, Fence, Stream};

/// It has no methods: each operation names the parts that it uses.
pub(super) struct State {
    pub config: Config,
    pub streams: StreamRegistry,
    pub free_list: CentralFreeList,
    pub retired: RetiredAliases,
    pub demand: Demand,
    pub graphs: GraphPools,
    pub accounts: Accounts,
    pub decay: Decay,
    pub gc: GcTrigger,
    pub defrag: defrag::History,
    pub backing: Backing,
    pub tags: Tags,
    /// What the program says it has registered with NCCL, or for RDMA.
    pub registered: Vec<Range>,
}

/// The growths and releases that are running with the lock let go.
#[derive(Default)]
struct InFlight {
    /// The serial number and the thread of each, oldest first.
    running: Vec<(u64, u64)>,
    started: u64,
}

pub(super) struct PoolInner {
    this: Weak<Self>,
    arenas: Arc<ArenaTable>,
    driver: Arc<CountedDriver>,
    state: Mutex<(State, InFlight)>,
    /// Signalled when something in flight ends.
    in_flight_ended: Condvar,
    worker: OnceLock<Worker>,
    registration: OnceLock<Registration>,
    hooks: Hooks,
    own_streams: [OnceLock<Stream>; 2],
    importer: Arc<Importer>,
    has_exported: AtomicBool,
    has_spilled: AtomicBool,
    /// Whether any thread has a tag open. A thread needs to see only its own change.
    is_tagging: AtomicBool,
}

/// What the pool has a stream of its own for.
#[derive(Clone, Copy)]
pub(super) enum OwnStream {
    GraphBlocks,
    /// A failed compaction may leave its copies to be waited for later.
    Copies,
}

impl PoolInner {
    pub fn new(arenas: Arc<ArenaTable>, driver: Arc<CountedDriver>, config: Config, backing: Backing) -> Arc<Self> {
        let events = EventPool::new(driver.clone());
        let (streams, graphs) = (StreamRegistry::new(arenas.clone(), events.clone()), GraphPools::new(events.clone()));
        let free_list = CentralFreeList::new(events);
        let (retired, demand, accounts, decay, gc, defrag, tags, registered) = Default::default();
        let state = State {
            config,
            streams,
            free_list,
            retired,
            demand,
            graphs,
            accounts,
            decay,
            gc,
            defrag,
            backing,
            tags,
            registered,
        };
        let state = Mutex::new((state, InFlight::default()));
        let (in_flight_ended, worker, hooks, own_streams, has_exported, has_spilled, is_tagging) = Default::default();
        let importer = Importer::new(driver.device());
        Arc::new_cyclic(|this| Self {
            this: this.clone(),
            arenas,
            driver,
            state,
            in_flight_ended,
            worker,
            registration: OnceLock::new(),
            hooks,
            own_streams,
            importer,
            has_exported,
            has_spilled,
            is_tagging,
        })
    }

    pub fn lock(&self) -> StateGuard<'_> {
        StateGuard { pool: self, guard: Some(locked(&self.state)) }
    }

    /// For streams, captures and the background thread, which must not keep the pool alive.
    pub fn weak(&self) -> Weak<Self> {
        self.this.clone()
    }

    #[inline(always)]
    pub fn arenas(&self) -> &ArenaTable {
        &self.arenas
    }

    #[inline(always)]
    pub fn driver(&self) -> &CountedDriver {
        &self.driver
    }

    #[inline(always)]
    pub fn device(&self) -> &Device {
        self.driver.device()
    }

    pub fn worker(&self) -> &OnceLock<Worker> {
        &self.worker
    }

    /// It is empty if the pool takes no requests from other processes.
    pub fn registration(&self) -> &OnceLock<Registration> {
        &self.registration
    }

    pub fn hooks(&self) -> &Hooks {
        &self.hooks
    }

    pub fn importer(&self) -> &Arc<Importer> {
        &self.importer
    }

    #[inline(always)]
    pub fn is_tagging(&self) -> bool {
        self.is_tagging.load(Relaxed)
    }

    pub fn set_tagging(&self, is_tagging: bool) {
        self.is_tagging.store(is_tagging, Relaxed);
    }

    /// It says so once.
    pub fn is_first_spill(&self) -> bool {
        !self.has_spilled.swap(true, Relaxed)
    }

    pub fn note_export(&self) {
        self.has_exported.store(true, Relaxed);
    }

    /// Frees what other processes are done with, and says whether there could be any. No lock may be held.
    pub fn collect_exports(&self) -> bool {
        self.has_exported.load(Relaxed).then(ipc_collect).is_some()
    }

    /// It is made on first use.
    pub fn own_stream(&self, purpose: OwnStream) -> Result<&Stream> {
        let cell = &self.own_streams[purpose as usize];
        cell.get().map_or_else(|| Stream::new(self.device()).map(|stream| cell.get_or_init(|| stream)), Ok)
    }
}

/// The state lock, which can be let go in the middle of an operation.
pub(super) struct StateGuard<'a> {
    pool: &'a PoolInner,
    guard: Option<MutexGuard<'a, (State, InFlight)>>,
}

impl<'a> StateGuard<'a> {
    pub fn pool(&self) -> &'a PoolInner {
        self.pool
    }

    /// The borrow ends before the lock can be let go, so nothing read from a part is used afterwards by accident.
    pub fn parts(&mut self) -> &mut State {
        &mut self.both().0
    }

    fn both(&mut self) -> &mut (State, InFlight) {
        self.guard.as_mut().expect("the lock is let go only inside a method")
    }

    /// Anything may change meanwhile.
    pub fn unlocked<T>(&mut self, work: impl FnOnce() -> T) -> T {
        self.guard = None;
        let result = work();
        self.guard = Some(locked(&self.pool.state));
        result
    }

    /// As `unlocked`, for the middle step of a growth or a release, which does not panic. Those who wait for it wake when
    /// this guard next lets go.
    pub fn in_flight<T>(&mut self, work: impl FnOnce() -> T) -> T {
        let InFlight { running, started } = &mut self.both().1;
        let serial = std::mem::replace(started, *started + 1);
        running.push((serial, thread_number()));
        let result = self.unlocked(work);
        self.both().1.running.retain(|&(other, _)| other != serial);
        self.pool.in_flight_ended.notify_all();
        result
    }

    /// Waits for what is in flight now. Returns at once if this thread has one in flight, as an upstream may call back.
    pub fn await_in_flight(&mut self) {
        let InFlight { running, started } = &self.both().1;
        if let Some(horizon) = running.iter().all(|&(_, thread)| thread != thread_number()).then_some(*started) {
            let busy =
                |(_, now): &mut (State, InFlight)| now.running.first().is_some_and(|&(serial, _)| serial < horizon);
            let waited = self.guard.take().map(|guard| self.pool.in_flight_ended.wait_while(guard, busy));
            self.guard = waited.map(|guard| guard.unwrap_or_else(PoisonError::into_inner));
        }
    }

    /// Waits for `fences` on the host, and says whether it could. A capture that is in the way is no error.
    pub fn wait_for(&mut self, fences: &[Fence]) -> Result<bool> {
        let captures = self.pool.device().captures();
        self.parts().streams.events().record_global_fence();
        let wait =
            |fence: &Fence| match (!fence.is_deferred()).then(|| captures.wait_if_possible(|| fence.synchronize())) {
                Some(Err(_)) if fence.is_deferred() => Ok(false),
                waited => waited.unwrap_or(Ok(false)),
            };
        let waited = self.unlocked(|| fences.iter().try_fold(true, |all, fence| Ok(wait(fence)? && all)));
        self.parts().free_list.poll();
        waited
    }

    /// Waits for `fences` until `timeout` after `start`.
    pub fn wait_briefly(&mut self, fences: &[Fence], start: Duration, timeout: Duration) {
        let clock = self.pool.device().clock();
        let is_late = |fence: &&Fence| !fence.passes_within((start + timeout).saturating_sub(clock.now()));
        if let Some(late) = self.unlocked(|| fences.iter().find(is_late).cloned()) {
            self.parts().free_list.timed_out(late, timeout);
        }
        self.parts().free_list.poll();
    }
}
