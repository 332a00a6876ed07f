//! Replacing handles that have live memory, at the same addresses: to split them, to take them off the device, or to bring
//! them back.
//!
//! It is all or nothing. The old handles are only read, and are released last, so the bytes are whole in one place at every
//! step. The copies go in batches, and run while the host makes and swaps other handles.
//!
//! One side of each copy is at scratch addresses. Host pages are ten times slower to map, so that is the device's side: a
//! handle that leaves the device is swapped before its copy, and any other after.

use std::collections::BTreeMap;

use super::{AliasId, QueuedCall, Vmm, Zone, host_handles};
use crate::base::{Range, Result};
use crate::driver::{Await, Event, Handle, RawStream, Work};
use crate::policy::offload::{Replacement, Residence, lens_in};
use crate::tuning::COPY_BATCH_BYTES;

/// A new handle, and the primary addresses that it is for.
struct Part {
    range: Range,
    residence: Residence,
    handle: Handle,
    was_spare: bool,
    /// Where it is mapped for its copy.
    scratch: Option<Range>,
}

struct Transaction<'a> {
    vmm: &'a mut Vmm,
    stream: RawStream,
    /// Each old handle so far, with its parts.
    staged: Vec<(Range, Vec<Part>)>,
    /// By the address of a handle that leaves the device, where it is mapped for its copy.
    sources: BTreeMap<u64, Range>,
    /// For each batch but the last: where it ends in `staged`, and the end of its copies.
    batches: Vec<(usize, Event)>,
    is_copying: bool,
    /// The calls that would put the old mappings back, last first.
    undo: Vec<QueuedCall>,
}

/// Returns the aliases that showed the old handles. After an error, all is as it was.
///
/// # Safety
/// No work may use the handles' memory meanwhile, and none may ever use the pages that get no new handle. `stream` must
/// outlive this.
pub(crate) unsafe fn replace(vmm: &mut Vmm, all: &[Replacement], stream: RawStream) -> Result<Vec<AliasId>> {
    vmm.retry_queued()?;
    let (staged, sources, batches, undo) = Default::default();
    let mut transaction = Transaction { vmm, stream, staged, sources, batches, is_copying: false, undo };
    // SAFETY: the caller's contract.
    let done = unsafe { transaction.stage(all).and_then(|()| transaction.finish()) };
    for (_, event) in std::mem::take(&mut transaction.batches) {
        // One that the driver will not take back is no reason to fail.
        let _ = transaction.vmm.driver.fence_call().destroy_event(event);
    }
    match done {
        Ok(()) => Ok(transaction.commit()),
        Err(error) => transaction.roll_back().and(Err(error)),
    }
}

impl Transaction<'_> {
    /// Makes every new handle, and queues its copy.
    unsafe fn stage(&mut self, all: &[Replacement]) -> Result<()> {
        let mut missing: u64 = self.vmm.missing_host_handles(lens_in(Residence::Suspended, all)).iter().sum();
        // All at once, as a mapping takes far longer while a copy to the host is running.
        for old in all.iter().filter(|one| one.new.iter().any(|new| new.1 == Residence::Suspended)).map(|one| one.old) {
            if self.vmm.residence(old.at) == Residence::Device {
                let handle = self.vmm.handles[&old.at].handle.borrowed();
                let source = map_scratch(self.vmm, &handle)?;
                self.sources.insert(old.at, source);
                self.vmm.grant(source)?;
            }
        }
        let mut batch_bytes = 0;
        for Replacement { old, new } in all {
            if batch_bytes >= COPY_BATCH_BYTES {
                self.end_batch()?;
                batch_bytes = 0;
            }
            if batch_bytes == 0 {
                host_handles::check_room(&self.vmm.driver, missing)?;
            }
            self.staged.push((*old, Vec::new()));
            for &(range, residence) in new {
                let (handle, was_spare) = self.vmm.new_handle(range.len(), residence)?;
                missing -= if residence == Residence::Suspended && !was_spare { range.len() } else { 0 };
                let part = Part { range, residence, handle, was_spare, scratch: None };
                self.staged.last_mut().expect("it was pushed above").1.push(part);
                batch_bytes += range.len();
            }
            // SAFETY: the caller's contract.
            unsafe { self.copy(self.staged.len() - 1) }?;
        }
        Ok(())
    }

    /// Queues the copies from one old handle to its parts.
    unsafe fn copy(&mut self, index: usize) -> Result<()> {
        let old = self.staged[index].0;
        let source = self.sources.get(&old.at).copied();
        if source.is_some() {
            // SAFETY: the caller's contract.
            unsafe { self.swap_handle(index) }?;
        }
        let Self { vmm, staged, stream, is_copying, .. } = self;
        for part in &mut staged[index].1 {
            if [part.residence, vmm.residence(old.at)].contains(&Residence::Discarded) {
                continue;
            }
            let work = match source {
                Some(source) => Work::Copy { to: part.range.at, from: shifted(part.range, old, source.at) },
                None => {
                    let scratch = *part.scratch.insert(map_scratch(vmm, &part.handle)?);
                    vmm.grant(scratch)?;
                    Work::Copy { to: scratch.at, from: part.range }
                }
            };
            *is_copying = true;
            // SAFETY: both ranges are mapped, and no other work uses them.
            unsafe { vmm.driver.memory_call().submit(work, *stream) }?;
        }
        Ok(())
    }

    fn end_batch(&mut self) -> Result<()> {
        let event = self.vmm.driver.fence_call().create_event()?;
        let recorded = self.vmm.driver.fence_call().record(&event, self.stream);
        self.batches.push((self.staged.len(), event));
        recorded
    }

    /// Finishes each batch as soon as it is copied.
    unsafe fn finish(&mut self) -> Result<()> {
        let mut start = 0;
        for batch in 0..=self.batches.len() {
            let (end, copies) = match self.batches.get(batch) {
                Some((end, event)) => (*end, Await::Event(event)),
                None => (self.staged.len(), Await::Stream(self.stream)),
            };
            self.vmm.driver.fence_call().synchronize(copies)?;
            self.is_copying &= end < self.staged.len();
            // SAFETY: the caller's contract, and their copies are over.
            (std::mem::replace(&mut start, end)..end).try_for_each(|index| unsafe { self.finish_handle(index) })?;
        }
        Ok(())
    }

    unsafe fn finish_handle(&mut self, index: usize) -> Result<()> {
        let Self { vmm, staged, sources, .. } = self;
        let (old, parts) = &mut staged[index];
        // SAFETY: only its copies have used the scratch addresses. The rest is the caller's contract.
        unsafe {
            if let Some(&source) = sources.get(&old.at) {
                return unmap_scratch(vmm, source).map(|()| _ = sources.remove(&old.at));
            }
            for part in parts {
                part.scratch.map_or(Ok(()), |scratch| unmap_scratch(vmm, scratch))?;
                part.scratch = None;
            }
            self.swap_handle(index)
        }
    }

    /// Maps the parts wherever their old handle is mapped.
    unsafe fn swap_handle(&mut self, index: usize) -> Result<()> {
        let Self { vmm, staged, undo, .. } = self;
        let (old, parts) = &staged[index];
        for &base in vmm.handles[&old.at].aliased_at.iter().chain([&old.at]) {
            let mapping = Range::new(base, old.len());
            // SAFETY: it is one of our mappings, and no work uses it.
            unsafe { vmm.driver.memory_call().unmap(mapping) }?;
            undo.extend([QueuedCall::Grant(mapping), QueuedCall::Restore(base, old.at)]);
            for part in parts.iter() {
                let new = shifted(part.range, *old, base);
                // SAFETY: these addresses were unmapped just now.
                unsafe { vmm.driver.memory_call().map(new.at, &part.handle) }?;
                undo.push(QueuedCall::Withdraw(new));
                vmm.grant(new)?;
            }
        }
        Ok(())
    }

    fn commit(self) -> Vec<AliasId> {
        let (Self { vmm, staged, .. }, mut broken) = (self, Vec::new());
        for (old, parts) in staged {
            let residence = vmm.residence(old.at);
            let (handle, aliases) = vmm.remove(old.at);
            for base in aliases.iter().map(|&(at, _)| at).chain([old.at]) {
                vmm.vacate(Range::new(base, old.len()));
                parts.iter().map(|part| shifted(part.range, old, base)).for_each(|new| vmm.zone_of(new).occupy(new));
            }
            for Part { range, residence, handle, .. } in parts {
                vmm.insert(range.at, handle, residence);
                aliases.iter().for_each(|&(at, id)| vmm.add_alias_mapping(shifted(range, old, at).at, range.at, id));
            }
            vmm.dispose(handle, residence, vmm.keeps_host_memory && residence == Residence::Suspended);
            broken.extend(aliases.into_iter().map(|(_, id)| id));
        }
        vmm.release_unused_sinks();
        let _ = vmm.retry_queued();
        broken
    }

    /// Fails if live memory is left unmapped.
    fn roll_back(self) -> Result<()> {
        let Self { vmm, stream, staged, sources, is_copying, undo, .. } = self;
        vmm.queued.extend(is_copying.then_some(QueuedCall::Synchronize(stream)));
        vmm.queued.extend(undo.into_iter().rev().chain(sources.into_values().map(QueuedCall::Unmap)));
        for Part { residence, handle, was_spare, scratch, .. } in staged.into_iter().flat_map(|(_, parts)| parts) {
            vmm.queued.extend(scratch.map(QueuedCall::Unmap));
            vmm.dispose(handle, residence, was_spare);
        }
        vmm.release_unused_sinks();
        // Twice, as live memory may be unmapped.
        let _ = vmm.retry_queued();
        vmm.repair()
    }
}

/// The result has no access yet.
fn map_scratch(vmm: &mut Vmm, handle: &Handle) -> Result<Range> {
    let scratch = vmm.find_room(Zone::Aliases, handle.len(), vmm.driver.device().page_size())?;
    // SAFETY: these addresses are vacant.
    unsafe { vmm.driver.memory_call().map(scratch.at, handle) }?;
    vmm.zone_of(scratch).occupy(scratch);
    Ok(scratch)
}

/// # Safety
/// No work uses it any more.
unsafe fn unmap_scratch(vmm: &mut Vmm, scratch: Range) -> Result<()> {
    // SAFETY: the caller's contract.
    unsafe { vmm.driver.memory_call().unmap(scratch) }.map(|()| vmm.vacate(scratch))
}

/// Where `part` of the handle at `old` is, in the mapping at `base`.
fn shifted(part: Range, old: Range, base: u64) -> Range {
    Range::new(base + (part.at - old.at), part.len())
}
