//! Follows the recorded program: its live blocks, and what its allocator held as far as the input tells.
//!
//! A position is the moment just after an operation. What the allocator does between two operations comes with the second,
//! unless the walk is told to [catch up](Walk::catch_up).

use std::collections::BTreeMap;
use std::ops::Range;

use ebbpool_trace::{Details, HeapChange, HeapEvent, SegmentKind, Trace};
use rustc_hash::{FxHashMap, FxHashSet};

use crate::census::{Census, Live};
use crate::picture::{Picture, Stretch, Unit, Use};

/// A shorter gap after a block is only the allocator's rounding.
const ROUNDING: u64 = 512;

/// A position, and how many of the allocator's events have happened.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Moment {
    pub at: usize,
    pub heap_events: usize,
}

pub fn knows_held(details: &Details) -> bool {
    !details.heap.is_empty() || !details.held_totals.is_empty()
}

/// What the allocator held at each position, without end: the most, where it changed more than once.
pub fn held_bytes(trace: &Trace) -> impl Iterator<Item = u64> {
    let (details, end) = (trace.details(), trace.ops().len());
    let (mut events, mut totals) = (details.heap.iter().enumerate().peekable(), details.held_totals.iter().peekable());
    let mut held = details.held_totals.first().map_or(0, |&(_, bytes)| bytes);
    (0..).map(move |at| {
        let mut most = None;
        let is_due = |&(index, event): &(usize, &HeapEvent)| index < details.earlier_heap || event.at < at || at == end;
        while let Some((_, event)) = events.next_if(is_due) {
            held = after(held, event);
            most = most.max((event.change == HeapChange::Taken).then_some(held));
        }
        held = totals.next_if(|total| total.0 <= at).map_or(held, |&(_, bytes)| bytes);
        most.unwrap_or(held)
    })
}

/// When the allocator first held the most. Memory that was taken for a block comes with that block.
pub fn most_held_at(trace: &Trace) -> Option<Moment> {
    let details = trace.details();
    let totals = details.heap.iter().scan(0, |held, event| {
        *held = after(*held, event);
        Some(*held)
    });
    let Some((last, _)) = totals.enumerate().min_by_key(|&(_, held)| std::cmp::Reverse(held)) else {
        let &(at, _) = details.held_totals.iter().min_by_key(|&&(_, held)| std::cmp::Reverse(held))?;
        return Some(Moment { at, heap_events: 0 });
    };
    let at = details.heap[last].at;
    let is_used = last >= details.earlier_heap && details.heap.get(last + 1).is_none_or(|next| next.at > at);
    Some(Moment { at: (at + usize::from(is_used)).clamp(details.earlier, trace.ops().len()), heap_events: last + 1 })
}

fn after(held: u64, event: &HeapEvent) -> u64 {
    match event.change {
        HeapChange::Taken => held + event.size,
        HeapChange::Released => held - event.size,
        _ => held,
    }
}

pub struct Walk<'a> {
    details: &'a Details,
    pub census: Census<'a>,
    /// How many of the heap's events, and of the totals, have been followed.
    events: usize,
    totals: usize,
    /// Each piece that is held, by its start, with its end.
    units: BTreeMap<u64, (u64, SegmentKind)>,
    /// The addresses of the blocks that wait for other streams.
    pending: FxHashSet<u64>,
    /// The size of each live block in a private pool, by its address.
    private_blocks: FxHashMap<u64, u64>,
    private_live: u64,
    /// What each private pool holds. One that holds nothing is left out.
    private_pools: FxHashMap<u16, u64>,
    emptied_pools: Vec<u16>,
    private_held: u64,
    held: u64,
    most: u64,
}

impl<'a> Walk<'a> {
    pub fn new(trace: &'a Trace) -> Self {
        let mut walk = Self {
            details: trace.details(),
            census: Census::new(trace),
            events: 0,
            totals: 0,
            units: BTreeMap::new(),
            pending: FxHashSet::default(),
            private_blocks: FxHashMap::default(),
            private_live: 0,
            private_pools: FxHashMap::default(),
            emptied_pools: Vec::new(),
            private_held: 0,
            held: trace.details().held_totals.first().map_or(0, |&(_, bytes)| bytes),
            most: 0,
        };
        walk.catch_up(trace.details().earlier_heap);
        walk
    }

    /// Does the next operation. Gives its block, and whether that is now live.
    #[inline]
    pub fn step(&mut self) -> (Live, bool) {
        while self.details.heap.get(self.events).is_some_and(|event| event.at <= self.census.at) {
            self.catch_up(self.events + 1);
        }
        let (block, is_new) = self.census.step();
        if let Some(&(_, bytes)) = self.details.held_totals.get(self.totals).filter(|total| total.0 <= self.census.at) {
            (self.totals, self.held) = (self.totals + 1, bytes);
        }
        self.most = self.most.max(self.held).max(self.census.live_bytes);
        match block.address.filter(|_| self.events > 0) {
            Some(address) if is_new => self.note_if_private(address, block.size),
            Some(address) => {
                self.pending.remove(&address);
                self.private_live -= self.private_blocks.remove(&address).unwrap_or(0);
            }
            None => {}
        }
        (block, is_new)
    }

    /// It never goes back.
    pub fn go_to(&mut self, moment: Moment) {
        while self.census.at < moment.at {
            self.step();
        }
        self.catch_up(moment.heap_events);
    }

    /// Follows the first `count` of the heap's events.
    pub fn catch_up(&mut self, count: usize) {
        for event in self.details.heap.get(self.events..count).unwrap_or_default() {
            let range = event.address..event.address.saturating_add(event.size);
            match event.change {
                HeapChange::Taken => self.hold(range, event.kind),
                HeapChange::Released => self.release(range),
                _ => _ = self.pending.insert(range.start),
            }
            self.held = after(self.held, event);
            (self.events, self.most) = (self.events + 1, self.most.max(self.held));
        }
    }

    pub fn held_bytes(&self) -> u64 {
        self.held
    }

    /// The most that has been live or held so far.
    pub fn most_bytes(&self) -> u64 {
        self.most
    }

    /// Each private pool, with what it holds.
    pub fn private_pools(&self) -> impl Iterator<Item = (u16, u64)> {
        self.private_pools.iter().map(|(&pool, &bytes)| (pool, bytes))
    }

    /// The private pools that have given back all that they held since the last call.
    pub fn take_emptied_pools(&mut self) -> Vec<u16> {
        std::mem::take(&mut self.emptied_pools)
    }

    /// 0 if `address` is in none.
    pub fn private_pool_at(&self, address: u64) -> u16 {
        let unit = (self.private_held > 0).then(|| self.units.range(..=address).next_back()).flatten();
        unit.filter(|(_, (end, _))| *end > address).map_or(0, |(_, (_, kind))| kind.private_pool)
    }

    /// What all private pools hold, and how much of that is free.
    pub fn private_bytes(&self) -> (u64, u64) {
        (self.private_held, self.private_held.saturating_sub(self.private_live))
    }

    fn note_if_private(&mut self, address: u64, size: u64) {
        if self.private_pool_at(address) > 0 {
            self.private_live += size;
            self.private_blocks.insert(address, size);
        }
    }

    fn hold(&mut self, range: Range<u64>, kind: SegmentKind) {
        self.units.insert(range.start, (range.end, kind));
        if kind.private_pool > 0 {
            *self.private_pools.entry(kind.private_pool).or_default() += range.end - range.start;
            self.private_held += range.end - range.start;
        }
    }

    fn release(&mut self, range: Range<u64>) {
        while let Some((&at, &(end, kind))) =
            self.units.range(..range.end).next_back().filter(|(_, (end, _))| *end > range.start)
        {
            self.units.remove(&at);
            if let Some(bytes) = self.private_pools.get_mut(&kind.private_pool) {
                *bytes -= end - at;
                self.private_held -= end - at;
            }
            let sides = [at..range.start, range.end..end].into_iter().filter(|side| !side.is_empty());
            sides.for_each(|side| self.hold(side, kind));
            if self.private_pools.get(&kind.private_pool) == Some(&0) {
                self.private_pools.remove(&kind.private_pool);
                self.emptied_pools.push(kind.private_pool);
            }
        }
    }

    pub fn picture(&self) -> Picture {
        let blocks = self.census.blocks().filter_map(|(_, block)| Some((block.address?, block)));
        let mut blocks: Vec<(u64, Live)> = blocks.collect();
        blocks.sort_unstable_by_key(|&(address, _)| address);
        let (mut stretches, mut end) = (Vec::with_capacity(2 * blocks.len()), 0);
        for (address, block) in blocks {
            self.add_free(&mut stretches, end..address);
            // Blocks overlap only in a damaged log.
            let range = address.max(end)..address.saturating_add(block.size).max(end);
            let what = if self.pending.contains(&address) { Use::Pending } else { Use::Live(block) };
            end = range.end;
            stretches.extend((!range.is_empty()).then_some(Stretch { range, what }));
        }
        self.add_free(&mut stretches, end..u64::MAX);
        Picture {
            units: self.units.iter().map(|(&at, &(end, kind))| Unit { range: at..end, kind }).collect(),
            stretches,
        }
    }

    /// Adds the held parts of `gap`, one for each unit: a block cannot span two segments, unless they are expandable.
    fn add_free(&self, stretches: &mut Vec<Stretch>, gap: Range<u64>) {
        if gap.is_empty() {
            return;
        }
        let first = self.units.range(..=gap.start).next_back().map_or(gap.start, |(&at, _)| at);
        let parts =
            self.units.range(first..gap.end).map(|(&at, &(end, kind))| (at.max(gap.start)..end.min(gap.end), kind));
        for (range, kind) in parts.filter(|(part, _)| !part.is_empty()) {
            let what = if kind.private_pool > 0 { Use::Private } else { Use::Free };
            match stretches.last_mut().filter(|last| last.range.end == range.start) {
                Some(last) if range.end - range.start < ROUNDING || kind.page_bytes > 0 && last.what == what => {
                    last.range.end = range.end;
                }
                _ => stretches.push(Stretch { range, what }),
            }
        }
    }
}
