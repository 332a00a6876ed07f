//! Finding the first copy of this library in the process.
//!
//! A process may load several: the Python package has one, and a C library beside it may bring another. They must share
//! their pools, so all but the first pass every call on to it.
//!
//! This holds no lock of its own, as a thread that is in a library's constructor calls us with the loader's held.

use std::ffi::{CStr, CString, c_int, c_void};
use std::mem::MaybeUninit;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

const THIS_ONE: usize = 0;
const UNKNOWN: usize = 1;

/// The address of the first copy's function called `name`, unless this is the first copy. It is 0 if that copy is of an
/// earlier release, and has none.
pub fn function(name: &CStr) -> Option<usize> {
    static FIRST: AtomicUsize = AtomicUsize::new(UNKNOWN);
    if FIRST.load(Relaxed) == UNKNOWN {
        let _ = FIRST.compare_exchange(UNKNOWN, find().unwrap_or(THIS_ONE), Relaxed, Relaxed);
    }
    let handle = Some(FIRST.load(Relaxed)).filter(|&handle| handle != THIS_ONE)?;
    // SAFETY: the handle is never closed.
    let [symbol, version] = [name, c"ebbpool_version"].map(|name| unsafe { libc::dlsym(handle as _, name.as_ptr()) });
    // One that the handle finds in another object would work on pools that it does not know.
    Some(if base_of(symbol) == base_of(version) { symbol as usize } else { 0 })
}

/// Goes through the loaded objects in the order of their loading, which every copy sees alike.
fn find() -> Option<usize> {
    let me = base_of(find as *const c_void)?;
    for (name, inside) in loaded_objects() {
        let Some(base) = base_of(inside) else { continue };
        // SAFETY: this loads nothing, so no code runs. The program itself has no name.
        unsafe {
            let name = if name.is_empty() { std::ptr::null() } else { name.as_ptr() };
            let handle = libc::dlopen(name, libc::RTLD_LAZY | libc::RTLD_NOLOAD);
            if handle.is_null() {
                continue;
            }
            // A handle also finds the symbols of other objects, later ones included, and those do not count.
            if base_of(libc::dlsym(handle, c"ebbpool_version".as_ptr())) == Some(base) {
                return (base != me).then_some(handle as usize);
            }
            libc::dlclose(handle);
        }
    }
    None
}

/// Where the object that has `address` starts.
fn base_of(address: *const c_void) -> Option<*mut c_void> {
    let mut info = MaybeUninit::uninit();
    // SAFETY: it fills `info` if it succeeds.
    unsafe {
        (!address.is_null() && libc::dladdr(address, info.as_mut_ptr()) != 0).then(|| info.assume_init().dli_fbase)
    }
}

/// The name of each, and an address in it.
type Objects = Vec<(CString, *const c_void)>;

fn loaded_objects() -> Objects {
    unsafe extern "C" fn add(info: *mut libc::dl_phdr_info, _: usize, objects: *mut c_void) -> c_int {
        // SAFETY: the loader gives an object with a name and its program headers, and the vector below.
        unsafe {
            let info = &*info;
            let headers = std::slice::from_raw_parts(info.dlpi_phdr, info.dlpi_phnum.into());
            let segment = headers.iter().find(|header| header.p_type == libc::PT_LOAD);
            let inside = segment.map_or(0, |segment| info.dlpi_addr.wrapping_add(segment.p_vaddr));
            (*objects.cast::<Objects>()).push((CStr::from_ptr(info.dlpi_name).into(), inside as *const c_void));
        }
        0
    }
    let mut objects = Objects::new();
    // SAFETY: `objects` outlives the call.
    unsafe { libc::dl_iterate_phdr(Some(add), (&raw mut objects).cast()) };
    objects
}
