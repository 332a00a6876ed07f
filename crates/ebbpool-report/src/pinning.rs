//! The blocks that keep otherwise free memory held, because a unit goes back only whole.
//!
//! A unit's free bytes are shared equally among the blocks in it, as every one of them has to go.

use std::cmp::Reverse;

use rustc_hash::FxHashMap;
use serde::Serialize;

use crate::census::Live;
use crate::picture::{Picture, Use, overlap};
use crate::sites::Sites;

const ROWS: usize = 20;

/// The moment with the most pinned bytes, of those seen.
#[derive(Serialize)]
pub struct Pinning {
    at: usize,
    unit: &'static str,
    total_bytes: u64,
    #[serde(skip)]
    worst: Vec<(Live, u64)>,
    rows: Vec<Row>,
}

#[derive(Serialize)]
struct Row {
    size: u64,
    pinned_bytes: u64,
    born: usize,
    site: u32,
    stream: u16,
}

impl Pinning {
    pub fn new(unit: &'static str) -> Self {
        Self { at: 0, unit, total_bytes: 0, worst: Vec::new(), rows: Vec::new() }
    }

    pub fn consider(&mut self, at: usize, picture: &Picture) {
        let mut total_bytes = 0;
        each_pinned(picture, |free, _| total_bytes += free);
        if total_bytes <= self.total_bytes {
            return;
        }
        let mut shares = FxHashMap::default();
        each_pinned(picture, |free, blocks| {
            for &block in blocks {
                shares.entry(block.born).or_insert((block, 0)).1 += free / blocks.len() as u64;
            }
        });
        let mut worst: Vec<_> = shares.into_values().filter(|&(_, pinned)| pinned > 0).collect();
        worst.sort_unstable_by_key(|&(block, pinned)| (Reverse(pinned), block.born));
        worst.truncate(ROWS);
        (self.at, self.total_bytes, self.worst) = (at, total_bytes, worst);
    }

    pub fn finish(mut self, sites: &mut Sites) -> Self {
        self.rows.extend(self.worst.iter().map(|&(Live { size, born, origin, stream, .. }, pinned_bytes)| Row {
            size,
            pinned_bytes,
            born,
            site: sites.number(origin),
            stream,
        }));
        self
    }
}

/// Calls `pinned` with the free bytes and the live blocks of each unit or page that has both. What is free in a private
/// pool would stay held without them.
fn each_pinned(picture: &Picture, mut pinned: impl FnMut(u64, &[Live])) {
    let mut blocks = Vec::new();
    picture.each_piece(|piece, _, stretches| {
        let mut free = 0;
        blocks.clear();
        for stretch in stretches {
            match stretch.what {
                Use::Live(block) => blocks.push(block),
                Use::Free | Use::Pending => free += overlap(&stretch.range, piece),
                Use::Private => {}
            }
        }
        if free > 0 && !blocks.is_empty() {
            pinned(free, &blocks);
        }
    });
}
