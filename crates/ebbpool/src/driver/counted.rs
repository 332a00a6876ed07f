//! One pool's way to the driver. Each use of it counts as one call.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use crate::base::{Result, clock, thread_number};
use crate::driver::{Await, Device, Driver};

/// Threads count apart, as a raw stream makes a call in every operation.
const STRIPES: usize = 32;

/// An index into a stripe.
#[derive(Clone, Copy)]
enum Kind {
    Memory,
    Fence,
    Background,
}

#[derive(Default)]
#[repr(align(128))]
struct Stripe([AtomicU64; 3]);

pub(crate) struct CountedDriver {
    device: Device,
    stripes: [Stripe; STRIPES],
}

impl CountedDriver {
    pub fn new(device: Device) -> Self {
        Self { device, stripes: Default::default() }
    }

    #[inline(always)]
    pub fn device(&self) -> &Device {
        &self.device
    }

    pub fn memory_call(&self) -> &dyn Driver {
        self.count(Kind::Memory)
    }

    pub fn fence_call(&self) -> &dyn Driver {
        self.count(Kind::Fence)
    }

    pub fn synchronize_device(&self) -> Result<()> {
        self.fence_call();
        self.device.synchronize()
    }

    /// As `synchronize_device`, but it spares captures, unless the device is too full for that.
    pub fn synchronize_as_free(&self) -> Result<()> {
        match self.fence_call().synchronize(Await::AsFree) {
            Err(error) if error.is_device_full() => self.synchronize_device(),
            waited => waited,
        }
    }

    fn count(&self, kind: Kind) -> &dyn Driver {
        let kind = if clock::in_task() { Kind::Background } else { kind };
        self.stripes[thread_number() as usize % STRIPES].0[kind as usize].fetch_add(1, Relaxed);
        self.device.driver()
    }

    /// The calls about memory, those about streams and events, and apart from both, those of automatic release.
    pub fn counts(&self) -> [u64; 3] {
        std::array::from_fn(|kind| self.stripes.iter().map(|stripe| stripe.0[kind].load(Relaxed)).sum())
    }
}
