//! Status codes, and the calling thread's last error.

use std::any::Any;
use std::cell::RefCell;
use std::convert::identity;
use std::ffi::{CString, c_char};

use ebbpool::{Error, FreeError};

use crate::entry::report;
use crate::reports::ebbpool_out_of_memory;

/// What a call returns: `EBBPOOL_OK`, or a failure from `EBBPOOL_OUT_OF_MEMORY` on. After one, `ebbpool_last_error` says
/// why, and the pool is as usable as it was. Later releases may add codes.
// Not an enum, in C or here: a later copy of the library may answer with a value that this one lacks.
#[repr(transparent)]
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[must_use]
pub struct ebbpool_status(pub i32);

/// The `ebbpool_status` of a call that succeeded.
pub const EBBPOOL_OK: ebbpool_status = ebbpool_status(0);
/// The request does not fit. `ebbpool_last_out_of_memory` has the figures.
pub const EBBPOOL_OUT_OF_MEMORY: ebbpool_status = ebbpool_status(1);
/// An argument makes no sense: a foreign pointer, a second free of one, or a bad setting, for example.
pub const EBBPOOL_INVALID_ARGUMENT: ebbpool_status = ebbpool_status(2);
/// The buffer has been freed.
pub const EBBPOOL_USE_AFTER_FREE: ebbpool_status = ebbpool_status(3);
/// The driver, the device or a feature is missing, or this is the child of a fork.
pub const EBBPOOL_UNAVAILABLE: ebbpool_status = ebbpool_status(4);
/// A call to the driver or the operating system failed.
pub const EBBPOOL_DRIVER_ERROR: ebbpool_status = ebbpool_status(5);
/// Live memory is damaged, or cannot be reached.
pub const EBBPOOL_DAMAGED: ebbpool_status = ebbpool_status(6);
/// A fault in this library.
pub const EBBPOOL_INTERNAL_ERROR: ebbpool_status = ebbpool_status(7);

pub(crate) type Result<T> = std::result::Result<T, Failure>;

pub(crate) struct Failure(Box<Details>);

struct Details {
    status: ebbpool_status,
    message: CString,
    lack: ebbpool_out_of_memory,
}

thread_local!(static LAST: RefCell<Option<Failure>> = const { RefCell::new(None) });

impl Failure {
    #[cold]
    pub fn new(status: ebbpool_status, message: String) -> Self {
        let message = CString::new(message.replace('\0', "")).unwrap_or_default();
        Self(Box::new(Details { status, message, lack: Default::default() }))
    }

    pub fn invalid(message: String) -> Self {
        Self::new(EBBPOOL_INVALID_ARGUMENT, message)
    }

    pub fn with_note(self, note: &str) -> Self {
        let mut noted = Self::new(self.0.status, format!("{} ({note})", self.0.message.to_string_lossy()));
        noted.0.lack = self.0.lack;
        noted
    }

    #[cold]
    pub fn inherited() -> Self {
        let why = "this was inherited through fork, and its memory is the parent's: start the child with spawn or exec";
        Self::new(EBBPOOL_UNAVAILABLE, why.into())
    }

    pub fn from_panic(panic: &(dyn Any + Send)) -> Self {
        let text = panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref().copied());
        Self::new(EBBPOOL_INTERNAL_ERROR, format!("a fault in ebbpool: {}", text.unwrap_or("a panic")))
    }

    #[cold]
    pub fn record(self) -> ebbpool_status {
        let status = self.0.status;
        // A thread that is ending has nowhere to keep it.
        let _ = LAST.try_with(|last| last.replace(Some(self)));
        status
    }
}

impl From<Error> for Failure {
    #[cold]
    fn from(error: Error) -> Self {
        let (status, lack) = match &error {
            Error::OutOfMemory(lack) => (EBBPOOL_OUT_OF_MEMORY, (&**lack).into()),
            Error::InvalidArgument(_) => (EBBPOOL_INVALID_ARGUMENT, Default::default()),
            Error::Unavailable(_) => (EBBPOOL_UNAVAILABLE, Default::default()),
            Error::Driver(_) => (EBBPOOL_DRIVER_ERROR, Default::default()),
            Error::Damaged(_) => (EBBPOOL_DAMAGED, Default::default()),
            _ => (EBBPOOL_INTERNAL_ERROR, Default::default()),
        };
        let mut failure = Self::new(status, error.to_string());
        failure.0.lack = lack;
        failure
    }
}

impl From<FreeError> for Failure {
    fn from(error: FreeError) -> Self {
        Error::from(error).into()
    }
}

/// The failure of a call that the first copy of the library has no function for.
#[cold]
pub(crate) fn lacking(function: &str) -> ebbpool_status {
    let why = format!(
        "this process has loaded an earlier release of ebbpool first, which has the pools and lacks {function}: upgrade \
         that one"
    );
    Failure::new(EBBPOOL_UNAVAILABLE, why).record()
}

/// Follows a call that the first copy has served. If that failed, the last error is the first copy's.
#[inline(always)]
pub(crate) fn passed_on(status: ebbpool_status) -> ebbpool_status {
    if status != EBBPOOL_OK {
        let _ = LAST.try_with(RefCell::take);
    }
    status
}

fn last<T>(read: impl FnOnce(&Details) -> T) -> Option<T> {
    LAST.try_with(|last| last.borrow().as_ref().map(|failure| read(&failure.0))).ok()?
}

/// The library's version, such as "0.1.0".
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ebbpool_version() -> *const c_char {
    let own = concat!(env!("CARGO_PKG_VERSION"), "\0").as_ptr().cast();
    pass_on!(ebbpool_version(), own, identity);
    own
}

/// Why the last call that failed on this thread did. It is never NULL, and lasts until the next one fails.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ebbpool_last_error() -> *const c_char {
    if let Some(message) = last(|details| details.message.as_ptr()) {
        return message;
    }
    pass_on!(ebbpool_last_error(), c"".as_ptr(), identity);
    c"".as_ptr()
}

/// The figures of that error, if it was `EBBPOOL_OUT_OF_MEMORY`, and else zeros.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ebbpool_last_out_of_memory(out: *mut ebbpool_out_of_memory, size: usize) {
    let lack = last(|details| details.lack);
    // SAFETY: the caller's promise.
    unsafe { report(out, size, lack.unwrap_or_default()) };
    if lack.is_none() {
        pass_on!(ebbpool_last_out_of_memory(out, size), Default::default(), identity);
    }
}
