//! The body of the sources that make one driver allocation for each block.
//!
//! Memory goes back only once the freeing stream has finished, so a new block never has an earlier user.

use crate::backend::{Await, Kind};
use crate::block::{Block, FreeError};
use crate::device::Device;
use crate::error::Result;
use crate::range::Range;
use crate::stream::Stream;

use super::ledger::Ledger;

pub(super) struct Whole {
    pub ledger: Ledger<Range>,
    kind: Kind,
}

impl Whole {
    pub fn new(device: &Device, kind: Kind) -> Result<Self> {
        Ok(Self { ledger: Ledger::new(device, !kind.is_on_host())?, kind })
    }

    pub fn allocate(&self, size: u64, align: u64, stream: &Stream) -> Result<Block> {
        let device = &self.ledger.device;
        self.ledger.allocate(size, align, stream, |request| {
            // Refuses a capturing stream, whose capture the allocation would end.
            device.driver().identify(stream.driver_stream())?;
            let room = match self.kind {
                Kind::Device => device.capacity(),
                Kind::Managed => device.memory()?.free_bytes,
                Kind::Pinned | Kind::System => u64::MAX,
            };
            if request.padded() > room {
                return Err(self.ledger.refusal(size));
            }
            device.driver().allocate(self.kind, request.padded()).map(|range| request.within(range, range))
        })
    }

    pub fn free(&self, block: Block, stream: &Stream) -> Result<(), FreeError> {
        let driver = self.ledger.device.driver();
        self.ledger.free(block, stream, |&range| {
            driver.identify(stream.driver_stream())?;
            stream.synchronize()?;
            // SAFETY: the range is ours, and all work on it was ordered before the point that the stream has passed.
            let free = || unsafe { driver.free(self.kind, range) };
            if self.kind == Kind::System { free() } else { self.ledger.device.captures().outside(free) }
        })
    }
}

impl Drop for Whole {
    fn drop(&mut self) {
        let Some(left) = self.ledger.drain().ok().filter(|left| !left.is_empty()) else { return };
        let (device, kind) = (self.ledger.device.clone(), self.kind);
        self.ledger.device.captures().when_over(Box::new(move || {
            // SAFETY: the range is ours, and the device has finished. There is nobody left to tell of a failure.
            let free = |&range| drop(unsafe { device.driver().free(kind, range) });
            let free_all = || device.driver().synchronize(Await::Device).map(|()| left.iter().for_each(free));
            device.captures().outside(free_all).is_ok()
        }));
    }
}

/// Makes a resource of a tuple struct around a [`Whole`].
macro_rules! whole_source {
    ($source:ident) => {
        // SAFETY: each block lies in an allocation of its own, which is freed only after the freeing stream's work.
        // The ledger turns other resources' blocks away.
        unsafe impl $crate::Resource for $source {
            fn device(&self) -> &$crate::Device {
                &self.0.ledger.device
            }

            fn allocate_aligned(&self, size: u64, align: u64, stream: &$crate::Stream) -> Result<$crate::Block> {
                self.0.allocate(size, align, stream)
            }

            fn free(&self, block: $crate::Block, stream: &$crate::Stream) -> Result<(), $crate::FreeError> {
                self.0.free(block, stream)
            }

            fn trim_with(&self, _: u64, _: $crate::Wait) -> Result<$crate::Trimmed> {
                self.0.ledger.device.process().check().map(|()| $crate::Trimmed::default())
            }
        }

        impl std::fmt::Debug for $source {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                self.0.ledger.describe(stringify!($source), f)
            }
        }
    };
}

pub(super) use whole_source;
