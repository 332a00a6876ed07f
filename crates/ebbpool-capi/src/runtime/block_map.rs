//! A hash table of blocks by address, with linear probing and no tombstones. It is kept so sparse that the first probe
//! nearly always hits.
//!
//! The standard map costs as much as the pool's whole fast path, as it has control bytes to keep and copies its values.

use ebbpool::Block;

const MIN_SLOTS: usize = 1024;
/// Up to this many slots, at most one in 16 is used. A larger map misses the cache anyway, and may be half full.
const MAX_SPARSE_SLOTS: usize = 1 << 15;

/// No slot is empty between the one that a block hashes to and the one that it is in. Some slot always is.
#[derive(Default)]
pub struct BlockMap {
    /// Its length is 0 or a power of two.
    slots: Box<[Option<Block>]>,
    /// By slot, the stream that allocated the block, or empty if none was ever given. Only a log needs it, and within the
    /// slots it would cost every pool cache misses.
    streams: Box<[usize]>,
    /// How many more blocks it takes before it grows.
    room: usize,
}

impl BlockMap {
    /// No block in the map may have this one's address. Either every block has a `stream`, or none has.
    #[inline(always)]
    pub fn insert(&mut self, block: Block, stream: Option<usize>) {
        if self.room == 0 {
            self.grow(stream.is_some());
        }
        self.room -= 1;
        let mut at = self.first_slot(block.address());
        while self.slots[at].is_some() {
            at = self.wrap(at + 1);
        }
        self.slots[at] = Some(block);
        if let Some(stream) = stream {
            self.streams[at] = stream;
        }
    }

    /// The block, and its stream if it has one.
    #[inline(always)]
    pub fn remove(&mut self, address: u64) -> Option<(Block, Option<usize>)> {
        let mut at = self.first_slot(address);
        while self.slots.get(at)?.as_ref()?.address() != address {
            at = self.wrap(at + 1);
        }
        let (block, stream) = (self.slots[at].take(), self.streams.get(at).copied());
        self.room += 1;
        if self.slots[self.wrap(at + 1)].is_some() {
            self.shift_back(at);
        }
        Some((block?, stream))
    }

    /// Fills `gap` with each later block that was probed past it.
    #[inline(never)]
    fn shift_back(&mut self, mut gap: usize) {
        let mut at = self.wrap(gap + 1);
        while let Some(block) = &self.slots[at] {
            if self.wrap(at.wrapping_sub(self.first_slot(block.address()))) >= self.wrap(at.wrapping_sub(gap)) {
                self.slots.swap(gap, at);
                if !self.streams.is_empty() {
                    self.streams.swap(gap, at);
                }
                gap = at;
            }
            at = self.wrap(at + 1);
        }
    }

    #[cold]
    #[inline(never)]
    fn grow(&mut self, has_streams: bool) {
        let len = (2 * self.slots.len()).max(MIN_SLOTS);
        let room = if len <= MAX_SPARSE_SLOTS { len / 16 } else { len / 2 };
        let (slots, streams) = ((0..len).map(|_| None).collect(), vec![0; if has_streams { len } else { 0 }].into());
        let old = std::mem::replace(self, Self { slots, streams, room });
        for (at, block) in old.slots.into_iter().enumerate() {
            block.into_iter().for_each(|block| self.insert(block, old.streams.get(at).copied()));
        }
    }

    #[inline(always)]
    fn first_slot(&self, address: u64) -> usize {
        // Both halves of the product, so that blocks at any regular stride are spread out.
        let product = u128::from(address) * 0x9E37_79B9_7F4A_7C15;
        self.wrap(((product >> 64) as u64 ^ product as u64) as usize >> 16)
    }

    #[inline(always)]
    fn wrap(&self, at: usize) -> usize {
        at & self.slots.len().wrapping_sub(1)
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashMap;

    use super::*;

    #[test]
    fn it_agrees_with_the_standard_map_as_it_grows_and_churns() {
        for has_streams in [false, true] {
            let (mut map, mut model, mut random) = (BlockMap::default(), HashMap::new(), 1u64);
            for size in 0..600_000 {
                random = random * 48_271 % 0x7FFF_FFFF;
                let (address, stream) = (random % 60_000 * 256, has_streams.then_some(random as usize));
                let expected = model.remove(&address);
                assert_eq!(map.remove(address).map(|(block, stream)| (block.size(), stream)), expected);
                if expected.is_none() {
                    // SAFETY: the block is freed nowhere.
                    map.insert(unsafe { Block::from_raw(address, size) }, stream);
                    model.insert(address, (size, stream));
                }
            }
        }
    }
}
