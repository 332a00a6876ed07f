//! Which pools have Python's collector. Each gets it once, whether Python or native code asks first.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::c_void;
use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use ebbpool_capi::*;
use pyo3::prelude::*;

use crate::pool::Pool;
use crate::{capture_gate, hooks, termination};

/// The device of each pool, by the pool's address.
static ADOPTED: ProcessLocal<Mutex<BTreeMap<usize, u64>>> = ProcessLocal::new();
/// One of those addresses, or 0, so that asking again is nearly free.
static LATEST: AtomicUsize = AtomicUsize::new(0);

/// Gives `pool` Python's collector, unless it has it. Any thread may call this, with or without the GIL.
///
/// # Safety
/// `pool` is null, or the caller has a count of it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ebbpool_python_adopt(pool: *const ebbpool_pool) {
    if !pool.is_null() && LATEST.load(Relaxed) != pool as usize {
        let mut info = ebbpool_pool_info::default();
        // SAFETY: the caller's promise, and the size is the structure's. `forget` only uses the address as a key.
        unsafe {
            let _ = ebbpool_pool_describe(pool.as_ref(), &raw mut info, size_of_val(&info));
            let is_new = locked(ADOPTED.get()).insert(pool as usize, info.device).is_none();
            LATEST.store(pool as usize, Relaxed);
            if is_new {
                termination::arm();
                capture_gate::listen();
                let key = pool.cast_mut().cast();
                let _ = ebbpool_on_collect(pool.as_ref(), Some(hooks::collect), Some(forget), key, None);
            }
        }
    }
}

/// The pool is closing, and another may get its address.
extern "C" fn forget(pool: *mut c_void) {
    let _ = LATEST.compare_exchange(pool as usize, 0, Relaxed, Relaxed);
    locked(ADOPTED.get()).remove(&(pool as usize));
}

/// Gives `pool` Python's collector, unless it has it.
#[pyfunction]
pub fn adopt(py: Python<'_>, pool: &Pool) {
    // SAFETY: the object has a count.
    py.detach(|| unsafe { ebbpool_python_adopt(pool.home.key as *const ebbpool_pool) });
}

/// The devices on which this process has such a pool, in order.
#[pyfunction]
pub fn devices_in_use() -> Vec<u64> {
    let devices: BTreeSet<_> = locked(ADOPTED.get()).values().copied().collect();
    devices.into_iter().collect()
}
