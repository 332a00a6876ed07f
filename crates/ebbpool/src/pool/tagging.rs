//! Giving new blocks their tag. While any thread has a tag open, the gates send allocations down the slow path.

use std::fmt;

use super::state::{PoolInner, State};
use crate::arena::{Contents, Label};
use crate::base::Result;
use crate::resource::Block;

/// Tags what one thread allocates, until it is dropped. See [`Pool::tag`](crate::Pool::tag).
#[must_use = "the tag ends when this is dropped"]
pub struct TagScope {
    pool: std::sync::Weak<PoolInner>,
    number: u64,
}

impl TagScope {
    pub(super) fn open(pool: &PoolInner, name: &str) -> Result<Self> {
        pool.device().process().check()?;
        let mut guard = pool.lock();
        let number = guard.parts().tags.open(name)?;
        follow(pool, guard.parts());
        Ok(Self { pool: pool.weak(), number })
    }
}

impl Drop for TagScope {
    fn drop(&mut self) {
        if let Some(pool) = self.pool.upgrade().filter(|pool| !pool.device().is_inherited()) {
            let mut guard = pool.lock();
            guard.parts().tags.close(self.number);
            follow(&pool, guard.parts());
        }
    }
}

impl fmt::Debug for TagScope {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("TagScope").finish_non_exhaustive()
    }
}

fn follow(pool: &PoolInner, State { tags, streams, .. }: &mut State) {
    pool.set_tagging(tags.any_is_open());
    streams.set_tagging(tags.any_is_open());
}

/// Gives a new block this thread's tag, if it has one.
#[inline(always)]
pub(super) fn label(pool: &PoolInner, block: Block, contents: Contents) -> Block {
    if pool.is_tagging() { label_slowly(pool, block, contents) } else { block }
}

#[cold]
fn label_slowly(pool: &PoolInner, mut block: Block, contents: Contents) -> Block {
    if let Some(tag) = pool.lock().parts().tags.current() {
        pool.arenas().lock(block.owner.slot()).heap().set_label(&mut block, Label { tag, contents });
    }
    block
}
