//! Builds a [`Trace`] one operation at a time, for every reader and generator.
//!
//! It hands out the slots and keeps the statistics. A [`Live`] is consumed by its free, which is what
//! makes every trace well formed.

use crate::limits::OPS;
use crate::trace::{Action, Figures, Op, Trace};

/// A block that has been allocated and not yet freed.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Live {
    size: u64,
    slot: u32,
    stream: u16,
}

impl Live {
    pub fn size(&self) -> u64 {
        self.size
    }
}

#[derive(Default)]
pub(crate) struct Builder {
    trace: Trace,
    /// The latest freed is reused first, so that a replay's table stays in cache.
    spare_slots: Vec<u32>,
}

impl Builder {
    /// `size` is not 0, and adding it to [`Self::live_bytes`] does not overflow.
    pub fn allocate(&mut self, size: u64, stream: u16) -> Live {
        debug_assert!(size > 0);
        let slot = self.spare_slots.pop().unwrap_or_else(|| {
            self.trace.slots += 1;
            u32::try_from(self.trace.slots - 1).expect("the limits keep slots within 32 bits")
        });
        let figures = &mut self.trace.figures;
        figures.allocations += 1;
        figures.end_live_bytes += size;
        figures.peak_live_bytes = figures.peak_live_bytes.max(figures.end_live_bytes);
        let block = Live { size, slot, stream };
        self.push(Action::Allocate, &block, stream);
        block
    }

    /// For a size from an input, which is not 0.
    #[inline]
    pub fn try_allocate(&mut self, size: u64, stream: u16) -> Result<Live, String> {
        // Each block is counted with its free, so that no free can pass the limit.
        if self.trace.figures.allocations >= OPS as u64 / 2 {
            return Err(format!("more than the limit of {OPS} operations"));
        }
        if self.live_bytes().checked_add(size).is_none() {
            return Err(format!("Size {size} takes the live bytes past 64 bits"));
        }
        Ok(self.allocate(size, stream))
    }

    /// Frees a block whose address has been handed out again, on the stream of its allocation.
    pub fn free_missing(&mut self, block: Live) {
        self.trace.figures.missing_frees += 1;
        let stream = block.stream;
        self.free(block, stream);
    }

    pub fn free(&mut self, block: Live, stream: u16) {
        self.trace.figures.frees += 1;
        self.trace.figures.end_live_bytes -= block.size;
        self.spare_slots.push(block.slot);
        self.push(Action::Free, &block, stream);
    }

    pub fn live_bytes(&self) -> u64 {
        self.trace.figures.end_live_bytes
    }

    pub fn op_count(&self) -> usize {
        self.trace.ops.len()
    }

    pub fn so_far(&self) -> &Figures {
        &self.trace.figures
    }

    /// For counting what a reader skips.
    pub fn figures(&mut self) -> &mut Figures {
        &mut self.trace.figures
    }

    pub fn finish(mut self) -> Trace {
        self.trace.ops.shrink_to_fit();
        self.trace
    }

    fn push(&mut self, action: Action, &Live { size, slot, .. }: &Live, stream: u16) {
        let streams = &mut self.trace.figures.streams;
        *streams = (*streams).max(usize::from(stream) + 1);
        self.trace.ops.push(Op { size, slot, stream, action });
    }
}
