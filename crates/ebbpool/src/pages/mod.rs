//! Which handle backs which address. Knows nothing of blocks or streams.
//!
//! A handle has one *home* address for its whole life, and may also be mapped in *views*: runs of handles
//! side by side at other addresses. A change that fails half-way is undone. Whatever the driver then refuses
//! to undo stays on a list of chores, still counted as held, and is tried again later.

mod addresses;
mod chores;
mod leave;
mod split;
pub(crate) mod stitch;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use addresses::Addresses;
use chores::Chore;
pub(crate) use leave::Leaving;

use crate::backend::{Handle, Peer};
use crate::error::Result;
use crate::meter::Meter;
use crate::range::{self, Range};

/// Parts of the address space that are kept apart.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Zone {
    Small,
    Large,
    Views,
}

/// The first region for small blocks. Few programs need a second.
const SMALL_REGION: u64 = 32 << 30;

/// Names a view. Its addresses do not, as those of a released handle may go to another view.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct ViewId(u64);

struct Home {
    handle: Handle,
    /// Where views show it.
    aliases: Vec<u64>,
}

pub(crate) struct Pages {
    meter: Arc<Meter>,
    shareable: bool,
    peers: Vec<Peer>,
    zones: [Addresses; 3],
    /// By home address.
    handles: BTreeMap<u64, Home>,
    /// The home and the view of each mapping in a view, by the mapping's address.
    aliases: BTreeMap<u64, (u64, ViewId)>,
    views: u64,
    chores: VecDeque<Chore>,
    held: u64,
}

impl Pages {
    /// Pages for a pool that will never hold more than `most` bytes.
    pub fn new(meter: Arc<Meter>, most: u64, shareable: bool) -> Self {
        let zones = [most.min(SMALL_REGION), 2 * most, 2 * most].map(Addresses::new);
        let (peers, handles, aliases, chores) = Default::default();
        Self { meter, shareable, peers, zones, handles, aliases, views: 0, chores, held: 0 }
    }

    pub fn held(&self) -> u64 {
        self.held
    }

    /// The home ranges of the handles that overlap `range`, highest first.
    pub fn handles_over(&self, range: Range) -> impl Iterator<Item = Range> {
        let homes = self.handles.range(..range.end).rev().map(|(&at, home)| Range::new(at, home.handle.len()));
        homes.take_while(move |home| home.end > range.at)
    }

    /// Where the bytes at `range` are at home, if those are addresses in a view, and else `range` itself.
    pub fn homes_of(&self, range: Range) -> Vec<Range> {
        let shown = self.aliases.range(..range.end).rev().map_while(|(&at, (home, _))| {
            let part = Range::new(at, self.handles[home].handle.len()).overlap(range)?;
            Some(Range::new(home + (part.at - at), part.len()))
        });
        if self.is_in(Zone::Views, range.at) { shown.collect() } else { vec![range] }
    }

    pub fn is_in(&self, zone: Zone, address: u64) -> bool {
        self.zones[zone as usize].contains(address)
    }

    /// The first and last handle boundaries in `range`, which is mapped, if it has any.
    pub fn boundaries(&self, range: Range) -> Option<Range> {
        let under = |address| self.handles_over(Range::new(address, 1)).next();
        let (first, last) = (under(range.at)?, under(range.end - 1)?);
        let at = if first.at == range.at { first.at } else { first.end };
        let end = if last.end == range.end { last.end } else { last.at };
        (at <= end).then_some(Range { at, end })
    }

    /// How far mapped memory that ends at `address` could be extended in `zone`.
    pub fn room_at(&self, zone: Zone, address: u64) -> u64 {
        self.zones[zone as usize].vacant.starting_at(address).map_or(0, Range::len)
    }

    /// Vacant addresses for `len` bytes, a whole number of pages.
    pub fn find_room(&mut self, zone: Zone, len: u64, align: u64) -> Result<Range> {
        self.zones[zone as usize].find(&self.meter, len, align)
    }

    /// Backs `range`, which is vacant, with new handles of at most `handle_len` bytes: all of it or none.
    pub fn grow(&mut self, range: Range, handle_len: u64) -> Result<()> {
        let (mut handles, mut mapped) = (Vec::new(), Vec::new());
        let grown = (range.at..range.end)
            .step_by(handle_len as usize)
            .try_for_each(|at| {
                let handle = self.meter.memory_call().create(handle_len.min(range.end - at), self.shareable)?;
                self.held += handle.len();
                let home = self.map(at, &handle);
                handles.push((at, handle));
                home.map(|home| mapped.push(home))
            })
            .and_then(|()| self.grant(range));
        self.occupy(&mapped);
        if grown.is_ok() {
            handles.into_iter().for_each(|(at, handle)| self.enrol(at, handle));
        } else {
            self.chores.extend(mapped.into_iter().map(Chore::Unmap));
            self.chores.extend(handles.into_iter().map(|(_, handle)| Chore::Release(handle)));
            let _ = self.do_chores();
        }
        grown
    }

    /// Maps `segments`, each the home of whole handles, side by side at fresh addresses: all or none.
    pub fn map_view(&mut self, segments: &[Range], align: u64) -> Result<(ViewId, Range)> {
        let view = self.find_room(Zone::Views, segments.iter().map(|segment| segment.len()).sum(), align)?;
        let (mut mapped, mut homes) = (Vec::<Range>::new(), Vec::new());
        let made = (segments.iter().flat_map(|segment| self.handles.range(segment.at..segment.end)))
            .try_for_each(|(&at, home)| {
                mapped.push(self.map(mapped.last().map_or(view.at, |last| last.end), &home.handle)?);
                homes.push(at);
                Ok(())
            })
            .and_then(|()| self.grant(view));
        self.occupy(&mapped);
        self.views += 1;
        let id = ViewId(self.views);
        mapped.iter().zip(homes).for_each(|(mapping, home)| self.add_alias(mapping.at, home, id));
        if made.is_err() {
            // SAFETY: nobody has seen these addresses.
            unsafe { self.unmap_view(id, view) };
        }
        made.map(|()| (id, view))
    }

    /// Unmaps what is left of a view.
    ///
    /// # Safety
    /// All work on the view's addresses must be over, and there must be no more.
    pub unsafe fn unmap_view(&mut self, id: ViewId, view: Range) {
        let ours = self.aliases.range(view.at..view.end).filter(|&(_, &(_, view))| view == id);
        for (at, home) in ours.map(|(&at, &(home, _))| (at, home)).collect::<Vec<_>>() {
            self.aliases.remove(&at);
            let home = self.handles.get_mut(&home).expect("an alias has a home");
            home.aliases.retain(|&alias| alias != at);
            self.chores.push_back(Chore::Unmap(Range::new(at, home.handle.len())));
        }
        let _ = self.do_chores();
    }

    /// Lets `peer` use all that is mapped, now and later.
    pub fn share_with(&mut self, peer: Peer) -> Result<()> {
        if self.peers.contains(&peer) {
            return Ok(());
        }
        let places = self.handles.iter().flat_map(|(&at, home)| {
            home.aliases.iter().copied().chain([at]).map(|at| Range::new(at, home.handle.len()))
        });
        let mut runs = places.collect();
        range::merge(&mut runs);
        runs.into_iter().try_for_each(|run| self.meter.memory_call().grant(run, &[peer]))?;
        self.peers.push(peer);
        Ok(())
    }

    /// Gives back all memory and addresses.
    ///
    /// # Safety
    /// All work on them must be over, and there must be no more.
    pub unsafe fn clear(&mut self) {
        // These come first, as they may name a handle. There is no later, so the second try is now.
        if self.repair().or_else(|_| self.repair()).is_err() {
            return;
        }
        self.handles_over(Range::ALL).collect::<Vec<_>>().into_iter().for_each(|home| self.discard(home));
        for _ in 0..2 {
            let _ = self.do_chores();
            self.unreserve();
        }
    }

    /// Gives back the regions of addresses that have nothing mapped.
    pub fn unreserve(&mut self) {
        self.zones.iter_mut().for_each(|zone| zone.unreserve(&self.meter));
    }

    pub fn bookkeeping_bytes(&self) -> usize {
        2 * (self.handles.len() * size_of::<(u64, Home)>() + self.aliases.len() * size_of::<[u64; 4]>())
    }

    fn enrol(&mut self, at: u64, handle: Handle) {
        self.handles.insert(at, Home { handle, aliases: Vec::new() });
    }

    fn add_alias(&mut self, at: u64, home: u64, view: ViewId) {
        self.aliases.insert(at, (home, view));
        self.handles.get_mut(&home).expect("an alias has a home").aliases.push(at);
    }

    /// Takes the handle at `at` off the books, with its aliases. All stay mapped.
    fn forget(&mut self, at: u64) -> (Handle, Vec<(u64, ViewId)>) {
        let Home { handle, aliases } = self.handles.remove(&at).expect("a handle lives here");
        (handle, aliases.into_iter().filter_map(|at| Some((at, self.aliases.remove(&at)?.1))).collect())
    }

    /// Lists the chores that give back the handle at `home`.
    fn discard(&mut self, home: Range) {
        let (handle, aliases) = self.forget(home.at);
        let places = aliases.into_iter().map(|(at, _)| at).chain([home.at]);
        self.chores.extend(places.map(|at| Chore::Unmap(Range::new(at, home.len()))));
        self.chores.push_back(Chore::Release(handle));
    }

    fn grant(&self, range: Range) -> Result<()> {
        self.meter.memory_call().grant(range, &self.peers)
    }

    fn map(&self, at: u64, handle: &Handle) -> Result<Range> {
        let range = Range::new(at, handle.len());
        debug_assert!(self.zones.iter().any(|zone| zone.vacant.overlaps(range)));
        // SAFETY: both callers map into addresses that a zone lists as vacant.
        unsafe { self.meter.memory_call().map(at, handle) }.map(|()| range)
    }

    /// Marks consecutive mappings as no longer vacant.
    fn occupy(&mut self, mapped: &[Range]) {
        if let (Some(first), Some(last)) = (mapped.first(), mapped.last()) {
            self.zone_of(*first).vacant.remove(Range { at: first.at, end: last.end }, drop);
        }
    }

    fn vacate(&mut self, range: Range) {
        self.zone_of(range).vacant.insert(range);
    }

    fn zone_of(&mut self, range: Range) -> &mut Addresses {
        self.zones.iter_mut().find(|zone| zone.contains(range.at)).expect("we map only what we reserved")
    }
}
