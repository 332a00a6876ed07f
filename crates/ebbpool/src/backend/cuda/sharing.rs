//! Which of the flags for export and RDMA a handle can have. They are tried out once, as the attributes promise too much.
//!
//! A container may forbid what the device supports. Under WSL, some drivers create and map a handle for RDMA, and
//! then refuse access to it.

use super::Cuda;
use super::api::{self, Properties};
use crate::backend::Driver;
use crate::error::Result;

impl Cuda {
    /// What to create a shareable handle with.
    pub(super) fn shared(&self) -> Result<&Properties> {
        if let Some(shared) = self.shared.get() {
            return Ok(shared);
        }
        let supports = |attribute| self.api.supports(self.device, attribute);
        let offered = [api::ATTRIBUTE_FILE_DESCRIPTORS, api::ATTRIBUTE_RDMA_WITH_VIRTUAL_MEMORY].map(supports);
        let with = |[export, rdma]: [bool; 2]| Properties::on(self.device).shared(export, rdma);
        let flags = most_that_work(offered, |flags| self.try_out(&with(flags)))?;
        Ok(self.shared.get_or_init(|| with(flags)))
    }

    /// Makes one page usable, and gives it back.
    fn try_out(&self, properties: &Properties) -> Result<()> {
        let range = self.reserve(self.page)?;
        // SAFETY: the addresses and the handle are ours alone, and no work uses them. What the driver will not take
        // back says nothing about the flags.
        unsafe {
            let granted = self.create_with(self.page, properties).and_then(|handle| {
                let granted = self.map(range.at, &handle).and_then(|()| {
                    let granted = self.grant(range, &[]);
                    let _ = self.unmap(range);
                    granted
                });
                let _ = self.release(&handle);
                granted
            });
            let _ = self.unreserve(range);
            granted
        }
    }
}

/// A lack of memory decides nothing, and nor does a failure that comes with no flags too.
fn most_that_work(offered: [bool; 2], mut try_out: impl FnMut([bool; 2]) -> Result<()>) -> Result<[bool; 2]> {
    let [export, rdma] = offered;
    for flags in [[true, true], [true, false], [false, true]] {
        if (export || !flags[0]) && (rdma || !flags[1]) {
            match try_out(flags) {
                Err(error) if !error.is_device_full() => {}
                tried => return tried.map(|()| flags),
            }
        }
    }
    try_out([false; 2]).map(|()| [false; 2])
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::error::Error;

    const ALL: [[bool; 2]; 4] = [[true, true], [true, false], [false, true], [false, false]];

    fn refused() -> Error {
        Error::driver("cuMemSetAccess", 999, "unknown error")
    }

    #[test]
    fn a_flag_is_kept_if_it_is_offered_and_works() {
        for (offered, works) in ALL.into_iter().flat_map(|offered| ALL.map(|works| (offered, works))) {
            let try_out = |flags: [bool; 2]| (0..2).all(|i| works[i] || !flags[i]).then_some(()).ok_or_else(refused);
            assert_eq!(most_that_work(offered, try_out).unwrap(), [0, 1].map(|i| offered[i] && works[i]));
        }
    }

    #[test]
    fn no_flag_is_given_up_for_a_full_or_broken_device() {
        let full_at_first = |flags| if flags == ALL[0] { Err(Error::device_full("cuMemCreate", 2)) } else { Ok(()) };
        assert!(most_that_work(ALL[0], full_at_first).unwrap_err().is_device_full());
        assert!(most_that_work(ALL[0], |_| Err(refused())).is_err());
    }
}
