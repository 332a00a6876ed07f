//! Which pools have Python's collector. Each gets it once, whether Python or native code asks first.

use std::collections::BTreeSet;
use std::ffi::c_void;
use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use ebbpool_capi::*;
use pyo3::prelude::*;

use crate::pool::Pool;
use crate::{capture_gate, hooks};

/// The addresses of the pools that have the collector.
static REGISTERED: ProcessLocal<Mutex<BTreeSet<usize>>> = ProcessLocal::new();
/// The address of a default pool among those, or 0, so that asking again is nearly free.
static LATEST: AtomicUsize = AtomicUsize::new(0);
static DEFAULT_DEVICES: ProcessLocal<Mutex<BTreeSet<u64>>> = ProcessLocal::new();

/// Gives a default pool Python's collector, unless it has it. Any thread may call this, with or without the GIL.
///
/// # Safety
/// `pool` is null, or the caller has a reference to it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ebbpool_python_adopt(pool: *const ebbpool_pool) {
    if !pool.is_null() && LATEST.load(Relaxed) != pool as usize {
        let mut info = ebbpool_pool_info::default();
        // SAFETY: the caller's contract, and the size is the structure's.
        let pool = unsafe {
            let _ = ebbpool_pool_describe(pool.as_ref(), &raw mut info, size_of_val(&info));
            &*pool
        };
        locked(DEFAULT_DEVICES.get()).insert(info.device);
        register(pool);
        LATEST.store(std::ptr::from_ref(pool) as usize, Relaxed);
    }
}

fn register(pool: &ebbpool_pool) {
    let key = std::ptr::from_ref(pool) as usize;
    if locked(REGISTERED.get()).insert(key) {
        capture_gate::listen();
        // SAFETY: the collector ignores its argument, and `forget` only uses it as a key.
        let _ = unsafe { ebbpool_on_collect(Some(pool), Some(hooks::collect), Some(forget), key as _, None) };
    }
}

/// The pool is closing, and another may get its address.
extern "C" fn forget(pool: *mut c_void) {
    let _ = LATEST.compare_exchange(pool as usize, 0, Relaxed, Relaxed);
    locked(REGISTERED.get()).remove(&(pool as usize));
}

/// Gives `pool` Python's collector, unless it has it.
#[pyfunction]
#[pyo3(signature = (pool, *, is_default))]
pub fn register_gc(py: Python<'_>, pool: &Pool, is_default: bool) {
    py.detach(|| match pool.handle.get() {
        // SAFETY: the object keeps the pool alive.
        Some(pool) if is_default => unsafe { ebbpool_python_adopt(pool) },
        Some(pool) => register(pool),
        None => {}
    });
}

/// The devices on which this process is known to have a default pool, in order. Asking for those creates none.
#[pyfunction]
pub fn default_devices() -> Vec<u64> {
    locked(DEFAULT_DEVICES.get()).iter().copied().collect()
}
