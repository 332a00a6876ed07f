//! What the rest of a program, or of the machine, does to the driver behind the pool's back.

use std::ffi::{CStr, c_char};
use std::ptr;

use ebbpool::Stream;
use ebbpool_kernels::Kernels;

/// Calls a function of the driver, with the types that are given.
macro_rules! call {
    ($name:ident($($argument:expr => $type:ty),*) -> $result:ty) => {
        // SAFETY: each use has the signature in cuda.h or libcuda.c, and the library is never unloaded.
        unsafe {
            let library = std::mem::ManuallyDrop::new(libloading::Library::new("libcuda.so.1").unwrap());
            library.get::<unsafe extern "C" fn($($type),*) -> $result>(stringify!($name).as_bytes()).unwrap()($($argument),*)
        }
    };
}

pub fn is_standin() -> bool {
    std::env::var_os("STANDIN").is_some()
}

/// As `cudaDeviceReset` does.
pub fn reset() {
    assert_eq!(call!(cuDevicePrimaryCtxReset_v2(0 => i32) -> i32), 0);
}

/// As the runtime's first call after a reset does. The new context has the old one's address.
pub fn start_again() {
    assert_eq!(call!(cuDevicePrimaryCtxRetain(&mut 0 => *mut usize, 0 => i32) -> i32), 0);
}

/// Runs `work` with a context of the program's own current, and then destroys that.
pub fn in_another_context<T>(work: impl FnOnce() -> T) -> T {
    let mut context = 0;
    assert_eq!(call!(cuCtxCreate_v2(&mut context => *mut usize, 0 => u32, 0 => i32) -> i32), 0);
    let result = work();
    assert_eq!(call!(cuCtxDestroy_v2(context => usize) -> i32), 0);
    result
}

/// Has a kernel write to an illegal address, which fails all that follows.
pub fn fault(stream: &Stream) {
    if is_standin() {
        return call!(standin_fault() -> ());
    }
    let kernels = Box::leak(Box::new(Kernels::load(0).unwrap()));
    // SAFETY: nothing is ever mapped there, so the write only ends this process's use of the GPU.
    unsafe { kernels.mark(stream.as_raw(), 4096, 256, 1, 0) }.unwrap();
    assert!(stream.synchronize().is_err());
}

/// Keeps the stand-in's fences from passing until something waits.
pub fn stall() {
    if is_standin() {
        call!(standin_stall() -> ());
    }
}

/// Keeps threads inside the call of this name, or the `release thread` inside any, until `let_go`.
pub fn hold(call: &'static CStr) {
    call!(standin_hold(call.as_ptr() => *const c_char) -> ());
}

pub fn is_holding() -> bool {
    call!(standin_is_holding() -> i32) != 0
}

pub fn let_go() {
    call!(standin_hold(ptr::null() => *const c_char) -> ());
}

/// After this many more calls, another process takes all the free memory but `left` bytes.
pub fn take_memory_after(calls: i64, left: u64) {
    call!(standin_take_memory(calls => i64, left => u64) -> ());
}

/// Ends that process, and says whether it had come to take anything.
pub fn return_memory() -> bool {
    let had_taken = call!(standin_has_taken_memory() -> i32) != 0;
    take_memory_after(-1, 0);
    had_taken
}

/// How many handles, reservations, allocations, streams and events the stand-in has not had back.
pub fn things() -> i64 {
    call!(standin_things() -> i64)
}

/// By bit, the devices that the stand-in has granted any mapping.
pub fn granted_devices() -> i32 {
    call!(standin_granted_devices() -> i32)
}
