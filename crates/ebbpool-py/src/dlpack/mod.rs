//! DLPack's structures, in its legacy and its versioned form.

mod export;
mod import;

use std::ffi::{CStr, c_void};

pub use export::export;
pub use import::import;

const CPU: i32 = 1;
const CUDA: i32 = 2;
const CUDA_MANAGED: i32 = 13;
const READ_ONLY: u64 = 1;

/// DLPack's type and number for a GPU, or for the host.
pub fn device(gpu: Option<i32>) -> (i32, i32) {
    gpu.map_or((CPU, 0), |gpu| (CUDA, gpu))
}

#[repr(C)]
struct Tensor {
    data: *mut c_void,
    device_type: i32,
    device_id: i32,
    ndim: i32,
    code: u8,
    bits: u8,
    lanes: u16,
    shape: *const i64,
    /// In elements. Null means C order.
    strides: *const i64,
    byte_offset: u64,
}

/// A foreign one may take the GIL, and so may be unwound.
type Deleter<M> = Option<unsafe extern "C-unwind" fn(*mut M)>;

#[repr(C)]
struct Legacy {
    tensor: Tensor,
    context: *mut c_void,
    deleter: Deleter<Self>,
}

#[repr(C)]
struct Versioned {
    major: u32,
    minor: u32,
    context: *mut c_void,
    deleter: Deleter<Self>,
    flags: u64,
    tensor: Tensor,
}

/// A tensor with its deleter.
trait Managed: Sized {
    /// The name of its capsule, until a consumer takes it.
    const NAME: &CStr;
    const USED_NAME: &CStr;

    fn new(tensor: Tensor, readonly: bool, deleter: Deleter<Self>) -> Self;

    /// The tensor and whether it is read-only, if this is a version that we can read.
    fn tensor(&self) -> Option<(&Tensor, bool)>;

    fn deleter(&self) -> Deleter<Self>;
}

impl Managed for Legacy {
    const NAME: &CStr = c"dltensor";
    const USED_NAME: &CStr = c"used_dltensor";

    fn new(tensor: Tensor, _: bool, deleter: Deleter<Self>) -> Self {
        Self { tensor, context: std::ptr::null_mut(), deleter }
    }

    fn tensor(&self) -> Option<(&Tensor, bool)> {
        Some((&self.tensor, false))
    }

    fn deleter(&self) -> Deleter<Self> {
        self.deleter
    }
}

impl Managed for Versioned {
    const NAME: &CStr = c"dltensor_versioned";
    const USED_NAME: &CStr = c"used_dltensor_versioned";

    fn new(tensor: Tensor, readonly: bool, deleter: Deleter<Self>) -> Self {
        let flags = if readonly { READ_ONLY } else { 0 };
        Self { major: 1, minor: 0, context: std::ptr::null_mut(), deleter, flags, tensor }
    }

    fn tensor(&self) -> Option<(&Tensor, bool)> {
        (self.major == 1).then_some((&self.tensor, self.flags & READ_ONLY != 0))
    }

    fn deleter(&self) -> Deleter<Self> {
        self.deleter
    }
}
