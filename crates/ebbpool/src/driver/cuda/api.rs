//! The CUDA driver's entry points, loaded at run time so that the build needs no CUDA.

use std::ffi::{CStr, OsStr, c_char, c_int, c_uint, c_void};
use std::mem::ManuallyDrop;
use std::os::unix::ffi::OsStrExt;
use std::sync::OnceLock;
use std::sync::atomic::AtomicU32;

use libloading::Library;

use crate::base::{Error, Process, Result};

pub(super) type Status = c_int;
/// A context, stream, event or pool: a pointer that only the driver looks behind.
pub(super) type Opaque = usize;

pub(super) const SUCCESS: Status = 0;
const OUT_OF_MEMORY: Status = 2;
const NOT_INITIALIZED: Status = 3;
const STUB_LIBRARY: Status = 34;
const NO_DEVICE: Status = 100;
pub(super) const INVALID_CONTEXT: Status = 201;
pub(super) const INVALID_HANDLE: Status = 400;
pub(super) const NOT_READY: Status = 600;
pub(super) const PEER_ALREADY_ENABLED: Status = 704;
pub(super) const CONTEXT_IS_DESTROYED: Status = 709;

/// CUDA 12.0, as `cuDriverGetVersion` writes it.
const OLDEST_VERSION: c_int = 12_000;

pub(super) const ATTRIBUTE_MANAGED_MEMORY: c_int = 83;
pub(super) const ATTRIBUTE_PAGEABLE_ACCESS: c_int = 88;
pub(super) const ATTRIBUTE_CONCURRENT_MANAGED_ACCESS: c_int = 89;
pub(super) const ATTRIBUTE_VIRTUAL_MEMORY: c_int = 102;
pub(super) const ATTRIBUTE_FILE_DESCRIPTORS: c_int = 103;
pub(super) const ATTRIBUTE_RDMA_WITH_VIRTUAL_MEMORY: c_int = 110;
pub(super) const ATTRIBUTE_MEMORY_POOLS: c_int = 115;
pub(super) const ATTRIBUTE_HOST_NUMA_ID: c_int = 134;
pub(super) const POINTER_IS_MANAGED: c_int = 8;
pub(super) const POOL_RELEASE_THRESHOLD: c_int = 4;
pub(super) const POOL_RESERVED_NOW: c_int = 5;
pub(super) const ATTACH_GLOBAL: c_uint = 1;
pub(super) const HOST_PORTABLE_AND_MAPPED: c_uint = 1 | 2;
pub(super) const CAPTURE_RELAXED: c_int = 2;
pub(super) const CAPTURE_ACTIVE: c_int = 1;
pub(super) const USER_OBJECT_NO_DESTRUCTOR_SYNC: c_uint = 1;
pub(super) const STREAM_NON_BLOCKING: c_uint = 1;
pub(super) const EVENT_DISABLE_TIMING: c_uint = 2;
pub(super) const HANDLE_IS_FILE_DESCRIPTOR: c_int = 1;
pub(super) const GRANULARITY_MINIMUM: c_uint = 0;

/// `CUmemLocation`.
#[repr(C)]
#[derive(Clone, Copy)]
pub(super) struct Location {
    kind: c_int,
    id: c_int,
}

impl Location {
    fn device(id: c_int) -> Self {
        Self { kind: 1, id }
    }
}

/// `CUmemAllocationProp`.
#[repr(C)]
pub(super) struct Properties {
    kind: c_int,
    handle_types: c_int,
    location: Location,
    windows_metadata: usize,
    compression: u8,
    rdma: u8,
    reserved: [u8; 6],
}

impl Properties {
    /// Ordinary memory on `device`.
    pub fn on(device: c_int) -> Self {
        let location = Location::device(device);
        Self { kind: 1, handle_types: 0, location, windows_metadata: 0, compression: 0, rdma: 0, reserved: [0; 6] }
    }

    /// Host memory on the NUMA `node`, or with none wherever the system likes.
    pub fn on_host(node: Option<c_int>) -> Self {
        Self { location: node.map_or(Location { kind: 2, id: 0 }, |id| Location { kind: 3, id }), ..Self::on(0) }
    }

    /// The same, exportable as a file descriptor if `export`, and open to network cards if `rdma`.
    pub fn shared(self, export: bool, rdma: bool) -> Self {
        Self { handle_types: export.into(), rdma: rdma.into(), ..self }
    }

    pub fn is_exportable(&self) -> bool {
        self.handle_types == HANDLE_IS_FILE_DESCRIPTOR
    }
}

/// `CUmemPoolProps`. Later drivers have named parts of `reserved`, and take 0 there as the default.
#[repr(C)]
pub(super) struct PoolProperties {
    kind: c_int,
    handle_types: c_int,
    location: Location,
    windows_attributes: usize,
    reserved: [u8; 64],
}

impl PoolProperties {
    /// Ordinary memory on `device`.
    pub fn on(device: c_int) -> Self {
        Self { kind: 1, handle_types: 0, location: Location::device(device), windows_attributes: 0, reserved: [0; 64] }
    }
}

/// `CUmemAccessDesc`.
#[repr(C)]
pub(super) struct Access {
    location: Location,
    flags: c_int,
}

impl Access {
    pub fn read_write(device: c_int) -> Self {
        Self { location: Location::device(device), flags: 3 }
    }
}

macro_rules! entry_points {
    ($($name:ident($($argument:ty),*);)*) => {
        #[allow(non_snake_case)]
        pub(super) struct Api {
            $(pub $name: unsafe extern "C" fn($($argument),*) -> Status,)*
            /// From CUDA 12.5 on.
            pub cuCtxRecordEvent: Option<unsafe extern "C" fn(Opaque, Opaque) -> Status>,
        }

        impl Api {
            fn bind(library: &Library) -> Result<Self, &'static str> {
                Ok(Self {
                    // SAFETY: each signature is the one in cuda.h, and the library is never unloaded.
                    $($name: *unsafe { library.get(stringify!($name).as_bytes()) }.map_err(|_| stringify!($name))?,)*
                    // SAFETY: as above.
                    cuCtxRecordEvent: unsafe { library.get(b"cuCtxRecordEvent") }.ok().map(|symbol| *symbol),
                })
            }
        }
    };
}

entry_points! {
    cuInit(c_uint);
    cuGetErrorString(Status, *mut *const c_char);
    cuDeviceGetCount(*mut c_int);
    cuDeviceGet(*mut c_int, c_int);
    cuDeviceGetName(*mut c_char, c_int, c_int);
    cuDeviceGetUuid_v2(*mut [u8; 16], c_int);
    cuDeviceGetAttribute(*mut c_int, c_int, c_int);
    cuDeviceCanAccessPeer(*mut c_int, c_int, c_int);
    cuDevicePrimaryCtxRetain(*mut Opaque, c_int);
    cuCtxGetDevice(*mut c_int);
    cuCtxGetId(Opaque, *mut u64);
    cuCtxGetCurrent(*mut Opaque);
    cuCtxPushCurrent_v2(Opaque);
    cuCtxPopCurrent_v2(*mut Opaque);
    cuCtxSynchronize();
    cuCtxEnablePeerAccess(Opaque, c_uint);
    cuThreadExchangeStreamCaptureMode(*mut c_int);
    cuMemGetInfo_v2(*mut usize, *mut usize);
    cuMemGetAllocationGranularity(*mut usize, *const Properties, c_uint);
    cuMemAddressReserve(*mut u64, usize, usize, u64, u64);
    cuMemAddressFree(u64, usize);
    cuMemCreate(*mut u64, usize, *const Properties, u64);
    cuMemRelease(u64);
    cuMemExportToShareableHandle(*mut c_int, u64, c_int, u64);
    cuMemImportFromShareableHandle(*mut u64, usize, c_int);
    cuMemMap(u64, usize, usize, u64, u64);
    cuMemSetAccess(u64, usize, *const Access, usize);
    cuMemUnmap(u64, usize);
    cuMemAlloc_v2(*mut u64, usize);
    cuMemAllocManaged(*mut u64, usize, c_uint);
    cuMemFree_v2(u64);
    cuMemHostAlloc(*mut u64, usize, c_uint);
    cuMemFreeHost(u64);
    cuPointerGetAttribute(*mut u64, c_int, u64);
    cuMemPrefetchAsync(u64, usize, c_int, Opaque);
    cuMemPoolCreate(*mut Opaque, *const PoolProperties);
    cuMemPoolDestroy(Opaque);
    cuMemPoolSetAttribute(Opaque, c_int, *mut u64);
    cuMemPoolGetAttribute(Opaque, c_int, *mut u64);
    cuMemPoolTrimTo(Opaque, usize);
    cuMemAllocFromPoolAsync(*mut u64, usize, Opaque, Opaque);
    cuMemFreeAsync(u64, Opaque);
    cuStreamCreate(*mut Opaque, c_uint);
    cuStreamDestroy_v2(Opaque);
    cuStreamIsCapturing(Opaque, *mut c_int);
    cuStreamGetCaptureInfo_v2(Opaque, *mut c_int, *mut u64, *mut Opaque, *mut *const Opaque, *mut usize);
    cuUserObjectCreate(*mut Opaque, *const (), unsafe extern "C" fn(*const ()), c_uint, c_uint);
    cuUserObjectRelease(Opaque, c_uint);
    cuGraphRetainUserObject(Opaque, Opaque, c_uint, c_uint);
    cuStreamGetId(Opaque, *mut u64);
    cuStreamGetFlags(Opaque, *mut c_uint);
    cuStreamWaitEvent(Opaque, Opaque, c_uint);
    cuStreamSynchronize(Opaque);
    cuEventCreate(*mut Opaque, c_uint);
    cuEventDestroy_v2(Opaque);
    cuEventRecord(Opaque, Opaque);
    cuEventQuery(Opaque);
    cuStreamQuery(Opaque);
    cuEventSynchronize(Opaque);
    cuMemsetD8Async(u64, u8, usize, Opaque);
    cuMemcpyAsync(u64, u64, usize, Opaque);
}

/// Why there is no driver to use.
#[derive(Clone)]
pub(super) enum Missing {
    /// The machine has no GPU, so the host may stand in for one.
    NoGpu(String),
    /// There is a driver, but it cannot be used. The user should hear of that.
    Broken(Error),
}

impl Api {
    /// The initialized driver. It serves only the process that began to load it.
    pub fn get() -> Result<&'static Self, Missing> {
        static API: OnceLock<Result<Api, Missing>> = OnceLock::new();
        static LOADER: AtomicU32 = AtomicU32::new(0);
        // A child would wait for ever for a load that its parent had begun. One that failed has failed for it too.
        if !Process::first_at(&LOADER).is_current() && !matches!(API.get(), Some(Err(_))) {
            let why = "the parent had begun to load the NVIDIA driver before the fork, so this child cannot use it: \
                       start the child with spawn or exec, or ask for the host backend";
            return Err(Missing::Broken(Error::Unavailable(why.into())));
        }
        API.get_or_init(Self::load).as_ref().map_err(Missing::clone)
    }

    fn load() -> Result<Self, Missing> {
        // SAFETY: the driver's initializers are made to run in any process.
        let library = unsafe { Library::new("libcuda.so.1").and_then(|named| behind_interposer(named)) }
            .map_err(|error| Missing::NoGpu(format!("the NVIDIA driver could not be loaded ({error})")))?;
        // Even a driver that fails to start may leave threads and handlers behind.
        let library = ManuallyDrop::new(library);
        let unusable = |why: String| Missing::Broken(Error::Unavailable(why));
        let too_old =
            |how| unusable(format!("the NVIDIA driver is too old: {how}. Install one for CUDA 12.0 or later"));
        if let Some(version) = version_of(&library).filter(|&version| version < OLDEST_VERSION) {
            return Err(too_old(format!("it is for CUDA {}.{}", version / 1000, version % 1000 / 10)));
        }
        let api = Self::bind(&library).map_err(|name| too_old(format!("it lacks {name}")))?;
        let (no_device, mut count) = (|| Missing::NoGpu("the NVIDIA driver finds no device".into()), 0);
        // SAFETY: takes no pointer.
        match unsafe { (api.cuInit)(0) } {
            NO_DEVICE | STUB_LIBRARY => Err(no_device()),
            NOT_INITIALIZED => Err(unusable(format!(
                "{}. If this is the child of a fork, and its parent had used CUDA, start it with spawn or exec",
                api.error("cuInit", NOT_INITIALIZED)
            ))),
            // SAFETY: the pointer is to a local.
            SUCCESS if unsafe { (api.cuDeviceGetCount)(&mut count) } == SUCCESS && count == 0 => Err(no_device()),
            status => api.check("cuInit", status).map(|()| api).map_err(Missing::Broken),
        }
    }

    /// Whether `device` has the feature that `attribute` names.
    pub fn supports(&self, device: c_int, attribute: c_int) -> bool {
        self.attribute(device, attribute).is_some_and(|value| value != 0)
    }

    pub fn attribute(&self, device: c_int, attribute: c_int) -> Option<c_int> {
        let mut value = 0;
        // SAFETY: the pointer is to a local.
        unsafe { (self.cuDeviceGetAttribute)(&mut value, attribute, device) == SUCCESS }.then_some(value)
    }

    #[inline]
    pub fn check(&self, call: &'static str, status: Status) -> Result<()> {
        if status == SUCCESS { Ok(()) } else { Err(self.error(call, status)) }
    }

    #[cold]
    fn error(&self, call: &'static str, status: Status) -> Error {
        if status == OUT_OF_MEMORY {
            return Error::device_full(call, status);
        }
        let mut text = std::ptr::null();
        // SAFETY: on success the driver points `text` at a static C string.
        let known = unsafe { ((self.cuGetErrorString)(status, &mut text) == SUCCESS).then(|| CStr::from_ptr(text)) };
        Error::driver(call, status, known.unwrap_or(c"unknown error").to_string_lossy())
    }
}

/// The driver itself, if its name means ebbpool's interposer. That serves calls from a pool, and so must not get a pool's own.
unsafe fn behind_interposer(named: Library) -> Result<Library, libloading::Error> {
    // SAFETY: only the symbols' addresses are used, and `dladdr` fills `file` if it succeeds. The driver is loaded already.
    unsafe {
        let (address, mut file) = (|name: &[u8]| named.get::<*const c_void>(name).map(|at| *at), std::mem::zeroed());
        if address(b"ebbpool_version").is_err() || libc::dladdr(address(b"cuInit")?, &mut file) == 0 {
            return Ok(named);
        }
        Library::new(OsStr::from_bytes(CStr::from_ptr(file.dli_fname).to_bytes()))
    }
}

/// Asked before the other calls are bound, as an old driver lacks some of them.
fn version_of(library: &Library) -> Option<c_int> {
    let mut version = 0;
    // SAFETY: the signature is the one in cuda.h, and the pointer is to a local. The call needs no `cuInit`.
    let status =
        unsafe { library.get::<unsafe extern "C" fn(*mut c_int) -> Status>(b"cuDriverGetVersion").ok()?(&mut version) };
    (status == SUCCESS && version > 0).then_some(version)
}
