//! Size classes, and a two-level bitmap that finds the next class with a free range.

/// Every address and length is a multiple of this.
pub(crate) const MIN_ALIGN: u64 = 256;

/// Each doubling of size is cut into 2^5 bins, so the sizes in a bin differ by 3% at most.
const STEPS_LOG2: u32 = 5;
/// Enough bins for 2^52 bytes, which is more than any address space.
pub(super) const WORDS: usize = 20;
pub(super) const COUNT: usize = WORDS * 64;

/// The bin of a range of `len` bytes. Longer ranges never have a lower bin.
#[inline(always)]
pub(super) fn bin_of(len: u64) -> usize {
    let granules = len / MIN_ALIGN;
    let shift = (granules | 1 << STEPS_LOG2).ilog2() - STEPS_LOG2;
    ((u64::from(shift) << STEPS_LOG2) + (granules >> shift)) as usize
}

/// Which bins are not empty. A bit of `words_in_use` is set exactly when that word is not zero.
pub(super) struct Occupied<const WORDS: usize> {
    words_in_use: u32,
    words: [u64; WORDS],
}

impl<const WORDS: usize> Occupied<WORDS> {
    pub fn new() -> Self {
        Self { words_in_use: 0, words: [0; WORDS] }
    }

    #[inline(always)]
    pub fn set(&mut self, bin: usize) {
        self.words[bin / 64] |= 1 << (bin % 64);
        self.words_in_use |= 1 << (bin / 64);
    }

    /// Clears `bin` if it is `empty`, with no branch: whether it is cannot be predicted.
    #[inline(always)]
    pub fn clear_if(&mut self, bin: usize, empty: bool) {
        let word = &mut self.words[bin / 64];
        *word &= !(u64::from(empty) << (bin % 64));
        self.words_in_use &= !(u32::from(*word == 0) << (bin / 64));
    }

    /// Clears the lowest occupied bin, and returns it.
    pub fn pop(&mut self) -> Option<usize> {
        let word = self.words_in_use.trailing_zeros() as usize;
        let bin = word * 64 + self.words.get(word)?.trailing_zeros() as usize;
        self.clear_if(bin, true);
        Some(bin)
    }

    /// The lowest occupied bin above `bin`.
    #[inline(always)]
    pub fn above(&self, bin: usize) -> Option<usize> {
        let near = self.words[bin / 64] & (!1 << (bin % 64));
        if near != 0 {
            return Some(bin / 64 * 64 + near.trailing_zeros() as usize);
        }
        let word = (self.words_in_use & (!1 << (bin / 64))).trailing_zeros() as usize;
        Some(word * 64 + self.words.get(word)?.trailing_zeros() as usize)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn bins_rise_one_at_a_time_and_cover_every_length() {
        for granules in 1..100_000 {
            assert!(bin_of((granules + 1) * MIN_ALIGN) - bin_of(granules * MIN_ALIGN) <= 1);
        }
        assert_eq!(bin_of((1 << 52) - MIN_ALIGN), COUNT - 1);
    }

    #[test]
    fn the_search_crosses_words_and_skips_cleared_bins() {
        let mut occupied = Occupied::<WORDS>::new();
        [3, 63, 64, 700].into_iter().for_each(|bin| occupied.set(bin));
        occupied.clear_if(3, false);
        occupied.clear_if(64, true);
        assert_eq!([0, 3, 63, 700].map(|bin| occupied.above(bin)), [Some(3), Some(63), Some(700), None]);
        assert_eq!([(); 4].map(|()| occupied.pop()), [Some(3), Some(63), Some(700), None]);
    }
}
