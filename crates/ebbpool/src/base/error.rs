//! What can go wrong. An error says what was asked, what was there, and what to try.

use std::fmt;
use std::sync::Arc;

use crate::base::Bytes;

/// The result of a fallible call in this crate.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a call failed. The pool is as usable afterwards as it was before.
#[derive(Debug, Clone, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The request does not fit, even with every free page moved.
    #[error(transparent)]
    OutOfMemory(Box<OutOfMemory>),
    /// An argument makes no sense. Nothing was done.
    #[error("{0}")]
    InvalidArgument(String),
    /// The driver, the device or a feature of either is missing.
    #[error("{0}")]
    Unavailable(String),
    /// A driver or operating-system call failed.
    #[error(transparent)]
    Driver(Box<DriverError>),
    /// Live memory is damaged, or cannot be reached. The message says which, and what can be done.
    #[error("{0}")]
    Damaged(String),
    /// A callback or a writer of yours failed.
    #[error(transparent)]
    Other(Arc<dyn std::error::Error + Send + Sync>),
}

impl Error {
    pub(crate) fn driver(call: &'static str, code: i32, message: impl Into<String>) -> Self {
        Self::Driver(Box::new(DriverError { call, code, message: message.into(), device_full: false }))
    }

    /// The failure of a call to the operating system, which set `errno` to `code`.
    pub(crate) fn system(call: &'static str, code: i32) -> Self {
        match code {
            libc::ENOMEM => {
                Self::driver(call, code, "no addresses or mappings left; see ulimit -v and vm.max_map_count")
            }
            libc::EMFILE | libc::ETOOMANYREFS => Self::driver(call, code, "no file descriptors left; see ulimit -n"),
            _ => Self::driver(call, code, std::io::Error::from_raw_os_error(code).kind().to_string()),
        }
    }

    /// The driver's refusal for lack of memory, which the pool answers by moving pages.
    pub(crate) fn device_full(call: &'static str, code: i32) -> Self {
        let message = "the device is out of memory".into();
        Self::Driver(Box::new(DriverError { call, code, message, device_full: true }))
    }

    /// The same error, for a caller who asked for `size` bytes.
    pub(crate) fn for_request(mut self, size: u64) -> Self {
        if let Self::OutOfMemory(lack) = &mut self {
            lack.requested_bytes = size;
        }
        self
    }

    pub(crate) fn capturing() -> Self {
        Self::Unavailable("the stream is capturing a graph: do this before the capture or after it".into())
    }

    pub(crate) fn is_device_full(&self) -> bool {
        matches!(self, Self::Driver(error) if error.device_full)
    }
}

/// The state of the pool and the device when a request could not be met.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct OutOfMemory {
    /// The size asked for.
    pub requested_bytes: u64,
    /// The bytes handed out and not yet freed.
    pub live_bytes: u64,
    /// The physical memory that the pool holds.
    pub held_bytes: u64,
    /// The pool's limit, if it has one.
    pub limit_bytes: Option<u64>,
    /// Held bytes that are not live but cannot move, as they share a handle with a live block.
    pub pinned_bytes: u64,
    /// What the driver has left, unless it would not say.
    pub device_free_bytes: Option<u64>,
    /// The device's number, name and size, and what is used of it outside the pool, as a sentence.
    pub device_use: Option<String>,
    /// What the host has left, if it is host memory that a suspend or a spill lacked. It is 0 if the driver refused.
    pub host_free_bytes: Option<u64>,
}

impl OutOfMemory {
    /// A refusal of `requested_bytes`, for a resource of your own to fill in and return.
    pub fn new(requested_bytes: u64) -> Self {
        Self {
            requested_bytes,
            live_bytes: 0,
            held_bytes: 0,
            limit_bytes: None,
            pinned_bytes: 0,
            device_free_bytes: None,
            device_use: None,
            host_free_bytes: None,
        }
    }

    fn advice(&self) -> &'static str {
        let wanted = self.requested_bytes.saturating_add(self.live_bytes);
        let on_device = self.device_free_bytes.map_or(u64::MAX, |free| free.saturating_add(self.held_bytes));
        let limit = self.limit_bytes.unwrap_or(u64::MAX);
        match (wanted <= limit.min(on_device), limit < on_device) {
            (true, _) if self.pinned_bytes > self.held_bytes / 8 => {
                "It would fit, but live blocks are scattered over the free memory: free some of the long-lived ones, \
                 allocate those first, or compact the pool"
            }
            (true, true) => "Free some long-lived blocks, or raise the limit a little",
            (true, false) => "Free some long-lived blocks, or ask for smaller ones",
            (false, true) => "Free some blocks, ask for less, or raise the limit",
            (false, false) => "Free some blocks, ask for less, or stop other users of the device",
        }
    }
}

impl fmt::Display for OutOfMemory {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(free) = self.host_free_bytes {
            let (requested, free) = (Bytes(self.requested_bytes), Bytes(free));
            let advice = "Free some, raise the cgroup's limit, or keep less on the host";
            return write!(
                f,
                "out of host memory: requested {requested}, and this process can pin {free} more, of which some must stay free. {advice}"
            );
        }
        let or = |bytes: Option<u64>, word: &str| bytes.map_or(word.into(), |n| Bytes(n).to_string());
        write!(
            f,
            "out of memory: requested {}; live {}, held {}, limit {}, free but pinned by live blocks {}, \
             free on the device {}. {}{}",
            Bytes(self.requested_bytes),
            Bytes(self.live_bytes),
            Bytes(self.held_bytes),
            or(self.limit_bytes, "none"),
            Bytes(self.pinned_bytes),
            or(self.device_free_bytes, "unknown"),
            self.device_use.as_ref().map_or(String::new(), |sentence| format!("{sentence} ")),
            self.advice(),
        )
    }
}

impl std::error::Error for OutOfMemory {}

impl From<OutOfMemory> for Error {
    fn from(error: OutOfMemory) -> Self {
        Self::OutOfMemory(Box::new(error))
    }
}

/// A failed call to the driver or the operating system.
#[derive(Debug, Clone, thiserror::Error)]
#[error("{call} failed: {message} (code {code})")]
#[non_exhaustive]
pub struct DriverError {
    /// The function that failed.
    pub call: &'static str,
    /// Its `CUresult` or `errno`.
    pub code: i32,
    /// The meaning of the code.
    pub message: String,
    device_full: bool,
}
