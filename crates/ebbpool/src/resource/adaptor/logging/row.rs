//! One row of RMM's CSV. Every field is a number or a fixed word, so none needs quoting.

use std::fmt;
use std::time::{Duration, SystemTime};

use crate::backend::thread_number;
use crate::block::Block;
use crate::error::Result;

/// The first line of a log.
pub const HEADER: &str = "Thread,Time,Action,Pointer,Size,Stream\n";

#[derive(Clone, Copy)]
enum Action {
    Allocate,
    Fail,
    Free,
}

/// What the calling thread does now. It prints as a line of the log.
pub struct Row {
    thread: u64,
    since_epoch: Duration,
    action: Action,
    address: u64,
    size: u64,
    stream: usize,
}

impl Row {
    /// For a request of `size` bytes, and its `outcome`.
    pub fn allocation(outcome: &Result<Block>, size: u64, stream: usize) -> Self {
        match outcome {
            Ok(block) => Self::now(Action::Allocate, block.address(), size, stream),
            Err(_) => Self::now(Action::Fail, 0, size, stream),
        }
    }

    /// For the free of `block`.
    pub fn free(block: &Block, stream: usize) -> Self {
        Self::now(Action::Free, block.address(), block.size(), stream)
    }

    /// For a free that was written down and then failed, which leaves `block` live.
    pub fn revival(block: &Block, stream: usize) -> Self {
        Self::now(Action::Allocate, block.address(), block.size(), stream)
    }

    fn now(action: Action, address: u64, size: u64, stream: usize) -> Self {
        let since_epoch = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        Self { thread: thread_number(), since_epoch, action, address, size, stream }
    }
}

impl fmt::Display for Row {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (seconds, micros) = (self.since_epoch.as_secs(), self.since_epoch.subsec_micros());
        let (hour, minute, second) = (seconds / 3600 % 24, seconds / 60 % 60, seconds % 60);
        let action = match self.action {
            Action::Allocate => "allocate",
            Action::Fail => "allocate failure",
            Action::Free => "free",
        };
        write!(f, "{},{hour:02}:{minute:02}:{second:02}.{micros:06},{action},", self.thread)?;
        match self.address {
            0 => write!(f, "(nil),{},", self.size)?,
            address => write!(f, "{address:#x},{},", self.size)?,
        }
        match self.stream {
            0 => writeln!(f, "0"),
            stream => writeln!(f, "{stream:#x}"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rows_are_spelled_as_rmm_spells_them() {
        let since_epoch = Duration::new(3 * 86_400 + 5 * 3600 + 4 * 60 + 9, 42_999);
        let row = |action, address, stream| Row { thread: 7, since_epoch, action, address, size: 800, stream };
        assert_eq!(row(Action::Free, 0x7f00, 0x1e0).to_string(), "7,05:04:09.000042,free,0x7f00,800,0x1e0\n");
        assert_eq!(row(Action::Fail, 0, 0).to_string(), "7,05:04:09.000042,allocate failure,(nil),800,0\n");
    }
}
