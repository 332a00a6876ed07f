//! What every exported function does first: forwarding the call, catching panics, and checking its pointers.

use std::ffi::{CStr, c_char};
use std::mem::MaybeUninit;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use crate::abi::primary_instance;
use crate::runtime::pool::ebbpool_pool;
use crate::runtime::status::{EBBPOOL_OK, EBBPOOL_UNAVAILABLE, Failure, Result, clear_last_failure, ebbpool_status};
use crate::runtime::streams::ebbpool_stream;

/// If another instance of the library is the primary one, returns `$then` of what its function of this name gives, or
/// `$missing` if it has no such function.
macro_rules! forward {
    ($name:ident($($argument:ident),*), $missing:expr, $then:expr) => {
        static TARGET: $crate::abi::entry::Target = $crate::abi::entry::Target::new();
        if let Some(address) = TARGET.get(concat!(stringify!($name), "\0")) {
            if address == $crate::abi::entry::Target::MISSING {
                return $missing;
            }
            let mut function = $name as unsafe extern "C" fn($($crate::abi::entry::blank!($argument)),*) -> _;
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
        use $crate::abi::entry::{forward, forwarded, guard, missing};
        forward!($name($($argument),*), missing(stringify!($name)), forwarded);
        guard(#[inline(always)] || $body)
    }};
}

pub(crate) use {blank, entry, forward};

/// Caches where one function's calls go: one of the constants, or the address of the primary instance's function.
pub struct Target(AtomicUsize);

impl Target {
    const HERE: usize = 0;
    const UNKNOWN: usize = 1;
    pub(crate) const MISSING: usize = 2;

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
        let address = CStr::from_bytes_with_nul(name.as_bytes()).ok().and_then(primary_instance::function);
        let address = address.map(|address| address.max(Self::MISSING));
        self.0.store(address.unwrap_or(Self::HERE), Relaxed);
        address
    }
}

/// The failure of a call that the primary instance has no function for.
#[cold]
pub fn missing(function: &str) -> ebbpool_status {
    let why = format!(
        "this process has loaded an earlier release of ebbpool first, which has the pools and lacks {function}: upgrade \
         that one"
    );
    Failure::new(EBBPOOL_UNAVAILABLE, why).record()
}

/// If a forwarded call failed, the primary instance has the last error, and ours must not hide it.
#[inline(always)]
pub fn forwarded(status: ebbpool_status) -> ebbpool_status {
    if status != EBBPOOL_OK {
        clear_last_failure();
    }
    status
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
pub fn non_null<T>(argument: Option<T>, name: &str) -> Result<T> {
    argument.ok_or_else(|| null(name))
}

#[cold]
#[inline(never)]
pub fn null(name: &str) -> Failure {
    Failure::invalid(format!("`{name}` is NULL"))
}

/// The `pool` argument, unless it is null or was inherited through a fork.
#[inline(always)]
pub fn usable(pool: Option<&ebbpool_pool>) -> Result<&ebbpool_pool> {
    Some(non_null(pool, "pool")?).filter(|pool| !pool.is_inherited()).ok_or_else(Failure::inherited)
}

/// # Safety
/// `text` is null, or a C string.
pub unsafe fn string<'a>(text: *const c_char, name: &str) -> Result<&'a CStr> {
    // SAFETY: the caller's contract.
    non_null((!text.is_null()).then(|| unsafe { CStr::from_ptr(text) }), name)
}

/// # Safety
/// `streams` is null, or has `count` entries.
pub unsafe fn streams_at<'a>(streams: *const ebbpool_stream, count: usize) -> Result<&'a [ebbpool_stream]> {
    // SAFETY: the caller's contract.
    non_null((!streams.is_null()).then(|| unsafe { std::slice::from_raw_parts(streams, count) }), "streams")
}

/// The number of a GPU.
pub fn ordinal(device: i32) -> Result<u32> {
    u32::try_from(device).map_err(|_| Failure::invalid(format!("{device} is not the number of a GPU")))
}

/// Writes a result that the caller may not want.
pub fn write_optional<T>(out: Option<&mut MaybeUninit<T>>, value: T) {
    out.map(|out| out.write(value));
}

/// Writes as much of a structure as the caller's version of it has, and zeros for what ours lacks.
///
/// # Safety
/// `out` is null, or has `size` bytes. `T` has no padding.
pub unsafe fn write_versioned<T>(out: *mut T, size: usize, value: T) {
    if !out.is_null() {
        // SAFETY: the caller's contract.
        unsafe {
            out.cast::<u8>().write_bytes(0, size);
            out.cast::<u8>().copy_from_nonoverlapping((&raw const value).cast(), size.min(size_of::<T>()));
        }
    }
}

/// # Safety
/// `list` is null, or strings that end with a null pointer.
pub unsafe fn strings(list: *const *const c_char) -> Vec<Vec<u8>> {
    // SAFETY: the caller's contract.
    let string = |index| unsafe { list.add(index).read().as_ref().map(|first| CStr::from_ptr(first)) };
    (0..).take_while(|_| !list.is_null()).map_while(string).map(|text| text.to_bytes().to_vec()).collect()
}
