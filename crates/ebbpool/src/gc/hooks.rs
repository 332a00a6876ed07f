//! The hooks that a pool has, and running them: with no lock held, one collection at a time, and never from inside another.

use std::cell::Cell;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, PoisonError};
use std::time::Duration;

use crate::base::{Condvar, Mutex, OutOfMemory, locked, thread_local};

/// How long a thread waits for another's collection, whose finalizers may in turn be waiting for it.
const COLLECTION_TIMEOUT: Duration = Duration::from_secs(2);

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

/// Names a hook, for [`Pool::remove_hook`](crate::Pool::remove_hook).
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
pub(crate) struct Hooks {
    lists: Mutex<Lists>,
    collected: Condvar,
    /// Blocks that hooks have allocated on the slow path. A collection closes the fast one to them.
    own_allocations: AtomicU64,
}

thread_local!(static IN_HOOK: Cell<bool> = const { Cell::new(false) });

/// Runs a hook. One that panics has said so, and the next may still help.
pub(crate) fn run(hook: impl FnOnce()) {
    IN_HOOK.set(true);
    let _panic = catch_unwind(AssertUnwindSafe(hook));
    IN_HOOK.set(false);
}

/// Whether this thread is running a hook.
pub(crate) fn is_running() -> bool {
    IN_HOOK.get()
}

impl Hooks {
    pub fn add_collector(&self, collector: Collector) -> HookId {
        self.add(|lists, id| lists.collectors.push((id, collector)))
    }

    pub fn add_callback(&self, callback: Callback) -> HookId {
        self.add(|lists, id| lists.callbacks.push((id, callback)))
    }

    fn add(&self, add: impl FnOnce(&mut Lists, HookId)) -> HookId {
        let mut lists = locked(&self.lists);
        lists.added += 1;
        let id = HookId(lists.added);
        add(&mut lists, id);
        id
    }

    pub fn remove(&self, id: HookId) -> bool {
        let mut lists = locked(&self.lists);
        let collector = lists.collectors.extract_if(.., |(other, _)| *other == id).next();
        let callback = lists.callbacks.extract_if(.., |(other, _)| *other == id).next();
        // Dropping a hook runs foreign code.
        drop(lists);
        collector.is_some() || callback.is_some()
    }

    /// The right to collect, if there is a collector. An early collection gives way to one under way, and others wait.
    pub fn begin(&self, collection: Collection) -> Option<Collecting<'_>> {
        let lists = locked(&self.lists);
        let waited = lists.collecting > 0;
        if IN_HOOK.get() || lists.collectors.is_empty() || waited && collection == Collection::Early {
            return None;
        }
        let wait = self.collected.wait_timeout_while(lists, COLLECTION_TIMEOUT, |lists| lists.collecting > 0);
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

pub(crate) struct Collecting<'a> {
    hooks: &'a Hooks,
    collectors: Vec<Collector>,
    waited: bool,
}

impl Collecting<'_> {
    /// Whether another thread was collecting just before.
    pub fn waited(&self) -> bool {
        self.waited
    }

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
