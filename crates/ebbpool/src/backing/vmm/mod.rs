//! Virtual memory management: which handle backs which address. Knows nothing of blocks or streams.
//!
//! A handle has one *primary* address for its whole life, and may also be mapped in *aliases*: runs of handles side by
//! side at other addresses. A change that fails half-way is undone. Whatever the driver then refuses to undo stays in a
//! queue of pending operations, still counted as held, and is tried again later.

mod addresses;
pub(super) mod handles;
pub(crate) mod host_handles;
pub(super) mod replace;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;

use addresses::Addresses;
use handles::{DetachedHandle, NewHandles};
use host_handles::HostHandles;

use crate::base::{Error, Range, Result, range};
use crate::driver::{Await, CountedDriver, ExportedHandle, Handle, Peer, RawStream};
use crate::policy::Class;
use crate::policy::offload::Residence;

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
    residence: Residence,
    /// Its addresses in aliases.
    aliased_at: Vec<u64>,
}

/// A driver call that must be made in order. It is queued only once its memory is out of use, or behind a `Synchronize`.
enum QueuedCall {
    /// Unmaps addresses, which are then vacant.
    Unmap(Range),
    /// Comes after the handle's unmappings.
    Release(Handle),
    ReleaseOnHost(Handle),
    /// Unmaps addresses that a `Restore` will map again.
    Withdraw(Range),
    /// Maps at the first address the handle whose primary address is the second.
    Restore(u64, u64),
    Grant(Range),
    /// Waits for the pool's own copies or fills, which are the only work on their stream.
    Synchronize(RawStream),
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
    /// The bytes of device memory.
    held: u64,
    /// The bytes of the handles in service, by residence.
    bytes: [u64; 4],
    /// The primary addresses of those that are off the device.
    offloaded: BTreeSet<u64>,
    host: HostHandles,
    /// Whether the host handles that a resume is done with become spare ones.
    keeps_host_memory: bool,
}

impl Vmm {
    /// For a pool that will hold at most `most` bytes.
    pub fn new(driver: Arc<CountedDriver>, most: u64, shareable: bool) -> Self {
        let zones = [most.min(SMALL_REGION), 2 * most, 2 * most].map(Addresses::new);
        let (peers, handles, alias_mappings, queued) = Default::default();
        let (aliases_made, held, bytes, offloaded, host, keeps_host_memory) = Default::default();
        Self {
            driver,
            shareable,
            peers,
            zones,
            handles,
            alias_mappings,
            aliases_made,
            queued,
            held,
            bytes,
            offloaded,
            host,
            keeps_host_memory,
        }
    }

    pub fn keep_host_memory(&mut self, keep: bool) {
        self.keeps_host_memory = keep;
    }

    pub fn held(&self) -> u64 {
        self.held
    }

    pub fn bytes_in(&self, residence: Residence) -> u64 {
        self.bytes[residence as usize]
    }

    /// That of the handle whose primary address this is.
    pub fn residence(&self, primary: u64) -> Residence {
        self.handles[&primary].residence
    }

    /// The primary range of each handle that is off the device.
    pub fn offloaded_handles(&self) -> impl Iterator<Item = Range> {
        self.offloaded.iter().map(|at| Range::new(*at, self.handles[at].handle.len()))
    }

    /// Fails if any of `range`, which may be in an alias, is on host pages.
    pub fn check_on_device(&self, range: Range) -> Result<()> {
        let why = "this memory is suspended or spilled, and only device memory can be shared: resume the pool first";
        let mut handles = self.primary_ranges(range).into_iter().flat_map(|part| self.handles_over(part));
        if handles.any(|handle| self.offloaded.contains(&handle.at)) {
            Err(Error::Unavailable(why.into()))
        } else {
            Ok(())
        }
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
        self.check_on_device(range)?;
        let why = match self.shareable {
            true if self.driver.device().driver().can_export()? => return Ok(extent),
            true => "this device, or the system that it runs on, cannot export pages as file descriptors",
            false => "the pool's pages cannot be exported, as its setting `shareable` is off",
        };
        Err(Error::Unavailable(why.into()))
    }

    /// The handle that is mapped at `address`, for another process.
    pub fn export(&self, address: u64) -> Result<ExportedHandle> {
        self.check_on_device(Range::new(address, 1))?;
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
        NewHandles { range, handle_len, shareable, peers, on_host: false, created: Vec::new(), mapped: 0 }
    }

    /// Puts the handles in service if all were `made`, and else undoes the growth.
    pub fn commit_growth(&mut self, NewHandles { range, on_host, created, mapped, .. }: NewHandles, made: bool) {
        let residence = if on_host { Residence::Spilled } else { Residence::Device };
        self.held += created.iter().filter(|_| !on_host).map(|(_, handle)| handle.len()).sum::<u64>();
        if made {
            return created.into_iter().for_each(|(at, handle)| self.insert(at, handle, residence));
        }
        let mapped: Vec<_> = created[..mapped].iter().map(|(at, handle)| Range::new(*at, handle.len())).collect();
        range::parts_outside(range, &mapped).for_each(|unused| self.vacate(unused));
        self.queued.extend(mapped.into_iter().map(QueuedCall::Unmap));
        created.into_iter().for_each(|(_, handle)| self.dispose(handle, residence, false));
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
            Some(primary) => self.insert(primary.at, handle, Residence::Device),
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

    /// Adds host handles of at most `handle_len` bytes at the vacant `range`: all or none.
    pub fn spill(&mut self, range: Range, handle_len: u64) -> Result<()> {
        host_handles::check_room(&self.driver, range.len())?;
        let mut new = NewHandles { on_host: true, ..self.begin_growth(range, handle_len) };
        let made = handles::create(&self.driver, &mut new);
        self.commit_growth(new, made.is_ok());
        made
    }

    /// Gives back host handles, and returns the aliases that showed them. No operation may be pending.
    ///
    /// # Safety
    /// All work on their memory must be over, and there must be no more.
    pub unsafe fn release_offloaded(&mut self, primaries: &[Range]) -> Vec<AliasId> {
        let broken = primaries.iter().flat_map(|&primary| self.discard(primary)).collect();
        self.release_unused_sinks();
        let _ = self.retry_queued();
        broken
    }

    /// Those of `lens` that have no spare host handle. Spare ones of other lengths make room for them.
    pub fn missing_host_handles(&mut self, lens: impl Iterator<Item = u64>) -> Vec<u64> {
        let (missing, useless) = self.host.missing(lens);
        self.add_spares(useless, false);
        missing
    }

    /// Keeps host handles for the next suspend if they are `wanted`, and else releases them.
    pub fn add_spares(&mut self, handles: impl IntoIterator<Item = Handle>, wanted: bool) {
        handles.into_iter().for_each(|handle| self.dispose(handle, Residence::Suspended, wanted));
        let _ = self.retry_queued();
    }

    /// It leaves them if the pool is set to keep them, unless `even_if_kept`.
    pub fn release_spares(&mut self, even_if_kept: bool) {
        let spares = self.host.take_spares();
        self.add_spares(spares, self.keeps_host_memory && !even_if_kept);
    }

    pub fn spare_host_bytes(&self) -> u64 {
        self.host.spare_bytes()
    }

    /// Holds up every later release until the work on `stream` is over.
    pub fn await_later(&mut self, stream: RawStream) {
        self.queued.push_back(QueuedCall::Synchronize(stream));
        let _ = self.retry_queued();
    }

    /// Works through the pending operations, and stops at the first that fails.
    pub fn retry_queued(&mut self) -> Result<()> {
        while let Some(op) = self.queued.pop_front() {
            // SAFETY: the memory is out of use, and the order keeps a handle from being released while it is mapped, and
            // addresses from being mapped twice.
            let done = unsafe {
                match &op {
                    QueuedCall::Unmap(range) | QueuedCall::Withdraw(range) => self.driver.memory_call().unmap(*range),
                    QueuedCall::Release(handle) | QueuedCall::ReleaseOnHost(handle) => {
                        self.driver.memory_call().release(handle)
                    }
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

    /// Tries again to map what a failed replacement left unmapped. Until then, nothing else may change.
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
        self.handles_over(Range::ALL).collect::<Vec<_>>().into_iter().for_each(|primary| _ = self.discard(primary));
        self.release_unused_sinks();
        self.queued.extend(self.host.take_spares().map(QueuedCall::ReleaseOnHost));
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

    /// A handle that is mapped nowhere yet, and whether it was a spare one.
    fn new_handle(&mut self, len: u64, residence: Residence) -> Result<(Handle, bool)> {
        let created = match residence {
            Residence::Device => self.driver.memory_call().create(len, self.shareable).inspect(|_| self.held += len),
            Residence::Discarded => self.host.sink(&self.driver, len),
            _ => match self.host.take_spare(len) {
                Some(spare) => return Ok((spare, true)),
                None => host_handles::create(&self.driver, len),
            },
        };
        created.map(|handle| (handle, false))
    }

    /// Queues the release of a handle whose unmappings are queued, unless it is to be `spare`.
    fn dispose(&mut self, handle: Handle, residence: Residence, spare: bool) {
        match residence {
            Residence::Device => self.queued.push_back(QueuedCall::Release(handle)),
            Residence::Discarded => {}
            _ if spare => self.host.add_spare(handle),
            _ => self.queued.push_back(QueuedCall::ReleaseOnHost(handle)),
        }
    }

    fn release_unused_sinks(&mut self) {
        if self.bytes_in(Residence::Discarded) == 0 {
            self.queued.extend(self.host.take_sinks().map(QueuedCall::ReleaseOnHost));
        }
    }

    fn insert(&mut self, at: u64, handle: Handle, residence: Residence) {
        self.bytes[residence as usize] += handle.len();
        self.offloaded.extend((residence != Residence::Device).then_some(at));
        self.handles.insert(at, Entry { handle, residence, aliased_at: Vec::new() });
    }

    fn add_alias_mapping(&mut self, at: u64, primary: u64, id: AliasId) {
        self.alias_mappings.insert(at, (primary, id));
        self.handles.get_mut(&primary).expect("an alias maps only handles in service").aliased_at.push(at);
    }

    /// Forgets the handle at `at`, and returns it with its places in aliases. All stay mapped.
    fn remove(&mut self, at: u64) -> (Handle, Vec<(u64, AliasId)>) {
        let Entry { handle, residence, aliased_at } = self.handles.remove(&at).expect("a handle starts here");
        self.bytes[residence as usize] -= handle.len();
        self.offloaded.remove(&at);
        (handle, aliased_at.into_iter().filter_map(|at| Some((at, self.alias_mappings.remove(&at)?.1))).collect())
    }

    /// Queues the operations that give back the handle at `primary`, and returns the aliases that showed it.
    fn discard(&mut self, primary: Range) -> Vec<AliasId> {
        let (residence, mut broken) = (self.residence(primary.at), Vec::new());
        let DetachedHandle { handle, mappings, .. } = self.begin_release(primary, &mut broken);
        self.queued.extend(mappings.into_iter().map(QueuedCall::Unmap));
        self.dispose(handle, residence, false);
        broken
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
        "the pool unmapped some live memory to move it, and the driver will not map it again: {cause}. Its bytes are kept. \
         Use none of the pool's memory until a trim succeeds, which maps it again"
    ))
}
