//! The body of the sources that make one driver allocation for each block.
//!
//! Memory goes back only once the freeing stream has finished, so a new block never has an earlier user.

use crate::base::{Range, Result};
use crate::driver::{Await, Device, Kind};
use crate::resource::{Block, FreeError};
use crate::stream::Stream;

use super::live_blocks::LiveBlocks;

pub(super) struct PlainSource {
    live_blocks: LiveBlocks<Range>,
    kind: Kind,
}

impl PlainSource {
    pub fn new(device: &Device, kind: Kind) -> Result<Self> {
        Ok(Self { live_blocks: LiveBlocks::new(device, !kind.is_on_host())?, kind })
    }

    pub fn live_blocks(&self) -> &LiveBlocks<Range> {
        &self.live_blocks
    }

    pub fn allocate(&self, size: u64, align: u64, stream: &Stream) -> Result<Block> {
        let device = self.live_blocks.device();
        self.live_blocks.allocate(size, align, stream, |request| {
            // Refuses a capturing stream, whose capture the allocation would end.
            device.driver().identify(stream.driver_stream())?;
            let room = match self.kind {
                Kind::Device => device.capacity(),
                Kind::Managed => device.memory()?.free_bytes,
                Kind::Pinned | Kind::System => u64::MAX,
            };
            if request.padded() > room {
                return Err(self.live_blocks.refusal(size));
            }
            device.driver().allocate(self.kind, request.padded()).map(|range| request.within(range, range))
        })
    }

    pub fn free(&self, block: Block, stream: &Stream) -> Result<(), FreeError> {
        let driver = self.live_blocks.device().driver();
        self.live_blocks.free(block, stream, |&range| {
            driver.identify(stream.driver_stream())?;
            stream.synchronize()?;
            // SAFETY: the range is ours, and all work on it was ordered before the point that the stream has passed.
            let free = || unsafe { driver.free(self.kind, range) };
            if self.kind == Kind::System { free() } else { self.live_blocks.device().captures().outside(free) }
        })
    }
}

impl Drop for PlainSource {
    fn drop(&mut self) {
        let Some(left) = self.live_blocks.drain().ok().filter(|left| !left.is_empty()) else { return };
        let (device, kind) = (self.live_blocks.device().clone(), self.kind);
        self.live_blocks.device().captures().when_over(Box::new(move || {
            // SAFETY: the range is ours, and the device has finished. There is nobody left to tell of a failure.
            let free = |&range| drop(unsafe { device.driver().free(kind, range) });
            let free_all = || device.driver().synchronize(Await::Device).map(|()| left.iter().for_each(free));
            device.captures().outside(free_all).is_ok()
        }));
    }
}

/// Makes a resource of a tuple struct around a [`PlainSource`].
macro_rules! plain_source {
    ($source:ident) => {
        // SAFETY: each block lies in an allocation of its own, which is freed only after the freeing stream's work.
        // The table of live blocks turns other resources' blocks away.
        unsafe impl $crate::Resource for $source {
            fn device(&self) -> &$crate::Device {
                self.0.live_blocks().device()
            }

            fn allocate_aligned(&self, size: u64, align: u64, stream: &$crate::Stream) -> Result<$crate::Block> {
                self.0.allocate(size, align, stream)
            }

            fn free(&self, block: $crate::Block, stream: &$crate::Stream) -> Result<(), $crate::FreeError> {
                self.0.free(block, stream)
            }

            fn trim_with(&self, _: u64, _: $crate::Wait) -> Result<$crate::Trimmed> {
                self.0.live_blocks().device().process().check().map(|()| $crate::Trimmed::default())
            }
        }

        impl std::fmt::Debug for $source {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                self.0.live_blocks().describe(stringify!($source), f)
            }
        }
    };
}

pub(super) use plain_source;
