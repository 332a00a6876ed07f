//! Simulated whole allocations: where each lies, and who owns it.
//!
//! They are packed with no gaps, apart from all reservations, so that treating two as one is possible, and seen.

use std::collections::BTreeMap;

use super::Violation;
use super::queues::{Clock, Record};
use crate::base::{Range, RangeSet};
use crate::driver::Kind;

/// All that the real driver promises of an address.
const ALIGN: u64 = 256;

/// Starts off any larger boundary, so that nothing is better aligned by luck.
const ADDRESSES: Range = Range { at: (1 << 47) + ALIGN, end: 1 << 49 };

/// Who gives an allocation back, and how.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Owner {
    Caller(Kind),
    Pool(usize),
}

impl Owner {
    pub fn is_on_host(self) -> bool {
        matches!(self, Self::Caller(kind) if kind.is_on_host())
    }
}

pub(crate) struct Allocation {
    pub physical: Range,
    pub owner: Owner,
    /// The last work of each stream that used it.
    pub users: Clock,
    /// The free that left it with its pool. No work may use it until it is allocated again.
    pub freed: Option<Record>,
}

pub(crate) struct Allocations {
    unused: RangeSet,
    pub by_address: BTreeMap<u64, Allocation>,
}

/// What an allocation of `len` bytes takes.
pub(crate) fn rounded(len: u64) -> u64 {
    len.next_multiple_of(ALIGN)
}

impl Allocations {
    pub fn new() -> Self {
        let mut unused = RangeSet::default();
        unused.insert(ADDRESSES);
        Self { unused, by_address: BTreeMap::new() }
    }

    /// Whether `address` is one of those that whole allocations get.
    pub fn covers(address: u64) -> bool {
        (ADDRESSES.at..ADDRESSES.end).contains(&address)
    }

    pub fn insert(&mut self, physical: Range, owner: Owner) -> Option<u64> {
        let at = self.unused.at_least(physical.len()).next()?.at;
        self.unused.remove(Range::new(at, physical.len()), drop);
        self.by_address.insert(at, Allocation { physical, owner, users: Clock::default(), freed: None });
        Some(at)
    }

    pub fn remove(&mut self, at: u64) -> Option<Allocation> {
        self.by_address.remove(&at).inspect(|gone| self.unused.insert(Range::new(at, gone.physical.len())))
    }

    /// The live allocation that `address` is in, and where that starts.
    pub fn containing(&self, address: u64) -> Option<(u64, &Allocation)> {
        let (&at, allocation) = self.by_address.range(..=address).next_back()?;
        (allocation.freed.is_none() && address - at < allocation.physical.len()).then_some((at, allocation))
    }

    /// The allocation that is all of `range`, if it is live and `owner`'s.
    pub fn exactly(&mut self, range: Range, owner: Owner) -> Option<&mut Allocation> {
        let allocation = self.by_address.get_mut(&range.at)?;
        let whole = allocation.physical.len() == rounded(range.len());
        (whole && allocation.owner == owner && allocation.freed.is_none()).then_some(allocation)
    }

    /// The physical range behind `range`, which must lie in one live allocation.
    pub fn translate(&self, range: Range) -> Result<Range, Violation> {
        let (at, allocation) = self.containing(range.at).ok_or(Violation::UnmappedUse { address: range.at })?;
        match at + allocation.physical.len() {
            end if range.end <= end => Ok(Range::new(allocation.physical.at + (range.at - at), range.len())),
            address if self.containing(address).is_some() => Err(Violation::SpansAllocations { address }),
            address => Err(Violation::UnmappedUse { address }),
        }
    }

    /// What `pool` keeps for reuse: where each allocation is, and the free that left it there.
    pub fn kept_by(&self, pool: usize) -> Vec<(Range, Record)> {
        let owned = self.by_address.iter().filter(|(_, allocation)| allocation.owner == Owner::Pool(pool));
        owned.filter_map(|(&at, kept)| Some((Range::new(at, kept.physical.len()), kept.freed.clone()?))).collect()
    }

    pub fn held_by(&self, pool: usize) -> u64 {
        let owned = self.by_address.values().filter(|allocation| allocation.owner == Owner::Pool(pool));
        owned.map(|allocation| allocation.physical.len()).sum()
    }
}
