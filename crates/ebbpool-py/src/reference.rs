//! One array's reference to counted memory, alive or dead.
//!
//! Its flags change only under the GIL. A call that loses a race with a free on another thread is refused by the C
//! interface, which never uses a handle twice.

use std::mem::MaybeUninit;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use ebbpool_capi::*;
use pyo3::prelude::*;

use crate::package;
use crate::status::{check, exception, fetch_address, fetch_attached, without_gil};

pub struct Reference {
    handle: ebbpool_buffer,
    /// The size of the whole buffer, which every reference covers.
    size: usize,
    dead: AtomicBool,
    /// A bare pointer is out. Its holder keeps this object alive, so the handle lasts as long as that does.
    ptr_exposed: AtomicBool,
    freed_at: OnceLock<String>,
}

impl Reference {
    pub fn new(handle: ebbpool_buffer, size: usize) -> Self {
        Self { handle, size, dead: false.into(), ptr_exposed: false.into(), freed_at: OnceLock::new() }
    }

    pub fn is_alive(&self) -> bool {
        !self.dead.load(Relaxed)
    }

    /// The handle, unless this is dead.
    pub fn handle(&self, py: Python<'_>) -> PyResult<ebbpool_buffer> {
        if self.is_alive() {
            return Ok(self.handle);
        }
        let message = match self.freed_at.get() {
            Some(site) => format!("this array was freed at {site}"),
            None => "this array has been freed. With Pool(track=True) or EBBPOOL_TRACK=1, this says where".into(),
        };
        Err(exception(py, EBBPOOL_USE_AFTER_FREE, &message, &Default::default()))
    }

    /// A new handle to the same memory, which the caller must free.
    pub fn share_handle(&self, py: Python<'_>) -> PyResult<ebbpool_buffer> {
        let (handle, mut out) = (self.handle(py)?, MaybeUninit::uninit());
        // SAFETY: any handle may be passed, and a call that succeeds writes `out`.
        unsafe { check(py, ebbpool_buffer_view(handle, 0, self.size, Some(&mut out))).map(|()| out.assume_init()) }
    }

    pub fn share(&self, py: Python<'_>) -> PyResult<Self> {
        Ok(Self::new(self.share_handle(py)?, self.size))
    }

    /// The buffer's address, for a holder that will never say when it is done.
    pub fn expose_ptr(&self, py: Python<'_>) -> PyResult<usize> {
        let handle = self.handle(py)?;
        self.ptr_exposed.store(true, Relaxed);
        // SAFETY: the default stream is always alive.
        fetch_address(py, |out| unsafe { ebbpool_buffer_export(handle, std::ptr::null_mut(), true, Some(out)) })
    }

    /// Kills it, and says whether the memory went back to the pool.
    #[inline]
    pub fn free(&self, py: Python<'_>, tracking: bool) -> PyResult<bool> {
        if tracking && self.is_alive() {
            let _ = self.freed_at.set(package::call(py, "site", ())?.extract()?);
        }
        if !self.is_alive() {
            return Ok(false);
        }
        self.dead.store(true, Relaxed);
        if self.ptr_exposed.load(Relaxed) {
            return Ok(false);
        }
        // SAFETY: any handle may be passed.
        fetch_attached(py, |blocking, out| unsafe { ebbpool_buffer_free_with(self.handle, blocking, Some(out)) })
    }
}

impl Drop for Reference {
    #[inline]
    fn drop(&mut self) {
        if self.is_alive() || self.ptr_exposed.load(Relaxed) {
            // SAFETY: any handle may be passed, and the GIL is given up only where it is held. There is nobody to tell
            // of a failure.
            let free = |blocking| _ = unsafe { ebbpool_buffer_free_with(self.handle, blocking, None) };
            Python::try_attach(|_| free(Some(without_gil))).unwrap_or_else(|| free(None));
        }
    }
}
