//! The backend behind [`Sim`](crate::sim::Sim).

mod allocations;
mod contents;
mod driver;
mod machine;
mod memory;
mod plain;
mod queues;

pub(crate) use driver::SimDriver;
pub(crate) use machine::{Capture, Machine};
pub(crate) use queues::Step;

/// Something that would corrupt data, crash or hang on a real device.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Violation {
    /// Work used an address with no memory behind it.
    #[error("work uses the unmapped address {address:#x}")]
    UnmappedUse {
        /// The first such address.
        address: u64,
    },
    /// Work ran on from one whole allocation into the next.
    #[error("work spans two allocations, which meet at {address:#x}")]
    SpansAllocations {
        /// Where the second starts.
        address: u64,
    },
    /// Work could run before, or during, another stream's earlier use of the same memory.
    #[error("work on {len} bytes at {address:#x} is not ordered after their last use")]
    UnorderedUse {
        /// Where the later work starts.
        address: u64,
        /// How many bytes it covers.
        len: u64,
    },
    /// Addresses were unmapped or freed while work on them might still be queued.
    #[error("{address:#x} was unmapped before its work was known to be over")]
    UnmappedInUse {
        /// The start of the mapping or allocation.
        address: u64,
    },
    /// A call named a stream that was destroyed, or never existed.
    #[error("the stream {value:#x} does not exist")]
    DeadStream {
        /// The value passed.
        value: usize,
    },
    /// The host waited for work behind a closed gate.
    #[error("the host waits for a stream that waits for the host")]
    Deadlock,
    /// A call would have ended a graph capture.
    #[error("a graph capture is ended: {why}")]
    CaptureEnded {
        /// The call.
        why: &'static str,
    },
    /// A call broke one of the driver's rules.
    #[error("the driver refuses: {why}")]
    Refused {
        /// The rule.
        why: &'static str,
    },
}

/// A kind of driver call.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Call {
    /// Asks how much memory is free, or how much one of the driver's pools holds.
    Memory,
    /// Reserves addresses.
    Reserve,
    /// Gives addresses back.
    Unreserve,
    /// Creates a handle.
    Create,
    /// Releases a handle.
    Release,
    /// Maps a handle.
    Map,
    /// Grants access to mapped addresses.
    Grant,
    /// Lets a peer use whole allocations.
    EnablePeer,
    /// Unmaps a handle.
    Unmap,
    /// Makes a whole allocation, at once or from one of the driver's pools.
    Allocate,
    /// Frees a whole allocation.
    Free,
    /// Queues the move of managed memory to the device.
    Prefetch,
    /// Creates one of the driver's pools.
    CreatePool,
    /// Trims one of the driver's pools.
    TrimPool,
    /// Destroys one of the driver's pools.
    DestroyPool,
    /// Creates a stream.
    CreateStream,
    /// Destroys a stream.
    DestroyStream,
    /// Asks which stream a value names, or which capture it is in.
    Identify,
    /// Creates an event.
    CreateEvent,
    /// Destroys an event.
    DestroyEvent,
    /// Records an event.
    Record,
    /// Asks whether an event has passed, or a stream is idle.
    Query,
    /// Makes a stream wait for an event.
    Wait,
    /// Makes the host wait.
    Synchronize,
    /// Queues a fill or a copy.
    Submit,
    /// Ties memory to the graph that a stream is capturing.
    GiveToGraph,
}

/// What becomes of an intercepted call.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Outcome {
    /// It runs.
    Proceed,
    /// It does nothing, and reports an unknown error.
    Fail,
    /// It does nothing, and reports that the device is out of memory.
    DeviceFull,
}
