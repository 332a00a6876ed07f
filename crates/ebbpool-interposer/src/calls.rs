//! The driver functions that are wrapped, and what each does around the driver's own call.
//!
//! Their safety contracts are the driver's, and so are those of the functions that they lead to.

#![allow(non_snake_case)]

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};

use crate::driver::{Opaque, Ordinal, PER_THREAD_STREAM, SUCCESS, Status, address, real};
use crate::memory_pools::{self, Access, Properties};
use crate::room::{self, retry};
use crate::{captures, ipc, ordered, plain, pointers, reset, streams};

/// A pointer that is only passed on.
type Pointer = *mut c_void;

/// Exports each function, under one name or more, as a call of `$around` with the given arguments and the driver's own call.
macro_rules! wrappers {
    ($($($name:ident)|+ ($($arguments:tt)*) => $around:path[$($given:expr),*];)*) => {
        $(wrappers!(@each $($name)+ ($($arguments)*) $around[$($given),*]);)*

        /// Our function for the driver's at `address`.
        fn wrapper_of(address: usize) -> Option<usize> {
            let pairs = [$($((address!($name), $name as *const () as usize)),+),*];
            pairs.into_iter().find(|&(real, ours)| [real, ours].contains(&address)).map(|(_, ours)| ours)
        }
    };
    (@each ($($arguments:tt)*) $($around:tt)*) => {};
    (@each $name:ident $($others:ident)* ($($argument:ident: $type:ty),*) $around:path[$($given:expr),*]) => {
        #[unsafe(no_mangle)]
        #[allow(clippy::too_many_arguments)]
        pub unsafe extern "C" fn $name($($argument: $type),*) -> Status {
            // SAFETY: the signature is the one in cuda.h, and the arguments are the caller's.
            unsafe { $around($($given,)* || real!($name($($argument => $type),*))) }
        }
        wrappers!(@each $($others)* ($($argument: $type),*) $around[$($given),*]);
    };
}

wrappers! {
    cuGetProcAddress(name: *const c_char, out: *mut usize, version: c_int, flags: u64) => look_up[name, out];
    cuGetProcAddress_v2(name: *const c_char, out: *mut usize, version: c_int, flags: u64, status: Pointer)
        => look_up[name, out];

    cuStreamBeginCapture(stream: Opaque) => captures::begin[stream];
    cuStreamBeginCapture_ptsz(stream: Opaque) => captures::begin[per_thread(stream)];
    cuStreamBeginCapture_v2(stream: Opaque, mode: c_int) => captures::begin[stream];
    cuStreamBeginCapture_v2_ptsz(stream: Opaque, mode: c_int) => captures::begin[per_thread(stream)];
    cuStreamBeginCaptureToGraph(stream: Opaque, graph: Opaque, nodes: Pointer, edges: Pointer, count: usize, mode: c_int)
        => captures::begin[stream];
    cuStreamBeginCaptureToGraph_ptsz(stream: Opaque, graph: Opaque, nodes: Pointer, edges: Pointer, count: usize, mode: c_int)
        => captures::begin[per_thread(stream)];
    cuStreamBeginRecaptureToGraph(stream: Opaque, mode: c_int, graph: Opaque, callback: Pointer, data: Pointer)
        => captures::begin[stream];
    cuStreamBeginRecaptureToGraph_ptsz(stream: Opaque, mode: c_int, graph: Opaque, callback: Pointer, data: Pointer)
        => captures::begin[per_thread(stream)];
    cuStreamEndCapture(stream: Opaque, graph: Pointer) => captures::end[stream];
    cuStreamEndCapture_ptsz(stream: Opaque, graph: Pointer) => captures::end[per_thread(stream)];

    cuStreamCreate(out: *mut Opaque, flags: c_uint) => streams::create[out];
    cuStreamCreateWithPriority(out: *mut Opaque, flags: c_uint, priority: c_int) => streams::create[out];
    cuStreamDestroy | cuStreamDestroy_v2(stream: Opaque) => streams::destroy[stream];

    cuMemAllocAsync(out: *mut u64, size: u64, stream: Opaque) => ordered::allocate[out, size, None, stream];
    cuMemAllocAsync_ptsz(out: *mut u64, size: u64, stream: Opaque) => ordered::allocate[out, size, None, per_thread(stream)];
    cuMemAllocFromPoolAsync(out: *mut u64, size: u64, pool: Opaque, stream: Opaque)
        => ordered::allocate[out, size, Some(pool), stream];
    cuMemAllocFromPoolAsync_ptsz(out: *mut u64, size: u64, pool: Opaque, stream: Opaque)
        => ordered::allocate[out, size, Some(pool), per_thread(stream)];
    cuMemFreeAsync(address: u64, stream: Opaque) => ordered::free[address, stream];
    cuMemFreeAsync_ptsz(address: u64, stream: Opaque) => ordered::free[address, per_thread(stream)];
    cuMemAlloc_v2(out: *mut u64, size: u64) => plain::allocate[out, size];
    cuMemFree_v2(address: u64) => plain::free[address];
    cuCtxEnablePeerAccess(owner: Opaque, flags: c_uint) => plain::enable_peer[owner];

    cuMemPoolCreate(out: *mut Opaque, properties: *const Properties) => memory_pools::create[out, properties];
    cuMemPoolDestroy(pool: Opaque) => memory_pools::destroy[pool];
    cuDeviceSetMemPool(device: Ordinal, pool: Opaque) => memory_pools::make_current[];
    cuMemSetMemPool(location: Pointer, kind: c_int, pool: Opaque) => memory_pools::make_current[];
    cuMemPoolSetAccess(pool: Opaque, access: *const Access, count: usize) => memory_pools::set_access[pool, access, count];
    cuMemPoolSetAttribute(pool: Opaque, name: c_int, value: *const u64) => memory_pools::set_attribute[pool, name, value];
    cuMemPoolGetAttribute(pool: Opaque, name: c_int, value: *mut u64) => memory_pools::get_attribute[pool, name, value];
    cuMemPoolTrimTo(pool: Opaque, keep: u64) => memory_pools::trim[pool, keep];
    cuCtxSynchronize() => memory_pools::synchronize[];
    cuCtxSynchronize_v2 | cuStreamSynchronize | cuStreamSynchronize_ptsz | cuEventSynchronize(what: Opaque)
        => memory_pools::synchronize[];

    cuMemGetInfo_v2(free: *mut u64, total: Pointer) => room::report[free];
    cuMemGetAddressRange_v2(start: *mut u64, size: *mut u64, address: u64) => pointers::address_range[start, size, address];
    cuPointerGetAttribute(data: Pointer, name: c_int, address: u64) => pointers::attribute[data, name, address];
    cuPointerGetAttributes(count: c_uint, names: *const c_int, data: *const Pointer, address: u64)
        => pointers::attributes[count, names, data, address];
    cuPointerSetAttribute(value: Pointer, name: c_int, address: u64) => pointers::set_attribute[name, address];
    cuMemRetainAllocationHandle(out: Pointer, address: u64) => pointers::retain_handle[address];

    cuIpcGetMemHandle(out: *mut ipc::Handle, address: u64) => ipc::get_handle[out, address];
    cuIpcOpenMemHandle | cuIpcOpenMemHandle_v2(out: *mut u64, handle: ipc::Handle, flags: c_uint) => ipc::open[out, handle];
    cuIpcCloseMemHandle(address: u64) => ipc::close[address];

    cuDevicePrimaryCtxReset | cuDevicePrimaryCtxReset_v2(device: Ordinal) => reset::reset[device];
    cuCtxDestroy | cuCtxDestroy_v2(context: Opaque) => captures::destroy_context[context];

    // The other calls that take device memory. A launch may load its kernel, and make room for its stack.
    cuMemCreate(out: Pointer, size: u64, properties: Pointer, flags: u64) => retry[];
    cuMemSetAccess(address: u64, size: u64, access: Pointer, count: usize) => retry[];
    cuMemAllocManaged(out: Pointer, size: u64, flags: c_uint) => retry[];
    cuMemAllocPitch_v2(out: Pointer, pitch: Pointer, width: usize, height: usize, element: c_uint) => retry[];
    cuArrayCreate_v2 | cuArray3DCreate_v2 | cuModuleLoad | cuModuleLoadData | cuModuleLoadFatBinary | cuLibraryGetModule
        | cuKernelGetFunction(out: Pointer, from: Pointer) => retry[];
    cuMipmappedArrayCreate(out: Pointer, shape: Pointer, levels: c_uint) => retry[];
    cuModuleLoadDataEx(out: Pointer, image: Pointer, count: c_uint, options: Pointer, values: Pointer) => retry[];
    cuModuleGetFunction(out: Pointer, module: Opaque, name: Pointer) => retry[];
    cuCtxCreate_v2(out: Pointer, flags: c_uint, device: Ordinal) => retry[];
    cuLibraryLoadData | cuLibraryLoadFromFile(
        out: Pointer, from: Pointer, jit: Pointer, jit_values: Pointer, jit_count: c_uint, options: Pointer, values: Pointer,
        count: c_uint
    ) => retry[];
    cuFuncLoad(kernel: Opaque) => retry[];
    cuCtxCreate_v3(out: Pointer, affinities: Pointer, count: c_int, flags: c_uint, device: Ordinal) => retry[];
    cuCtxCreate_v4(out: Pointer, parameters: Pointer, flags: c_uint, device: Ordinal) => retry[];
    cuCtxSetLimit(limit: c_int, value: usize) => retry[];
    cuGraphInstantiateWithFlags(out: Pointer, graph: Opaque, flags: u64) => retry[];
    cuGraphInstantiateWithParams | cuGraphInstantiateWithParams_ptsz(out: Pointer, graph: Opaque, parameters: Pointer)
        => retry[];
    cuGraphUpload | cuGraphUpload_ptsz | cuGraphLaunch | cuGraphLaunch_ptsz(graph: Opaque, stream: Opaque) => retry[];
    cuLaunchKernel | cuLaunchKernel_ptsz(
        kernel: Opaque, x: c_uint, y: c_uint, z: c_uint, block_x: c_uint, block_y: c_uint, block_z: c_uint, shared: c_uint,
        stream: Opaque, parameters: Pointer, extra: Pointer
    ) => retry[];
    cuLaunchCooperativeKernel | cuLaunchCooperativeKernel_ptsz(
        kernel: Opaque, x: c_uint, y: c_uint, z: c_uint, block_x: c_uint, block_y: c_uint, block_z: c_uint, shared: c_uint,
        stream: Opaque, parameters: Pointer
    ) => retry[];
    cuLaunchKernelEx | cuLaunchKernelEx_ptsz(shape: Pointer, kernel: Opaque, parameters: Pointer, extra: Pointer) => retry[];
}

/// In the per-thread variants, stream 0 is the thread's own.
fn per_thread(stream: Opaque) -> Opaque {
    if stream == 0 { PER_THREAD_STREAM } else { stream }
}

/// The runtime gets every function this way. Going by the driver's answer settles the version and the variant.
unsafe fn look_up(name: *const c_char, out: *mut usize, call: impl Fn() -> Status) -> Status {
    let status = call();
    // SAFETY: the driver has read the name and written the result.
    unsafe {
        if status == SUCCESS && *out != 0 {
            match wrapper_of(*out) {
                Some(ours) => *out = ours,
                None if CStr::from_ptr(name) == c"cuStreamBeginCapture" => {
                    _ = ebbpool_capi::ebbpool_watch_captures(false)
                }
                None => {}
            }
        }
    }
    status
}
