//! Another process's handles, side by side at addresses of our own.

use super::connection::Opened;
use super::message::unexpected;
use crate::base::{Error, Range, Result};
use crate::driver::{Device, Handle, Peer};

/// Dropping it unmaps it, so all work on it must be over by then.
pub(super) struct Mapping {
    device: Device,
    range: Range,
    handles: Vec<Handle>,
    /// The bytes at the start of the range that are mapped.
    mapped: u64,
}

impl Mapping {
    /// Maps the extent of `opened`, which is not empty. Each descriptor is closed as soon as it has been imported.
    pub fn new(device: &Device, opened: &Opened) -> Result<Self> {
        let (driver, len) = (device.driver(), opened.extent().len());
        let mut this = Self { device: device.clone(), range: driver.reserve(len)?, handles: Vec::new(), mapped: 0 };
        while this.mapped < len {
            for exported in opened.handles_from(this.mapped)? {
                if !(1..=len - this.mapped).contains(&exported.len) {
                    return Err(unexpected());
                }
                let handle = driver.import(exported).map_err(out_of_reach)?;
                // SAFETY: these addresses were reserved just now, and the handle fits in what is left of them.
                let mapped = unsafe { driver.map(this.range.at + this.mapped, &handle) }.map(|()| handle.len());
                this.handles.push(handle);
                this.mapped += mapped?;
            }
        }
        driver.grant(this.range, &[]).map_err(out_of_reach).map(|()| this)
    }

    pub fn address(&self) -> u64 {
        self.range.at
    }

    /// The memory may be on a third GPU, which `peer` cannot reach. It then stays closed to it, as it has to.
    pub fn share_with(&self, peer: Peer) {
        let _ = self.device.driver().grant(self.range, &[peer]);
    }
}

fn out_of_reach(cause: Error) -> Error {
    if !matches!(&cause, Error::Driver(error) if error.call.starts_with("cu")) || cause.is_device_full() {
        return cause;
    }
    Error::Unavailable(format!(
        "{cause}. Import the memory on the GPU that has it, or on a peer of that: CUDA_VISIBLE_DEVICES may number them \
         differently in the two processes"
    ))
}

impl Drop for Mapping {
    fn drop(&mut self) {
        let (driver, mut at) = (self.device.driver(), self.range.at);
        // SAFETY: the mappings, the handles and the addresses are ours alone, and out of use. Each goes only if all before
        // it have. What the driver refuses is left to the end of the process.
        let _ = unsafe {
            (self.handles.iter())
                .try_for_each(|handle| {
                    let range = Range::new(at, handle.len());
                    at = range.end;
                    if range.end <= self.range.at + self.mapped { driver.unmap(range) } else { Ok(()) }?;
                    driver.release(handle)
                })
                .and_then(|()| driver.unreserve(self.range))
        };
    }
}
