//! Gives libraries back their variables that have the names of the driver's functions.
//!
//! A library that opens the driver by itself often keeps each function in a variable such as `cuInit`. Preloading makes the
//! driver's symbols global, so the loader binds that variable to the function, and the library would crash as it set it.

use std::ffi::CStr;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use ebbpool_run::stub::DRIVER_NAMES;

use crate::objects::{self, Object, Reference};

/// The C library's start-up code calls this in each object, once it is relocated and before its constructors run. The only
/// other call at that point is that of `LD_AUDIT`, which slows every call between libraries before glibc 2.35.
#[unsafe(no_mangle)]
extern "C" fn __gmon_start__() {
    static LOADS: AtomicU64 = AtomicU64::new(0);
    // Inside a visit, the list does not change. New objects are at its end.
    objects::find(|first| {
        let earlier = LOADS.swap(first.loads(), Relaxed);
        let (new, mut left) = (first.loads() - earlier, 0);
        if new > 0 {
            objects::for_each(|_| left += 1);
            objects::for_each(|object| {
                if left <= new {
                    object.references().for_each(|reference| rebind(&reference, earlier == 0));
                }
                left -= 1;
            });
        }
        Some(())
    });
}

fn rebind(reference: &Reference, is_start: bool) {
    if !reference.name.to_bytes().starts_with(b"cu") {
        return;
    }
    if reference.is_copy() {
        if is_start && let Some(address) = definition(reference.name) {
            // SAFETY: no constructor has run, so the library's variable has the value with which the copy should start.
            unsafe { reference.write((address as *const usize).read_unaligned()) };
        }
    } else if is_in_driver(reference.target())
        && let Some(address) = reference.definition.or_else(|| definition(reference.name))
    {
        // SAFETY: had the object begun to use this variable, it would have crashed.
        unsafe { reference.write(address.wrapping_add(reference.addend)) };
    }
}

/// The variable of this name in the first library that has one. That library refers to it too, as it sets it.
fn definition(name: &CStr) -> Option<usize> {
    objects::find(|object| {
        object.references().filter(|it| it.name == name && !it.is_copy()).find_map(|it| it.definition)
    })
}

/// Whether `address` is in the driver, or in this library, which has some of its functions.
fn is_in_driver(address: usize) -> bool {
    let is_driver = |object: &Object| {
        let name = object.path().rsplit(|&byte| byte == b'/').next().unwrap_or_default();
        DRIVER_NAMES.iter().any(|driver| name.starts_with(driver.to_bytes()))
            || object.contains(is_in_driver as *const () as usize)
    };
    objects::find(|object| object.contains(address).then(|| is_driver(object))) == Some(true)
}
