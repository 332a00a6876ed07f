//! Which pool serves a stream or a context, as far as that is known without asking the driver.

use std::sync::Arc;

use rustc_hash::{FxHashMap, FxHashSet};

use crate::contexts::Id;
use crate::driver::{Opaque, Ordinal, PER_THREAD_STREAM};
use crate::gpu::Gpu;

#[derive(Default)]
pub struct Routes {
    gpus: Vec<Arc<Gpu>>,
    /// The contexts that stay with the driver.
    others: FxHashSet<Id>,
    /// The streams that we saw being created and that are not attached yet, with their contexts. We will see their end too.
    created: FxHashMap<Opaque, Id>,
    attached: FxHashMap<Opaque, Arc<Gpu>>,
    /// By ordinal, the memory pool that `cuMemAllocAsync` uses, or 0 if the driver must be asked.
    current_pools: Vec<Opaque>,
}

impl Routes {
    /// A default stream is that of the `current` context.
    #[inline(always)]
    pub fn of_stream(&self, stream: Opaque, current: Id) -> Option<&Arc<Gpu>> {
        if stream <= PER_THREAD_STREAM { self.of_context(current) } else { self.attached.get(&stream) }
    }

    #[inline(always)]
    pub fn of_context(&self, context: Id) -> Option<&Arc<Gpu>> {
        self.gpus.iter().find(|gpu| gpu.context_id() == context)
    }

    pub fn gpus(&self) -> &[Arc<Gpu>] {
        &self.gpus
    }

    pub fn of_device(&self, device: Ordinal) -> Option<&Arc<Gpu>> {
        self.gpus.iter().find(|gpu| gpu.device() == device)
    }

    /// Returns the one that is in use, as another thread may have been first.
    pub fn add(&mut self, gpu: &Arc<Gpu>) -> Arc<Gpu> {
        self.of_device(gpu.device()).cloned().unwrap_or_else(|| {
            self.gpus.push(gpu.clone());
            gpu.clone()
        })
    }

    /// Forgets `gpu`, and returns its attached streams. If its context goes on, they can be attached again.
    pub fn remove(&mut self, gpu: &Arc<Gpu>) -> Vec<Opaque> {
        self.gpus.retain(|other| !Arc::ptr_eq(other, gpu));
        let its = self.attached.extract_if(|_, other| Arc::ptr_eq(other, gpu));
        let streams: Vec<_> = its.map(|(stream, _)| stream).collect();
        streams.iter().for_each(|&stream| self.create(stream, gpu.context_id()));
        streams
    }

    pub fn is_left_to_driver(&self, context: Id) -> bool {
        self.others.contains(&context)
    }

    pub fn leave_to_driver(&mut self, context: Id) {
        self.others.insert(context);
    }

    pub fn create(&mut self, stream: Opaque, context: Id) {
        self.created.insert(stream, context);
    }

    /// Says whether it is for the caller to attach `stream`, which is in `context`.
    pub fn take_created(&mut self, stream: Opaque, context: Id) -> bool {
        self.created.remove(&stream) == Some(context)
    }

    pub fn attach(&mut self, stream: Opaque, gpu: &Arc<Gpu>) {
        self.attached.insert(stream, gpu.clone());
    }

    /// Forgets `stream`, and returns what it was attached to.
    pub fn destroy(&mut self, stream: Opaque) -> Option<Arc<Gpu>> {
        self.created.remove(&stream);
        self.attached.remove(&stream)
    }

    #[inline(always)]
    pub fn current_pool(&self, device: Ordinal) -> Option<Opaque> {
        self.current_pools.get(device as usize).copied().filter(|&pool| pool != 0)
    }

    pub fn set_current_pool(&mut self, device: Ordinal, pool: Opaque) {
        self.current_pools.resize(self.current_pools.len().max(device as usize + 1), 0);
        self.current_pools[device as usize] = pool;
    }

    pub fn forget_current_pools(&mut self) {
        self.current_pools.clear();
    }
}
