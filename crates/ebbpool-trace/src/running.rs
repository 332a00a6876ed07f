//! A trace of a heap as it stands, for a running pool that has kept no log.

use std::ops::Range;

use crate::builder::Builder;
use crate::notes::{Held, Notes};
use crate::streams::Streams;
use crate::{Details, Error, Format, SegmentKind, Trace};

/// A live block, for [`Trace::from_heap`].
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct HeapBlock {
    address: u64,
    size: u64,
    stream: String,
}

impl HeapBlock {
    /// Blocks whose `stream` has the same name are on the same stream.
    pub fn new(address: u64, size: u64, stream: impl Into<String>) -> Self {
        Self { address, size, stream: stream.into() }
    }
}

impl Trace {
    /// A trace with details, in which `held` is taken and then each of `blocks` allocated, all of them
    /// [`earlier`](Details::earlier). Blocks of size 0 are left out, and what `held` lists twice is taken once.
    ///
    /// # Errors
    /// If the blocks pass one of the [`limits`](crate::limits), or their sizes add up past 64 bits.
    pub fn from_heap(held: &[Range<u64>], blocks: impl IntoIterator<Item = HeapBlock>) -> Result<Self, Error> {
        let (mut trace, mut notes, mut streams) = (Builder::default(), Notes::new(), Streams::default());
        for block in blocks.into_iter().filter(|block| block.size > 0) {
            let stream = streams.number(block.stream, String::clone).map_err(Error::Heap)?;
            trace.try_allocate(block.size, stream).map_err(Error::Heap)?;
            notes.allocation(Some(block.address), None);
        }
        let mut heap = Held::default();
        for range in held {
            heap.take(0, range.clone(), SegmentKind::default());
        }
        let (earlier, earlier_heap) = (trace.op_count(), heap.event_count());
        let details = Details { heap: heap.finish(), earlier, earlier_heap, ..notes.finish(earlier, &streams) };
        Ok(Self { format: Format::Heap, details, ..trace.finish() })
    }
}
