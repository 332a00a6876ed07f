//! The hooks that a pool has, and running them: with no lock held, one collection at a time, and never from inside another.

use std::cell::Cell;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, PoisonError};
use std::time::Duration;

use crate::error::{OutOfMemory, Result};
use crate::lock::locked;
use crate::lock::sync::{Condvar, Mutex, thread_local};

use super::Pool;

/// How long a thread waits for another's collection, whose finalizers may in turn be waiting for it.
const PATIENCE: Duration = Duration::from_secs(2);

/// What a pool asks of a collector.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Collection {
    /// Pressure is high, but no request has failed. Do the cheapest collection that there is.
    Early,
    /// A request is about to fail. Collect what is young.
    Quick,
    /// That was not enough. Collect everything.
    Full,
}

/// Names a hook, for [`Pool::remove_hook`].
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct HookId(u64);

type Collector = Arc<dyn Fn(Collection) + Send + Sync>;
type Callback = Arc<dyn Fn(&OutOfMemory) + Send + Sync>;

#[derive(Default)]
struct Lists {
    added: u64,
    collectors: Vec<(HookId, Collector)>,
    callbacks: Vec<(HookId, Callback)>,
    collecting: usize,
}

#[derive(Default)]
pub(super) struct Hooks {
    lists: Mutex<Lists>,
    collected: Condvar,
    /// Blocks that hooks have allocated off the warm path, which a collection closes to them.
    own_allocations: AtomicU64,
}

impl Pool {
    /// Registers a garbage collector that may free the pool's blocks.
    ///
    /// The pool asks for an [early](Collection::Early) collection when [pressure](crate::PoolBuilder::pressure) is
    /// high, within 5% of the time, and less often while they yield little. Before a request fails, it takes in pending
    /// frees, moves pages, asks for a quick collection, then for a full one, and last runs the
    /// [callbacks](Self::on_out_of_memory).
    ///
    /// A hook runs on the allocating thread, with no lock held, and before it returns it should have freed what it
    /// can. It may free, allocate or panic. Its own allocations run no hook. A clone of the pool inside it keeps the
    /// pool alive until the hook is removed.
    ///
    /// ```
    /// use std::sync::Mutex;
    /// use ebbpool::{Buffer, Device, Pool, Stream};
    ///
    /// static GARBAGE: Mutex<Vec<Buffer<u8>>> = Mutex::new(Vec::new());
    ///
    /// let device = Device::auto(0)?;
    /// let (pool, stream) = (Pool::builder(&device).limit(16 << 20).build()?, Stream::new(&device)?);
    /// pool.on_collect(|_| GARBAGE.lock().unwrap().clear())?;
    /// for _ in 0..100 {
    ///     let temporary = pool.buffer(1 << 20, &stream)?;
    ///     GARBAGE.lock().unwrap().push(temporary);
    /// }
    /// assert!(pool.stats().collections > 0);
    /// # Ok::<(), ebbpool::Error>(())
    /// ```
    pub fn on_collect(&self, collector: impl Fn(Collection) + Send + Sync + 'static) -> Result<HookId> {
        let id = self.add_hook(|lists, id| lists.collectors.push((id, Arc::new(collector))))?;
        self.shared.turn().watch_pressure();
        Ok(id)
    }

    /// Registers a last resort, such as emptying a cache. Callbacks run in the order in which they were added, as
    /// [collectors](Self::on_collect) do, and the request is tried again after each.
    ///
    /// ```
    /// use std::sync::Mutex;
    /// use ebbpool::{Device, Pool, Stream};
    ///
    /// let device = Device::auto(0)?;
    /// let (pool, stream) = (Pool::builder(&device).limit(64 << 20).build()?, Stream::new(&device)?);
    /// let cache = Mutex::new(Some(pool.buffer::<u8>(40 << 20, &stream)?));
    /// let hook = pool.on_out_of_memory(move |_| drop(cache.lock().unwrap().take()))?;
    ///
    /// let large = pool.buffer::<u8>(40 << 20, &stream)?; // it fits once the cache has gone
    /// assert!(pool.remove_hook(hook));
    /// # Ok::<(), ebbpool::Error>(())
    /// ```
    pub fn on_out_of_memory(&self, callback: impl Fn(&OutOfMemory) + Send + Sync + 'static) -> Result<HookId> {
        self.add_hook(|lists, id| lists.callbacks.push((id, Arc::new(callback))))
    }

    /// Says whether the hook was there. A run that another thread has begun may still finish.
    pub fn remove_hook(&self, id: HookId) -> bool {
        self.shared.process.is_current() && {
            let mut lists = locked(&self.shared.hooks.lists);
            let collector = lists.collectors.extract_if(.., |(other, _)| *other == id).next();
            let callback = lists.callbacks.extract_if(.., |(other, _)| *other == id).next();
            // Dropping a hook runs foreign code.
            drop(lists);
            collector.is_some() || callback.is_some()
        }
    }

    fn add_hook(&self, add: impl FnOnce(&mut Lists, HookId)) -> Result<HookId> {
        self.shared.process.check()?;
        let mut lists = locked(&self.shared.hooks.lists);
        lists.added += 1;
        let id = HookId(lists.added);
        add(&mut lists, id);
        Ok(id)
    }
}

thread_local!(static IN_HOOK: Cell<bool> = const { Cell::new(false) });

/// Runs a hook. One that panics has said so, and the next may still help.
pub(super) fn run(hook: impl FnOnce()) {
    IN_HOOK.set(true);
    let _panic = catch_unwind(AssertUnwindSafe(hook));
    IN_HOOK.set(false);
}

/// Whether this thread is running a hook.
pub(super) fn is_running() -> bool {
    IN_HOOK.get()
}

impl Hooks {
    /// The right to collect, if there is a collector. An early collection gives way to one under way, and others wait.
    pub fn begin(&self, collection: Collection) -> Option<Collecting<'_>> {
        let lists = locked(&self.lists);
        let waited = lists.collecting > 0;
        if IN_HOOK.get() || lists.collectors.is_empty() || waited && collection == Collection::Early {
            return None;
        }
        let wait = self.collected.wait_timeout_while(lists, PATIENCE, |lists| lists.collecting > 0);
        let (mut lists, _) = wait.unwrap_or_else(PoisonError::into_inner);
        lists.collecting += 1;
        let collectors = lists.collectors.iter().map(|(_, collector)| collector.clone()).collect();
        Some(Collecting { hooks: self, collectors, waited })
    }

    pub fn note_allocation(&self) {
        if IN_HOOK.get() {
            self.own_allocations.fetch_add(1, Relaxed);
        }
    }

    pub fn own_allocations(&self) -> u64 {
        self.own_allocations.load(Relaxed)
    }

    /// Whether this thread could collect.
    pub fn has_collector(&self) -> bool {
        !IN_HOOK.get() && !locked(&self.lists).collectors.is_empty()
    }

    pub fn callbacks(&self) -> Vec<Callback> {
        locked(&self.lists).callbacks.iter().filter(|_| !IN_HOOK.get()).map(|(_, callback)| callback.clone()).collect()
    }
}

pub(super) struct Collecting<'a> {
    hooks: &'a Hooks,
    collectors: Vec<Collector>,
    /// Whether another thread was collecting just before.
    pub waited: bool,
}

impl Collecting<'_> {
    pub fn run(&self, collection: Collection) {
        self.collectors.iter().for_each(|collector| run(|| collector(collection)));
    }
}

impl Drop for Collecting<'_> {
    fn drop(&mut self) {
        locked(&self.hooks.lists).collecting -= 1;
        self.hooks.collected.notify_all();
    }
}
