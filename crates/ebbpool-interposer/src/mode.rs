//! What `ebbpool run` has asked for. Without it, the interposer only watches.

use std::sync::atomic::{AtomicU8, Ordering::Relaxed};

use ebbpool_run::variables::{CUDA_MALLOC, DRIVER, STATS, is_on};

const STARTED: u8 = 1;
const SERVES: u8 = 2;
const SERVES_PLAIN: u8 = 4;
const TIMES_PLAIN: u8 = 8;

static MODE: AtomicU8 = AtomicU8::new(0);

/// Says that this copy of the interposer is in front of the driver, as it has been since before the driver's first call.
/// It starts no CUDA, and calling it again does nothing.
pub fn start() {
    mode();
}

/// Whether the stream-ordered calls go to the pool.
#[inline(always)]
pub fn serves() -> bool {
    mode() & SERVES != 0
}

/// Whether `cuMemAlloc` does too.
pub fn serves_plain() -> bool {
    serves() && mode() & SERVES_PLAIN != 0
}

pub fn times_plain() -> bool {
    mode() & TIMES_PLAIN != 0
}

#[inline(always)]
fn mode() -> u8 {
    Some(MODE.load(Relaxed)).filter(|&mode| mode != 0).unwrap_or_else(read)
}

#[cold]
fn read() -> u8 {
    let variables = [(DRIVER, SERVES), (CUDA_MALLOC, SERVES_PLAIN), (STATS, TIMES_PLAIN)];
    let mode = variables.iter().filter(|(name, _)| is_on(name)).fold(STARTED, |mode, (_, bit)| mode | bit);
    if MODE.swap(mode, Relaxed) == 0 {
        // SAFETY: no capture is open, as each begins with a call that comes here first.
        let _ = unsafe { ebbpool_capi::ebbpool_watch_captures(true) };
    }
    mode
}
