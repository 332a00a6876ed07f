//! One row of RMM's CSV. Every field is a number or a fixed word, so none needs quoting.

use std::time::{Duration, SystemTime};

use crate::base::{Result, thread_number};
use crate::resource::Block;

/// The first line of a log.
pub const HEADER: &str = "Thread,Time,Action,Pointer,Size,Stream\n";

#[derive(Clone, Copy)]
enum Action {
    Allocate,
    Fail,
    Free,
}

/// What the calling thread does now.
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

    /// As the log has it, with its line end.
    pub fn line(&self) -> Line {
        let (mut line, seconds) = (Line { bytes: [0; 128], len: 0 }, self.since_epoch.as_secs());
        line.number::<10>(self.thread, 1).text(",").number::<10>(seconds / 3600 % 24, 2);
        line.text(":").number::<10>(seconds / 60 % 60, 2).text(":").number::<10>(seconds % 60, 2);
        line.text(".").number::<10>(self.since_epoch.subsec_micros().into(), 6).text(match self.action {
            Action::Allocate => ",allocate,",
            Action::Fail => ",allocate failure,",
            Action::Free => ",free,",
        });
        line.pointer(self.address, "(nil)").text(",").number::<10>(self.size, 1);
        line.text(",").pointer(self.stream as u64, "0").text("\n");
        line
    }

    fn now(action: Action, address: u64, size: u64, stream: usize) -> Self {
        let since_epoch = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        Self { thread: thread_number(), since_epoch, action, address, size, stream }
    }
}

/// A row's text. `format!` would take longer than all else in a logged call.
pub struct Line {
    /// The longest row has 113.
    bytes: [u8; 128],
    len: usize,
}

impl Line {
    pub fn as_bytes(&self) -> &[u8] {
        &self.bytes[..self.len]
    }

    fn text(&mut self, text: &str) -> &mut Self {
        self.bytes[self.len..][..text.len()].copy_from_slice(text.as_bytes());
        self.len += text.len();
        self
    }

    /// With zeros before it, up to `width` digits.
    fn number<const BASE: u64>(&mut self, mut value: u64, width: usize) -> &mut Self {
        let start = self.len;
        while value > 0 || self.len < start + width {
            self.bytes[self.len] = b"0123456789abcdef"[(value % BASE) as usize];
            (self.len, value) = (self.len + 1, value / BASE);
        }
        self.bytes[start..self.len].reverse();
        self
    }

    fn pointer(&mut self, value: u64, null: &str) -> &mut Self {
        if value == 0 { self.text(null) } else { self.text("0x").number::<16>(value, 1) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rows_are_spelled_as_rmm_spells_them() {
        let since_epoch = Duration::new(3 * 86_400 + 5 * 3600 + 4 * 60 + 9, 42_999);
        let row = |action, address, stream| Row { thread: 7, since_epoch, action, address, size: 800, stream };
        assert_eq!(row(Action::Free, 0x7f00, 0x1e0).line().as_bytes(), b"7,05:04:09.000042,free,0x7f00,800,0x1e0\n");
        assert_eq!(row(Action::Fail, 0, 0).line().as_bytes(), b"7,05:04:09.000042,allocate failure,(nil),800,0\n");
        let longest = Row { thread: u64::MAX, size: u64::MAX, ..row(Action::Fail, u64::MAX, usize::MAX) };
        assert_eq!(longest.line().as_bytes().len(), 113);
    }
}
