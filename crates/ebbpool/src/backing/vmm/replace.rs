//! Replacing handles that have live memory, at the same addresses: to split them, to take them off the device, or to bring
//! them back.
//!
//! It is all or nothing. Every new handle is made, and filled at scratch addresses, before any mapping changes, and the old
//! ones are released last. So the bytes are whole in one place at every step. The copies go in batches, and run while the
//! host makes later handles and swaps earlier ones.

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
    let (staged, batches, undo) = Default::default();
    let mut transaction = Transaction { vmm, stream, staged, batches, is_copying: false, undo };
    // SAFETY: the caller's contract.
    let done = unsafe { transaction.stage(all).and_then(|()| transaction.swap()) };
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
                let mut part = Part { range, residence, handle, was_spare, scratch: None };
                let has_contents = ![residence, self.vmm.residence(old.at)].contains(&Residence::Discarded);
                // SAFETY: the caller's contract.
                let queued = if has_contents { unsafe { self.copy_into(&mut part) } } else { Ok(()) };
                self.staged.last_mut().expect("it was pushed above").1.push(part);
                queued?;
                batch_bytes += range.len();
            }
        }
        Ok(())
    }

    unsafe fn copy_into(&mut self, part: &mut Part) -> Result<()> {
        let scratch = self.vmm.find_room(Zone::Aliases, part.range.len(), self.vmm.driver.device().page_size())?;
        // SAFETY: these addresses are vacant.
        unsafe { self.vmm.driver.memory_call().map(scratch.at, &part.handle) }?;
        self.vmm.zone_of(scratch).occupy(scratch);
        part.scratch = Some(scratch);
        self.vmm.grant(scratch)?;
        self.is_copying = true;
        // SAFETY: both ranges are mapped, and no other work uses them.
        unsafe { self.vmm.driver.memory_call().submit(Work::Copy { to: scratch.at, from: part.range }, self.stream) }
    }

    fn end_batch(&mut self) -> Result<()> {
        let event = self.vmm.driver.fence_call().create_event()?;
        let recorded = self.vmm.driver.fence_call().record(&event, self.stream);
        self.batches.push((self.staged.len(), event));
        recorded
    }

    /// Swaps each batch as soon as it is copied.
    unsafe fn swap(&mut self) -> Result<()> {
        let mut start = 0;
        for batch in 0..=self.batches.len() {
            let (end, copies) = match self.batches.get(batch) {
                Some((end, event)) => (*end, Await::Event(event)),
                None => (self.staged.len(), Await::Stream(self.stream)),
            };
            self.vmm.driver.fence_call().synchronize(copies)?;
            self.is_copying &= end < self.staged.len();
            // SAFETY: the caller's contract, and their copies are over.
            (std::mem::replace(&mut start, end)..end).try_for_each(|index| unsafe { self.swap_handle(index) })?;
        }
        Ok(())
    }

    /// Maps the parts wherever their old handle is mapped.
    unsafe fn swap_handle(&mut self, index: usize) -> Result<()> {
        let Self { vmm, staged, undo, .. } = self;
        let (old, parts) = &mut staged[index];
        for part in parts.iter_mut() {
            // SAFETY: only its copy has used these addresses.
            part.scratch.map_or(Ok(()), |scratch| unsafe { vmm.driver.memory_call().unmap(scratch) })?;
            part.scratch.take().inspect(|&scratch| vmm.vacate(scratch));
        }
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
        let Self { vmm, stream, staged, is_copying, undo, .. } = self;
        vmm.queued.extend(undo.into_iter().rev().chain(is_copying.then_some(QueuedCall::Synchronize(stream))));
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

/// Where `part` of the handle at `old` is, in the mapping at `base`.
fn shifted(part: Range, old: Range, base: u64) -> Range {
    Range::new(base + (part.at - old.at), part.len())
}
