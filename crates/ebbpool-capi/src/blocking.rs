//! Letting a caller give up a lock of its own, such as Python's, for just the parts of a call that may block.

use std::ffi::c_void;
use std::panic::{AssertUnwindSafe, catch_unwind};

use crate::status::{Failure, Result};

/// Must call `work(argument)` once, on this thread. A language can give up its global lock around that: the rest of the
/// call runs no hook, does not reach the driver, and waits for no thread that does. NULL runs the work as it is.
pub type ebbpool_blocking =
    Option<unsafe extern "C" fn(work: unsafe extern "C" fn(argument: *mut c_void), argument: *mut c_void)>;

/// # Safety
/// `blocking` does as its type says.
#[inline(never)]
pub(crate) unsafe fn run_blocking<T>(blocking: ebbpool_blocking, work: impl FnOnce() -> Result<T>) -> Result<T> {
    unsafe extern "C" fn enter(job: *mut c_void) {
        // SAFETY: it is the job below, which outlasts the call.
        unsafe { (*job.cast::<&mut dyn FnMut()>())() }
    }
    let Some(blocking) = blocking else { return work() };
    let (mut work, mut outcome) = (Some(work), None);
    let mut job: &mut dyn FnMut() = &mut || {
        if let Some(work) = work.take() {
            outcome =
                Some(catch_unwind(AssertUnwindSafe(work)).unwrap_or_else(|panic| Err(Failure::from_panic(&*panic))));
        }
    };
    // SAFETY: the caller's promise.
    unsafe { blocking(enter, (&raw mut job).cast()) };
    outcome.unwrap_or_else(|| Err(Failure::invalid("`blocking` returned without running its work".into())))
}
