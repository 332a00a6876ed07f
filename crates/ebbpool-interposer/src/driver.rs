//! Finding the real driver, and its functions.

use std::ffi::{CStr, CString, c_void};
use std::mem::MaybeUninit;
use std::sync::OnceLock;

pub use ebbpool_run::stub::DRIVER_NAMES as NAMES;

/// The driver's file, once its name means the stub.
pub static PATH: OnceLock<CString> = OnceLock::new();

pub fn is_loaded(name: &CStr) -> bool {
    // SAFETY: this loads nothing, and gives up only the reference that it took.
    unsafe {
        let handle = libc::dlopen(name.as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD);
        !handle.is_null() && libc::dlclose(handle) == 0
    }
}

/// The file that the loader picks for the driver. Only loading it tells, and the name must then be free again.
pub fn find() -> Option<CString> {
    // SAFETY: the driver's initializers are made to run in any process, and nothing of it is used after the close.
    let path = unsafe {
        let handle = libc::dlopen(NAMES[0].as_ptr(), libc::RTLD_LAZY).as_mut()?;
        let path = object_of(libc::dlsym(handle, c"cuInit".as_ptr())).map(|(path, _)| path);
        libc::dlclose(handle);
        path
    };
    path.filter(|_| !is_loaded(NAMES[0]))
}

/// The path of the loaded object that has `address`, and its header.
pub fn object_of(address: *const c_void) -> Option<(CString, libc::Elf64_Ehdr)> {
    let mut info = MaybeUninit::uninit();
    // SAFETY: it fills `info` if it succeeds, and an object's header is mapped at its base.
    unsafe {
        let info = (libc::dladdr(address, info.as_mut_ptr()) != 0).then(|| info.assume_init())?;
        Some((CStr::from_ptr(info.dli_fname).into(), info.dli_fbase.cast::<libc::Elf64_Ehdr>().read()))
    }
}

/// The address of the driver's own function, or 0 if it has none.
pub fn function(name: &CStr) -> usize {
    let path = PATH.get().map_or(NAMES[0], CString::as_c_str);
    // SAFETY: the driver's initializers are made to run in any process, and it is never closed.
    unsafe {
        let handle = libc::dlopen(path.as_ptr(), libc::RTLD_LAZY);
        if handle.is_null() { 0 } else { libc::dlsym(handle, name.as_ptr()) as usize }
    }
}
