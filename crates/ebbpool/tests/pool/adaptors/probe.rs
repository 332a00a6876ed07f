//! An upstream that records trims, refuses frees on request, and lets a case act in the middle of a free.

use std::mem;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use ebbpool::{Block, Device, Error, FreeError, Pool, Resource, Result, Stream, Trimmed, Wait};

use crate::rig::Rig;

pub struct Probe {
    pub pool: Pool,
    trims: Mutex<Vec<(u64, Wait)>>,
    refusing: AtomicBool,
    after_free: Mutex<Option<Box<dyn FnOnce() + Send>>>,
}

impl Probe {
    pub fn new(rig: &Rig) -> Self {
        Self { pool: rig.pool(), trims: Mutex::default(), refusing: false.into(), after_free: Mutex::default() }
    }

    pub fn take_trims(&self) -> Vec<(u64, Wait)> {
        mem::take(&mut self.trims.lock().unwrap())
    }

    /// Frees `block` through `adaptor`, has that fail down here, and returns what is handed back.
    #[track_caller]
    pub fn refused_free(&self, adaptor: &dyn Resource, block: Block, stream: &Stream) -> Block {
        self.refusing.store(true, Relaxed);
        let failed = adaptor.free(block, stream).unwrap_err();
        assert_eq!(failed.error().to_string(), "refused");
        failed.into_block()
    }

    /// Runs `action` when the next free has taken effect but not returned, as another thread might.
    pub fn during_next_free(&self, action: impl FnOnce() + Send + 'static) {
        *self.after_free.lock().unwrap() = Some(Box::new(action));
    }
}

// SAFETY: the blocks are the pool's own.
unsafe impl Resource for Probe {
    fn device(&self) -> &Device {
        self.pool.device()
    }

    fn allocate_aligned(&self, size: u64, align: u64, stream: &Stream) -> Result<Block> {
        self.pool.allocate_aligned(size, align, stream)
    }

    fn free(&self, block: Block, stream: &Stream) -> Result<(), FreeError> {
        if self.refusing.swap(false, Relaxed) {
            return Err(FreeError::new(Error::Unavailable("refused".into()), block));
        }
        self.pool.free(block, stream)?;
        let action = self.after_free.lock().unwrap().take();
        action.into_iter().for_each(|action| action());
        Ok(())
    }

    fn trim_with(&self, keep: u64, wait: Wait) -> Result<Trimmed> {
        self.trims.lock().unwrap().push((keep, wait));
        let mut report = Trimmed::default();
        report.held_bytes = keep;
        Ok(report)
    }
}
