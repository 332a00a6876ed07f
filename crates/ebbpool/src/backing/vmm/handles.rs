//! The driver calls that create and release handles. They touch no shared state, and so need no lock.

use super::host_handles;
use crate::base::{Range, Result};
use crate::driver::{CountedDriver, Handle, Peer};

/// A growth under way. Its addresses are no longer vacant.
pub(crate) struct NewHandles {
    pub range: Range,
    pub handle_len: u64,
    pub shareable: bool,
    pub on_host: bool,
    pub peers: Vec<Peer>,
    /// Those created so far, each with its address.
    pub created: Vec<(u64, Handle)>,
    /// How many of those are mapped.
    pub mapped: usize,
}

/// Stops at the first failure.
pub(crate) fn create(driver: &CountedDriver, new: &mut NewHandles) -> Result<()> {
    for at in (new.range.at..new.range.end).step_by(new.handle_len as usize) {
        let len = new.handle_len.min(new.range.end - at);
        let handle = if new.on_host {
            host_handles::create(driver, len)
        } else {
            driver.memory_call().create(len, new.shareable)
        }?;
        // SAFETY: these addresses were vacant, and are set aside for this growth.
        let mapped = unsafe { driver.memory_call().map(at, &handle) };
        new.created.push((at, handle));
        mapped?;
        new.mapped += 1;
    }
    driver.memory_call().grant(new.range, &new.peers)
}

/// A release under way. The handle still counts as held, and its addresses as taken.
pub(crate) struct DetachedHandle {
    pub handle: Handle,
    /// Its places in aliases, and last its primary range.
    pub mappings: Vec<Range>,
    /// How many of the unmappings and the release are done.
    pub done: usize,
}

/// Stops at the first failure.
///
/// # Safety
/// All work on the handle's memory must be over, and there must be no more.
pub(crate) unsafe fn release(driver: &CountedDriver, old: &mut DetachedHandle) -> Result<()> {
    while old.done <= old.mappings.len() {
        // SAFETY: the caller's contract. The release comes after the last unmapping.
        unsafe {
            match old.mappings.get(old.done) {
                Some(&mapping) => driver.memory_call().unmap(mapping)?,
                None => driver.memory_call().release(&old.handle)?,
            }
        }
        old.done += 1;
    }
    Ok(())
}
