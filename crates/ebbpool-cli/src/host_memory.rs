//! Ends the command with a message and its own status when the host has no memory left, where Rust would abort.

use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use crate::failure::OTHER;

static IS_COMMAND: AtomicBool = AtomicBool::new(false);

/// The global allocator of a program that offers the command. It is the system's until that runs.
pub struct HostAllocator;

pub fn exit_when_exhausted() {
    IS_COMMAND.store(true, Relaxed);
}

#[inline]
fn checked(memory: *mut u8) -> *mut u8 {
    const MESSAGE: &[u8] =
        b"error: out of host memory: use a shorter input, or a machine or a memory limit with more\n";
    if memory.is_null() && IS_COMMAND.load(Relaxed) {
        // SAFETY: the length is the message's. Neither call allocates or unwinds.
        unsafe {
            libc::write(libc::STDERR_FILENO, MESSAGE.as_ptr().cast(), MESSAGE.len());
            libc::_exit(OTHER.into());
        }
    }
    memory
}

// SAFETY: each call is the system allocator's, with the caller's arguments.
#[expect(unsafe_op_in_unsafe_fn)]
unsafe impl GlobalAlloc for HostAllocator {
    #[inline]
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        checked(System.alloc(layout))
    }

    #[inline]
    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        checked(System.alloc_zeroed(layout))
    }

    #[inline]
    unsafe fn realloc(&self, memory: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        checked(System.realloc(memory, layout, size))
    }

    #[inline]
    unsafe fn dealloc(&self, memory: *mut u8, layout: Layout) {
        System.dealloc(memory, layout);
    }
}
