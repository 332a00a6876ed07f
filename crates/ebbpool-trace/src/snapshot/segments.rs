//! Works out the private pool of each segment, and the pages in which an expandable one can go back.
//!
//! Most files name a segment's pool only in the final heap. So the events are read backwards: a range is of the pool that
//! it is next seen in, at its release or at the end.

use std::collections::BTreeMap;
use std::ops::Range;

use super::contents::{Contents, Event, Segment, Verb};
use crate::SegmentKind;

/// PyTorch keeps blocks of up to this size in segments of their own, whose pages are the device's smallest.
const SMALL_BLOCK: u64 = 1 << 20;
const SMALL_PAGE: u64 = 2 << 20;
const DEFAULT_LARGE_PAGE: u64 = 20 << 20;

pub(super) struct Segments {
    large_page: u64,
    /// What is at each address from there up, when the trace begins.
    at_start: BTreeMap<u64, Segment>,
    /// One for each event that takes memory, the last first.
    taken: Vec<Segment>,
}

impl Segments {
    pub fn new(contents: &Contents) -> Self {
        let mut this = Self { large_page: large_page(contents), at_start: BTreeMap::new(), taken: Vec::new() };
        contents.segments.iter().for_each(|(range, segment)| this.set(range.clone(), *segment));
        for (index, event) in contents.events.iter().enumerate().rev() {
            match event.verb {
                Verb::Release => this.set(event.block.range(), event.segment),
                Verb::Take => this.taken.push(Segment {
                    private_pool: event.segment.private_pool.max(this.at(event.block.address).private_pool),
                    is_small: served_by(contents.events.get(index + 1)).is_some_and(|size| size <= SMALL_BLOCK),
                    ..event.segment
                }),
                _ => {}
            }
        }
        this
    }

    /// For a range that was held when the trace began.
    pub fn at_start(&self, range: &Range<u64>) -> SegmentKind {
        self.kind(range, self.at(range.start))
    }

    /// For each event that takes memory, in order.
    pub fn next_taken(&mut self, range: &Range<u64>) -> SegmentKind {
        let segment = self.taken.pop().unwrap_or_default();
        self.kind(range, segment)
    }

    pub fn kind(&self, range: &Range<u64>, segment: Segment) -> SegmentKind {
        let is_small = segment.is_small || !(range.end - range.start).is_multiple_of(self.large_page);
        let page = if is_small { SMALL_PAGE } else { self.large_page };
        let page_bytes = if segment.is_expandable { u32::try_from(page).unwrap_or(0) } else { 0 };
        SegmentKind { private_pool: segment.private_pool, page_bytes }
    }

    fn at(&self, address: u64) -> Segment {
        self.at_start.range(..=address).next_back().map(|(_, &segment)| segment).unwrap_or_default()
    }

    fn set(&mut self, range: Range<u64>, segment: Segment) {
        let above = self.at(range.end);
        while let Some((&start, _)) = self.at_start.range(range.clone()).next() {
            self.at_start.remove(&start);
        }
        self.at_start.extend([(range.start, segment), (range.end, above)]);
    }
}

/// The size of the allocation for which memory has just been taken, given the next event.
fn served_by(next: Option<&Event>) -> Option<u64> {
    next.filter(|next| next.verb == Verb::Allocate).map(|next| next.block.size)
}

/// Every large mapping is a whole number of pages, with less than a page to spare. A few mappings may share a larger
/// divisor by chance, so the default is preferred where it fits too.
fn large_page(contents: &Contents) -> u64 {
    let finals = contents.segments.iter().filter(|(_, segment)| segment.is_expandable && !segment.is_small);
    let (mut divisor, mut spare) = (finals.fold(0, |divisor, (range, _)| gcd(divisor, range.end - range.start)), 0);
    for (index, event) in contents.events.iter().enumerate() {
        if event.verb == Verb::Take
            && event.segment.is_expandable
            && let Some(size) = served_by(contents.events.get(index + 1)).filter(|&size| size > SMALL_BLOCK)
        {
            (divisor, spare) = (gcd(divisor, event.block.size), spare.max(event.block.size.saturating_sub(size)));
        }
    }
    match divisor.is_multiple_of(DEFAULT_LARGE_PAGE) && spare < DEFAULT_LARGE_PAGE {
        true => DEFAULT_LARGE_PAGE,
        false => divisor.max(SMALL_PAGE),
    }
}

fn gcd(a: u64, b: u64) -> u64 {
    if b == 0 { a } else { gcd(b, a % b) }
}
