//! Starting afresh: when nothing is live, streams that have taken memory from each other give up all that they have.
//!
//! Who owns which range decides where later blocks land. Left as it is, work that repeats would land somewhere new each
//! time, and keep needing new views, so only a pool that has mapped one does this.
//!
//! Streams share no counter. So the pool looks only when one that has lent or borrowed is about to allocate with nothing
//! live, and only a few times for each such trade.

use super::arena::Arena;
use super::request::Class;
use super::turn::Turn;

const LOOKS_PER_TRADE: u8 = 16;

/// The allocations for each stream from one fresh start to the next. Streams trade again after one, and in short rounds
/// would do so for ever.
const BETWEEN: u64 = 32;

impl Arena {
    pub fn note_trade(&mut self) {
        self.looks_left = LOOKS_PER_TRADE;
        self.leave_warm_path_if_due();
    }

    /// Whether the pool should look now, which is then counted.
    pub fn take_look(&mut self) -> bool {
        let due = self.is_look_due();
        self.looks_left -= u8::from(due);
        due
    }

    #[inline(always)]
    fn is_look_due(&self) -> bool {
        self.looks_left > 0 && self.tally.live == 0
    }

    #[inline(always)]
    pub fn leave_warm_path_if_due(&mut self) {
        if self.is_look_due() {
            self.pressure_mark = i64::MIN;
        }
    }
}

impl Turn<'_> {
    pub fn start_afresh_if_empty(&mut self) {
        let arenas = self.arenas();
        // This settles most looks. The census locks all arenas at once, and also counts the streams that are gone.
        let is_empty = self.occupied.iter().all(|&slot| arenas.lock(slot).tally.live == 0);
        if is_empty && self.census(arenas) == 0 && self.allocations >= self.next_fresh_start {
            self.next_fresh_start = self.allocations + BETWEEN * self.occupied.len() as u64;
            self.collect_all(arenas);
            for mut arena in self.occupied.iter().map(|&slot| arenas.lock(slot)) {
                arena.looks_left = 0;
                Class::ALL.into_iter().for_each(|class| arena.heap.fit(class).set_frontier(0));
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::block::Issuer;

    #[test]
    fn a_trade_earns_a_few_looks_and_only_an_empty_arena_spends_them() {
        let mut arena = Arena::new(Issuer::ANYONE);
        assert!(!arena.take_look());
        arena.tally.allocated(1);
        arena.note_trade();
        assert!(!arena.take_look() && arena.pressure_mark == i64::MAX);
        arena.tally.freed(1);
        arena.leave_warm_path_if_due();
        assert_eq!((arena.pressure_mark, (0..99).filter(|_| arena.take_look()).count()), (i64::MIN, 16));
    }
}
