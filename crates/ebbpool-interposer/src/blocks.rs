//! The blocks that were served in the driver's place, by address.

use std::collections::BTreeSet;
use std::ops::Range;
use std::sync::Arc;

use rustc_hash::FxHashMap;

use crate::accounts::Source;
use crate::gpu::Gpu;

#[derive(Clone)]
pub struct Block {
    pub gpu: Arc<Gpu>,
    /// As asked for.
    pub size: u64,
    pub source: Source,
    /// A later block has a higher one.
    pub serial: u64,
}

#[derive(Default)]
pub struct Blocks {
    by_address: FxHashMap<u64, Block>,
    /// It would slow every call, so it is kept only once the program has asked about an address that starts no block.
    in_order: Option<BTreeSet<u64>>,
}

impl Blocks {
    #[inline(always)]
    pub fn insert(&mut self, address: u64, block: Block) {
        self.by_address.insert(address, block);
        if let Some(all) = &mut self.in_order {
            all.insert(address);
        }
    }

    #[inline(always)]
    pub fn remove(&mut self, address: u64) -> Option<Block> {
        if let Some(all) = &mut self.in_order {
            all.remove(&address);
        }
        self.by_address.remove(&address)
    }

    /// The block that has the byte at `address`, and its addresses.
    pub fn find(&mut self, address: u64) -> Option<(Range<u64>, Block)> {
        let Self { by_address, in_order } = self;
        let start = match by_address.contains_key(&address) || by_address.is_empty() {
            true => address,
            false => {
                *in_order.get_or_insert_with(|| by_address.keys().copied().collect()).range(..address).next_back()?
            }
        };
        let block = by_address.get(&start).filter(|block| address - start < block.size)?;
        Some((start..start + block.size, block.clone()))
    }

    pub fn addresses_from(&self, source: Source) -> Vec<u64> {
        self.by_address.iter().filter(|(_, block)| block.source == source).map(|(&address, _)| address).collect()
    }
}
