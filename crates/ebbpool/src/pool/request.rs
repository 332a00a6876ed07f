//! A request, checked and rounded.

use crate::block::MAX_SIZE;
use crate::fit::{GRAIN, LONGEST_SHELVED};
use crate::pages::Zone;

/// Blocks below this size are kept together, on handles of one page, so that they pin no large handle.
pub(super) const SMALL: u64 = LONGEST_SHELVED;

/// PyTorch and CuPy align and round to this, textures need it, and `cudaMalloc` gives it in practice.
pub(super) const CLIENT_GRAIN: u64 = 512;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Class {
    Small,
    Large,
}

impl Class {
    pub const ALL: [Self; 2] = [Self::Small, Self::Large];

    #[inline(always)]
    pub fn of(size: u64) -> Self {
        if size < SMALL { Self::Small } else { Self::Large }
    }

    pub fn other(self) -> Self {
        Self::ALL[1 - self as usize]
    }

    pub fn zone(self) -> Zone {
        [Zone::Small, Zone::Large][self as usize]
    }
}

#[derive(Debug, Clone, Copy)]
pub(super) struct Request {
    pub size: u64,
    /// The size, rounded up to the grain.
    pub len: u64,
    /// A power of two, no less than the grain.
    pub align: u64,
    pub class: Class,
}

impl Request {
    /// `None` unless the size is from 1 to `MAX_SIZE`.
    #[inline(always)]
    pub fn new(size: u64, align: u64) -> Option<Self> {
        (size.wrapping_sub(1) < MAX_SIZE).then(|| Self {
            size,
            len: (size + GRAIN - 1) & !(GRAIN - 1),
            align: align.max(GRAIN),
            class: Class::of(size),
        })
    }

    /// A length that holds the block wherever it starts.
    pub fn padded(self) -> u64 {
        self.len + self.align - GRAIN
    }
}
