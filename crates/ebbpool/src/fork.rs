//! Telling what this process made from what it inherited through `fork`.
//!
//! A child has none of its parent's threads, so an inherited lock may never open. CUDA does not work there, and the host
//! backend's pages are the parent's. So everything inherited asks here first, ignores frees and refuses the rest.

use std::sync::Once;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use crate::error::{Error, Result};

static FORKS: AtomicU32 = AtomicU32::new(0);

/// The process that made something.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Process(u32);

impl Process {
    pub fn current() -> Self {
        extern "C" fn in_child() {
            FORKS.fetch_add(1, Relaxed);
        }
        static WATCH: Once = Once::new();
        // SAFETY: the handler only counts.
        WATCH.call_once(|| _ = unsafe { libc::pthread_atfork(None, None, Some(in_child)) });
        Self(FORKS.load(Relaxed))
    }

    #[inline(always)]
    pub fn is_current(self) -> bool {
        self.0 == FORKS.load(Relaxed)
    }

    pub fn check(self) -> Result<()> {
        let why = "this was inherited through fork, and its memory is the parent's: \
                   start the child with spawn or exec, or on the host backend make a new pool in it";
        if self.is_current() { Ok(()) } else { Err(Error::Unavailable(why.into())) }
    }
}
