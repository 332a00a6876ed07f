//! What a log says besides its operations: who asked, when and where, what failed, and what the allocator held.
//!
//! A position `at` is the number of operations that came before.

/// The kind of input that a trace came from.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Format {
    /// A generated workload.
    #[default]
    Workload,
    /// An allocation log in RMM's format, which is ebbpool's too.
    Log,
    /// A PyTorch memory snapshot.
    Snapshot,
    /// A trace of PyTorch's profiler.
    Profile,
    /// A table of buffers and their lifetimes.
    Lifetimes,
    /// A heap as it stood, from [`Trace::from_heap`](crate::Trace::from_heap).
    Heap,
}

/// Kept only if [`ReadOptions::details`](crate::ReadOptions::details) asks. It adds at most 16 bytes an operation.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Details {
    /// For each allocation in order, where the recorded allocator put it, or 0 if that is unknown. Empty if the input has no addresses.
    pub addresses: Vec<u64>,
    /// For each allocation in order, its index in [`sites`](Self::sites). Empty if the input names none.
    pub site_of: Vec<u32>,
    /// For each operation, the seconds since the first. Never falls. Empty if the input has no times.
    pub seconds: Vec<f32>,
    /// Each distinct call site or label, as indices in [`frames`](Self::frames), innermost first. An allocation of
    /// unknown origin has one with no frames.
    pub sites: Vec<Vec<u32>>,
    /// Each distinct frame or label.
    pub frames: Vec<Frame>,
    /// For each stream, what the input calls it.
    pub streams: Vec<String>,
    /// The allocations that failed, in order: at most [`FAILURES`](crate::limits::FAILURES), the first ones and the last.
    pub failures: Vec<Failure>,
    /// What the recorded allocator took from the device and gave back, in order. Empty if the input does not say.
    pub heap: Vec<HeapEvent>,
    /// How many of the first of those stand for what it already held when the recording began.
    pub earlier_heap: usize,
    /// For an input that says only how much it held: each position at which that changed, and the bytes from there on.
    pub held_totals: Vec<(usize, u64)>,
    /// How many of the first operations stand for blocks that were already live when the recording began.
    pub earlier: usize,
    /// Where the input disagrees with itself.
    pub contradictions: Vec<Contradiction>,
}

/// Two things that an input says, and that cannot both be true.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Contradiction {
    /// The allocator's own total of live bytes has another peak than its events add up to.
    PeakLive {
        /// The peak of its total.
        stated_bytes: u64,
    },
    /// Blocks that no event frees are not in the final heap.
    MissingAtEnd {
        /// Their sum.
        bytes: u64,
    },
    /// The blocks of some segments do not add up to them.
    SegmentSizes {
        /// How many.
        segments: u64,
    },
}

/// A line of a call stack, or a label, which has only a name.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Frame {
    /// The function, or the label. Empty if only the file is known.
    pub name: String,
    /// Empty if unknown.
    pub file: String,
    /// 0 if unknown.
    pub line: u32,
}

/// An allocation that the recorded allocator refused.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Failure {
    /// Its position.
    pub at: usize,
    /// The bytes asked for.
    pub size: u64,
    /// Its stream, if an operation uses that too.
    pub stream: Option<u16>,
    /// Its index in [`Details::sites`].
    pub site: Option<u32>,
    /// Its line, in a text file.
    pub line: Option<u64>,
    /// What the device had free then.
    pub device_free_bytes: Option<u64>,
    /// What the allocator held then. Its position does not tell, as segments come and go between two operations.
    pub held_bytes: Option<u64>,
    /// How many of [`Details::heap`] came before it.
    pub heap_events: usize,
}

/// A change in the recorded allocator's memory, other than an allocation or a free.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct HeapEvent {
    /// Its position.
    pub at: usize,
    /// What happened.
    pub change: HeapChange,
    /// Where the range starts.
    pub address: u64,
    /// Its length in bytes.
    pub size: u64,
    /// What the range is, where it is taken.
    pub kind: SegmentKind,
}

/// Who may use a range that the recorded allocator holds, and how it can go back.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct SegmentKind {
    /// The private pool that it is in, such as a CUDA graph's, numbered from 1. 0 if anyone may use it.
    pub private_pool: u16,
    /// The pages in which it can go back, counted from its start. 0 if it can go only whole.
    pub page_bytes: u32,
}

/// What a [`HeapEvent`] does to its range.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum HeapChange {
    /// It is taken from the device. None of it was held before.
    Taken,
    /// It goes back to the device. All of it was held before.
    Released,
    /// The program has freed the block there, which stays in the trace until other streams are done with it.
    Pending,
}
