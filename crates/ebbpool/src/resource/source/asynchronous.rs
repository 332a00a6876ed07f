//! The driver's stream-ordered allocator, on a pool that nobody else uses.
//!
//! The driver wants a free ordered after its allocation, which a `Resource`'s caller need not see to. So each
//! allocation leaves a fence, and a free on another stream waits for it on the device.

use std::fmt;
use std::sync::Arc;

use super::frees::{Fence, Frees};
use super::live_blocks::{LiveBlocks, Request, Taken};
use crate::base::{Error, Range, Result};
use crate::driver::{Device, Driver, DriverPool, RawStream, StreamId};
use crate::resource::interface::wait_and_free;
use crate::resource::{After, Block, FreeError, Resource, Trimmed, Wait};
use crate::stream::Stream;

/// Device memory from the allocator behind `cudaMallocAsync`, in a driver pool of its own.
///
/// Neither an allocation nor a free blocks the host. Freed memory stays held until a trim.
///
/// It shares a fault of driver 580 with `cudaMallocAsync` itself. If you use it on the legacy stream, or make that stream
/// wait for one that has used it, synchronize each thread's per-thread stream before the thread exits.
pub struct Async {
    live_blocks: LiveBlocks<Receipt>,
    pool: DriverPool,
    frees: Frees,
    /// For frees that need no stream of the caller's. The legacy stream would wait for others, and is shut during some captures.
    stream: Stream,
}

struct Receipt {
    range: Range,
    stream: StreamId,
    /// Behind the allocation, on `stream`.
    fence: Arc<Fence>,
}

impl Async {
    /// A source with a new, empty driver pool. A GPU that has no such pools is [`Error::Unavailable`].
    pub fn new(device: &Device) -> Result<Self> {
        let (live_blocks, stream) = (LiveBlocks::new(device, true)?, Stream::new(device)?);
        Ok(Self { live_blocks, pool: device.driver().create_pool()?, frees: Frees::new(device), stream })
    }

    /// The memory that the driver says its pool holds, live and free.
    pub fn held_bytes(&self) -> Result<u64> {
        self.device().process().check()?;
        self.driver().held_by(&self.pool)
    }

    fn driver(&self) -> &dyn Driver {
        self.live_blocks.device().driver()
    }

    fn take(&self, request: Request, stream: RawStream) -> Result<Taken<Receipt>> {
        if request.padded() > self.live_blocks.device().capacity() {
            return Err(self.live_blocks.refusal(request.size));
        }
        let (id, fence) = (self.driver().identify(stream)?, Fence::new(self.live_blocks.device())?);
        let range = self.driver().allocate_from(&self.pool, request.padded(), stream)?;
        let receipt = Receipt { range, stream: id, fence };
        if let Err(error) = self.driver().record(receipt.fence.event(), stream) {
            // On the allocating stream, this needs no fence.
            if self.give_back(&receipt, stream).is_err() {
                self.live_blocks.keep_stray(receipt);
            }
            return Err(error);
        }
        Ok(request.within(range, receipt))
    }

    fn give_back(&self, receipt: &Receipt, stream: RawStream) -> Result<()> {
        let id = self.driver().identify(stream)?;
        if id != receipt.stream {
            self.driver().wait(stream, receipt.fence.event())?;
        }
        // SAFETY: the range is ours and live. The stream now follows its allocation, and a free follows all its use.
        unsafe { self.driver().free_to(&self.pool, receipt.range, stream) }?;
        self.frees.note(id, stream, receipt.fence.clone(), receipt.range.len());
        Ok(())
    }

    /// As `give_back`, for memory whose work is known to be over.
    fn give_back_idle(&self, receipt: &Receipt) -> Result<()> {
        self.give_back(receipt, self.stream.driver_stream())
    }

    /// Trims to at most `keep` bytes if it can, and returns what is held. The driver stops at *or above* the figure
    /// that it is given, in units that it does not tell, so the figure is lowered until that is enough.
    fn shrink(&self, keep: u64) -> Result<u64> {
        let (mut held, mut margin) = (self.held_bytes()?, 0);
        while held > keep {
            self.driver().trim_pool(&self.pool, keep.saturating_sub(margin))?;
            held = self.held_bytes()?;
            if margin >= keep {
                break;
            }
            margin = (2 * margin).max(self.live_blocks.device().page_size());
        }
        Ok(held)
    }
}

// SAFETY: the driver's pool keeps allocations apart, and orders each after the free that it reuses. That free
// follows the allocation before it, and so all earlier users. The table of live blocks turns other resources' blocks away.
unsafe impl Resource for Async {
    fn device(&self) -> &Device {
        self.live_blocks.device()
    }

    fn allocate_aligned(&self, size: u64, align: u64, stream: &Stream) -> Result<Block> {
        let mut result =
            self.live_blocks.allocate(size, align, stream, |request| self.take(request, stream.driver_stream()));
        if let Err(Error::OutOfMemory(lack)) = &mut result {
            lack.held_bytes = self.held_bytes().unwrap_or(lack.held_bytes);
        }
        result
    }

    fn free(&self, block: Block, stream: &Stream) -> Result<(), FreeError> {
        self.live_blocks.free(block, stream, |receipt| self.give_back(receipt, stream.driver_stream()))
    }

    /// A buffer with no stable stream comes here with the legacy one, which its owner may never have used. Once that has
    /// followed work of a driver's pool, driver 580 deadlocks any thread that exits with work on its per-thread stream.
    fn free_after(&self, block: Block, stream: &Stream, others: After<'_>) -> Result<(), FreeError> {
        let is_legacy = stream.driver_stream().is_legacy() && stream.device() == self.device();
        let stream = if is_legacy && matches!(others, After::Device) { &self.stream } else { stream };
        wait_and_free(self, block, stream, others)
    }

    fn trim_with(&self, keep: u64, wait: Wait) -> Result<Trimmed> {
        let before = self.held_bytes()?;
        if wait == Wait::Yes {
            self.live_blocks.retry_strays(|receipt| self.give_back_idle(receipt));
        }
        let (mut pending, mut held) = (self.frees.settle(Wait::No)?, self.shrink(keep)?);
        if wait == Wait::Yes && held > keep {
            (pending, held) = (self.frees.settle(Wait::Yes)?, self.shrink(keep)?);
        }
        let totals = self.live_blocks.totals();
        let pending_bytes = pending.min(held.saturating_sub(totals.held));
        // Free memory is known to be pinned only if the driver was asked for it.
        let pinned_bytes = if held > keep { held.saturating_sub(totals.live + pending_bytes) } else { 0 };
        Ok(Trimmed { released_bytes: before.saturating_sub(held), held_bytes: held, pinned_bytes, pending_bytes })
    }
}

impl Drop for Async {
    fn drop(&mut self) {
        let Ok(left) = self.live_blocks.close() else { return };
        let failures = left.iter().filter(|receipt| self.give_back_idle(receipt).is_err()).count();
        // So that the memory is back when this returns. Failing that, the driver releases it after the frees.
        let _ = self.frees.settle(Wait::Yes);
        if failures == 0 {
            // SAFETY: nothing in it is live, and this is its last use. There is nobody left to tell of a failure.
            let _ = unsafe { self.driver().destroy_pool(&self.pool) };
        }
    }
}

impl fmt::Debug for Async {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.live_blocks.describe("Async", f)
    }
}
