//! Handles in host memory that back no address of their own: spare ones for the next suspend, and the sinks.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;

use crate::base::{Error, OutOfMemory, Result};
use crate::driver::{CountedDriver, Handle};
use crate::tuning::{HOST_HEADROOM_BYTES, HOST_HEADROOM_DIVISOR};

/// Both are kept by length.
#[derive(Default)]
pub(super) struct HostHandles {
    spare: BTreeMap<u64, Vec<Handle>>,
    sinks: BTreeMap<u64, Handle>,
}

impl HostHandles {
    pub fn spare_bytes(&self) -> u64 {
        self.spare.values().flatten().map(Handle::len).sum()
    }

    pub fn add_spare(&mut self, handle: Handle) {
        self.spare.entry(handle.len()).or_default().push(handle);
    }

    pub fn take_spare(&mut self, len: u64) -> Option<Handle> {
        self.spare.get_mut(&len)?.pop()
    }

    /// Those of `lens` that have no spare handle, and spare ones of other lengths to release in their place. So a heap that
    /// changes between suspends does not pile up host memory.
    pub fn missing(&mut self, lens: impl Iterator<Item = u64>) -> (Vec<u64>, Vec<Handle>) {
        let (mut matched, mut missing) = (Vec::new(), Vec::new());
        lens.for_each(|len| self.take_spare(len).map_or_else(|| missing.push(len), |handle| matched.push(handle)));
        let (mut owed, mut useless) = (missing.iter().sum::<u64>(), Vec::new());
        for handles in self.spare.values_mut() {
            while let Some(handle) = handles.pop_if(|_| owed > 0) {
                owed = owed.saturating_sub(handle.len());
                useless.push(handle);
            }
        }
        matched.into_iter().for_each(|handle| self.add_spare(handle));
        (missing, useless)
    }

    /// The sink of this length, which is made on first use. The result must be unmapped before `take_sinks`.
    pub fn sink(&mut self, driver: &CountedDriver, len: u64) -> Result<Handle> {
        if let Entry::Vacant(new) = self.sinks.entry(len) {
            new.insert(check_room(driver, len).and_then(|()| create(driver, len))?);
        }
        Ok(self.sinks[&len].borrowed())
    }

    pub fn take_spares(&mut self) -> impl Iterator<Item = Handle> + use<> {
        std::mem::take(&mut self.spare).into_values().flatten()
    }

    pub fn take_sinks(&mut self) -> impl Iterator<Item = Handle> + use<> {
        std::mem::take(&mut self.sinks).into_values()
    }
}

/// Fails unless the host can spare `bytes`. Others take memory too, so a long job asks again as it goes.
pub(crate) fn check_room(driver: &CountedDriver, bytes: u64) -> Result<()> {
    let available = (bytes > 0).then(|| driver.device().driver().host_memory()).flatten();
    let need = bytes + bytes / HOST_HEADROOM_DIVISOR + HOST_HEADROOM_BYTES;
    if available.is_some_and(|available| available < need) { Err(host_full(bytes, available)) } else { Ok(()) }
}

/// A lack of memory is the host's, and not taken for the device's.
pub(crate) fn create(driver: &CountedDriver, len: u64) -> Result<Handle> {
    let created = driver.memory_call().create_on_host(len);
    created.map_err(|error| if error.is_device_full() { host_full(len, None) } else { error })
}

fn host_full(bytes: u64, available: Option<u64>) -> Error {
    OutOfMemory { host_free_bytes: Some(available.unwrap_or(0)), ..OutOfMemory::new(bytes) }.into()
}
