//! Finding the real driver, and calling its functions.

use std::ffi::{CStr, CString, c_int, c_void};
use std::mem::MaybeUninit;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

pub type Status = c_int;
/// A context, stream, event, graph or memory pool: a pointer that only the driver looks behind.
pub type Opaque = usize;
/// A `CUdevice`, which is the GPU's ordinal.
pub type Ordinal = c_int;

pub const SUCCESS: Status = 0;
pub const INVALID_VALUE: Status = 1;
pub const OUT_OF_MEMORY: Status = 2;
pub const INVALID_HANDLE: Status = 400;
pub const NOT_SUPPORTED: Status = 801;
pub const UNKNOWN: Status = 999;

/// The last of the values that name a default stream of the current context.
pub const PER_THREAD_STREAM: Opaque = 2;

pub use ebbpool_run::stub::DRIVER_NAMES as NAMES;

/// The address of the driver's function of this name, or 0.
macro_rules! address {
    ($name:ident) => {{
        static FUNCTION: $crate::driver::Function = $crate::driver::Function::new(concat!(stringify!($name), "\0"));
        FUNCTION.address()
    }};
}

/// Calls the driver's function of this name. Expands to an unsafe call.
macro_rules! real {
    ($name:ident($($argument:expr => $type:ty),*)) => {
        std::mem::transmute::<usize, Option<unsafe extern "C" fn($($type),*) -> $crate::driver::Status>>(
            $crate::driver::address!($name),
        )
        .map_or($crate::driver::NOT_SUPPORTED, |function| function($($argument),*))
    };
}

/// As `real!`, for a function that writes a `$result` through its first or last argument, which is `_`.
macro_rules! fetch {
    ($name:ident(_ $(, $argument:expr => $type:ty)*) -> $result:ty) => {{
        let mut out = <$result>::default();
        $crate::driver::check($crate::driver::real!($name(&mut out => *mut $result $(, $argument => $type)*))).map(|()| out)
    }};
    ($name:ident($($argument:expr => $type:ty),+; _) -> $result:ty) => {{
        let mut out = <$result>::default();
        $crate::driver::check($crate::driver::real!($name($($argument => $type,)+ &mut out => *mut $result))).map(|()| out)
    }};
}

pub(crate) use {address, fetch, real};

#[inline(always)]
pub fn check(status: Status) -> Result<(), Status> {
    if status == SUCCESS { Ok(()) } else { Err(status) }
}

#[inline(always)]
pub fn status_of(outcome: Result<(), Status>) -> Status {
    outcome.err().unwrap_or(SUCCESS)
}

/// It is looked up on first use, with no lock: the caller may be a constructor, and so hold the loader's.
pub struct Function {
    name: &'static str,
    address: AtomicUsize,
}

impl Function {
    const UNKNOWN: usize = 1;

    /// `name` ends with a NUL.
    pub const fn new(name: &'static str) -> Self {
        Self { name, address: AtomicUsize::new(Self::UNKNOWN) }
    }

    #[inline(always)]
    pub fn address(&self) -> usize {
        Some(self.address.load(Relaxed)).filter(|&address| address != Self::UNKNOWN).unwrap_or_else(|| self.look_up())
    }

    #[cold]
    fn look_up(&self) -> usize {
        crate::mode::start();
        // SAFETY: the driver is loaded already, and is never closed. The name is a C string.
        let address = unsafe {
            let driver = file(libc::RTLD_NOLOAD).and_then(|path| libc::dlopen(path.as_ptr(), libc::RTLD_LAZY).as_mut());
            driver.map_or(0, |driver| libc::dlsym(driver, self.name.as_ptr().cast()) as usize)
        };
        self.address.store(address, Relaxed);
        address
    }
}

pub fn is_loaded(name: &CStr) -> bool {
    // SAFETY: this loads nothing, and gives up only the reference that it took.
    unsafe {
        let handle = libc::dlopen(name.as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD);
        !handle.is_null() && libc::dlclose(handle) == 0
    }
}

/// The file that the loader picks for the driver. Only loading it tells, and the name must then be free again.
pub fn find() -> Option<CString> {
    file(0).filter(|_| !is_loaded(NAMES[0]))
}

/// The file with `cuInit`, which we do not wrap, when the driver's name is opened with these `flags`.
fn file(flags: c_int) -> Option<CString> {
    // SAFETY: the driver's initializers are made to run in any process, and nothing of it is used after the close.
    unsafe {
        let handle = libc::dlopen(NAMES[0].as_ptr(), libc::RTLD_LAZY | flags).as_mut()?;
        let path = object_of(libc::dlsym(handle, c"cuInit".as_ptr())).map(|(path, _)| path);
        libc::dlclose(handle);
        path
    }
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
