//! Fragmented heaps, and the calls that tidy them.

use ebbpool::{Compacted, Pool, Relocated, Resource, Result, Resumed, Selection, Stream, Suspended};

use super::{Dice, Filled, Rig};
use crate::{KIB, MIB};

impl Rig {
    /// Fills `total` bytes with blocks of up to `largest`, and frees nine in ten of them.
    pub fn survivors(&self, resource: &dyn Resource, total: u64, largest: u64, stream: &Stream) -> Vec<Filled> {
        let (mut dice, mut blocks, mut sum) = (Dice(largest), Vec::new(), 0);
        while sum < total {
            let size = KIB + dice.below(largest - KIB);
            blocks.push(resource.allocate(size, stream).unwrap());
            sum += size;
        }
        let (kept, freed): (Vec<_>, Vec<_>) = blocks.into_iter().partition(|_| dice.below(10) == 0);
        freed.into_iter().for_each(|block| resource.free(block, stream).unwrap());
        kept.into_iter().map(|block| self.fill(block, stream)).collect()
    }

    /// Grows the pool by `count` handles of 32 MiB, and leaves them free.
    pub fn grow(&self, pool: &Pool, count: u64, stream: &Stream) {
        let blocks: Vec<_> = (0..count).map(|_| pool.allocate(32 * MIB, stream).unwrap()).collect();
        blocks.into_iter().for_each(|block| _ = self.free_busy(pool, block, stream));
    }

    /// As `grow`, and leaves 3 MiB live in each handle.
    pub fn sparse(&self, pool: &Pool, count: u64, stream: &Stream) -> Vec<Filled> {
        self.grow(pool, count, stream);
        let pair = |_| (self.filled(pool, 3 * MIB, stream), pool.allocate(29 * MIB, stream).unwrap());
        let (kept, freed): (Vec<_>, Vec<_>) = (0..count).map(pair).unzip();
        freed.into_iter().for_each(|block| _ = self.free_busy(pool, block, stream));
        kept
    }

    /// Takes all that the device has left but `spare` bytes, for as long as the result lives.
    pub fn crowd(&self, spare: u64) -> Pool {
        self.builder().initial_size(self.device.memory().unwrap().free_bytes - spare).build().unwrap()
    }

    #[must_use]
    pub fn all_intact(&self, blocks: &[Filled], stream: &Stream) -> bool {
        blocks.iter().all(|filled| self.is_intact(filled, stream))
    }

    /// Frees `blocks`, each with a write to it still queued.
    pub fn free_all(&self, resource: &dyn Resource, blocks: impl IntoIterator<Item = Filled>, stream: &Stream) {
        blocks.into_iter().for_each(|filled| _ = self.free_busy(resource, filled.block, stream));
    }
}

pub fn compact(pool: &Pool) -> Result<Compacted> {
    // SAFETY: no case queues work on another thread while it compacts, or exports a block.
    unsafe { pool.compact() }
}

pub fn suspend(pool: &Pool, selection: &Selection) -> Result<Suspended> {
    // SAFETY: as for `compact`.
    unsafe { pool.suspend_with(selection) }
}

pub fn resume(pool: &Pool, selection: &Selection) -> Result<Resumed> {
    // SAFETY: as for `compact`.
    unsafe { pool.resume_with(selection) }
}

pub fn relocate(pool: &Pool, blocks: &mut [Filled], budget: u64, stream: &Stream) -> Result<Relocated> {
    pool.relocate(blocks.iter_mut().map(|filled| &mut filled.block), budget, stream)
}
