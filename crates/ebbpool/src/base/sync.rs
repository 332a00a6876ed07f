//! All that the crate uses to order its threads. Under `--cfg shuttle`, `model.rs` takes the place of this file.
//!
//! Take locks and thread-locals from here, and any atomic that another thread acts on. A mere counter can be std's.

pub(crate) use std::cell::Cell;
pub(crate) use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU64, AtomicUsize, compiler_fence};
pub(crate) use std::sync::{Condvar, Mutex, MutexGuard, RwLock};
pub(crate) use std::thread::{self, park, park_timeout};
pub(crate) use std::thread_local;
use std::time::Duration;

/// An atomic pointer in a `static`.
pub(crate) type StaticPtr<T> = AtomicPtr<T>;

pub(crate) fn unpark(thread: &thread::Thread) {
    thread.unpark();
}

/// The time since some fixed moment.
pub(crate) fn uptime() -> Duration {
    // An `Instant` would need a start in a `LazyLock`, which a fork could leave running for ever.
    let mut now = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: the pointer is to a local, and every kernel has this clock.
    unsafe { libc::clock_gettime(libc::CLOCK_MONOTONIC, &mut now) };
    Duration::new(now.tv_sec as u64, now.tv_nsec as u32)
}

/// Waits between two polls. It comes to naps, in case the other thread is in the driver or preempted.
#[inline(always)]
pub(super) fn back_off(round: i32) {
    match round {
        0..8 => (0..1 << round).for_each(|_| std::hint::spin_loop()),
        8..16 => thread::yield_now(),
        _ => thread::sleep(Duration::from_micros(20)),
    }
}

pub(super) fn membarrier(command: libc::c_int) -> bool {
    // SAFETY: the call takes no pointer.
    unsafe { libc::syscall(libc::SYS_membarrier, command, 0, 0) == 0 }
}

/// Publishes this thread's stores, and waits until those that others have made by then are visible.
///
/// A running processor drains its store buffer within microseconds, and an interrupt or a context switch drains it too.
/// The wait is a whole tick of the slowest scheduler clock. Other ways to interrupt every processor, such as `mprotect`
/// or `sched_setaffinity`, do not do so on all machines, and a filter that refuses `membarrier` may kill for them.
#[cold]
pub(super) fn outwait_store_buffers() {
    const TICK: Duration = Duration::from_millis(10);
    std::sync::atomic::fence(std::sync::atomic::Ordering::SeqCst);
    thread::sleep(TICK);
    std::sync::atomic::fence(std::sync::atomic::Ordering::SeqCst);
}
