//! Handing a block to the program and taking it back, whichever call that is for.

use std::sync::Arc;

use ebbpool_capi::EBBPOOL_OUT_OF_MEMORY;

use crate::accounts::Source;
use crate::blocks::Block;
use crate::driver::{OUT_OF_MEMORY, Opaque, Status, UNKNOWN, fetch};
use crate::exports::Export;
use crate::gpu::Gpu;
use crate::state::State;
use crate::{contexts, pool, state};

/// There is no outcome if the pool has failed for another reason than lack of memory. The driver then has the same trouble,
/// and knows the code for it.
///
/// # Safety
/// `stream` is alive, and in the context of `gpu`.
#[inline(always)]
pub unsafe fn allocate(gpu: Arc<Gpu>, source: Source, size: u64, stream: Opaque) -> Option<Result<u64, Status>> {
    // SAFETY: the caller's contract.
    let address = match unsafe { gpu.pool().allocate(size, stream) } {
        Ok(address) => address,
        Err(status) => return (status == EBBPOOL_OUT_OF_MEMORY).then_some(Err(OUT_OF_MEMORY)),
    };
    let mut state = state::lock();
    let Some(serial) = state.accounts.charge(source, size) else {
        drop(state);
        // SAFETY: nobody has seen it. Another thread has taken the last of `maxSize`.
        let _ = unsafe { gpu.pool().free_on(address, stream) };
        return Some(Err(OUT_OF_MEMORY));
    };
    state.blocks.insert(address, Block { gpu, size, source, serial });
    Some(Ok(address))
}

/// A block that is out of the table, as another thread may get its address as soon as it is freed.
pub struct Taken {
    address: u64,
    block: Block,
    export: Option<Arc<Export>>,
}

impl Taken {
    #[inline(always)]
    pub fn from(state: &mut State, address: u64) -> Option<Self> {
        let block = state.blocks.remove(address)?;
        state.accounts.credit(block.source, block.size, block.serial);
        Some(Self {
            address,
            block,
            export: (!state.exports.is_empty()).then(|| state.exports.remove(&address)).flatten(),
        })
    }

    #[inline(always)]
    pub fn block(&self) -> &Block {
        &self.block
    }

    /// Calls `order`, and then `free` with what that gives. If either fails, the block stays live.
    #[inline(always)]
    pub fn free<T>(
        self,
        order: impl FnOnce(&Arc<Gpu>) -> Result<T, Status>,
        free: impl FnOnce(&Gpu, T) -> pool::Outcome,
    ) -> Result<(), Status> {
        let gpu = &self.block.gpu;
        let outcome = order(gpu).and_then(|ordered| match &self.export {
            None => free(gpu, ordered).or_else(|_| failure(gpu)),
            Some(export) => {
                export.free_block();
                Ok(())
            }
        });
        outcome.inspect_err(|_| self.put_back())
    }

    #[cold]
    fn put_back(self) {
        let (Self { address, block, export }, mut state) = (self, state::lock());
        state.accounts.debit(block.source, block.size, block.serial);
        state.blocks.insert(address, block);
        state.exports.extend(export.map(|export| (address, export)));
    }
}

/// The driver's code for what has made a free fail. A pool that has been reset gives its memory back with its last block.
#[cold]
fn failure(gpu: &Gpu) -> Result<(), Status> {
    if gpu.was_reset() {
        return Ok(());
    }
    // SAFETY: the context is primary, and the pointer is to a temporary.
    unsafe { contexts::inside(gpu.context(), || fetch!(cuMemGetInfo_v2(_, &mut 0 => *mut u64) -> u64)) }?;
    pool::explain("a free has failed");
    Err(UNKNOWN)
}
