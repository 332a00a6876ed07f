//! A reference to a default pool, over the C functions. Another copy of the library may be the one that has it.

use std::ffi::{CStr, c_void};
use std::io::Write;
use std::mem::MaybeUninit;
use std::ptr::NonNull;

use ebbpool_capi::*;

use crate::driver::{Opaque, Ordinal};

/// The driver's own allocations are aligned to this. It promises half as much.
const ALIGN: u64 = 512;

pub type Outcome<T = ()> = Result<T, ebbpool_status>;

pub struct Pool(NonNull<ebbpool_pool>);

// SAFETY: any thread may make any call on a pool.
unsafe impl Send for Pool {}
// SAFETY: as above.
unsafe impl Sync for Pool {}

impl Pool {
    /// That of `device`, which is made if need be.
    pub fn open(device: Ordinal) -> Outcome<Self> {
        // An earlier release would send its own calls back here. It lacks the first of these functions.
        // SAFETY: they take only their results.
        let pool = match result(|out| unsafe { ebbpool_find_default_pool(device, out) })? {
            // SAFETY: as above.
            none if none.is_null() => result(|out| unsafe { ebbpool_default_pool(device, out) })?,
            pool => pool,
        };
        NonNull::new(pool).map(Self).ok_or(EBBPOOL_INTERNAL_ERROR)
    }

    /// That of `device`, if it has one.
    pub fn find(device: Ordinal) -> Option<Self> {
        // SAFETY: it takes only its result.
        let pool = result(|out| unsafe { ebbpool_find_default_pool(device, out) }).ok().and_then(NonNull::new);
        pool.map(Self).filter(|pool| pool.info().on_gpu == 1)
    }

    /// For a C function.
    #[inline(always)]
    pub fn get(&self) -> Option<&ebbpool_pool> {
        // SAFETY: we have a reference.
        Some(unsafe { self.0.as_ref() })
    }

    #[inline(always)]
    pub fn is_default(&self) -> bool {
        // SAFETY: it takes only the pool and its result.
        result(|out| unsafe { ebbpool_is_default_of_its_device(self.get(), out) }) == Ok(true)
    }

    pub fn info(&self) -> ebbpool_pool_info {
        let mut info = ebbpool_pool_info::default();
        // SAFETY: the size is the structure's.
        let _ = unsafe { ebbpool_pool_describe(self.get(), &raw mut info, size_of_val(&info)) };
        info
    }

    pub fn stats(&self) -> ebbpool_stats {
        let mut stats = ebbpool_stats::default();
        // SAFETY: the size is the structure's.
        let _ = unsafe { ebbpool_get_stats(self.get(), &raw mut stats, size_of_val(&stats)) };
        stats
    }

    pub fn trim(&self, keep: u64, wait: bool) -> ebbpool_trimmed {
        let mut trimmed = ebbpool_trimmed::default();
        // SAFETY: the size is the structure's.
        let _ = unsafe { ebbpool_trim(self.get(), keep, wait, &raw mut trimmed, size_of_val(&trimmed)) };
        trimmed
    }

    /// Rounding each size keeps blocks aligned on the fast path, unless other callers share the stream.
    ///
    /// # Safety
    /// `stream` is alive, and in the pool's context.
    #[inline(always)]
    pub unsafe fn allocate(&self, size: u64, stream: Opaque) -> Outcome<u64> {
        let size = size.checked_next_multiple_of(ALIGN).unwrap_or(size) as usize;
        // SAFETY: the caller's contract. Nobody has seen the block that is freed.
        unsafe {
            let address = result(|out| ebbpool_allocate(self.get(), size, stream as _, out))? as u64;
            if address.is_multiple_of(ALIGN) || self.free_on(address, stream).is_err() {
                return Ok(address);
            }
            result(|out| ebbpool_allocate_aligned(self.get(), size, ALIGN as usize, stream as _, out))
                .map(|at| at as u64)
        }
    }

    /// # Safety
    /// As for `allocate`, and all work on the block is ordered before this point of `stream`.
    #[inline(always)]
    pub unsafe fn free_on(&self, address: u64, stream: Opaque) -> Outcome {
        // SAFETY: the caller's contract.
        outcome(unsafe { ebbpool_free_on(self.get(), address as _, stream as _) })
    }

    /// The addresses of the block that has the byte at `address`, whoever allocated it. It is slow.
    pub fn find_block(&self, address: u64) -> Option<std::ops::Range<u64>> {
        let mut size = MaybeUninit::new(0);
        // SAFETY: the pointer is only compared, and `size` has a value either way.
        unsafe {
            let start = result(|out| ebbpool_find_block(self.get(), address as *const c_void, out, Some(&mut size)));
            start
                .ok()
                .map(|start| start as u64..start as u64 + size.assume_init() as u64)
                .filter(|block| !block.is_empty())
        }
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        // SAFETY: the reference is ours.
        let _ = unsafe { ebbpool_pool_release(self.0.as_ptr()) };
    }
}

/// Gives `peer` access to the default pool of `owner`, now or once there is one, and says whether nothing failed.
pub fn share(owner: Ordinal, peer: Ordinal) -> bool {
    // SAFETY: it takes numbers.
    peer == owner || unsafe { ebbpool_peer_access_enabled(owner, peer) } != EBBPOOL_DRIVER_ERROR
}

#[inline(always)]
pub fn outcome(status: ebbpool_status) -> Outcome {
    if status == EBBPOOL_OK { Ok(()) } else { Err(status) }
}

/// What `call` writes, as each C function does if it succeeds.
#[inline(always)]
pub fn result<T>(call: impl FnOnce(Option<&mut MaybeUninit<T>>) -> ebbpool_status) -> Outcome<T> {
    let mut out = MaybeUninit::uninit();
    // SAFETY: the call has succeeded.
    outcome(call(Some(&mut out))).map(|()| unsafe { out.assume_init() })
}

/// Tells the user why this thread's last call failed, as the driver's codes cannot.
pub fn explain(consequence: &str) {
    // SAFETY: the text lasts until the next failure.
    let cause = unsafe { CStr::from_ptr(ebbpool_last_error()) }.to_string_lossy();
    // One write, as other processes share the stream.
    let line = format!("ebbpool: process {}: {consequence}: {cause}\n", std::process::id());
    let _ = std::io::stderr().write_all(line.as_bytes());
}
