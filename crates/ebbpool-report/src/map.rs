//! An allocator's address space over time, in a bounded size.
//!
//! A picture becomes *runs*, with stretches too short to see merged. A run that lasts from one picture to the next is
//! kept once. When there are too many, every other moment is dropped.

use std::cmp::max_by_key;
use std::collections::BTreeMap;
use std::ops::Range;

use serde::Serialize;

use crate::census::{Live, Origin};
use crate::picture::{Picture, Stretch, Use, len};
use crate::pinning::Pinning;
use crate::sites::Sites;
use crate::splits::Split;

/// About how many runs the most memory is cut into. A long trace trades some for more moments.
const RESOLUTION: u64 = 1024;
const LONG_RESOLUTION: u64 = 256;
const LONG_OPS: usize = 1_000_000;
const RUNS_A_PICTURE: usize = 2200;
const RUNS: usize = 27_000;
const REGIONS: usize = 1024;

/// With `RUNS_A_PICTURE`, these fit in `RUNS`.
pub const KEY_MOMENTS: usize = 12;

#[derive(Clone, Copy, PartialEq, Eq)]
enum State {
    Live,
    Free,
    Pending,
    Mixed,
    Private,
}

#[derive(Clone, PartialEq, Eq)]
struct Run {
    range: Range<u64>,
    state: State,
    live_bytes: u64,
    blocks: u32,
    largest: Option<Live>,
}

impl Run {
    fn of(stretch: &Stretch) -> Self {
        let range = stretch.range.clone();
        let unused = |state| Self { range: range.clone(), state, live_bytes: 0, blocks: 0, largest: None };
        match stretch.what {
            Use::Live(block) => {
                Self { live_bytes: block.size.min(len(&range)), blocks: 1, largest: Some(block), ..unused(State::Live) }
            }
            Use::Free => unused(State::Free),
            Use::Pending => unused(State::Pending),
            Use::Private => unused(State::Private),
        }
    }

    fn absorb(&mut self, next: Self) {
        if next.state != self.state || next.range.start != self.range.end {
            self.state = State::Mixed;
        }
        self.largest = max_by_key(next.largest, self.largest, |block| block.map(|block| block.size));
        self.range.end = next.range.end;
        self.live_bytes += next.live_bytes;
        self.blocks += next.blocks;
    }
}

/// Of one picture, taken before its stretches are merged.
#[derive(Clone, Copy, Default, Serialize)]
struct Totals {
    free: u64,
    pending: u64,
    private: u64,
    largest_free: u64,
}

impl Totals {
    fn of(picture: &Picture) -> Self {
        let mut totals = Self::default();
        for stretch in &picture.stretches {
            let bytes = len(&stretch.range);
            match stretch.what {
                Use::Live(_) => {}
                Use::Free => (totals.free, totals.largest_free) = (totals.free + bytes, totals.largest_free.max(bytes)),
                Use::Pending => totals.pending += bytes,
                Use::Private => totals.private += bytes,
            }
        }
        totals
    }
}

/// A position that was pictured.
struct Moment {
    at: usize,
    /// Among the regular ones. A key moment has turn 0.
    turn: usize,
    totals: Totals,
}

/// Collects the pictures of one allocator.
pub struct Mapper {
    /// Shorter stretches are merged with their neighbours.
    grain: u64,
    moments: Vec<Moment>,
    /// Only turns that are multiples of this are kept.
    stride: usize,
    /// Each with the first position at which it was seen, and the last.
    ended: Vec<(Run, usize, usize)>,
    /// Those of the latest picture, by address, each with its first position.
    open: Vec<(Run, usize)>,
    pinning: Option<Pinning>,
    /// For each failure that was searched, with its position.
    splits: Vec<(usize, Vec<Split>)>,
}

impl Mapper {
    pub fn new(ops: usize, most_bytes: u64, pinning: Option<Pinning>) -> Self {
        let (moments, ended, open) = Default::default();
        let resolution = if ops > LONG_OPS { LONG_RESOLUTION } else { RESOLUTION };
        Self { grain: (most_bytes / resolution).max(1), moments, stride: 1, ended, open, pinning, splits: Vec::new() }
    }

    pub fn wants(&self, turn: usize) -> bool {
        turn.is_multiple_of(self.stride)
    }

    pub fn add(&mut self, at: usize, turn: usize, picture: &Picture) {
        self.pinning.iter_mut().for_each(|pinning| pinning.consider(at, picture));
        let last = self.moments.last().map_or(0, |moment| moment.at);
        let mut before = std::mem::take(&mut self.open).into_iter().peekable();
        for run in self.runs_of(picture) {
            let mut since = at;
            while let Some((old, from)) = before.next_if(|(old, _)| old.range.start <= run.range.start) {
                if old == run { since = from } else { self.ended.push((old, from, last)) }
            }
            self.open.push((run, since));
        }
        self.ended.extend(before.map(|(old, from)| (old, from, last)));
        self.moments.push(Moment { at, turn, totals: Totals::of(picture) });
        while self.ended.len() > RUNS && self.moments.iter().any(|moment| moment.turn > 0) {
            self.stride *= 2;
            self.moments.retain(|moment| moment.turn.is_multiple_of(self.stride));
            self.ended.retain(|&(_, first, last)| !Self::indices(&self.moments, first, last).is_empty());
        }
    }

    /// They are of the picture at `at`.
    pub fn mark(&mut self, at: usize, splits: Vec<Split>) {
        self.splits.push((at, splits));
    }

    fn runs_of(&mut self, picture: &Picture) -> Vec<Run> {
        loop {
            let mut runs = Vec::<Run>::new();
            for run in picture.stretches.iter().map(Run::of) {
                // Merging within fixed cells keeps a change from shifting every run after it.
                let (grain, cell) = (self.grain, run.range.start / self.grain);
                match runs.last_mut() {
                    Some(last) if len(&run.range) < grain && last.range.start / grain == cell => last.absorb(run),
                    _ => runs.push(run),
                }
            }
            if runs.len() <= RUNS_A_PICTURE {
                return runs;
            }
            self.grain = self.grain.saturating_mul(2);
        }
    }

    /// The moments from position `first` to `last`.
    fn indices(moments: &[Moment], first: usize, last: usize) -> Range<usize> {
        moments.partition_point(|moment| moment.at < first)..moments.partition_point(|moment| moment.at <= last)
    }

    pub fn finish(mut self, name: String, is_replay: bool, sites: &mut Sites) -> Map {
        self.ended.extend(self.open.drain(..).map(|(run, from)| (run, from, usize::MAX)));
        let stretches = regions(self.ended.iter().map(|(run, ..)| run.range.clone()).collect(), self.grain);
        let mut length = 0;
        let offsets: Vec<_> = stretches.iter().map(|range| (length, length += len(range)).0).collect();
        let pinning = self.pinning.map(|pinning| pinning.finish(sites));
        let offset_of = |address: u64| {
            let region = stretches.partition_point(|range| range.end <= address);
            offsets[region] + (address - stretches[region].start)
        };
        let mut marker = |&Split { address, block: Live { size, born, origin, stream, .. }, free_bytes }: &Split| {
            Marker { offset: offset_of(address), size, born, free_bytes, site: sites.number(origin), stream }
        };
        let splits = self.splits.iter().map(|(at, splits)| (*at, splits.iter().map(&mut marker).collect())).collect();
        let mut runs = Columns::default();
        for (run, first, last) in self.ended {
            let moments = Self::indices(&self.moments, first, last);
            if !moments.is_empty() {
                runs.push(&run, moments, offset_of(run.range.start), sites);
            }
        }
        let region = |(range, offset): (&Range<u64>, u64)| Region { offset, address: format!("{:#x}", range.start) };
        Map {
            name,
            is_replay,
            knows_held: pinning.is_some(),
            length,
            regions: stretches.iter().zip(offsets).map(region).collect(),
            moments: self.moments.iter().map(|moment| moment.at).collect(),
            totals: self.moments.iter().map(|moment| moment.totals).collect(),
            runs,
            splits,
            pinning,
        }
    }
}

/// A few stretches that cover `ranges`, without the long gaps between them.
fn regions(mut ranges: Vec<Range<u64>>, mut gap: u64) -> Vec<Range<u64>> {
    ranges.sort_unstable_by_key(|range| range.start);
    loop {
        ranges.dedup_by(|next, region| {
            let is_near = next.start.saturating_sub(region.end) < gap;
            if is_near {
                region.end = region.end.max(next.end);
            }
            is_near
        });
        if ranges.len() <= REGIONS {
            return ranges;
        }
        gap = gap.saturating_mul(2);
    }
}

#[derive(Serialize)]
pub struct Map {
    name: String,
    is_replay: bool,
    knows_held: bool,
    /// Of the regions, end to end.
    length: u64,
    regions: Vec<Region>,
    moments: Vec<usize>,
    /// One for each moment.
    totals: Vec<Totals>,
    runs: Columns,
    /// By the position of each failure that was searched.
    splits: BTreeMap<usize, Vec<Marker>>,
    pinning: Option<Pinning>,
}

/// A block that split free memory at a failure.
#[derive(Serialize)]
struct Marker {
    offset: u64,
    size: u64,
    born: usize,
    free_bytes: u64,
    site: u32,
    stream: u16,
}

#[derive(Serialize)]
struct Region {
    offset: u64,
    /// As text, since a script's numbers have 53 bits.
    address: String,
}

/// The runs, a field at a time. One is there at the moments `from..to`. `size`, `born`, `site` and `stream` are
/// of its largest block, and `size` is 0 if that is all that is live in the run.
#[derive(Default, Serialize)]
struct Columns {
    from: Vec<usize>,
    to: Vec<usize>,
    offset: Vec<u64>,
    bytes: Vec<u64>,
    state: Vec<u8>,
    live: Vec<u64>,
    blocks: Vec<u32>,
    size: Vec<u64>,
    born: Vec<usize>,
    site: Vec<u32>,
    stream: Vec<u16>,
}

impl Columns {
    fn push(&mut self, run: &Run, moments: Range<usize>, offset: u64, sites: &mut Sites) {
        self.from.push(moments.start);
        self.to.push(moments.end);
        self.offset.push(offset);
        self.bytes.push(len(&run.range));
        self.state.push(run.state as u8);
        self.live.push(run.live_bytes);
        self.blocks.push(run.blocks);
        let none = Live { size: 0, born: 0, origin: Origin::Unknown, stream: 0, address: None };
        let Live { size, born, origin, stream, .. } = run.largest.unwrap_or(none);
        self.size.push(if size == run.live_bytes { 0 } else { size });
        self.born.push(born);
        self.site.push(sites.number(origin));
        self.stream.push(stream);
    }
}
