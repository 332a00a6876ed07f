//! The live blocks of one pool, by address. Neighbouring pages have different locks, so streams seldom share one.

use std::sync::Mutex;

use ebbpool::Block;
use rustc_hash::FxHashMap;

use crate::globals::locked;

const SHARDS: usize = 512;
const PAGE_BITS: u32 = 21;

#[derive(Default)]
#[repr(align(64))]
struct Shard(Mutex<FxHashMap<u64, Block>>);

pub struct Pointers(Box<[Shard; SHARDS]>);

impl Pointers {
    pub fn new() -> Self {
        Self(Box::new(std::array::from_fn(|_| Shard::default())))
    }

    #[inline]
    pub fn insert(&self, block: Block) {
        // The address was not live, so nothing is replaced.
        let _ = locked(self.shard(block.address())).insert(block.address(), block);
    }

    #[inline]
    pub fn remove(&self, address: u64) -> Option<Block> {
        locked(self.shard(address)).remove(&address)
    }

    #[inline]
    fn shard(&self, address: u64) -> &Mutex<FxHashMap<u64, Block>> {
        // Large blocks tend to start at multiples of a large power of two, so the high bits count too.
        let page = (address >> PAGE_BITS) as usize;
        &self.0[(page + page / SHARDS) % SHARDS].0
    }
}
