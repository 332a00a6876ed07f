//! The driver functions that are wrapped. Each makes the driver's own call, and tells the pools before or after.
//!
//! Their safety contracts are the driver's.

#![allow(non_snake_case)]

use std::ffi::{CStr, c_char, c_int, c_uint};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use ebbpool_capi::*;

type Status = c_int;
/// A context, stream or graph.
type Opaque = usize;

const SUCCESS: Status = 0;
const NOT_SUPPORTED: Status = 801;
const UNKNOWN: Status = 999;
const PER_THREAD_STREAM: Opaque = 2;

/// The address of the driver's function of this name, or 0.
macro_rules! address {
    ($name:ident) => {{
        static ADDRESS: AtomicUsize = AtomicUsize::new(0);
        cached(&ADDRESS, concat!(stringify!($name), "\0"))
    }};
}

/// Calls the driver's function of this name. Expands to an unsafe call.
macro_rules! real {
    ($name:ident($($argument:expr => $type:ty),*)) => {
        std::mem::transmute::<usize, Option<unsafe extern "C" fn($($type),*) -> Status>>(address!($name))
            .map_or(NOT_SUPPORTED, |function| function($($argument),*))
    };
}

fn cached(address: &AtomicUsize, name: &str) -> usize {
    if address.load(Relaxed) == 0 {
        address.store(CStr::from_bytes_with_nul(name.as_bytes()).map_or(0, crate::driver::function), Relaxed);
    }
    address.load(Relaxed)
}

/// Exports each function, as a call of `$around` with the given arguments and the driver's own call.
macro_rules! wrappers {
    ($($name:ident($($argument:ident: $type:ty),*) => $around:ident($($given:expr),*);)*) => {
        $(
            #[unsafe(no_mangle)]
            pub unsafe extern "C" fn $name($($argument: $type),*) -> Status {
                // SAFETY: the signature is the one in cuda.h, and the arguments are the caller's.
                unsafe { $around($($given,)* || real!($name($($argument => $type),*))) }
            }
        )*

        /// Our function for the driver's at `address`.
        fn wrapper_of(address: usize) -> Option<usize> {
            let pairs = [$((address!($name), $name as *const () as usize)),*];
            pairs.into_iter().find(|&(real, ours)| [real, ours].contains(&address)).map(|(_, ours)| ours)
        }
    };
}

wrappers! {
    cuStreamBeginCapture(stream: Opaque) => begin(stream);
    cuStreamBeginCapture_ptsz(stream: Opaque) => begin(per_thread(stream));
    cuStreamBeginCapture_v2(stream: Opaque, mode: c_int) => begin(stream);
    cuStreamBeginCapture_v2_ptsz(stream: Opaque, mode: c_int) => begin(per_thread(stream));
    cuStreamBeginCaptureToGraph(stream: Opaque, graph: Opaque, nodes: usize, edges: usize, count: usize, mode: c_int)
        => begin(stream);
    cuStreamBeginCaptureToGraph_ptsz(stream: Opaque, graph: Opaque, nodes: usize, edges: usize, count: usize, mode: c_int)
        => begin(per_thread(stream));
    cuStreamBeginRecaptureToGraph(stream: Opaque, mode: c_int, graph: Opaque, callback: usize, data: usize)
        => begin(stream);
    cuStreamBeginRecaptureToGraph_ptsz(stream: Opaque, mode: c_int, graph: Opaque, callback: usize, data: usize)
        => begin(per_thread(stream));
    cuStreamEndCapture(stream: Opaque, graph: usize) => end(stream);
    cuStreamEndCapture_ptsz(stream: Opaque, graph: usize) => end(per_thread(stream));
    cuStreamDestroy(stream: Opaque) => destroy(stream);
    cuStreamDestroy_v2(stream: Opaque) => destroy(stream);
    cuCtxEnablePeerAccess(owner: Opaque, flags: c_uint) => enable_peer(owner);
    cuGetProcAddress(name: *const c_char, out: *mut usize, version: c_int, flags: u64) => look_up(name, out);
    cuGetProcAddress_v2(name: *const c_char, out: *mut usize, version: c_int, flags: u64, status: usize)
        => look_up(name, out);
}

/// In the per-thread variants, stream 0 is the thread's own.
fn per_thread(stream: Opaque) -> Opaque {
    if stream == 0 { PER_THREAD_STREAM } else { stream }
}

unsafe fn begin(stream: Opaque, call: impl FnOnce() -> Status) -> Status {
    let mut context = 0;
    // SAFETY: the stream is the caller's, and the pointer is to a local.
    unsafe {
        let device = (real!(cuStreamGetCtx(stream => Opaque, &mut context => *mut Opaque)) == SUCCESS)
            .then(|| device_of(context))
            .flatten();
        let announced = device.is_some_and(|device| ebbpool_capture_begins(device, stream as _) == EBBPOOL_OK);
        let status = call();
        match (announced, status == SUCCESS) {
            (true, false) => _ = ebbpool_capture_ended(stream as _),
            (false, true) => _ = ebbpool_watch_captures(false),
            _ => {}
        }
        status
    }
}

/// A call that fails may have ended the capture or not.
unsafe fn end(stream: Opaque, call: impl FnOnce() -> Status) -> Status {
    let status = call();
    // SAFETY: the stream is the caller's.
    unsafe {
        if status == SUCCESS || !is_capturing(stream) {
            let _ = ebbpool_capture_ended(stream as _);
        }
    }
    status
}

unsafe fn destroy(stream: Opaque, call: impl FnOnce() -> Status) -> Status {
    // SAFETY: the stream is the caller's, and only its value is used afterwards.
    unsafe {
        let (was_capturing, status) = (is_capturing(stream), call());
        if was_capturing && status == SUCCESS {
            let _ = ebbpool_capture_ended(stream as _);
        }
        status
    }
}

/// The driver's own call opens only what `cuMemAlloc` gave.
unsafe fn enable_peer(owner: Opaque, call: impl FnOnce() -> Status) -> Status {
    let status = call();
    // SAFETY: the context is the caller's.
    unsafe {
        let devices = (status == SUCCESS).then(|| device_of(owner).zip(current_device())).flatten();
        let failed =
            devices.is_some_and(|(owner, peer)| ebbpool_peer_access_enabled(owner, peer) == EBBPOOL_DRIVER_ERROR);
        if failed { UNKNOWN } else { status }
    }
}

/// The runtime gets every function this way. Going by the driver's answer settles the version and the variant.
unsafe fn look_up(name: *const c_char, out: *mut usize, call: impl FnOnce() -> Status) -> Status {
    let status = call();
    // SAFETY: the driver has read the name and written the result.
    unsafe {
        if status == SUCCESS && *out != 0 {
            match wrapper_of(*out) {
                Some(ours) => *out = ours,
                None if CStr::from_ptr(name) == c"cuStreamBeginCapture" => _ = ebbpool_watch_captures(false),
                None => {}
            }
        }
    }
    status
}

unsafe fn is_capturing(stream: Opaque) -> bool {
    let mut capture = 0;
    // SAFETY: the stream is the caller's, and the pointer is to a local.
    unsafe { real!(cuStreamIsCapturing(stream => Opaque, &mut capture => *mut c_int)) == SUCCESS && capture != 0 }
}

/// A `CUdevice` is its ordinal.
unsafe fn device_of(context: Opaque) -> Option<i32> {
    // SAFETY: the context is the caller's, and the pop undoes the push.
    unsafe {
        (real!(cuCtxPushCurrent_v2(context => Opaque)) == SUCCESS).then_some(())?;
        let device = current_device();
        let _ = real!(cuCtxPopCurrent_v2(&mut 0 => *mut Opaque));
        device
    }
}

fn current_device() -> Option<i32> {
    let mut device = 0;
    // SAFETY: the pointer is to a local.
    (unsafe { real!(cuCtxGetDevice(&mut device => *mut c_int)) } == SUCCESS).then_some(device)
}
