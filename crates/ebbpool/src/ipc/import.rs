//! Imports: opening another process's memory, and closing it once this one's work on it is over.

use std::collections::HashMap;
use std::iter::once;
use std::mem::ManuallyDrop;
use std::sync::{Arc, Weak};

use super::connection::Opened;
use super::handle::{Address, IpcHandle};
use super::mapping::Mapping;
use crate::base::{Error, Mutex, Range, Result, locked};
use crate::driver::{CountedDriver, Device};
use crate::resource::{After, Block, FreeError, Resource, Trimmed, Wait};
use crate::stream::Stream;

/// One pool's imports. They take none of its memory, but its peers can use them too.
pub(crate) struct Importer {
    device: Device,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    peers: Vec<Device>,
    /// By exporter, epoch and extent, so that memory in the same handles is mapped once. The extent alone would not do, as
    /// the exporter may free what a legacy IPC handle names while that is open here.
    mappings: HashMap<(Address, u64, Range), Weak<Mapping>>,
    /// At this many entries, the dead ones are removed.
    sweep_at: usize,
}

impl Importer {
    pub fn new(device: &Device) -> Arc<Self> {
        Arc::new(Self { device: device.clone(), state: Mutex::default() })
    }

    /// Also returns the addresses of the memory, which is ready for any stream, unless `check` refuses them. A failure
    /// leaves the export as it was.
    pub fn import(
        self: &Arc<Self>,
        handle: IpcHandle,
        check: impl FnOnce(Range) -> Result<()>,
    ) -> Result<(Import, Range)> {
        self.device.process().check()?;
        let (theirs, ours) = (handle.backend, self.device.backend());
        if theirs != ours {
            let why = format!("the IPC handle is for memory of the {theirs} backend, but this pool is on {ours}");
            return Err(Error::InvalidArgument(why));
        }
        let opened = Opened::new(handle)?;
        let (range, extent) = (opened.range(), opened.extent());
        let mapping = (extent.len() > 0).then(|| self.map(handle, &opened)).transpose()?;
        let address = mapping.as_ref().map_or(0, |mapping| mapping.address() + (range.at - extent.at));
        let (open, range) = (Open { _mapping: mapping, opened }, Range::new(address, range.len()));
        check(range)?;
        open.opened.await_earlier_work()?;
        Ok((Import { importer: self.clone(), open: Some(open) }, range))
    }

    fn map(&self, handle: IpcHandle, opened: &Opened) -> Result<Arc<Mapping>> {
        let key = (handle.address, handle.epoch, opened.extent());
        if let Some(known) = locked(&self.state).mappings.get(&key).and_then(Weak::upgrade) {
            return Ok(known);
        }
        let new = Arc::new(Mapping::new(&self.device, opened)?);
        let State { peers, mappings, sweep_at } = &mut *locked(&self.state);
        peers.iter().for_each(|peer| new.share_with(peer.driver().as_peer()));
        if mappings.len() >= *sweep_at {
            mappings.retain(|_, mapping| mapping.strong_count() > 0);
            *sweep_at = 2 * mappings.len() + 16;
        }
        // Another thread may have mapped the same meanwhile.
        let entry = mappings.entry(key).or_default();
        let mapping = entry.upgrade().unwrap_or(new);
        *entry = Arc::downgrade(&mapping);
        Ok(mapping)
    }

    /// Lets `peer` use the imports, present and future.
    pub fn share_with(&self, peer: &Device) {
        let State { peers, mappings, .. } = &mut *locked(&self.state);
        if !peers.contains(peer) {
            peers.push(peer.clone());
            mappings.values().filter_map(Weak::upgrade).for_each(|mapping| mapping.share_with(peer.driver().as_peer()));
        }
    }

    /// Waits for every stream that can reach an import, as `cudaFree` does, which ends no capture.
    fn synchronize(&self) -> Result<()> {
        let peers = locked(&self.state).peers.clone();
        let wait = |device: Device| {
            let driver = CountedDriver::new(device);
            // A reset has ended the work.
            driver
                .synchronize_as_free()
                .or_else(|error| if driver.device().driver().was_reset() { Ok(()) } else { Err(error) })
        };
        once(self.device.clone()).chain(peers).try_for_each(wait)
    }
}

/// The mapping goes first, as the exporter may then put other handles at its extent.
struct Open {
    _mapping: Option<Arc<Mapping>>,
    opened: Opened,
}

/// The resource of a buffer from [`Pool::import_ipc`](crate::Pool::import_ipc). It allocates nothing.
///
/// Dropping it waits for all the work on the device, unmaps the memory, and tells the exporter. During an
/// [announced](Device::announce_capture) capture, that is put off to its end.
pub struct Import {
    importer: Arc<Importer>,
    open: Option<Open>,
}

impl Drop for Import {
    fn drop(&mut self) {
        // Unless the wait succeeds, the memory may be in use, and stays open until the process ends.
        let (importer, mut open) = (self.importer.clone(), ManuallyDrop::new(self.open.take()));
        if !importer.device.is_inherited() {
            let close = move || importer.synchronize().map(|()| drop(open.take())).is_ok();
            self.importer.device.captures().when_over(Box::new(close));
        }
    }
}

// SAFETY: it hands out no block, and its frees do nothing.
unsafe impl Resource for Import {
    fn device(&self) -> &Device {
        &self.importer.device
    }

    fn allocate_aligned(&self, _: u64, _: u64, _: &Stream) -> Result<Block> {
        Err(Error::InvalidArgument("imported memory cannot grow: copy it to a buffer of a pool".into()))
    }

    fn free(&self, _: Block, _: &Stream) -> Result<(), FreeError> {
        Ok(())
    }

    fn free_after(&self, _: Block, _: &Stream, _: After<'_>) -> Result<(), FreeError> {
        Ok(())
    }

    fn trim_with(&self, _: u64, _: Wait) -> Result<Trimmed> {
        Ok(Trimmed::default())
    }
}

impl std::fmt::Debug for Import {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Import").field("device", self.device()).finish_non_exhaustive()
    }
}
