//! The segments that earlier relocations packed blocks into. They are not emptied again, so the passes come to an end.

use std::collections::{BTreeMap, BTreeSet};

use crate::base::{Range, range};
use crate::tuning::DEFRAG_DIVISOR;

#[derive(Default)]
pub(crate) struct History {
    /// New segments, until they have more free bytes than this, which allows for the blocks that have moved out.
    packed: BTreeMap<Range, u64>,
    /// Those chosen for lack of room, until nothing more can move. That is a *round*.
    promoted: BTreeSet<Range>,
    last_round: Option<Round>,
}

/// How a round began.
#[derive(Clone, Copy)]
pub(crate) struct Round {
    pub held: u64,
    /// The live bytes, the bytes that may move, and the budget.
    pub task: [u64; 3],
}

impl History {
    /// A round that gained nothing is not followed by another at the same task, which might just undo it.
    pub fn may_promote(&self, now: Round) -> bool {
        !self.promoted.is_empty() || self.last_round.is_none_or(|last| now.held < last.held || now.task != last.task)
    }

    pub fn promote(&mut self, segments: Vec<Range>, now: Round) {
        if self.promoted.is_empty() && !segments.is_empty() {
            self.last_round = Some(now);
        }
        self.promoted.extend(segments);
    }

    /// Says whether one was under way.
    pub fn end_round(&mut self) -> bool {
        !std::mem::take(&mut self.promoted).is_empty()
    }

    /// Notes a new segment, of which `free` bytes were left over.
    pub fn packed(&mut self, segment: Range, free: u64) {
        self.packed.insert(segment, free + segment.len() / DEFRAG_DIVISOR);
    }

    /// Only a free may make a packed segment sparse again. Else a block that spans two could creep along for ever.
    pub fn moved_out(&mut self, range: Range) {
        let segments = self.packed.range_mut(..Range::new(range.end, 0)).rev();
        for (most, part) in segments.map_while(|(segment, most)| Some((most, segment.overlap(range)?))) {
            *most += part.len();
        }
    }

    /// For each of `segments`, whether it stays as it is. Both lists are sorted.
    pub fn stays(&mut self, segments: &[Range], free: &[Range]) -> Vec<bool> {
        self.packed.retain(|&segment, &mut most| {
            segments.binary_search(&segment).is_ok()
                && range::parts_in(segment, free).map(Range::len).sum::<u64>() <= most
        });
        segments.iter().map(|segment| self.packed.contains_key(segment) || self.promoted.contains(segment)).collect()
    }
}
