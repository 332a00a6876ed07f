//! The host backend's addresses, and what a forked child has at them.
//!
//! The memory file is mapped shared, as two addresses must be able to show one page. A child would then write to its
//! parent's pages through any pointer that it inherited. So every mapping is listed, and the child makes them all
//! private before `fork` returns. The list changes only with the mapping, under a lock that is held across a fork.

use std::os::fd::RawFd;

use libc::{MAP_ANONYMOUS, MAP_FIXED, MAP_PRIVATE, MAP_SHARED, PROT_NONE, PROT_READ, PROT_WRITE, c_int};
use rangemap::RangeMap;

use crate::base::{PerProcess, Range, Result, lock_across_forks};
use crate::driver::system::{check, last_error};

/// For each mapped address: the file, and the offset less the address, so that neighbours in both are one entry.
type Shared = RangeMap<u64, (RawFd, u64)>;

static SHARED: PerProcess<Shared> = PerProcess::new();

/// Inaccessible addresses, anywhere.
pub fn reserve(len: u64) -> Result<Range> {
    // SAFETY: the system chooses the addresses, so nothing is replaced.
    unsafe { mmap(Range::new(0, len), PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0) }
}

/// # Safety
/// Here and below, `range` must be reserved, and the caller's to replace.
pub unsafe fn unreserve(range: Range) -> Result<()> {
    let mut shared = SHARED.lock();
    // SAFETY: the caller's contract.
    check("munmap", unsafe { libc::munmap(range.at as _, range.len() as _) })?;
    shared.remove(range.at..range.end);
    Ok(())
}

/// # Safety
/// `file` must also stay open while it is mapped.
pub unsafe fn map(range: Range, file: RawFd, offset: u64) -> Result<()> {
    let mut shared = SHARED.lock();
    // SAFETY: the caller's contract.
    unsafe { mmap(range, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, file, offset) }?;
    shared.insert(range.at..range.end, (file, offset.wrapping_sub(range.at)));
    Ok(())
}

/// The addresses stay reserved.
pub unsafe fn unmap(range: Range) -> Result<()> {
    let mut shared = SHARED.lock();
    // SAFETY: the caller's contract.
    unsafe { mmap(range, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0) }?;
    shared.remove(range.at..range.end);
    Ok(())
}

/// # Safety
/// With `MAP_FIXED`, the addresses must be the caller's to replace.
unsafe fn mmap(range: Range, access: c_int, flags: c_int, file: RawFd, offset: u64) -> Result<Range> {
    let flags = flags | libc::MAP_NORESERVE;
    // SAFETY: the caller's contract.
    match unsafe { libc::mmap(range.at as _, range.len() as _, access, flags, file, offset as _) } {
        libc::MAP_FAILED => Err(last_error("mmap")),
        at => Ok(Range::new(at as u64, range.len())),
    }
}

/// Registers the handlers for `fork`. Call it before the first `map`.
pub fn make_private_in_children() -> Result<()> {
    lock_across_forks!(SHARED: Shared, make_private)
}

fn make_private(shared: &Shared) {
    for (addresses, &(file, shift)) in shared.iter() {
        let (range, offset) = (Range { at: addresses.start, end: addresses.end }, addresses.start.wrapping_add(shift));
        // SAFETY: the same bytes take the place of the old, and there is no other thread.
        unsafe {
            // Strict overcommit may refuse so much private memory. A write is then a fault.
            if mmap(range, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_FIXED, file, offset).is_err() {
                libc::mprotect(range.at as _, range.len() as _, PROT_READ);
            }
        }
    }
}
