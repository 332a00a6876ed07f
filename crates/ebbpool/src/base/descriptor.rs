//! File descriptors that a forked child closes.
//!
//! A copy in a child would keep a socket open, or another process's memory allocated, for as long as the child lives. So
//! every descriptor is listed. The list changes only with the descriptor, under a lock that is held across a fork.

use std::collections::BTreeSet;
use std::io;
use std::os::fd::RawFd;
use std::time::{Duration, Instant};

use crate::base::{PerProcess, Process, Result, lock_across_forks};

static OPEN: PerProcess<BTreeSet<RawFd>> = PerProcess::new();

pub(crate) struct Descriptor {
    raw: RawFd,
    process: Process,
}

impl Descriptor {
    /// Registers the handlers for `fork`. Call it before the first `open`.
    pub fn close_in_children() -> Result<()> {
        fn close_all(open: &BTreeSet<RawFd>) {
            // SAFETY: their owners are inherited, and so never use or close them.
            open.iter().for_each(|&raw| _ = unsafe { libc::close(raw) });
        }
        lock_across_forks!(OPEN: BTreeSet<RawFd>, close_all)
    }

    /// # Safety
    /// `open` must return a new descriptor, or else set `errno` and return -1. It must not block.
    pub unsafe fn open(open: impl FnOnce() -> RawFd) -> io::Result<Self> {
        let open = || Some([open()]).filter(|&[raw]| raw >= 0).ok_or_else(io::Error::last_os_error);
        // SAFETY: the caller's contract.
        unsafe { Self::open_all(open) }.map(|mut all| all.remove(0))
    }

    /// # Safety
    /// `open` must return new descriptors. It must not block.
    pub unsafe fn open_all<T: IntoIterator<Item = RawFd>>(
        open: impl FnOnce() -> io::Result<T>,
    ) -> io::Result<Vec<Self>> {
        let (process, mut all) = (Process::current(), OPEN.lock());
        Ok(open()?.into_iter().inspect(|&raw| _ = all.insert(raw)).map(|raw| Self { raw, process }).collect())
    }

    pub fn raw(&self) -> RawFd {
        self.raw
    }
}

impl Drop for Descriptor {
    fn drop(&mut self) {
        if self.process.is_current() {
            let mut all = OPEN.lock();
            all.remove(&self.raw);
            // SAFETY: it is ours, and this is its last use.
            unsafe { libc::close(self.raw) };
        }
    }
}

/// Makes a system call again for as long as a signal interrupts it.
pub(crate) fn retry(mut call: impl FnMut() -> isize) -> io::Result<usize> {
    loop {
        match usize::try_from(call()).map_err(|_| io::Error::last_os_error()) {
            Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
            outcome => return outcome,
        }
    }
}

/// Waits until one of `all` can be read or has been closed by its peer, and says for each whether it has.
pub(crate) fn poll<'a>(all: impl IntoIterator<Item = &'a Descriptor>, timeout: Option<Duration>) -> Vec<bool> {
    let entry = |one: &Descriptor| libc::pollfd { fd: one.raw, events: libc::POLLIN, revents: 0 };
    let (mut entries, deadline) = (Vec::from_iter(all.into_iter().map(entry)), timeout.map(|it| Instant::now() + it));
    // Signals, such as a profiler's, must not start the wait again.
    let left =
        || deadline.map_or(-1, |it| it.saturating_duration_since(Instant::now()).as_micros().div_ceil(1000) as _);
    // SAFETY: the pointer is to that many entries.
    if retry(|| unsafe { libc::poll(entries.as_mut_ptr(), entries.len() as _, left()) } as _).is_err() {
        // The kernel lacks memory, or the limit on descriptors has been lowered. Trying them all is slow, but works.
        std::thread::sleep(Duration::from_millis(10));
        return vec![true; entries.len()];
    }
    entries.iter().map(|entry| entry.revents != 0).collect()
}
