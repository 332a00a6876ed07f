//! Filling and copying memory in a stream's order, by address.

use std::iter::successors;

use super::Stream;
use crate::backend::Work;
use crate::error::{Error, Result};
use crate::range::Range;

impl Stream {
    /// Queues the setting of `len` bytes to `pattern`, repeated. May wait for the stream, unless its bytes are all alike.
    ///
    /// # Safety
    /// As for [`fill`](Self::fill).
    pub unsafe fn fill_with(&self, address: u64, len: u64, pattern: &[u8]) -> Result<()> {
        /// What is sent from the host. The rest is copied from that, twice as much each time.
        const SEED: usize = 16 << 10;
        if !len.is_multiple_of(pattern.len() as u64) {
            let why = format!("{len} bytes are not a whole number of patterns of {}", pattern.len());
            return Err(Error::InvalidArgument(why));
        }
        // SAFETY: the caller's promise. Each copy is from the part that is done to the part after it.
        unsafe {
            if len == 0 || pattern.iter().all(|&byte| byte == pattern[0]) {
                return self.fill(address, len, pattern.first().copied().unwrap_or(0));
            }
            let seed = pattern.repeat(SEED.min(len as usize).div_ceil(pattern.len()));
            self.write(address, &seed)?;
            let mut done = successors(Some(seed.len() as u64), |done| Some(2 * done)).take_while(|&done| done < len);
            done.try_for_each(|done| self.copy(address + done, address, done.min(len - done)))
        }
    }

    /// Queues the setting of `len` bytes to `byte`.
    ///
    /// # Safety
    /// The bytes must be in a block that is live on this stream, and no unordered work may use them.
    pub unsafe fn fill(&self, address: u64, len: u64, byte: u8) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.submit(len, Work::Fill { to: Range::new(address, len), byte }) }
    }

    /// Copies `bytes` to the device, in stream order. May wait for the stream.
    ///
    /// # Safety
    /// As for [`fill`](Self::fill).
    pub unsafe fn write(&self, address: u64, bytes: &[u8]) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.submit(bytes.len() as u64, Work::Write { to: address, from: bytes }) }
    }

    /// Copies from the device into `bytes`, in stream order. Waits for the stream.
    ///
    /// # Safety
    /// As for [`fill`](Self::fill).
    pub unsafe fn read(&self, address: u64, bytes: &mut [u8]) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.submit(bytes.len() as u64, Work::Read { to: bytes, from: address }) }
    }

    /// Queues the copying of `len` bytes from the address `from` to the address `to`. May wait for the stream
    /// if host memory is involved. Sides that overlap are an error.
    ///
    /// # Safety
    /// As for [`fill`](Self::fill), on both sides, except that other work may read `from`.
    pub unsafe fn copy(&self, to: u64, from: u64, len: u64) -> Result<()> {
        if to.abs_diff(from) < len {
            let why = format!("a copy of {len} bytes from {from:#x} to {to:#x} overlaps itself: use a third block");
            return Err(Error::InvalidArgument(why));
        }
        // SAFETY: the caller's promise.
        unsafe { self.submit(len, Work::Copy { to, from: Range::new(from, len) }) }
    }

    unsafe fn submit(&self, len: u64, work: Work<'_>) -> Result<()> {
        self.device.process().check()?;
        // SAFETY: the caller's promise. An empty block has no address, so the driver must not see it.
        if len == 0 { Ok(()) } else { unsafe { self.device.driver().submit(work, self.raw) } }
    }
}
