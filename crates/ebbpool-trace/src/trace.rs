//! A trace and its statistics.
//!
//! Every free names a slot that holds a block, every allocation names one that does not, and no
//! size is 0. So a replay needs only a vector indexed by slot, and no checks.

use crate::details::{Details, Format};

/// What an [`Op`] does.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Action {
    /// Allocates a block and keeps it in the slot.
    Allocate,
    /// Frees the block in the slot.
    Free,
}

/// One allocation or free.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Op {
    /// The block's size in bytes as it was requested, on its free too. Never 0.
    pub size: u64,
    /// Where the block is kept while it is live: below [`Trace::slots`], and reused after a free.
    pub slot: u32,
    /// The stream, below [`Figures::streams`]. A free's may differ from its allocation's.
    pub stream: u16,
    /// Whether this allocates or frees.
    pub action: Action,
}

const _: () = assert!(size_of::<Op>() == 16);

/// What an input holds, whichever allocator replays it.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Figures {
    /// Allocations that succeeded, without those of size 0.
    pub allocations: u64,
    /// Frees of those allocations, the [`missing_frees`](Self::missing_frees) included.
    pub frees: u64,
    /// Frees of pointers that were not live, as when a log starts mid-run. They are skipped.
    pub unmatched_frees: u64,
    /// Allocations at a pointer that was still live. The log must have lost the earlier block's
    /// free, so the trace frees that block there.
    pub missing_frees: u64,
    /// Allocations that failed in the recorded program. They are skipped.
    pub recorded_failures: u64,
    /// The most bytes live at once, as requested.
    pub peak_live_bytes: u64,
    /// The bytes still live after the last operation.
    pub end_live_bytes: u64,
    /// The streams that the operations use.
    pub streams: usize,
    /// The number of the log's last line, if it was cut off and so skipped.
    pub cut_off_line: Option<u64>,
    /// The number of the last line, if it was used although it has no line end, and its last number may be short.
    pub unended_line: Option<u64>,
    /// Whether the gzip or xz data was cut short. The lines before [`cut_off_line`](Self::cut_off_line) are used, with
    /// no checksum to confirm them.
    pub compression_cut: bool,
    /// Whether the file is known to stop before its program did: it is cut off, or ends in NULs.
    pub incomplete: bool,
    /// Buffers in a table of lifetimes whose `upper` equals their `lower`. They are skipped.
    pub never_live: u64,
}

/// Allocations and frees, in the order in which they happened.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Trace {
    pub(crate) ops: Vec<Op>,
    pub(crate) slots: usize,
    pub(crate) figures: Figures,
    pub(crate) format: Format,
    pub(crate) details: Details,
    pub(crate) device: u32,
    pub(crate) other_devices: Vec<(u32, Figures)>,
}

impl Trace {
    /// The operations, in order.
    pub fn ops(&self) -> &[Op] {
        &self.ops
    }

    /// How many slots the operations use, which is the most blocks live at once.
    pub fn slots(&self) -> usize {
        self.slots
    }

    /// A free, on its own stream, for each block that the operations leave live.
    pub fn leftovers(&self) -> Vec<Op> {
        let mut last_in_slot = vec![None; self.slots];
        for op in &self.ops {
            last_in_slot[op.slot as usize] = Some(op);
        }
        let live = last_in_slot.into_iter().flatten().filter(|op| op.action == Action::Allocate);
        live.map(|&op| Op { action: Action::Free, ..op }).collect()
    }

    /// The input's statistics.
    pub fn figures(&self) -> &Figures {
        &self.figures
    }

    /// The kind of input that it came from.
    pub fn format(&self) -> Format {
        self.format
    }

    /// The number of the device that it is of.
    pub fn device(&self) -> u32 {
        self.device
    }

    /// The devices that [`DeviceChoice::FailedOrFullest`](crate::DeviceChoice::FailedOrFullest) passed over, ascending.
    pub fn other_devices(&self) -> &[(u32, Figures)] {
        &self.other_devices
    }

    /// What else the input says. All empty unless [`ReadOptions::details`](crate::ReadOptions::details) was set.
    pub fn details(&self) -> &Details {
        &self.details
    }
}
