//! The library's version, and the calling thread's last error.

use std::convert::identity;
use std::ffi::c_char;

use crate::abi::entry::{forward, write_versioned};
use crate::runtime::records::ebbpool_out_of_memory;
use crate::runtime::status::last_failure;

/// The library's version, such as "0.1.0".
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ebbpool_version() -> *const c_char {
    let own = concat!(env!("CARGO_PKG_VERSION"), "\0").as_ptr().cast();
    forward!(ebbpool_version(), own, identity);
    own
}

/// Why the last call that failed on this thread did. It is never NULL, and lasts until the next one fails.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ebbpool_last_error() -> *const c_char {
    if let Some((message, _)) = last_failure() {
        return message;
    }
    forward!(ebbpool_last_error(), c"".as_ptr(), identity);
    c"".as_ptr()
}

/// The statistics of that error, if it was `EBBPOOL_OUT_OF_MEMORY`, and else zeros.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ebbpool_last_out_of_memory(out: *mut ebbpool_out_of_memory, size: usize) {
    let oom = last_failure().map(|(_, oom)| oom);
    // SAFETY: the caller's contract.
    unsafe { write_versioned(out, size, oom.unwrap_or_default()) };
    if oom.is_none() {
        forward!(ebbpool_last_out_of_memory(out, size), Default::default(), identity);
    }
}
