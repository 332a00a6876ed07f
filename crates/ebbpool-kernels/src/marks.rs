//! Where a block's marks lie and what they hold. `kernels.ptx` computes the same on the GPU.
//!
//! There is a mark wherever the block enters a 2 MiB page, and one at its tail. Marks at page
//! starts make two blocks that share physical memory collide, even under different addresses. A
//! byte depends only on the tag and its offset, so a block's own marks agree where they overlap.

const PAGE_SHIFT: u32 = 21;

/// A few bytes at a known place in a block.
#[derive(Clone, Copy, Debug)]
pub struct Mark {
    address: u64,
    bytes: [u8; Self::MAX_BYTES],
    length: usize,
}

impl Mark {
    /// A mark's length, unless the block ends first.
    pub const MAX_BYTES: usize = 8;

    /// Where it starts.
    pub fn address(&self) -> u64 {
        self.address
    }

    /// What it holds. No byte is 0, so fresh memory never passes for a mark.
    pub fn bytes(&self) -> &[u8] {
        &self.bytes[..self.length]
    }
}

/// The marks that [`Kernels::mark`](crate::Kernels::mark) writes, for doing the same without a GPU.
pub fn marks(address: u64, size: u64, tag: u64) -> impl Iterator<Item = Mark> {
    let (count, end) = (count(address, size), address + size);
    (0..count).map(move |index| {
        let start = if index + 1 == count {
            end - size.min(Mark::MAX_BYTES as u64)
        } else {
            address.max(((address >> PAGE_SHIFT) + index) << PAGE_SHIFT)
        };
        Mark {
            address: start,
            bytes: std::array::from_fn(|index| byte(tag, start - address + index as u64)),
            length: (end - start).min(Mark::MAX_BYTES as u64) as usize,
        }
    })
}

/// One for each page touched, and the tail.
pub(crate) fn count(address: u64, size: u64) -> u64 {
    match size {
        0 => 0,
        _ => ((address + size - 1) >> PAGE_SHIFT) - (address >> PAGE_SHIFT) + 2,
    }
}

fn byte(tag: u64, offset: u64) -> u8 {
    const SPREAD: u64 = 0x1E37_79B9_7F4A_7C15;
    const MIX: u64 = 0x56E8_FEB8_6659_FD93;
    let x = tag.wrapping_mul(SPREAD).wrapping_add(offset).wrapping_mul(MIX);
    let x = (x ^ (x >> 32)).wrapping_mul(MIX);
    ((x >> 56) as u8).max(1)
}

#[cfg(test)]
mod tests {
    use std::collections::{BTreeMap, BTreeSet};

    use super::*;

    const PAGE: u64 = 1 << PAGE_SHIFT;

    #[test]
    fn marks_cover_both_ends_and_every_page_and_stay_inside() {
        for address in [PAGE, PAGE + 256, 2 * PAGE - 3] {
            for size in (1..20).chain([PAGE - 256, PAGE, PAGE + 1, 5 * PAGE + 4]) {
                let mut written = BTreeMap::new();
                for mark in marks(address, size, 7) {
                    for (at, &byte) in (mark.address()..).zip(mark.bytes()) {
                        assert_eq!(*written.entry(at).or_insert(byte), byte, "marks disagree");
                    }
                }
                let last = address + size - 1;
                assert_eq!(written.keys().next(), Some(&address));
                assert_eq!(written.keys().next_back(), Some(&last));
                let pages: BTreeSet<_> = written.keys().map(|at| at / PAGE).collect();
                assert!(pages.into_iter().eq(address / PAGE..=last / PAGE));
            }
        }
        assert_eq!(marks(PAGE, 0, 7).count(), 0);
    }

    #[test]
    fn no_two_tags_or_pages_share_a_mark() {
        let all = (0..200).flat_map(|tag| marks(0, 49 * PAGE, tag));
        assert_eq!(all.map(|mark| mark.bytes).collect::<BTreeSet<_>>().len(), 200 * 50);
    }
}
