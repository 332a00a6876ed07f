//! The operating system's ordinary memory, for the backends that hand it out. A page costs nothing until touched.

use std::io;

use crate::base::{Error, Range, Result};

/// The size of this machine's memory.
pub(super) fn ram() -> u64 {
    // SAFETY: `sysconf` has no preconditions.
    let (pages, page) = unsafe { (libc::sysconf(libc::_SC_PHYS_PAGES), libc::sysconf(libc::_SC_PAGESIZE)) };
    pages.max(0) as u64 * page.max(0) as u64
}

pub(super) fn allocate(len: u64) -> Result<Range> {
    let access = libc::PROT_READ | libc::PROT_WRITE;
    let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE;
    // SAFETY: the system chooses the addresses, so nothing is replaced.
    match unsafe { libc::mmap(std::ptr::null_mut(), len as _, access, flags, -1, 0) } {
        libc::MAP_FAILED if errno() == libc::ENOMEM => Err(Error::device_full("mmap", libc::ENOMEM)),
        libc::MAP_FAILED => Err(last_error("mmap")),
        at => Ok(Range::new(at as u64, len)),
    }
}

/// # Safety
/// `range` must come from `allocate`, and not be used again if this succeeds.
pub(super) unsafe fn free(range: Range) -> Result<()> {
    // SAFETY: the caller's contract.
    if unsafe { libc::munmap(range.at as _, range.len() as _) } < 0 { Err(last_error("munmap")) } else { Ok(()) }
}

/// Why `call`, this thread's last call to the system, failed.
pub(super) fn last_error(call: &'static str) -> Error {
    Error::system(call, errno())
}

fn errno() -> i32 {
    io::Error::last_os_error().raw_os_error().unwrap_or(0)
}

pub(super) fn check(call: &'static str, result: libc::c_int) -> Result<libc::c_int> {
    if result < 0 { Err(last_error(call)) } else { Ok(result) }
}
