//! Memory that others reach by its physical pages: another process, NCCL or a network card. They would keep the old pages,
//! so its handles are never replaced.

use super::state::State;
use crate::base::{Error, Range, Result, range};
use crate::ipc;

/// Its primary ranges, sorted and disjoint.
pub(super) fn ranges(State { backing, registered, .. }: &mut State) -> Vec<Range> {
    let Some(vmm) = backing.vmm() else { return Vec::new() };
    let named = ipc::ranges_in_use().into_iter().chain(registered.iter().copied());
    range::union(named.flat_map(|range| vmm.primary_ranges(range)))
}

pub(super) fn mark_registered(State { backing, registered, .. }: &mut State, address: u64, size: u64) -> Result<()> {
    let foreign = || Error::InvalidArgument(format!("{size} bytes at {address:#x} are not memory of this pool"));
    let range = Range { at: address, end: address.checked_add(size).filter(|_| size > 0).ok_or_else(foreign)? };
    if let Some(vmm) = backing.vmm() {
        let handles = |part| vmm.handles_over(part).filter_map(move |handle| handle.overlap(part));
        if vmm.primary_ranges(range).into_iter().flat_map(handles).map(Range::len).sum::<u64>() < size {
            return Err(foreign());
        }
        vmm.check_on_device(range)?;
    }
    registered.push(range);
    Ok(())
}

pub(super) fn unmark_registered(State { registered, .. }: &mut State, address: u64) -> Result<()> {
    let unknown = || Error::InvalidArgument(format!("no memory at {address:#x} is marked as registered"));
    registered.remove(registered.iter().rposition(|range| range.at == address).ok_or_else(unknown)?);
    Ok(())
}
