//! What a biased lock needs of threads: a flag for each, and a barrier that reaches them all.

use std::cell::Cell;
use std::sync::atomic::AtomicU8;
use std::sync::atomic::Ordering::{Acquire, Release};

use super::fork::PerProcess;
use super::sync::{AtomicUsize, membarrier, outwait_store_buffers, thread_local};

/// The address of the lock that a thread holds by its bias, or 0. Only that thread writes it.
///
/// A flag is never freed. When its thread ends it goes to the next, along with any bias towards it.
#[repr(align(128))]
pub(super) struct Flag(pub AtomicUsize);

static SPARE_FLAGS: PerProcess<Vec<&'static Flag>> = PerProcess::new();

/// Whether the kernel gives the barrier: 0, 1 or `UNKNOWN`. Not a `OnceLock`, which a fork could leave running for ever.
static ENABLED: AtomicU8 = AtomicU8::new(UNKNOWN);
const UNKNOWN: u8 = 2;

struct ReturnFlag;

impl Drop for ReturnFlag {
    fn drop(&mut self) {
        SPARE_FLAGS.lock().extend(FLAG.take());
    }
}

thread_local! {
    // Apart from the destructor, so that reading it is one load.
    static FLAG: Cell<Option<&'static Flag>> = const { Cell::new(None) };
    static AT_EXIT: ReturnFlag = const { ReturnFlag };
}

#[inline(always)]
pub(super) fn flag() -> Option<&'static Flag> {
    FLAG.get()
}

/// This thread's flag, unless the thread is ending or the system has no barrier.
pub(super) fn flag_or_make() -> Option<&'static Flag> {
    if flag().is_none() && enable_bias() && AT_EXIT.try_with(|_| ()).is_ok() {
        let spare = SPARE_FLAGS.lock().pop();
        FLAG.set(Some(spare.unwrap_or_else(|| Box::leak(Box::new(Flag(AtomicUsize::new(0)))))));
    }
    flag()
}

/// Whether a lock may be biased. The first call asks the kernel for the barrier, which can take milliseconds, so
/// a new pool makes it.
pub(crate) fn enable_bias() -> bool {
    if ENABLED.load(Acquire) == UNKNOWN {
        let enabled = membarrier(libc::MEMBARRIER_CMD_REGISTER_PRIVATE_EXPEDITED)
            && membarrier(libc::MEMBARRIER_CMD_PRIVATE_EXPEDITED);
        ENABLED.store(enabled.into(), Release);
    }
    ENABLED.load(Acquire) == 1
}

/// On its return, each other thread either sees this one's earlier stores, or has made its own earlier ones visible.
///
/// The kernel may begin to refuse at any time, as under a new seccomp filter. To go on at once would let two threads
/// into a lock, and the bias owner may be asleep for good, so it cannot be asked. Time then stands in for the
/// barrier. No lock is biased after that, so each pays for it at most once.
pub(super) fn barrier_on_all_threads() {
    if !membarrier(libc::MEMBARRIER_CMD_PRIVATE_EXPEDITED) {
        ENABLED.store(0, Release);
        outwait_store_buffers();
    }
}
