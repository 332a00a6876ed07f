//! Finding the primary instance of this library: the copy that the process loaded first.
//!
//! A process may load several: the Python package has one, and a C library beside it may bring another. They must share
//! their pools, so the others forward every call to it.
//!
//! This holds no lock of its own, as a thread that is in a library's constructor calls us with the loader's held.

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::mem::MaybeUninit;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

const THIS_ONE: usize = 0;
const UNKNOWN: usize = 1;

/// The address of the primary instance's function called `name`, unless this is that instance. It is 0 if that one is
/// of an earlier release, and has none.
pub fn function(name: &CStr) -> Option<usize> {
    static PRIMARY: AtomicUsize = AtomicUsize::new(UNKNOWN);
    if PRIMARY.load(Relaxed) == UNKNOWN {
        let _ = PRIMARY.compare_exchange(UNKNOWN, find().unwrap_or(THIS_ONE), Relaxed, Relaxed);
    }
    let handle = Some(PRIMARY.load(Relaxed)).filter(|&handle| handle != THIS_ONE)?;
    // SAFETY: the handle is never closed.
    let [symbol, version] = [name, c"ebbpool_version"].map(|name| unsafe { libc::dlsym(handle as _, name.as_ptr()) });
    // `dlsym` also searches the object's dependencies. A function from another copy there would get foreign pools.
    Some(if base_of(symbol) == base_of(version) { symbol as usize } else { 0 })
}

/// Goes through the loaded objects in the order of their loading, which every copy sees alike.
fn find() -> Option<usize> {
    unsafe extern "C" {
        fn ebbpool_version() -> *const c_char;
    }
    // Instances know each other by this symbol, which a static link would leave out if nothing referred to it.
    std::hint::black_box(ebbpool_version as *const c_void);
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
