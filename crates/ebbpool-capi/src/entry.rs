//! What every exported function does first: passing the call on, catching panics, and checking its pointers.

use std::ffi::{CStr, c_char};
use std::mem::MaybeUninit;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use crate::first_copy;
use crate::status::{EBBPOOL_OK, Failure, Result, ebbpool_status};

/// Returns what the first copy's function of this name does, unless this is the first copy. `$lacking` is the result
/// where that copy has no such function, and `$then` sees any other.
macro_rules! pass_on {
    ($name:ident($($argument:ident),*), $lacking:expr, $then:expr) => {
        static TARGET: $crate::entry::Target = $crate::entry::Target::new();
        if let Some(address) = TARGET.get(concat!(stringify!($name), "\0")) {
            if address == $crate::entry::Target::LACKING {
                return $lacking;
            }
            let mut function = $name as unsafe extern "C" fn($(blank!($argument)),*) -> _;
            // SAFETY: a function keeps its signature and its contract in every release.
            return $then(unsafe {
                (&raw mut function).cast::<usize>().write(address);
                function($($argument),*)
            });
        }
    };
}

macro_rules! blank {
    ($argument:ident) => {
        _
    };
}

/// The body of an exported function that returns a status. `$body` may use `?`.
macro_rules! entry {
    ($name:ident($($argument:ident),*) $body:block) => {{
        pass_on!($name($($argument),*), $crate::status::lacking(stringify!($name)), $crate::status::passed_on);
        $crate::entry::guard(#[inline(always)] || $body)
    }};
}

/// Where one function's calls go.
pub struct Target(AtomicUsize);

impl Target {
    const HERE: usize = 0;
    const UNKNOWN: usize = 1;
    pub const LACKING: usize = 2;

    pub const fn new() -> Self {
        Self(AtomicUsize::new(Self::UNKNOWN))
    }

    #[inline(always)]
    pub fn get(&self, name: &str) -> Option<usize> {
        match self.0.load(Relaxed) {
            Self::HERE => None,
            Self::UNKNOWN => self.find(name),
            address => Some(address),
        }
    }

    #[cold]
    fn find(&self, name: &str) -> Option<usize> {
        let address = CStr::from_bytes_with_nul(name.as_bytes()).ok().and_then(first_copy::function);
        let address = address.map(|address| address.max(Self::LACKING));
        self.0.store(address.unwrap_or(Self::HERE), Relaxed);
        address
    }
}

#[inline(always)]
pub fn guard(body: impl FnOnce() -> Result<()>) -> ebbpool_status {
    match catch_unwind(AssertUnwindSafe(body)) {
        Ok(Ok(())) => EBBPOOL_OK,
        Ok(Err(failure)) => failure.record(),
        Err(panic) => Failure::from_panic(&*panic).record(),
    }
}

/// An argument that must not be null.
#[inline(always)]
pub fn given<T>(argument: Option<T>, name: &str) -> Result<T> {
    argument.ok_or_else(|| null(name))
}

#[cold]
#[inline(never)]
pub fn null(name: &str) -> Failure {
    Failure::invalid(format!("`{name}` is NULL"))
}

/// The number of a GPU.
pub fn ordinal(device: i32) -> Result<u32> {
    u32::try_from(device).map_err(|_| Failure::invalid(format!("{device} is not the number of a GPU")))
}

/// Writes a result that the caller may not want.
pub fn offer<T>(out: Option<&mut MaybeUninit<T>>, value: T) {
    out.map(|out| out.write(value));
}

/// Writes as much of a report as the caller's version of it has, and zeros for what ours lacks.
///
/// # Safety
/// `out` is null, or has `size` bytes. `T` has no padding.
pub unsafe fn report<T>(out: *mut T, size: usize, value: T) {
    if !out.is_null() {
        // SAFETY: the caller's promise.
        unsafe {
            out.cast::<u8>().write_bytes(0, size);
            out.cast::<u8>().copy_from_nonoverlapping((&raw const value).cast(), size.min(size_of::<T>()));
        }
    }
}

/// # Safety
/// `list` is null, or strings that end with a null pointer.
pub unsafe fn strings(list: *const *const c_char) -> Vec<Vec<u8>> {
    // SAFETY: the caller's promise.
    let string = |index| unsafe { list.add(index).read().as_ref().map(|first| CStr::from_ptr(first)) };
    (0..).take_while(|_| !list.is_null()).map_while(string).map(|text| text.to_bytes().to_vec()).collect()
}
