//! Stands in front of the CUDA driver, and tells the pools of every graph capture and of peer access, whichever library
//! makes the call.
//!
//! A fence on all streams ends any capture. So pools record one unasked only where they hear of them all.
//!
//! The shared object that links this crate exports the few driver functions in `calls`. [`interpose`] then loads a
//! stub under the driver's name, which depends on that object first and on the driver second. Whoever opens the
//! driver by name gets the stub, and finds our functions before the driver's own. All others are the driver's, at no cost.

mod calls;
mod driver;

use std::ffi::{CStr, CString};
use std::fs::File;
use std::io::Write;
use std::os::fd::{AsRawFd, FromRawFd, IntoRawFd};

use driver::{NAMES, is_loaded};
use ebbpool_run::stub;

/// Gets in front of the driver, and says whether it could. It cannot once the driver is loaded, or where there is none.
/// It does not start CUDA.
pub fn interpose() -> bool {
    let interposed = !is_loaded(NAMES[0]) && load_stubs().is_some();
    // SAFETY: the driver was not loaded, so no capture is open.
    interposed && unsafe { ebbpool_capi::ebbpool_watch_captures(true) } == ebbpool_capi::EBBPOOL_OK
}

fn load_stubs() -> Option<()> {
    let path = driver::find()?;
    driver::PATH.set(path.clone()).ok()?;
    let (own_path, own_header) = driver::object_of(interpose as *const _)?;
    NAMES.iter().try_for_each(|name| load(name, &stub::write(own_header, name, &[&own_path, &path])))
}

/// Loads a shared object from memory, and checks that `name` now means it.
fn load(name: &CStr, object: &[u8]) -> Option<()> {
    // SAFETY: the name is a C string, and the descriptor is new and ours.
    let mut file = unsafe {
        let descriptor = libc::memfd_create(name.as_ptr(), libc::MFD_CLOEXEC);
        (descriptor >= 0).then(|| File::from_raw_fd(descriptor))?
    };
    file.write_all(object).ok()?;
    let path = CString::new(format!("/proc/self/fd/{}", file.as_raw_fd())).ok()?;
    // The loader knows the object by that path for good, so no other file may get the descriptor.
    let _ = file.into_raw_fd();
    // SAFETY: the stub has no code, and the driver's initializers are made to run in any process.
    let (stub, named) = unsafe {
        (libc::dlopen(path.as_ptr(), libc::RTLD_LAZY), libc::dlopen(name.as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD))
    };
    (!stub.is_null() && stub == named).then_some(())
}
