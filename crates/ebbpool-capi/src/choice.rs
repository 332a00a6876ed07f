//! Which device `EBBPOOL_CURRENT_DEVICE` means.

use ebbpool::Device;

#[derive(Clone, Copy)]
pub enum Choice {
    Fixed(u32),
    /// Asking starts the driver, which a later fork could not use.
    OfTheThread,
}

impl Choice {
    #[inline]
    pub fn ordinal(self) -> u32 {
        match self {
            Self::Fixed(ordinal) => ordinal,
            Self::OfTheThread => Device::current_ordinal(),
        }
    }
}
