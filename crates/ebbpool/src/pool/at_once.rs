//! The warm path, for a caller that must not block: it gives up if the arena's lock is taken.

use crate::block::Block;
use crate::fit::GRAIN;
use crate::stream::Stream;

use super::Pool;
use super::request::Request;

impl Pool {
    #[inline(always)]
    pub(crate) fn allocate_at_once(&self, size: u64, stream: &Stream) -> Option<Block> {
        let request = Request::new(size, GRAIN).filter(|_| self.shared.process.is_current())?;
        self.shared.arenas.get(stream.slot)?.try_lock()?.take_warm(stream.key, request)
    }

    /// Leaves an empty block in place of one that it frees.
    #[inline(always)]
    pub(crate) fn free_at_once(&self, block: &mut Block, stream: &Stream) -> bool {
        let arena = self.shared.arenas.get(stream.slot).filter(|_| self.shared.process.is_current());
        match arena.and_then(|arena| arena.try_lock()) {
            Some(mut arena) if arena.frees_warm(stream.key, block) => {
                arena.put_back(std::mem::replace(block, Block::empty()));
                true
            }
            _ => false,
        }
    }
}
