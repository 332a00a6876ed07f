//! Messages at the end of a process, to the standard error that it started with.
//!
//! It takes no lock, as the child of a fork could find one held for ever.

use std::fmt::Display;
use std::fs;
use std::mem::MaybeUninit;
use std::os::fd::RawFd;
use std::sync::OnceLock;

/// A file's device and inode, and whether it is open to read, to write or both.
type Identity = (u64, u64, i32);

static ORIGINAL: OnceLock<Option<Identity>> = OnceLock::new();

/// Notes which file standard error is now. Until then, and if it is closed, [`say`] says nothing.
pub fn remember() {
    ORIGINAL.get_or_init(|| identity(2));
}

/// Writes a line that names this process. It is one write, as other processes share the stream.
pub fn say(message: impl Display) {
    let Some(&Some(original)) = ORIGINAL.get() else { return };
    // A program that captures descriptor 2, as pytest does, keeps a copy of the original.
    let listed = fs::read_dir("/proc/self/fd").into_iter().flatten().flatten();
    let mut descriptors = [2].into_iter().chain(listed.filter_map(|entry| entry.file_name().to_str()?.parse().ok()));
    let descriptor = descriptors.find(|&descriptor| identity(descriptor) == Some(original)).unwrap_or(2);
    let line = format!("ebbpool: process {}: {message}\n", std::process::id());
    // SAFETY: the length is the line's.
    unsafe { libc::write(descriptor, line.as_ptr().cast(), line.len()) };
}

fn identity(descriptor: RawFd) -> Option<Identity> {
    let mut status = MaybeUninit::uninit();
    // SAFETY: a descriptor that is not open only gives an error, and a success fills `status`.
    unsafe {
        let status = (libc::fstat(descriptor, status.as_mut_ptr()) == 0).then(|| status.assume_init())?;
        Some((status.st_dev, status.st_ino, libc::fcntl(descriptor, libc::F_GETFL) & libc::O_ACCMODE))
    }
}
