//! Finding the first copy of this library in the process.
//!
//! A process may load several: the Python package has one, and a C library beside it may bring another. They must share
//! their pools, so all but the first pass every call on to it.

use std::ffi::{CStr, CString, c_int, c_void};
use std::mem::MaybeUninit;
use std::sync::OnceLock;

/// The first copy's function called `name`, unless this is the first copy.
pub fn function(name: &CStr) -> Option<usize> {
    static FIRST: OnceLock<Option<usize>> = OnceLock::new();
    // SAFETY: the handle is never closed.
    let symbol = unsafe { libc::dlsym((*FIRST.get_or_init(find))? as *mut c_void, name.as_ptr()) };
    (!symbol.is_null()).then_some(symbol as usize)
}

/// Goes through the loaded objects in the order of their loading, which every copy sees alike.
fn find() -> Option<usize> {
    let me = object_of(find as *const c_void)?;
    for name in loaded_objects() {
        // SAFETY: this loads nothing, so no code runs. The program itself has no name.
        unsafe {
            let name = if name.is_empty() { std::ptr::null() } else { name.as_ptr() };
            let handle = libc::dlopen(name, libc::RTLD_LAZY | libc::RTLD_NOLOAD);
            if handle.is_null() {
                continue;
            }
            // The object may only depend on a copy, which is then the one that it uses.
            match object_of(libc::dlsym(handle, c"ebbpool_version".as_ptr())) {
                Some(copy) if copy.dli_fbase == me.dli_fbase => return None,
                Some(_) => return Some(handle as usize),
                None => libc::dlclose(handle),
            };
        }
    }
    None
}

fn object_of(address: *const c_void) -> Option<libc::Dl_info> {
    let mut info = MaybeUninit::uninit();
    // SAFETY: it fills `info` if it succeeds.
    unsafe { (!address.is_null() && libc::dladdr(address, info.as_mut_ptr()) != 0).then(|| info.assume_init()) }
}

fn loaded_objects() -> Vec<CString> {
    unsafe extern "C" fn add(info: *mut libc::dl_phdr_info, _: usize, names: *mut c_void) -> c_int {
        // SAFETY: the loader gives an object with a name, and the vector below.
        unsafe { (*names.cast::<Vec<CString>>()).push(CStr::from_ptr((*info).dlpi_name).into()) };
        0
    }
    let mut names = Vec::new();
    // SAFETY: `names` outlives the call.
    unsafe { libc::dl_iterate_phdr(Some(add), (&raw mut names).cast()) };
    names
}
