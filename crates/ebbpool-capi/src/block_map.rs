//! Blocks by address: open addressing with no tombstones, so sparse that the first place is nearly always right.
//!
//! The standard map costs as much as the pool's whole warm path, as it has control bytes to keep and copies its values.

use ebbpool::Block;

const FEWEST_PLACES: usize = 1024;
/// Up to this many places, at most one in 16 is used. A larger map misses the cache anyway, and may be half full.
const MOST_SPARSE: usize = 1 << 15;

/// Between a block's home and its place, no place is empty. Some place always is.
#[derive(Default)]
pub struct BlockMap {
    /// None, or a power of two.
    places: Box<[Option<Block>]>,
    /// How many more blocks it takes before it grows.
    room: usize,
}

impl BlockMap {
    /// No block in the map may have this one's address.
    #[inline(always)]
    pub fn insert(&mut self, block: Block) {
        if self.room == 0 {
            self.grow();
        }
        self.room -= 1;
        let mut at = self.home(block.address());
        while self.places[at].is_some() {
            at = self.wrap(at + 1);
        }
        self.places[at] = Some(block);
    }

    #[inline(always)]
    pub fn remove(&mut self, address: u64) -> Option<Block> {
        let mut at = self.home(address);
        while self.places.get(at)?.as_ref()?.address() != address {
            at = self.wrap(at + 1);
        }
        let block = self.places[at].take();
        self.room += 1;
        if self.places[self.wrap(at + 1)].is_some() {
            self.close(at);
        }
        block
    }

    /// Moves back each later block that has passed over `gap`.
    #[inline(never)]
    fn close(&mut self, mut gap: usize) {
        let mut at = self.wrap(gap + 1);
        while let Some(block) = &self.places[at] {
            if self.wrap(at.wrapping_sub(self.home(block.address()))) >= self.wrap(at.wrapping_sub(gap)) {
                self.places.swap(gap, at);
                gap = at;
            }
            at = self.wrap(at + 1);
        }
    }

    #[cold]
    #[inline(never)]
    fn grow(&mut self) {
        let len = (2 * self.places.len()).max(FEWEST_PLACES);
        let room = if len <= MOST_SPARSE { len / 16 } else { len / 2 };
        let old = std::mem::replace(self, Self { places: (0..len).map(|_| None).collect(), room });
        old.places.into_iter().flatten().for_each(|block| self.insert(block));
    }

    #[inline(always)]
    fn home(&self, address: u64) -> usize {
        // Both halves of the product, so that blocks at any regular stride are spread out.
        let product = u128::from(address) * 0x9E37_79B9_7F4A_7C15;
        self.wrap(((product >> 64) as u64 ^ product as u64) as usize >> 16)
    }

    #[inline(always)]
    fn wrap(&self, at: usize) -> usize {
        at & self.places.len().wrapping_sub(1)
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashMap;

    use super::*;

    #[test]
    fn it_agrees_with_the_standard_map_as_it_grows_and_churns() {
        let (mut map, mut model, mut random) = (BlockMap::default(), HashMap::new(), 1u64);
        for size in 0..600_000 {
            random = random * 48_271 % 0x7FFF_FFFF;
            let address = random % 60_000 * 256;
            let expected = model.remove(&address);
            assert_eq!(map.remove(address).map(|block| block.size()), expected);
            if expected.is_none() {
                // SAFETY: the block is freed nowhere.
                map.insert(unsafe { Block::from_raw(address, size) });
                model.insert(address, size);
            }
        }
    }
}
