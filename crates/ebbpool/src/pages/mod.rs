//! Which handle backs which address. Knows nothing of blocks or streams.
//!
//! A handle has one *home* address for its whole life, and may also be mapped in *views*: runs of handles
//! side by side at other addresses. A change that fails half-way is undone. Whatever the driver then refuses
//! to undo stays on a list of chores, still counted as held, and is tried again later.

mod addresses;
pub(crate) mod stitch;

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use addresses::Addresses;

use crate::backend::Handle;
use crate::device::Meter;
use crate::error::Result;
use crate::range::Range;

/// Parts of the address space that are kept apart.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Zone {
    Small,
    Large,
    Views,
}

/// The first region for small blocks. Few programs need a second.
const SMALL_REGION: u64 = 32 << 30;

/// A step in giving memory back. A handle's release comes after its unmappings.
enum Chore {
    Unmap(Range),
    Release(Handle),
}

pub(crate) struct Pages {
    meter: Arc<Meter>,
    zones: [Addresses; 3],
    /// By home address.
    handles: BTreeMap<u64, Handle>,
    /// The home of each mapping in a view, by the mapping's address.
    aliases: BTreeMap<u64, Range>,
    chores: VecDeque<Chore>,
    held: u64,
}

impl Pages {
    /// Pages for a pool that will never hold more than `most` bytes.
    pub fn new(meter: Arc<Meter>, most: u64) -> Self {
        let zones = [most.min(SMALL_REGION), 2 * most, 2 * most].map(Addresses::new);
        Self { meter, zones, handles: BTreeMap::new(), aliases: BTreeMap::new(), chores: VecDeque::new(), held: 0 }
    }

    pub fn held(&self) -> u64 {
        self.held
    }

    /// The home ranges of the handles that overlap `range`, highest first.
    pub fn handles_over(&self, range: Range) -> impl Iterator<Item = Range> {
        let homes = self.handles.range(..range.end).rev().map(|(&at, handle)| Range::new(at, handle.len()));
        homes.take_while(move |home| home.end > range.at)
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
                let handle = self.meter.memory_call().create(handle_len.min(range.end - at), false)?;
                self.held += handle.len();
                let home = self.map(at, &handle);
                handles.push((at, handle));
                home.map(|home| mapped.push(home))
            })
            .and_then(|()| self.meter.memory_call().grant(range, &[]));
        self.occupy(&mapped);
        if grown.is_ok() {
            self.handles.extend(handles);
        } else {
            self.chores.extend(mapped.into_iter().map(Chore::Unmap));
            self.chores.extend(handles.into_iter().map(|(_, handle)| Chore::Release(handle)));
            self.do_chores();
        }
        grown
    }

    /// Maps `segments`, each the home of whole handles, side by side at fresh addresses: all or none.
    pub fn map_view(&mut self, segments: &[Range], align: u64) -> Result<Range> {
        let view = self.find_room(Zone::Views, segments.iter().map(|segment| segment.len()).sum(), align)?;
        let (mut mapped, mut homes) = (Vec::<Range>::new(), Vec::new());
        let made = (segments.iter().flat_map(|segment| self.handles.range(segment.at..segment.end)))
            .try_for_each(|(&home, handle)| {
                mapped.push(self.map(mapped.last().map_or(view.at, |last| last.end), handle)?);
                homes.push(Range::new(home, handle.len()));
                Ok(())
            })
            .and_then(|()| self.meter.memory_call().grant(view, &[]));
        self.occupy(&mapped);
        self.aliases.extend(mapped.iter().map(|mapping| mapping.at).zip(homes));
        if made.is_err() {
            // SAFETY: nobody has seen these addresses.
            unsafe { self.unmap_view(view) };
        }
        made.map(|()| view)
    }

    /// # Safety
    /// All work on the view's addresses must be over, and there must be no more.
    pub unsafe fn unmap_view(&mut self, view: Range) {
        while let Some((&at, &home)) = self.aliases.range(view.at..view.end).next() {
            self.aliases.remove(&at);
            self.chores.push_back(Chore::Unmap(Range::new(at, home.len())));
        }
        self.do_chores();
    }

    /// Gives back all memory and addresses.
    ///
    /// # Safety
    /// All work on them must be over, and there must be no more.
    pub unsafe fn clear(&mut self) {
        // SAFETY: the caller's promise.
        unsafe { self.unmap_view(Range::ALL) };
        for (at, handle) in std::mem::take(&mut self.handles) {
            self.chores.extend([Chore::Unmap(Range::new(at, handle.len())), Chore::Release(handle)]);
        }
        // There is no later, so the second try is now.
        self.do_chores();
        self.do_chores();
        self.zones.iter_mut().for_each(|zone| zone.unreserve(&self.meter));
    }

    /// Works through the chores, and stops at the first that fails.
    pub fn do_chores(&mut self) {
        while let Some(chore) = self.chores.pop_front() {
            // SAFETY: a chore is listed only once its memory is out of use, and the order keeps a handle
            // from being released while it is mapped.
            let done = unsafe {
                match &chore {
                    Chore::Unmap(range) => self.meter.memory_call().unmap(*range),
                    Chore::Release(handle) => self.meter.memory_call().release(handle),
                }
            };
            match chore {
                _ if done.is_err() => return self.chores.push_front(chore),
                Chore::Unmap(range) => self.zone_of(range).vacant.insert(range),
                Chore::Release(handle) => self.held -= handle.len(),
            }
        }
    }

    /// The held bytes that wait for a chore, and so back no address.
    pub fn unreleased(&self) -> u64 {
        self.chores.iter().map(|chore| if let Chore::Release(handle) = chore { handle.len() } else { 0 }).sum()
    }

    pub fn bookkeeping_bytes(&self) -> usize {
        2 * (self.handles.len() * size_of::<(u64, Handle)>() + self.aliases.len() * size_of::<(u64, Range)>())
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

    fn zone_of(&mut self, range: Range) -> &mut Addresses {
        self.zones.iter_mut().find(|zone| zone.contains(range.at)).expect("we map only what we reserved")
    }
}
