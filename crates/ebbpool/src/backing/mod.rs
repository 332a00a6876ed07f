//! All the memory that a pool holds, as *segments*: handles that it maps itself, or chunks from an upstream. A segment
//! comes and goes only whole. Knows nothing of what is live in them.
//!
//! Growth and release each have three steps: `begin`, `run` and `commit`. The middle one makes the slow calls, and needs
//! no lock. Meanwhile the memory is *in flight*, and counts against the limit. Releases and an upstream's growth run it
//! unlocked. Pages grow with the state lock held.

mod chunks;
mod upstream;
mod vmm;

use std::sync::Arc;

use chunks::Chunks;
pub(crate) use upstream::Upstream;
use vmm::handles::{self, DetachedHandle, NewHandles};
use vmm::replace;
pub(crate) use vmm::{AliasId, Vmm, Zone, host_handles};

use crate::base::{Error, Range, Result, range};
use crate::driver::{CountedDriver, Memory, RawStream};
use crate::policy::offload::{Replacement, Residence, lens_in};
use crate::policy::{Class, ClassLimits, Config};
use crate::resource::Block;
use crate::stream::Stream;

enum Store {
    Pages(Box<Vmm>),
    Chunks(Chunks, Arc<Upstream>),
}

pub(crate) struct Backing {
    store: Store,
    driver: Arc<CountedDriver>,
    /// What is left of the initial size, which is released only on request.
    floor: u64,
    /// What was held and what the device had free, together, when it was last asked.
    reachable: u64,
    growing: u64,
    releasing: u64,
    totals: Totals,
}

#[derive(Clone, Copy, Default)]
pub(crate) struct Totals {
    pub peak_held: u64,
    /// The most that has been held and offloaded together, which bounds what has been live.
    pub peak_mapped: u64,
    pub peak_spilled: u64,
    pub grown: u64,
    pub released: u64,
    /// The held bytes of the small class.
    pub small_bytes: u64,
    pub pages_moved: u64,
    /// Goes up whenever a chunk is added, a release ends or a handle is replaced.
    pub changes: u64,
}

/// What to grow by.
#[derive(Clone, Copy)]
pub(crate) struct GrowthPlan {
    pub class: Class,
    pub len: u64,
    /// What to ask of an upstream that refuses `len`.
    pub min_len: u64,
    pub align: u64,
    /// The end of the segment to extend, which has that much room.
    pub at: Option<u64>,
    pub handle_len: u64,
}

pub(crate) struct Growth {
    plan: GrowthPlan,
    memory: NewMemory,
    outcome: Result<()>,
}

enum NewMemory {
    Handles(NewHandles, Arc<CountedDriver>),
    Chunk(Option<Block>, Arc<Upstream>),
}

impl Growth {
    /// An upstream is foreign code, so then `run` must be called with no lock held.
    pub fn calls_upstream(&self) -> bool {
        matches!(self.memory, NewMemory::Chunk(..))
    }

    /// A chunk is ordered on `stream`. With none, and for pages, no queued work uses the new memory.
    pub fn run(&mut self, stream: Option<&Stream>) {
        let GrowthPlan { len, min_len, align, .. } = self.plan;
        self.outcome = match &mut self.memory {
            NewMemory::Handles(new, driver) => handles::create(driver, new),
            NewMemory::Chunk(chunk, upstream) => match upstream.allocate(len, align, stream) {
                Ok(None) if min_len < len => upstream.allocate(min_len, align, stream),
                answer => answer,
            }
            .map(|block| *chunk = block),
        };
    }
}

pub(crate) struct Releasing(Vec<(Range, Class, OldMemory)>);

enum OldMemory {
    Handle(DetachedHandle, Arc<CountedDriver>),
    Chunk(Option<Block>, Arc<Upstream>),
}

impl Releasing {
    /// # Safety
    /// All work on the segments must be over, or for chunks be ordered before this point on `stream`.
    pub unsafe fn run(&mut self, stream: Option<&Stream>) -> Result<()> {
        self.0.iter_mut().try_fold(Ok(()), |earlier, (.., memory)| match memory {
            // SAFETY: the caller's contract.
            OldMemory::Handle(old, driver) => unsafe { handles::release(driver, old) }.map(Ok),
            OldMemory::Chunk(chunk, upstream) => Ok(upstream.free(chunk, stream).and(earlier)),
        })?
    }
}

impl Backing {
    /// With no `upstream`, it maps pages.
    pub fn new(driver: Arc<CountedDriver>, upstream: Option<Upstream>, most: u64, shareable: bool, floor: u64) -> Self {
        let store = match upstream {
            Some(upstream) => Store::Chunks(Chunks::default(), Arc::new(upstream)),
            None => Store::Pages(Box::new(Vmm::new(driver.clone(), most, shareable))),
        };
        Self { store, driver, floor, reachable: u64::MAX, growing: 0, releasing: 0, totals: Totals::default() }
    }

    pub fn vmm(&mut self) -> Option<&mut Vmm> {
        if let Store::Pages(vmm) = &mut self.store { Some(vmm) } else { None }
    }

    /// As `vmm`, for an operation that only a pool of pages comes to.
    pub fn pages(&mut self) -> &mut Vmm {
        self.vmm().expect("chunks are never remapped")
    }

    pub fn upstream(&self) -> Option<&Arc<Upstream>> {
        if let Store::Chunks(_, upstream) = &self.store { Some(upstream) } else { None }
    }

    pub fn held(&self) -> u64 {
        match &self.store {
            Store::Pages(vmm) => vmm.held(),
            Store::Chunks(chunks, _) => chunks.bytes() + self.releasing,
        }
    }

    /// The bytes of the handles in service there.
    pub fn bytes_in(&self, residence: Residence) -> u64 {
        if let Store::Pages(vmm) = &self.store { vmm.bytes_in(residence) } else { 0 }
    }

    /// The bytes of the segments that are off the device, and so not held.
    pub fn offloaded(&self) -> u64 {
        [Residence::Spilled, Residence::Suspended, Residence::Discarded].map(|place| self.bytes_in(place)).iter().sum()
    }

    /// The addresses of those in one of `places`, sorted and joined.
    pub fn offloaded_ranges(&self, places: &[Residence]) -> Vec<Range> {
        let Store::Pages(vmm) = &self.store else { return Vec::new() };
        range::merged(vmm.offloaded_handles().filter(|handle| places.contains(&vmm.residence(handle.at))))
    }

    pub fn residence(&self, segment: Range) -> Residence {
        if let Store::Pages(vmm) = &self.store { vmm.residence(segment.at) } else { Residence::Device }
    }

    pub fn totals(&self) -> Totals {
        self.totals
    }

    pub fn reset_peak(&mut self) {
        (self.totals.peak_held, self.totals.peak_mapped) = (0, 0);
        self.totals.peak_spilled = self.bytes_in(Residence::Spilled);
        self.note_peaks();
    }

    pub fn floor(&self) -> u64 {
        self.floor
    }

    pub fn lower_floor(&mut self, bytes: u64) {
        self.floor = self.floor.min(bytes);
    }

    /// The bytes that are on their way in.
    pub fn growing(&self) -> u64 {
        self.growing
    }

    /// How much more may be held under `ceiling`.
    pub fn room_under(&self, ceiling: u64) -> u64 {
        ceiling.saturating_sub(self.held() + self.growing)
    }

    /// As `room_under`, with `headroom` left on the device. That is asked only if there could be `need` bytes.
    pub fn room_for(&mut self, need: u64, ceiling: u64, headroom: u64) -> Result<u64> {
        let allowed = self.room_under(ceiling);
        if allowed < need || self.upstream().is_some() {
            return Ok(allowed);
        }
        Ok(allowed.min(self.device_memory()?.free_bytes.saturating_sub(headroom)))
    }

    /// How far the segment that ends at `address` could be extended for `class`. A chunk cannot be.
    pub fn room_at(&self, class: Class, address: u64) -> u64 {
        if let Store::Pages(vmm) = &self.store { vmm.room_at(class.into(), address) } else { 0 }
    }

    /// By how much more than `bytes` will be held once the releases in flight are over.
    pub fn excess_over(&self, bytes: u64) -> u64 {
        (self.held() - self.releasing).saturating_sub(bytes)
    }

    pub fn device_memory(&mut self) -> Result<Memory> {
        let memory = self.driver.memory_call().memory()?;
        self.reachable = memory.free_bytes.saturating_add(self.held());
        Ok(memory)
    }

    /// The most that could be held under `limit`, as far as is known with no driver call.
    pub fn capacity(&self, limit: Option<u64>) -> u64 {
        limit.unwrap_or(self.driver.device().total_bytes()).min(self.reachable)
    }

    pub fn class_limits(&self, config: &Config, demand: u64) -> ClassLimits {
        match self.store {
            Store::Pages(_) => config.class_limits(self.capacity(Some(config.hard_limit)), demand),
            Store::Chunks(..) => ClassLimits::PLAIN,
        }
    }

    /// The segments that overlap `range`, highest first.
    pub fn segments_over(&self, range: Range) -> impl Iterator<Item = Range> {
        let (handles, chunks) = match &self.store {
            Store::Pages(vmm) => (Some(vmm.handles_over(range)), None),
            Store::Chunks(chunks, _) => (None, Some(chunks.over(range))),
        };
        handles.into_iter().flatten().chain(chunks.into_iter().flatten())
    }

    pub fn segments_on_device(&self) -> impl Iterator<Item = Range> {
        self.segments_over(Range::ALL).filter(|&segment| self.residence(segment) == Residence::Device)
    }

    /// The segments that lie wholly in `ranges`, highest first.
    pub fn segments_in(&self, ranges: impl IntoIterator<Item = Range>) -> Vec<Range> {
        let inside = |run: Range| self.segments_over(run).filter(move |&segment| run.overlap(segment) == Some(segment));
        range::merged(ranges).into_iter().rev().flat_map(inside).collect()
    }

    /// The segment that has the byte at `address`, which is held.
    pub fn segment_at(&self, address: u64) -> Range {
        self.segments_over(Range::new(address, 1)).next().expect("the address is held")
    }

    /// The class that a segment was added for.
    pub fn class_of(&self, segment: Range) -> Class {
        match &self.store {
            Store::Pages(vmm) if vmm.is_in(Zone::Small, segment.at) => Class::Small,
            Store::Pages(_) => Class::Large,
            Store::Chunks(chunks, _) => chunks.class_of(segment),
        }
    }

    pub fn begin_growth(&mut self, plan: GrowthPlan) -> Result<Growth> {
        let memory = match &mut self.store {
            Store::Pages(vmm) => {
                let anywhere = || vmm.find_room(plan.class.into(), plan.len, plan.align);
                let range = plan.at.map_or_else(anywhere, |at| Ok(Range::new(at, plan.len)))?;
                NewMemory::Handles(vmm.begin_growth(range, plan.handle_len), self.driver.clone())
            }
            Store::Chunks(_, upstream) => NewMemory::Chunk(None, upstream.clone()),
        };
        self.growing += plan.len;
        Ok(Growth { plan, memory, outcome: Ok(()) })
    }

    /// The new range, or `None` if there was no memory for it. Another process may get there first, and the driver keeps
    /// some of what it calls free.
    pub fn commit_growth(&mut self, Growth { plan, memory, outcome }: Growth) -> Result<Option<Range>> {
        self.growing -= plan.len;
        let range = match (&mut self.store, memory) {
            (Store::Pages(vmm), NewMemory::Handles(new, _)) => {
                let range = new.range;
                vmm.commit_growth(new, outcome.is_ok());
                if outcome.as_ref().is_err_and(Error::is_device_full) {
                    return Ok(None);
                }
                outcome.map(|()| range)?
            }
            (Store::Chunks(chunks, _), NewMemory::Chunk(Some(block), _)) => {
                self.totals.changes += 1;
                chunks.add(block, plan.class)
            }
            _ => return outcome.map(|()| None),
        };
        self.note_peaks();
        self.totals.grown += range.len();
        self.totals.small_bytes += if plan.class == Class::Small { range.len() } else { 0 };
        Ok(Some(range))
    }

    /// Takes `segments` out of service, and adds the aliases that show them to `broken`.
    pub fn begin_release(&mut self, segments: &[Range], broken: &mut Vec<AliasId>) -> Result<Releasing> {
        self.retry_queued()?;
        self.releasing += range::total(segments);
        let detach = |&segment: &Range| {
            let class = self.class_of(segment);
            let memory = match &mut self.store {
                Store::Pages(vmm) => OldMemory::Handle(vmm.begin_release(segment, broken), self.driver.clone()),
                Store::Chunks(chunks, upstream) => OldMemory::Chunk(Some(chunks.remove(segment)), upstream.clone()),
            };
            (segment, class, memory)
        };
        Ok(Releasing(segments.iter().map(detach).collect()))
    }

    /// Returns the bytes that went, and calls `kept` for each segment that is in service again.
    pub fn commit_release(&mut self, release: Releasing, mut kept: impl FnMut(Class, Range)) -> u64 {
        let mut bytes = 0;
        self.totals.changes += u64::from(!release.0.is_empty());
        for (segment, class, memory) in release.0 {
            self.releasing -= segment.len();
            let back = match (&mut self.store, memory) {
                (Store::Pages(vmm), OldMemory::Handle(old, _)) => (!vmm.commit_release(old)).then_some(segment),
                (Store::Chunks(chunks, _), OldMemory::Chunk(Some(block), _)) => Some(chunks.add(block, class)),
                _ => None,
            };
            match back {
                Some(segment) => kept(class, segment),
                None => bytes += self.count_release(class, segment.len()),
            }
        }
        bytes
    }

    fn count_release(&mut self, class: Class, len: u64) -> u64 {
        self.totals.released += len;
        self.totals.small_bytes -= if class == Class::Small { len } else { 0 };
        len
    }

    /// As [`Vmm::map_alias`]. Only pages can be remapped.
    pub fn map_alias(&mut self, sources: &[Range], align: u64) -> Result<(AliasId, Range)> {
        let alias = self.pages().map_alias(sources, align)?;
        self.totals.pages_moved += alias.1.len() / self.driver.device().page_size();
        Ok(alias)
    }

    /// Puts new handles in the place of old ones, all or none, and returns the aliases that showed those. Only pages can be
    /// replaced.
    ///
    /// # Safety
    /// As for [`replace::replace`].
    pub unsafe fn replace(&mut self, all: &[Replacement], stream: RawStream) -> Result<Vec<AliasId>> {
        let on_device =
            |one: &Replacement| if self.residence(one.old) == Residence::Device { one.old.len() } else { 0 };
        let (before, old) = (self.held(), all.iter().map(on_device).collect::<Vec<_>>());
        // SAFETY: the caller's contract.
        let broken = unsafe { replace::replace(self.pages(), all, stream) }?;
        self.totals.peak_held = self.totals.peak_held.max(before + lens_in(Residence::Device, all).sum::<u64>());
        self.totals.changes += 1;
        for (one, old) in all.chunks(1).zip(old) {
            let (class, new) = (self.class_of(one[0].old), lens_in(Residence::Device, one).sum::<u64>());
            self.count_release(class, old.saturating_sub(new));
            self.totals.small_bytes += if class == Class::Small { new.saturating_sub(old) } else { 0 };
        }
        self.lower_floor(self.held());
        Ok(broken)
    }

    /// Adds host pages as `plan` says, anywhere. Only a pool of pages can.
    pub fn spill(&mut self, GrowthPlan { class, len, align, handle_len, .. }: GrowthPlan) -> Result<Range> {
        let vmm = self.pages();
        let range = vmm.find_room(class.into(), len, align)?;
        vmm.spill(range, handle_len)?;
        self.totals.peak_spilled = self.totals.peak_spilled.max(self.bytes_in(Residence::Spilled));
        self.note_peaks();
        Ok(range)
    }

    /// As [`Vmm::release_offloaded`], whose contract it has.
    pub unsafe fn release_offloaded(&mut self, segments: &[Range]) -> Result<Vec<AliasId>> {
        self.retry_queued()?;
        // SAFETY: the caller's contract.
        Ok(unsafe { self.pages().release_offloaded(segments) })
    }

    fn note_peaks(&mut self) {
        self.totals.peak_held = self.totals.peak_held.max(self.held());
        self.totals.peak_mapped = self.totals.peak_mapped.max(self.held() + self.offloaded());
    }

    /// Makes again the calls that the driver has refused.
    pub fn retry_queued(&mut self) -> Result<()> {
        self.vmm().map_or(Ok(()), Vmm::retry_queued)
    }

    /// Fails while a failed replacement has left live memory unmapped.
    pub fn repair(&mut self) -> Result<()> {
        self.vmm().map_or(Ok(()), Vmm::repair)
    }

    /// The held bytes that are in no segment, as they are on their way out.
    pub fn out_of_service(&self) -> u64 {
        self.releasing + if let Store::Pages(vmm) = &self.store { vmm.unreleased() } else { 0 }
    }

    pub fn bookkeeping_bytes(&self) -> usize {
        match &self.store {
            Store::Pages(vmm) => vmm.bookkeeping_bytes(),
            Store::Chunks(chunks, _) => chunks.bookkeeping_bytes(),
        }
    }
}
