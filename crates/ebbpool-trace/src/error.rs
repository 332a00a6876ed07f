//! Why an input was refused. Every message names the cause, and the line if there is one.

use std::io;

/// An input that cannot be turned into a trace.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// Reading or decompressing failed.
    #[error(transparent)]
    Io(#[from] io::Error),

    /// The input is in none of the formats.
    #[error("not an RMM log, a PyTorch snapshot or profiler trace, or a table of buffer lifetimes: {0}")]
    NotALog(String),

    /// The input is a known kind of file that has no allocations in order.
    #[error("{0}")]
    Foreign(String),

    /// A line is malformed, is ambiguous, or passes a limit.
    #[error("line {line}: {cause}")]
    Line {
        /// Counted from 1, in the decompressed text.
        line: u64,
        /// What is wrong there.
        cause: String,
    },

    /// A pickle is malformed, is more than plain data, or passes a limit.
    #[error("the pickle, at byte {offset}: {cause}")]
    Pickle {
        /// How far it had been read, after decompression.
        offset: u64,
        /// What is wrong there.
        cause: String,
    },

    /// A snapshot lacks a value, has one of the wrong type, or passes a limit.
    #[error("the snapshot: {0}")]
    Snapshot(String),

    /// A profiler trace's event lacks a value or has one of the wrong type, or the events pass a limit.
    #[error("the profiler trace: {0}")]
    Profile(String),

    /// The blocks given to [`Trace::from_heap`](crate::Trace::from_heap) pass a limit.
    #[error("the heap: {0}")]
    Heap(String),

    /// The log has rows of several devices, and none was chosen.
    #[error("the log has rows of several devices ({})", list(found))]
    SeveralDevices {
        /// The devices in the log, ascending.
        found: Vec<u32>,
    },

    /// The log has no rows of the chosen device.
    #[error("the log has no rows of device {asked}, only of {}", list(found))]
    NoSuchDevice {
        /// The chosen device.
        asked: u32,
        /// The devices in the log, ascending.
        found: Vec<u32>,
    },

    /// A workload's name is malformed or out of range.
    #[error("{0}")]
    Workload(String),
}

fn list(devices: &[u32]) -> String {
    const SHOWN: usize = 16;
    let mut names: Vec<_> = devices.iter().take(SHOWN).map(u32::to_string).collect();
    if devices.len() > SHOWN {
        names.push("...".into());
    }
    names.join(", ")
}

/// Text from a log, made short and safe to print on a terminal.
pub(crate) fn quote(text: &[u8]) -> String {
    const SHOWN: usize = 48;
    let more = if text.len() > SHOWN { "..." } else { "" };
    let start = String::from_utf8_lossy(&text[..text.len().min(SHOWN)]);
    format!("{start:?}{more}")
}
