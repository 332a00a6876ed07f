//! The pool that the whole process shares on each device.

use std::mem::MaybeUninit;
use std::sync::Arc;

use crate::abi::entry::{entry, non_null, ordinal, usable};
use crate::runtime::default_pools::default_pools;
use crate::runtime::pool::ebbpool_pool;
use crate::runtime::status::ebbpool_status;

/// For a `device`: the one that `EBBPOOL_DEVICE` names, or else the calling thread's current one. The
/// variable is not read again once it has led to a default pool.
pub const EBBPOOL_CURRENT_DEVICE: i32 = -1;

/// Gives a reference to the pool that the whole process shares on `device`, Python included. Until one is set, it is
/// made on first use, from the EBBPOOL_* variables, and again after a reset of the device's context.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ebbpool_default_pool(
    device: i32,
    out: Option<&mut MaybeUninit<*mut ebbpool_pool>>,
) -> ebbpool_status {
    entry!(ebbpool_default_pool(device, out) {
        let out = non_null(out, "out")?;
        let pool = default_pools().get((device != EBBPOOL_CURRENT_DEVICE).then(|| ordinal(device)).transpose()?)?;
        out.write(Arc::into_raw(pool).cast_mut());
        Ok(())
    })
}

/// Gives a reference to the default pool of the GPU `device`, or NULL if it has none yet. It starts no CUDA.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ebbpool_find_default_pool(
    device: i32,
    out: Option<&mut MaybeUninit<*mut ebbpool_pool>>,
) -> ebbpool_status {
    entry!(ebbpool_find_default_pool(device, out) {
        let (out, pool) = (non_null(out, "out")?, default_pools().find(ordinal(device)?));
        out.write(pool.map_or(std::ptr::null(), Arc::into_raw).cast_mut());
        Ok(())
    })
}

/// Says whether `ebbpool_default_pool` is known to give `pool` for `EBBPOOL_CURRENT_DEVICE`. If it is not, ask that.
/// This never blocks, so it is the fast way to check a pool that you have kept.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ebbpool_is_default_pool(
    pool: Option<&ebbpool_pool>,
    out: Option<&mut MaybeUninit<bool>>,
) -> ebbpool_status {
    entry!(ebbpool_is_default_pool(pool, out) {
        let (pool, out) = (non_null(pool, "pool")?, non_null(out, "out")?);
        out.write(default_pools().is_current(pool));
        Ok(())
    })
}

/// As `ebbpool_is_default_pool`, for the pool's own device, whether that is current or not.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ebbpool_is_default_of_its_device(
    pool: Option<&ebbpool_pool>,
    out: Option<&mut MaybeUninit<bool>>,
) -> ebbpool_status {
    entry!(ebbpool_is_default_of_its_device(pool, out) {
        let (pool, out) = (non_null(pool, "pool")?, non_null(out, "out")?);
        out.write(pool.is_default() && !pool.is_inherited());
        Ok(())
    })
}

/// Makes `pool` the default one of its device. What came from the one before must still be freed there.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ebbpool_set_default_pool(pool: Option<&ebbpool_pool>) -> ebbpool_status {
    entry!(ebbpool_set_default_pool(pool) {
        default_pools().set(usable(pool)?)
    })
}
