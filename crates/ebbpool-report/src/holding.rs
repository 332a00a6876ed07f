//! What the recorded allocator held at one moment, and why it held more than was live.

use serde::Serialize;

use crate::picture::{Picture, len, overlap};
use crate::walk::Walk;

/// Held memory at one moment. It is the live bytes, the cache, the fragmented bytes and the private pools' free bytes.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Holding {
    /// How many allocations and frees came before it.
    pub position: usize,
    /// What was live then.
    pub live_bytes: u64,
    /// What the allocator held then.
    pub held_bytes: u64,
    /// Wholly free segments or pages, which it could give back. `None` if the input has only totals.
    pub cache_bytes: Option<u64>,
    /// Free memory beside live blocks, which it could not.
    pub fragmented_bytes: Option<u64>,
    /// All that private pools held.
    pub private_pool_bytes: u64,
    /// The free part of that, which serves only their own graphs.
    pub private_free_bytes: u64,
}

impl Holding {
    /// `picture` is that of `walk`.
    pub(crate) fn new(walk: &Walk, picture: &Picture, held_bytes: u64) -> Self {
        let mut cache = 0;
        picture.each_piece(|piece, unit, stretches| {
            if unit.kind.private_pool == 0 && stretches.iter().all(|stretch| stretch.what.is_free()) {
                cache += len(piece);
            }
        });
        let (live_bytes, (private_pool_bytes, private_free_bytes)) = (walk.census.live_bytes, walk.private_bytes());
        let rest = [live_bytes, cache, private_free_bytes].into_iter().fold(held_bytes, u64::saturating_sub);
        let has_segments = !picture.units.is_empty() || held_bytes == 0;
        Self {
            position: walk.census.at,
            live_bytes,
            held_bytes,
            cache_bytes: has_segments.then_some(cache),
            fragmented_bytes: has_segments.then_some(rest),
            private_pool_bytes,
            private_free_bytes,
        }
    }
}

/// The live bytes that lie on top of others, or outside what the allocator is said to hold.
pub fn misplaced_bytes(walk: &Walk, picture: &Picture) -> u64 {
    let placed: u64 =
        walk.census.blocks().filter(|(_, block)| block.address.is_some()).map(|(_, block)| block.size).sum();
    let in_use = picture.stretches.iter().filter(|stretch| !stretch.what.is_free());
    let mut found = if picture.units.is_empty() { in_use.map(|stretch| len(&stretch.range)).sum() } else { 0 };
    picture.each_piece(|piece, _, stretches| {
        let in_use = stretches.iter().filter(|stretch| !stretch.what.is_free());
        found += in_use.map(|stretch| overlap(&stretch.range, piece)).sum::<u64>();
    });
    placed.saturating_sub(found)
}
