//! Simulated memory: reservations, handles, mappings and whole allocations, with the real driver's refusals.
//!
//! A handle's id is its place in one physical address space.

use std::collections::{BTreeMap, BTreeSet};

use super::Violation;
use super::allocations::{Allocation, Allocations, Owner};
use super::contents::Contents;
use super::queues::{Clock, Point};
use crate::base::{Range, RangeSet};
use crate::driver::{Handle, Kind, Peer};

/// The size of the simulated host.
pub(crate) const HOST_MEMORY: u64 = 256 << 30;

pub(crate) struct Mapping {
    physical: Range,
    granted: bool,
    peers: Vec<Peer>,
    /// The last work of each stream that went through these addresses.
    pub users: Clock,
}

pub(crate) struct SimMemory {
    page: u64,
    unreserved: RangeSet,
    pub reservations: BTreeMap<u64, u64>,
    pub mappings: BTreeMap<u64, Mapping>,
    /// How many mappings each handle has.
    pub handles: BTreeMap<u64, usize>,
    pub shareable: BTreeSet<u64>,
    pub enabled_peers: Vec<Peer>,
    pub allocations: Allocations,
    /// Bytes of the device. Managed memory can take this past its capacity.
    pub held: u64,
    pub held_on_host: u64,
    pub host_capacity: u64,
    host_handles: BTreeSet<u64>,
    next_physical: u64,
    pub contents: Contents,
}

/// Why the real driver would have refused a call.
pub(crate) type Refusal = &'static str;

fn require(condition: bool, refusal: Refusal) -> Result<(), Refusal> {
    if condition { Ok(()) } else { Err(refusal) }
}

impl SimMemory {
    pub fn new(page: u64) -> Self {
        let mut unreserved = RangeSet::default();
        unreserved.insert(Range { at: 1 << 40, end: 1 << 47 });
        Self {
            page,
            unreserved,
            reservations: BTreeMap::new(),
            mappings: BTreeMap::new(),
            handles: BTreeMap::new(),
            shareable: BTreeSet::new(),
            enabled_peers: Vec::new(),
            allocations: Allocations::new(),
            held: 0,
            held_on_host: 0,
            host_capacity: HOST_MEMORY,
            host_handles: BTreeSet::new(),
            next_physical: 0,
            contents: Contents::default(),
        }
    }

    pub fn whole_pages(&self, len: u64) -> Result<(), Refusal> {
        require(len > 0 && len.is_multiple_of(self.page), "the length is not a whole number of pages")
    }

    fn in_one_reservation(&self, range: Range) -> Result<(), Refusal> {
        self.whole_pages(range.len())?;
        let reserved = self.reservations.range(..=range.at).next_back().is_some_and(|(_, &end)| range.end <= end);
        require(reserved && range.at.is_multiple_of(self.page), "the addresses are not whole pages of one reservation")
    }

    pub fn reserve(&mut self, len: u64) -> Option<Range> {
        let range = Range::new(self.unreserved.at_least(len).next()?.at, len);
        self.unreserved.remove(range, drop);
        self.reservations.insert(range.at, range.end);
        Some(range)
    }

    pub fn unreserve(&mut self, range: Range) -> Result<(), Refusal> {
        require(self.reservations.get(&range.at) == Some(&range.end), "not a whole reservation")?;
        require(self.is_unmapped(range), "the reservation still has mappings")?;
        self.reservations.remove(&range.at);
        self.unreserved.insert(range);
        Ok(())
    }

    pub fn create(&mut self, len: u64, shareable: bool) -> Handle {
        let id = self.next_physical;
        self.next_physical += len;
        self.handles.insert(id, 0);
        self.shareable.extend(shareable.then_some(id));
        self.held += len;
        Handle { id, len }
    }

    pub fn create_on_host(&mut self, len: u64) -> Handle {
        let handle = self.create(len, false);
        self.host_handles.insert(handle.id);
        (self.held, self.held_on_host) = (self.held - len, self.held_on_host + len);
        handle
    }

    pub fn host_room(&self) -> u64 {
        self.host_capacity.saturating_sub(self.held_on_host)
    }

    pub fn release(&mut self, handle: &Handle) -> Result<(), Refusal> {
        require(self.handles.get(&handle.id) == Some(&0), "the handle is unknown or still mapped")?;
        self.handles.remove(&handle.id);
        *if self.host_handles.remove(&handle.id) { &mut self.held_on_host } else { &mut self.held } -= handle.len;
        self.shareable.remove(&handle.id);
        self.contents.forget(Range::new(handle.id, handle.len));
        Ok(())
    }

    pub fn allocate(&mut self, owner: Owner, len: u64) -> Option<u64> {
        let at = self.allocations.insert(Range::new(self.next_physical, len), owner)?;
        self.next_physical += len;
        *self.held_for(owner) += len;
        Some(at)
    }

    /// Removes the allocation at `at`, but not its contents, which queued work may still want.
    pub fn free(&mut self, at: u64) -> Allocation {
        let allocation = self.allocations.remove(at).expect("the caller has found the allocation");
        *self.held_for(allocation.owner) -= allocation.physical.len();
        allocation
    }

    fn held_for(&mut self, owner: Owner) -> &mut u64 {
        if owner.is_on_host() { &mut self.held_on_host } else { &mut self.held }
    }

    pub fn map(&mut self, at: u64, handle: &Handle) -> Result<(), Refusal> {
        let range = Range::new(at, handle.len);
        self.in_one_reservation(range)?;
        require(self.is_unmapped(range), "the addresses are mapped already")?;
        *self.handles.get_mut(&handle.id).ok_or("the handle is unknown")? += 1;
        let physical = Range::new(handle.id, handle.len);
        self.mappings.insert(at, Mapping { physical, granted: false, peers: Vec::new(), users: Clock::default() });
        Ok(())
    }

    pub fn grant(&mut self, range: Range, peers: &[Peer]) -> Result<(), Refusal> {
        self.in_one_reservation(range)?;
        let mut next = range.at;
        for (&at, mapping) in self.mappings.range(range.at..range.end) {
            require(at == next, "the range has unmapped addresses")?;
            next += mapping.physical.len();
        }
        require(next == range.end, "the range is not whole mappings")?;
        for (_, mapping) in self.mappings.range_mut(range.at..range.end) {
            mapping.granted = true;
            mapping.peers.extend(peers);
        }
        Ok(())
    }

    pub fn unmap(&mut self, range: Range) -> Result<Mapping, Refusal> {
        let whole = self.mappings.get(&range.at).is_some_and(|mapping| mapping.physical.len() == range.len());
        let mapping = whole.then(|| self.mappings.remove(&range.at)).flatten().ok_or("not one whole mapping")?;
        self.handles.entry(mapping.physical.at).and_modify(|count| *count -= 1);
        Ok(mapping)
    }

    /// The physical ranges behind `range`, or why the device cannot use it.
    pub fn translate(&self, range: Range) -> Result<Vec<Range>, Violation> {
        if Allocations::covers(range.at) {
            return self.allocations.translate(range).map(|piece| vec![piece]);
        }
        self.translate_mapped(range).map_err(|address| Violation::UnmappedUse { address })
    }

    /// The physical ranges mapped at `range`, or the first address in it that the device cannot use.
    fn translate_mapped(&self, range: Range) -> Result<Vec<Range>, u64> {
        let (mut pieces, mut next) = (Vec::new(), range.at);
        while next < range.end {
            let (&at, mapping) = self.mappings.range(..=next).next_back().ok_or(next)?;
            let piece = Range::new(at, mapping.physical.len()).overlap(Range { at: next, ..range });
            let piece = piece.filter(|_| mapping.granted).ok_or(next)?;
            pieces.push(Range::new(mapping.physical.at + (next - at), piece.len()));
            next = piece.end;
        }
        Ok(pieces)
    }

    /// Whether `address` is usable by `peer`, or else by the device itself.
    pub fn is_open_to(&self, peer: Option<Peer>, address: u64) -> bool {
        if let Some((_, allocation)) = self.allocations.containing(address) {
            return peer.is_none_or(|peer| match allocation.owner {
                Owner::Caller(Kind::Device) => self.enabled_peers.contains(&peer),
                Owner::Caller(_) => true,
                Owner::Pool(_) => false,
            });
        }
        self.mappings.range(..=address).next_back().is_some_and(|(&at, mapping)| {
            let usable = mapping.granted && address - at < mapping.physical.len();
            usable && peer.is_none_or(|peer| mapping.peers.contains(&peer))
        })
    }

    /// Notes that work at `point` goes through `range`, which is usable. Whole allocations lie above all mappings.
    pub fn note_user(&mut self, range: Range, point: Point) {
        if let Some((_, allocation)) = self.allocations.by_address.range_mut(..=range.at).next_back() {
            return allocation.users.include(point);
        }
        let mappings = self.mappings.range_mut(..range.end).rev();
        for (_, mapping) in mappings.take_while(|(at, mapping)| **at + mapping.physical.len() > range.at) {
            mapping.users.include(point);
        }
    }

    fn is_unmapped(&self, range: Range) -> bool {
        let last = self.mappings.range(..range.end).next_back();
        last.is_none_or(|(&at, mapping)| at + mapping.physical.len() <= range.at)
    }
}
