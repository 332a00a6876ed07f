//! Stands in front of the CUDA driver. It tells the pools of every graph capture and of peer access, whichever library
//! makes the call, and under `ebbpool run` it serves the program's allocations from them.
//!
//! A fence on all streams ends any capture. So pools record one unasked only where they hear of them all.
//!
//! The shared object that links this crate exports the driver functions in `calls`. A stub with the driver's name depends
//! on that object first and on the driver second. Whoever opens the driver by name gets the stub, and finds our functions
//! before the driver's own. All others are the driver's, at no cost.

// In the order of their imports.
mod driver;

mod accounts;
mod contexts;
mod mode;
mod pool;

mod captures;
mod gpu;

mod blocks;
mod exports;
mod routes;

mod state;

mod served;
mod serving;

mod memory_pools;
mod pointers;
mod room;

mod ipc;
mod ordered;
mod plain;
mod streams;

mod reset;

mod calls;

use std::ffi::{CStr, CString};
use std::fs::File;
use std::io::Write;
use std::os::fd::{AsRawFd, FromRawFd, IntoRawFd};

use driver::{NAMES, is_loaded};
use ebbpool_run::stub;
pub use mode::start;
pub use plain::plain_calls;

/// Gets in front of the driver, and says whether it could. It cannot once the driver is loaded, or where there is none.
/// It does not start CUDA.
pub fn interpose() -> bool {
    (!is_loaded(NAMES[0]) && load_stubs().is_some()).then(start).is_some()
}

fn load_stubs() -> Option<()> {
    let path = driver::find()?;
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
