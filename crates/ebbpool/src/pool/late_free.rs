//! Frees that do not name the one stream to wait for: after several, after the whole device, or on the block's own.

use std::sync::Arc;

use crate::block::{Block, FreeError};
use crate::error::Result;
use crate::order::Fences;
use crate::resource::After;
use crate::stream::Stream;

use super::request::Class;
use super::turn::Turn;
use super::unowned::Batch;
use super::{Pool, Shared};

impl Pool {
    /// Frees `block` after the work now queued on the stream that allocated it. If that was a raw stream, or is gone,
    /// it is after all the work now queued on the device.
    #[inline(always)]
    pub fn free_where_allocated(&self, block: Block) -> Result<(), FreeError> {
        if self.shared.process.is_current()
            && let Some(arena) = self.shared.arenas.get(block.tenant.slot())
        {
            let mut arena = arena.lock();
            if arena.warm_free_key != Stream::NO_KEY && arena.issued(&block) {
                arena.put_back(block);
                return Ok(());
            }
        }
        self.shared.free_behind(block.by_fields(), |turn, block| {
            let mut arena = turn.arenas().lock(block.tenant.slot());
            match arena.tenancy.as_ref().and_then(|tenancy| tenancy.stream).filter(|_| arena.issued(block)) {
                Some(stream) => arena.mark(stream).map(|()| arena.fence().into_iter().collect()),
                None => Ok([turn.device_fence()].into_iter().collect()),
            }
        })
    }

    /// Frees `block` after the work now queued on `stream` and on `others`. No stream is made to wait: the memory is
    /// set aside until all of them have passed this point, or until another request has to have it.
    pub fn free_after(&self, block: Block, stream: &Stream, others: After<'_>) -> Result<(), FreeError> {
        let shared = &self.shared;
        shared.free_behind(block, |turn, _| match others {
            After::Streams(others) => {
                let mut fences = Fences::default();
                for stream in others.iter().chain([stream]) {
                    let mut arena = shared.admit(turn, stream, shared.identify(stream)?)?;
                    arena.mark(stream.driver_stream())?;
                    fences.extend(arena.fence());
                }
                Ok(fences)
            }
            After::Device => stream.check_device(self.device()).map(|()| [turn.device_fence()].into_iter().collect()),
        })
    }
}

impl Shared {
    /// Sets `block` aside behind `fences`, and behind its previous owner.
    #[cold]
    fn free_behind(
        self: &Arc<Self>,
        block: Block,
        fences: impl FnOnce(&mut Turn<'_>, &Block) -> Result<Fences>,
    ) -> Result<(), FreeError> {
        if block.size == 0 || !self.process.is_current() {
            return Ok(());
        }
        let mut turn = self.turn();
        let mut fences = match self.issuer.check(&block).and_then(|()| fences(&mut turn, &block)) {
            Ok(fences) => fences,
            Err(error) => return Err(FreeError::new(error, block)),
        };
        let mut home = self.arenas.lock(block.tenant.slot());
        if fences.iter().all(|fence| fence.tenant() != block.tenant) {
            fences.extend(home.fence_of(block.tenant));
        }
        let (class, mut batch) = (Class::of(block.size), Batch::new(fences.clone()));
        home.heap.evict(block.ticket, class, &fences, |range| batch.insert(class, range));
        if home.issued(&block) { &mut home.tally } else { &mut turn.departed }.freed(block.size);
        drop(home);
        turn.unowned.add(batch);
        turn.watch();
        Ok(())
    }
}
