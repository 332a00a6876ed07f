//! A request, checked and rounded.

use crate::tlsf::MIN_ALIGN;
use crate::tuning::{FAST_BIN_BYTES, FRAGMENT_BYTES};

/// More than any device has, and little enough that no sum of sizes and addresses overflows.
pub(crate) const MAX_SIZE: u64 = 1 << 48;

/// PyTorch and CuPy align and round to this, textures need it, and `cudaMalloc` gives it in practice.
pub(crate) const CLIENT_ALIGN: u64 = 512;

/// A size class. Each has its own addresses and its own free lists.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Class {
    Small,
    Large,
}

impl Class {
    pub const ALL: [Self; 2] = [Self::Small, Self::Large];

    pub fn other(self) -> Self {
        Self::ALL[1 - self as usize]
    }

    /// Shorter free ranges are not worth moving between streams, unless the pool is short. Any fragment may be what keeps
    /// two large ranges apart, but those between small blocks are many.
    pub fn min_useful_len(self) -> u64 {
        if self == Self::Small { FRAGMENT_BYTES } else { MIN_ALIGN }
    }
}

/// Which class a new block belongs to.
#[derive(Debug, Clone, Copy)]
pub(crate) struct ClassLimits {
    /// Shorter blocks are always small.
    pub small: u64,
    /// Shorter blocks are small too, once the arena has `short_blocks` of them in the large class.
    pub short: u64,
    pub short_blocks: u64,
}

impl ClassLimits {
    /// Where no large handle could be pinned, the classes only keep fast bins and fragments away from the rest.
    pub const PLAIN: Self = Self { small: FAST_BIN_BYTES, short: FAST_BIN_BYTES, short_blocks: 0 };
}

#[derive(Debug, Clone, Copy)]
pub(crate) struct Request {
    pub size: u64,
    /// The size, rounded up to `MIN_ALIGN`.
    pub len: u64,
    /// A power of two, no less than `MIN_ALIGN`.
    pub align: u64,
    /// The arena that serves it decides this.
    pub class: Class,
}

impl Request {
    /// `None` unless the size is from 1 to `MAX_SIZE`.
    #[inline(always)]
    pub fn new(size: u64, align: u64) -> Option<Self> {
        (size.wrapping_sub(1) < MAX_SIZE).then(|| Self {
            size,
            len: (size + MIN_ALIGN - 1) & !(MIN_ALIGN - 1),
            align: align.max(MIN_ALIGN),
            class: Class::Small,
        })
    }

    /// A length that holds the block wherever it starts.
    pub fn padded(self) -> u64 {
        self.len + self.align - MIN_ALIGN
    }
}
