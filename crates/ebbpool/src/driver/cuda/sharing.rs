//! Which of the flags for export and RDMA a handle can have. They are tried out once, as the attributes promise too much.
//!
//! A container may forbid what the device supports. Under WSL, some drivers create and map a handle for RDMA, and
//! then refuse access to it.

use crate::base::Result;

/// A lack of memory decides nothing, and nor does a failure that comes with no flags too.
pub(super) fn most_that_work(
    offered: [bool; 2],
    mut try_out: impl FnMut([bool; 2]) -> Result<()>,
) -> Result<[bool; 2]> {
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
    use crate::base::Error;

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
