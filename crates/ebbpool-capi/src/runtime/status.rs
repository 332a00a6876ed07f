//! Status codes, and the calling thread's last error.

use std::any::Any;
use std::cell::RefCell;
use std::ffi::{CString, c_char};

use ebbpool::{Error, FreeError};

use crate::runtime::records::ebbpool_out_of_memory;

/// What a call returns: `EBBPOOL_OK`, or a failure from `EBBPOOL_OUT_OF_MEMORY` on. After one, `ebbpool_last_error` says
/// why, and the pool is as usable as it was. Later releases may add codes.
// Not an enum, in C or here: a later copy of the library may answer with a value that this one lacks.
#[repr(transparent)]
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[must_use]
pub struct ebbpool_status(pub i32);

/// The `ebbpool_status` of a call that succeeded.
pub const EBBPOOL_OK: ebbpool_status = ebbpool_status(0);
/// The request does not fit. `ebbpool_last_out_of_memory` has the statistics.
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

pub type Result<T> = std::result::Result<T, Failure>;

pub struct Failure(Box<Details>);

struct Details {
    status: ebbpool_status,
    message: CString,
    oom: ebbpool_out_of_memory,
}

thread_local!(static LAST: RefCell<Option<Failure>> = const { RefCell::new(None) });

impl Failure {
    #[cold]
    pub fn new(status: ebbpool_status, message: String) -> Self {
        let message = CString::new(message.replace('\0', "")).unwrap_or_default();
        Self(Box::new(Details { status, message, oom: Default::default() }))
    }

    pub fn invalid(message: String) -> Self {
        Self::new(EBBPOOL_INVALID_ARGUMENT, message)
    }

    fn with_note(self, note: &str) -> Self {
        let mut noted = Self::new(self.0.status, format!("{} ({note})", self.0.message.to_string_lossy()));
        noted.0.oom = self.0.oom;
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

    /// Makes it this thread's last failure.
    #[cold]
    pub fn record(self) -> ebbpool_status {
        let status = self.0.status;
        // A thread that is ending has nowhere to keep it.
        let _ = LAST.try_with(|last| last.replace(Some(self)));
        status
    }
}

impl std::fmt::Display for Failure {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.write_str(&self.0.message.to_string_lossy())
    }
}

impl From<Error> for Failure {
    #[cold]
    fn from(error: Error) -> Self {
        let (status, oom) = match &error {
            Error::OutOfMemory(oom) => (EBBPOOL_OUT_OF_MEMORY, (&**oom).into()),
            Error::InvalidArgument(_) => (EBBPOOL_INVALID_ARGUMENT, Default::default()),
            Error::Unavailable(_) => (EBBPOOL_UNAVAILABLE, Default::default()),
            Error::Driver(_) => (EBBPOOL_DRIVER_ERROR, Default::default()),
            Error::Damaged(_) => (EBBPOOL_DAMAGED, Default::default()),
            _ => (EBBPOOL_INTERNAL_ERROR, Default::default()),
        };
        let mut failure = Self::new(status, error.to_string());
        failure.0.oom = oom;
        failure
    }
}

impl From<FreeError> for Failure {
    fn from(error: FreeError) -> Self {
        Error::from(error).into()
    }
}

impl From<ebbpool_settings::Error> for Failure {
    fn from(error: ebbpool_settings::Error) -> Self {
        error.note.iter().fold(error.cause.into(), |failure: Self, note| failure.with_note(note))
    }
}

/// The message of this thread's last failure, which is valid until the next, and its out-of-memory statistics.
pub fn last_failure() -> Option<(*const c_char, ebbpool_out_of_memory)> {
    LAST.try_with(|last| last.borrow().as_ref().map(|failure| (failure.0.message.as_ptr(), failure.0.oom))).ok()?
}

pub fn clear_last_failure() {
    let _ = LAST.try_with(RefCell::take);
}
