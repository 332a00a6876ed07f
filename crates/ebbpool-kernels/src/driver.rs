//! The driver calls that the kernels need, found at run time, and the primary context to make them in.

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::ptr;
use std::sync::OnceLock;

use libloading::Library;

use crate::Error;

/// A context, module, function or stream.
pub(crate) type Opaque = *mut c_void;

const LIBRARY: &str = if cfg!(windows) { "nvcuda.dll" } else { "libcuda.so.1" };

macro_rules! driver {
    ($($name:ident($($argument:ty),*);)*) => {
        #[allow(non_snake_case)]
        pub(crate) struct Driver {
            $(pub $name: unsafe extern "C" fn($($argument),*) -> c_int,)*
            _library: Library,
        }

        impl Driver {
            fn open() -> Result<Self, libloading::Error> {
                // SAFETY: the driver is made to be loaded at run time, and the signatures are
                // those of cuda.h. The library is kept beside the pointers into it.
                unsafe {
                    let library = Library::new(LIBRARY)?;
                    Ok(Self {
                        $($name: *library.get(concat!(stringify!($name), "\0").as_bytes())?,)*
                        _library: library,
                    })
                }
            }
        }
    };
}

driver! {
    cuInit(c_uint);
    cuGetErrorName(c_int, *mut *const c_char);
    cuDeviceGet(*mut c_int, c_int);
    cuDevicePrimaryCtxRetain(*mut Opaque, c_int);
    cuDevicePrimaryCtxRelease_v2(c_int);
    cuCtxPushCurrent_v2(Opaque);
    cuCtxPopCurrent_v2(*mut Opaque);
    cuCtxSynchronize();
    cuModuleLoadData(*mut Opaque, *const c_void);
    cuModuleUnload(Opaque);
    cuModuleGetFunction(*mut Opaque, Opaque, *const c_char);
    cuModuleGetGlobal_v2(*mut u64, *mut usize, Opaque, *const c_char);
    cuMemHostAlloc(*mut *mut c_void, usize, c_uint);
    cuMemHostGetDevicePointer_v2(*mut u64, *mut c_void, c_uint);
    cuMemFreeHost(*mut c_void);
    cuMemcpyDtoH_v2(*mut c_void, u64, usize);
    cuLaunchKernel(
        Opaque, c_uint, c_uint, c_uint, c_uint, c_uint, c_uint, c_uint, Opaque,
        *mut *mut c_void, *mut *mut c_void
    );
}

/// Makes a driver call, and turns its status into a result that names it.
macro_rules! call {
    ($driver:expr, $name:ident($($argument:expr),*)) => {
        $driver.status(stringify!($name), ($driver.$name)($($argument),*))
    };
}
pub(crate) use call;

impl Driver {
    /// Loaded once and never unloaded, since the driver runs threads of its own.
    fn get() -> Result<&'static Self, Error> {
        static DRIVER: OnceLock<Result<Driver, String>> = OnceLock::new();
        let driver = DRIVER.get_or_init(|| Self::open().map_err(|error| error.to_string()));
        driver.as_ref().map_err(|cause| Error::NoDriver(cause.clone()))
    }

    pub fn status(&self, call: &'static str, code: c_int) -> Result<(), Error> {
        if code == 0 {
            return Ok(());
        }
        let mut name = ptr::null();
        // SAFETY: the driver leaves a static C string in `name` if it succeeds.
        let name = unsafe {
            match (self.cuGetErrorName)(code, &mut name) {
                0 if !name.is_null() => CStr::from_ptr(name).to_string_lossy().into_owned(),
                _ => "an unknown error".into(),
            }
        };
        Err(Error::Driver { call, code, name })
    }
}

/// A reference to a device's primary context.
pub(crate) struct Context {
    driver: &'static Driver,
    device: c_int,
    raw: Opaque,
}

impl Context {
    pub fn retain(ordinal: u32) -> Result<Self, Error> {
        let driver = Driver::get()?;
        let ordinal = c_int::try_from(ordinal).unwrap_or(c_int::MAX);
        let (mut device, mut raw) = (0, ptr::null_mut());
        // SAFETY: the pointers are to locals, and the driver checks the ordinal.
        unsafe {
            call!(driver, cuInit(0))?;
            call!(driver, cuDeviceGet(&mut device, ordinal))?;
            call!(driver, cuDevicePrimaryCtxRetain(&mut raw, device))?;
        }
        Ok(Self { driver, device, raw })
    }

    /// Runs `work` with this context current, and then restores the thread's own.
    pub fn enter<T>(&self, work: impl FnOnce(&Driver) -> Result<T, Error>) -> Result<T, Error> {
        // SAFETY: the context is retained for as long as `self` lives.
        unsafe { call!(self.driver, cuCtxPushCurrent_v2(self.raw)) }?;
        let result = work(self.driver);
        // SAFETY: it pops what was pushed above, into a temporary.
        let popped = unsafe { call!(self.driver, cuCtxPopCurrent_v2(&mut ptr::null_mut())) };
        result.and_then(|value| popped.map(|()| value))
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        // SAFETY: it gives up the one reference that `retain` took.
        unsafe { (self.driver.cuDevicePrimaryCtxRelease_v2)(self.device) };
    }
}
