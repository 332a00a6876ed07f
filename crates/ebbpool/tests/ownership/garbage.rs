//! A stand-in for a garbage-collected heap.

use std::sync::{Arc, Mutex};

use ebbpool::{Buffer, Collection, HookId, Pool, Result, Stream};

/// Dead buffers, which only a collection frees. Dropping it removes its hook, which holds the pool through them.
pub struct Garbage {
    pool: Pool,
    hook: HookId,
    dead: Arc<Mutex<Vec<Buffer<u8>>>>,
}

impl Garbage {
    /// `collects` is told of each collection, and says whether it finds the garbage.
    pub fn new(pool: &Pool, collects: impl Fn(Collection) -> bool + Send + Sync + 'static) -> Self {
        let dead = Arc::<Mutex<Vec<_>>>::default();
        let found = dead.clone();
        let hook = pool.on_collect(move |collection| {
            if collects(collection) {
                let all = std::mem::take(&mut *found.lock().unwrap());
                drop(all);
            }
        });
        Self { pool: pool.clone(), hook: hook.unwrap(), dead }
    }

    pub fn make(&self, size: u64, stream: &Stream) -> Result<()> {
        let buffer = self.pool.buffer(size as usize, stream)?;
        self.dead.lock().unwrap().push(buffer);
        Ok(())
    }
}

impl Drop for Garbage {
    fn drop(&mut self) {
        assert!(self.pool.remove_hook(self.hook));
    }
}
