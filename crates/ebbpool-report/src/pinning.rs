//! The blocks that keep otherwise free memory held, because a unit goes back only whole.
//!
//! A unit's free bytes are shared equally among the blocks in it, as every one of them has to go.

use std::cmp::Reverse;
use std::ops::Range;

use rustc_hash::FxHashMap;
use serde::Serialize;

use crate::census::Live;
use crate::picture::{Picture, Use, len};
use crate::sites::Sites;

const ROWS: usize = 20;

/// The moment with the most pinned bytes, of those seen.
#[derive(Serialize)]
pub struct Pinning {
    at: usize,
    unit: &'static str,
    total_bytes: u64,
    rows: Vec<Row>,
    #[serde(skip)]
    page_bytes: Option<u64>,
}

#[derive(Serialize)]
struct Row {
    size: u64,
    pinned_bytes: u64,
    born: usize,
    site: Option<u32>,
    stream: u16,
}

impl Pinning {
    /// With `page_bytes`, units go back in pages of that length.
    pub fn new(unit: &'static str, page_bytes: Option<u64>) -> Self {
        Self { at: 0, unit, total_bytes: 0, rows: Vec::new(), page_bytes }
    }

    pub fn consider(&mut self, at: usize, picture: &Picture) {
        let mut total_bytes = 0;
        self.each_pinned(picture, |free, _| total_bytes += free);
        if total_bytes <= self.total_bytes {
            return;
        }
        let mut shares = FxHashMap::<usize, Row>::default();
        self.each_pinned(picture, |free, blocks| {
            for &Live { size, born, site, stream, .. } in blocks {
                let row = shares.entry(born).or_insert(Row { size, pinned_bytes: 0, born, site, stream });
                row.pinned_bytes += free / blocks.len() as u64;
            }
        });
        let mut rows: Vec<_> = shares.into_values().filter(|row| row.pinned_bytes > 0).collect();
        rows.sort_unstable_by_key(|row| (Reverse(row.pinned_bytes), row.born));
        rows.truncate(ROWS);
        (self.at, self.total_bytes, self.rows) = (at, total_bytes, rows);
    }

    pub fn finish(mut self, sites: &mut Sites) -> Self {
        self.rows.iter_mut().for_each(|row| row.site = sites.number(row.site));
        self
    }

    /// Calls `pinned` with the free bytes and the live blocks of each unit or page that has both.
    fn each_pinned(&self, picture: &Picture, mut pinned: impl FnMut(u64, &[Live])) {
        let (mut rest, mut blocks) = (&picture.stretches[..], Vec::new());
        for unit in &picture.units {
            let mut at = unit.start;
            while at < unit.end {
                rest = &rest[rest.iter().take_while(|stretch| stretch.range.end <= at).count()..];
                let page = self.page_bytes.unwrap_or(u64::MAX);
                // Whole pages inside one stretch pin nothing.
                let uniform = rest.first().map_or(unit.end, |first| first.range.end.min(unit.end)) - at;
                let piece = at..unit.end.min(at.saturating_add((uniform / page).max(1).saturating_mul(page)));
                let mut free = 0;
                blocks.clear();
                for stretch in rest.iter().take_while(|stretch| stretch.range.start < piece.end) {
                    match stretch.what {
                        Use::Live(block) => blocks.push(block),
                        _ => free += overlap(&stretch.range, &piece),
                    }
                }
                if free > 0 && !blocks.is_empty() {
                    pinned(free, &blocks);
                }
                at = piece.end;
            }
        }
    }
}

fn overlap(a: &Range<u64>, b: &Range<u64>) -> u64 {
    len(&(a.start.max(b.start)..a.end.min(b.end)))
}
