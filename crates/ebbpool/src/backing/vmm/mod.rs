//! Virtual memory management: which handle backs which address. Knows nothing of blocks or streams.
//!
//! A handle has one *primary* address for its whole life, and may also be mapped in *aliases*: runs of handles side by
//! side at other addresses. A change that fails half-way is undone. Whatever the driver then refuses to undo stays in a
//! queue of pending operations, still counted as held, and is tried again later.

mod addresses;
pub(super) mod handles;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use addresses::Addresses;
use handles::{DetachedHandle, NewHandles};

use crate::base::{Error, Range, Result, range};
use crate::driver::{Await, CountedDriver, ExportedHandle, Handle, Peer, RawStream, Work};
use crate::policy::Class;

/// Parts of the address space that are kept apart: one for each size class, and one for aliases.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Zone {
    Small,
    Large,
    Aliases,
}

impl From<Class> for Zone {
    fn from(class: Class) -> Self {
        [Self::Small, Self::Large][class as usize]
    }
}

/// The first region for small blocks. Few programs need a second.
const SMALL_REGION: u64 = 32 << 30;

/// Names an alias. Its addresses do not, as those of a released handle may go to another.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct AliasId(u64);

struct Entry {
    handle: Handle,
    /// Its addresses in aliases.
    aliased_at: Vec<u64>,
}

/// A driver call that must be made in order. It is queued only once its memory is out of use, or behind a `Synchronize`.
enum QueuedCall {
    /// Unmaps addresses, which are then vacant.
    Unmap(Range),
    /// Comes after the handle's unmappings.
    Release(Handle),
    /// Unmaps addresses that a `Restore` will map again.
    Withdraw(Range),
    /// Maps at the first address the handle whose primary address is the second.
    Restore(u64, u64),
    Grant(Range),
    /// Waits for the copies of a split, which are the only work on their stream.
    Synchronize(RawStream),
}

/// A stretch that a split keeps of the old handle, and the scratch range of the handle that replaces it.
#[derive(Clone, Copy)]
struct Part {
    offset: u64,
    scratch: Range,
}

impl Part {
    fn from(self, base: u64) -> Range {
        Range::new(base + self.offset, self.scratch.len())
    }
}

pub(crate) struct Vmm {
    driver: Arc<CountedDriver>,
    shareable: bool,
    peers: Vec<Peer>,
    zones: [Addresses; 3],
    /// By primary address.
    handles: BTreeMap<u64, Entry>,
    /// For each mapping in an alias, by its address: the handle's primary address, and the alias.
    alias_mappings: BTreeMap<u64, (u64, AliasId)>,
    aliases_made: u64,
    queued: VecDeque<QueuedCall>,
    held: u64,
}

impl Vmm {
    /// For a pool that will hold at most `most` bytes.
    pub fn new(driver: Arc<CountedDriver>, most: u64, shareable: bool) -> Self {
        let zones = [most.min(SMALL_REGION), 2 * most, 2 * most].map(Addresses::new);
        let (peers, handles, alias_mappings, queued) = Default::default();
        Self { driver, shareable, peers, zones, handles, alias_mappings, aliases_made: 0, queued, held: 0 }
    }

    pub fn held(&self) -> u64 {
        self.held
    }

    /// The primary ranges of the handles that overlap `range`, highest first.
    pub fn handles_over(&self, range: Range) -> impl Iterator<Item = Range> {
        let handles = self.handles.range(..range.end).rev().map(|(&at, entry)| Range::new(at, entry.handle.len()));
        handles.take_while(move |primary| primary.end > range.at)
    }

    /// The primary addresses of the bytes at `range`, which may be in an alias.
    pub fn primary_ranges(&self, range: Range) -> Vec<Range> {
        let aliased = self.alias_mappings.range(..range.end).rev().map_while(|(&at, (primary, _))| {
            let part = Range::new(at, self.handles[primary].handle.len()).overlap(range)?;
            Some(Range::new(primary + (part.at - at), part.len()))
        });
        if self.is_in(Zone::Aliases, range.at) { aliased.collect() } else { vec![range] }
    }

    /// The handle that has the byte at `address`, which may be in an alias, and where it is mapped there.
    fn mapping_at(&self, address: u64) -> Result<(Range, &Handle)> {
        let found = match self.is_in(Zone::Aliases, address) {
            true => {
                self.alias_mappings.range(..=address).next_back().map(|(at, (primary, _))| (at, &self.handles[primary]))
            }
            false => self.handles.range(..=address).next_back(),
        };
        let why = "this memory is not in the pool's pages, so the pool cannot export it: copy it to memory that is";
        let mapping = found.map(|(&at, entry)| (Range::new(at, entry.handle.len()), &entry.handle));
        mapping.filter(|(range, _)| address < range.end).ok_or_else(|| Error::InvalidArgument(why.into()))
    }

    pub fn is_mapped(&self, address: u64) -> bool {
        self.mapping_at(address).is_ok()
    }

    /// The addresses of the whole handles that `range` is in, unless they cannot be exported. It must not be empty.
    pub fn exportable_extent(&self, range: Range) -> Result<Range> {
        let extent = Range { at: self.mapping_at(range.at)?.0.at, end: self.mapping_at(range.end - 1)?.0.end };
        let why = match self.shareable {
            true if self.driver.device().driver().can_export()? => return Ok(extent),
            true => "this device, or the system that it runs on, cannot export pages as file descriptors",
            false => "the pool's pages cannot be exported, as its setting `shareable` is off",
        };
        Err(Error::Unavailable(why.into()))
    }

    /// The handle that is mapped at `address`, for another process.
    pub fn export(&self, address: u64) -> Result<ExportedHandle> {
        self.driver.memory_call().export(self.mapping_at(address)?.1)
    }

    pub fn is_in(&self, zone: Zone, address: u64) -> bool {
        self.zones[zone as usize].contains(address)
    }

    /// How far mapped memory that ends at `address` could be extended in `zone`.
    pub fn room_at(&self, zone: Zone, address: u64) -> u64 {
        self.zones[zone as usize].room_at(address)
    }

    /// Vacant addresses for `len` bytes, a whole number of pages.
    pub fn find_room(&mut self, zone: Zone, len: u64, align: u64) -> Result<Range> {
        self.zones[zone as usize].find(&self.driver, len, align)
    }

    /// Sets the vacant `range` aside for new handles of at most `handle_len` bytes.
    pub fn begin_growth(&mut self, range: Range, handle_len: u64) -> NewHandles {
        self.zone_of(range).occupy(range);
        let (shareable, peers) = (self.shareable, self.peers.clone());
        NewHandles { range, handle_len, shareable, peers, created: Vec::new(), mapped: 0 }
    }

    /// Puts the handles in service if all were `made`, and else undoes the growth.
    pub fn commit_growth(&mut self, NewHandles { range, created, mapped, .. }: NewHandles, made: bool) {
        self.held += created.iter().map(|(_, handle)| handle.len()).sum::<u64>();
        if made {
            return created.into_iter().for_each(|(at, handle)| self.insert(at, handle));
        }
        let mapped: Vec<_> = created[..mapped].iter().map(|(at, handle)| Range::new(*at, handle.len())).collect();
        range::parts_outside(range, &mapped).for_each(|unused| self.vacate(unused));
        self.queued.extend(mapped.into_iter().map(QueuedCall::Unmap));
        self.queued.extend(created.into_iter().map(|(_, handle)| QueuedCall::Release(handle)));
        let _ = self.retry_queued();
    }

    /// Takes the handle at `primary` out of service, and adds the aliases that show it to `broken`. No operation may be
    /// pending.
    pub fn begin_release(&mut self, primary: Range, broken: &mut Vec<AliasId>) -> DetachedHandle {
        let (handle, aliases) = self.remove(primary.at);
        broken.extend(aliases.iter().map(|&(_, id)| id));
        let mappings = aliases.iter().map(|&(at, _)| Range::new(at, primary.len())).chain([primary]).collect();
        DetachedHandle { handle, mappings, done: 0 }
    }

    /// Accounts for as much of a release as was done. Says whether the handle is gone, or else is in service again.
    pub fn commit_release(&mut self, DetachedHandle { handle, mut mappings, done }: DetachedHandle) -> bool {
        let released = done > mappings.len();
        mappings.drain(..done.min(mappings.len())).for_each(|range| self.vacate(range));
        let primary = mappings.pop();
        self.queued.extend(mappings.into_iter().map(QueuedCall::Unmap));
        match primary {
            Some(primary) => self.insert(primary.at, handle),
            None if released => self.held -= handle.len(),
            None => self.queued.push_back(QueuedCall::Release(handle)),
        }
        primary.is_none()
    }

    /// Maps `sources`, each the primary range of whole handles, side by side at new addresses: all or none.
    pub fn map_alias(&mut self, sources: &[Range], align: u64) -> Result<(AliasId, Range)> {
        let alias = self.find_room(Zone::Aliases, range::total(sources), align)?;
        let (mut mapped, mut end) = (Vec::new(), alias.at);
        let made = (sources.iter().flat_map(|source| self.handles.range(source.at..source.end)))
            .try_for_each(|(&primary, entry)| {
                // SAFETY: these addresses are vacant.
                unsafe { self.driver.memory_call().map(end, &entry.handle) }?;
                mapped.push((end, primary));
                end += entry.handle.len();
                Ok(())
            })
            .and_then(|()| self.grant(alias));
        if end > alias.at {
            self.zone_of(alias).occupy(Range { end, ..alias });
        }
        self.aliases_made += 1;
        let id = AliasId(self.aliases_made);
        mapped.into_iter().for_each(|(at, primary)| self.add_alias_mapping(at, primary, id));
        if made.is_err() {
            // SAFETY: nobody has seen these addresses.
            unsafe { self.unmap_alias(id, alias) };
        }
        made.map(|()| (id, alias))
    }

    /// Unmaps what is left of an alias.
    ///
    /// # Safety
    /// All work on its addresses must be over, and there must be no more.
    pub unsafe fn unmap_alias(&mut self, id: AliasId, alias: Range) {
        let ours = self.alias_mappings.range(alias.at..alias.end).filter(|&(_, &(_, other))| other == id);
        for (at, primary) in ours.map(|(&at, &(primary, _))| (at, primary)).collect::<Vec<_>>() {
            self.alias_mappings.remove(&at);
            let entry = self.handles.get_mut(&primary).expect("an alias maps only handles in service");
            entry.aliased_at.retain(|&other| other != at);
            self.queued.push_back(QueuedCall::Unmap(Range::new(at, entry.handle.len())));
        }
        let _ = self.retry_queued();
    }

    /// Gives each of `kept`, which are whole pages of the handle at `primary`, a handle of its own at the same addresses,
    /// and releases the rest. Returns the aliases that showed the old one. After an error, that is as it was.
    ///
    /// The new handles are filled at scratch addresses first, so the bytes are whole in one place at every step.
    ///
    /// # Safety
    /// No work may use the handle's memory meanwhile, and none may ever use the pages that are not kept. `stream` must
    /// outlive this.
    pub unsafe fn split(&mut self, primary: Range, kept: &[Range], stream: RawStream) -> Result<Vec<AliasId>> {
        self.retry_queued()?;
        let mut parts = Vec::new();
        // SAFETY: the caller's contract.
        let done =
            unsafe { self.copy_out(primary, kept, stream, &mut parts).and_then(|()| self.swap(primary, &parts)) };
        if let Err(error) = done {
            parts.iter().for_each(|part| self.discard(part.scratch));
            // Twice, as live memory may be unmapped.
            let _ = self.retry_queued();
            return self.repair().and(Err(error));
        }
        let (old, aliases) = self.remove(primary.at);
        for base in aliases.iter().map(|&(at, _)| at).chain([primary.at]) {
            self.vacate(Range::new(base, primary.len()));
            parts.iter().for_each(|part| self.zone_of(part.from(base)).occupy(part.from(base)));
        }
        for part in parts {
            let ((handle, _), new) = (self.remove(part.scratch.at), part.from(primary.at));
            self.queued.push_back(QueuedCall::Unmap(part.scratch));
            self.insert(new.at, handle);
            aliases.iter().for_each(|&(at, id)| self.add_alias_mapping(part.from(at).at, new.at, id));
        }
        self.queued.push_back(QueuedCall::Release(old));
        let _ = self.retry_queued();
        Ok(aliases.into_iter().map(|(_, id)| id).collect())
    }

    unsafe fn copy_out(&mut self, old: Range, kept: &[Range], stream: RawStream, parts: &mut Vec<Part>) -> Result<()> {
        for run in kept {
            let scratch = self.add_handle(Zone::Aliases, run.len())?;
            parts.push(Part { offset: run.at - old.at, scratch });
        }
        let copy = |part: &Part| Work::Copy { to: part.scratch.at, from: part.from(old.at) };
        // SAFETY: both ranges are mapped, and no other work uses them.
        (parts.iter().try_for_each(|part| unsafe { self.driver.memory_call().submit(copy(part), stream) }))
            .and_then(|()| self.driver.fence_call().synchronize(Await::Stream(stream)))
            .inspect_err(|_| self.queued.push_back(QueuedCall::Synchronize(stream)))
    }

    fn add_handle(&mut self, zone: Zone, len: u64) -> Result<Range> {
        let range = self.find_room(zone, len, self.driver.device().page_size())?;
        let mut new = self.begin_growth(range, len);
        let made = handles::create(&self.driver, &mut new);
        self.commit_growth(new, made.is_ok());
        made.map(|()| range)
    }

    /// Maps `parts` wherever the old handle is mapped, or else queues the operations that put it back.
    unsafe fn swap(&mut self, primary: Range, parts: &[Part]) -> Result<()> {
        let mut undo = Vec::new();
        let swapped = self.handles[&primary.at].aliased_at.iter().chain([&primary.at]).try_for_each(|&base| {
            let old = Range::new(base, primary.len());
            // SAFETY: it is one of our mappings, and no work uses it.
            unsafe { self.driver.memory_call().unmap(old) }?;
            undo.extend([QueuedCall::Grant(old), QueuedCall::Restore(base, primary.at)]);
            parts.iter().try_for_each(|part| {
                let new = part.from(base);
                // SAFETY: these addresses were unmapped just now.
                unsafe { self.driver.memory_call().map(new.at, &self.handles[&part.scratch.at].handle) }?;
                undo.push(QueuedCall::Withdraw(new));
                self.grant(new)
            })
        });
        swapped.inspect_err(|_| self.queued.extend(undo.into_iter().rev()))
    }

    /// Works through the pending operations, and stops at the first that fails.
    pub fn retry_queued(&mut self) -> Result<()> {
        while let Some(op) = self.queued.pop_front() {
            // SAFETY: the memory is out of use, and the order keeps a handle from being released while it is mapped, and
            // addresses from being mapped twice.
            let done = unsafe {
                match &op {
                    QueuedCall::Unmap(range) | QueuedCall::Withdraw(range) => self.driver.memory_call().unmap(*range),
                    QueuedCall::Release(handle) => self.driver.memory_call().release(handle),
                    QueuedCall::Restore(at, primary) => {
                        self.driver.memory_call().map(*at, &self.handles[primary].handle)
                    }
                    QueuedCall::Grant(range) => self.grant(*range),
                    QueuedCall::Synchronize(stream) => self.driver.fence_call().synchronize(Await::Stream(*stream)),
                }
            };
            if let Err(cause) = done {
                self.queued.push_front(op);
                return Err(if self.needs_repair() { damaged(&cause) } else { cause });
            }
            match op {
                QueuedCall::Unmap(range) => self.vacate(range),
                QueuedCall::Release(handle) => self.held -= handle.len(),
                _ => {}
            }
        }
        Ok(())
    }

    /// Tries again to map what a failed split left unmapped. Until then, nothing else may change.
    pub fn repair(&mut self) -> Result<()> {
        match self.needs_repair().then(|| self.retry_queued()) {
            Some(failed) if self.needs_repair() => failed,
            _ => Ok(()),
        }
    }

    fn needs_repair(&self) -> bool {
        self.queued.iter().any(|op| matches!(op, QueuedCall::Grant(_)))
    }

    /// The held bytes whose release is pending, and which so back no address.
    pub fn unreleased(&self) -> u64 {
        self.queued.iter().map(|op| if let QueuedCall::Release(handle) = op { handle.len() } else { 0 }).sum()
    }

    /// Lets `peer` use all that is mapped, now and later.
    pub fn share_with(&mut self, peer: Peer) -> Result<()> {
        self.repair()?;
        if self.peers.contains(&peer) {
            return Ok(());
        }
        let mappings = self.handles.iter().flat_map(|(&at, entry)| {
            entry.aliased_at.iter().copied().chain([at]).map(|at| Range::new(at, entry.handle.len()))
        });
        range::merged(mappings).into_iter().try_for_each(|run| self.driver.memory_call().grant(run, &[peer]))?;
        self.peers.push(peer);
        Ok(())
    }

    /// Gives back all memory and addresses.
    ///
    /// # Safety
    /// All work on them must be over, and there must be no more.
    pub unsafe fn clear(&mut self) {
        // Repairs come first, as they may name a handle. There is no later call, so each step is tried twice.
        if self.repair().or_else(|_| self.repair()).is_err() {
            return;
        }
        self.handles_over(Range::ALL).collect::<Vec<_>>().into_iter().for_each(|primary| self.discard(primary));
        for _ in 0..2 {
            let _ = self.retry_queued();
            self.unreserve();
        }
    }

    /// Gives back the regions of addresses that have nothing mapped.
    pub fn unreserve(&mut self) {
        self.zones.iter_mut().for_each(|zone| zone.unreserve(&self.driver));
    }

    pub fn bookkeeping_bytes(&self) -> usize {
        2 * (self.handles.len() * size_of::<(u64, Entry)>() + self.alias_mappings.len() * size_of::<[u64; 4]>())
    }

    fn insert(&mut self, at: u64, handle: Handle) {
        self.handles.insert(at, Entry { handle, aliased_at: Vec::new() });
    }

    fn add_alias_mapping(&mut self, at: u64, primary: u64, id: AliasId) {
        self.alias_mappings.insert(at, (primary, id));
        self.handles.get_mut(&primary).expect("an alias maps only handles in service").aliased_at.push(at);
    }

    /// Forgets the handle at `at`, and returns it with its places in aliases. All stay mapped.
    fn remove(&mut self, at: u64) -> (Handle, Vec<(u64, AliasId)>) {
        let Entry { handle, aliased_at } = self.handles.remove(&at).expect("a handle starts here");
        (handle, aliased_at.into_iter().filter_map(|at| Some((at, self.alias_mappings.remove(&at)?.1))).collect())
    }

    /// Queues the operations that give back the handle at `primary`.
    fn discard(&mut self, primary: Range) {
        let DetachedHandle { handle, mappings, .. } = self.begin_release(primary, &mut Vec::new());
        self.queued.extend(mappings.into_iter().map(QueuedCall::Unmap).chain([QueuedCall::Release(handle)]));
    }

    fn grant(&self, range: Range) -> Result<()> {
        self.driver.memory_call().grant(range, &self.peers)
    }

    fn vacate(&mut self, range: Range) {
        self.zone_of(range).vacate(range);
    }

    fn zone_of(&mut self, range: Range) -> &mut Addresses {
        self.zones.iter_mut().find(|zone| zone.contains(range.at)).expect("we map only what we reserved")
    }
}

fn damaged(cause: &Error) -> Error {
    Error::Damaged(format!(
        "compacting unmapped some live memory, and the driver will not map it again: {cause}. Its bytes are kept. \
         Use none of the pool's memory until a trim succeeds, which maps it again"
    ))
}
