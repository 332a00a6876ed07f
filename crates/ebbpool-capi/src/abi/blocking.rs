//! Letting a caller give up a lock of its own, such as Python's, for just the parts of a call that may block.

use std::ffi::c_void;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};

/// Must call `work(argument)` once, on this thread. A language can give up its global lock around that: the rest of the
/// call runs no hook, does not reach the driver, and waits for no thread that does. NULL runs the work as it is.
pub type ebbpool_blocking =
    Option<unsafe extern "C" fn(work: unsafe extern "C" fn(argument: *mut c_void), argument: *mut c_void)>;

/// A closure that runs its argument through `blocking`.
///
/// # Safety
/// `blocking` does as its type says.
#[inline(always)]
pub(crate) unsafe fn as_closure(blocking: ebbpool_blocking) -> impl FnOnce(&mut dyn FnMut()) {
    unsafe extern "C" fn enter(job: *mut c_void) {
        // SAFETY: it is the job below, which outlasts the call.
        unsafe { (*job.cast::<&mut dyn FnMut()>())() }
    }
    move |mut job| match blocking {
        // SAFETY: the caller's contract.
        Some(blocking) => unsafe { blocking(enter, (&raw mut job).cast()) },
        None => job(),
    }
}

/// Runs `work` through `blocking`. A panic in it comes out on this side of the caller's function.
///
/// # Safety
/// `blocking` does as its type says.
#[inline(never)]
pub(crate) unsafe fn through<T>(blocking: ebbpool_blocking, work: impl FnOnce() -> T) -> T {
    let (mut work, mut outcome) = (Some(work), None);
    // SAFETY: the caller's contract.
    let run = unsafe { as_closure(blocking) };
    run(&mut || outcome = work.take().map(|work| catch_unwind(AssertUnwindSafe(work))));
    outcome.expect("`blocking` calls its work once").unwrap_or_else(|panic| resume_unwind(panic))
}
