//! The pool that the whole process shares on each device.

use std::mem::MaybeUninit;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use ebbpool::Backend;

use crate::choice::Choice;
use crate::entry::{given, ordinal};
use crate::globals::{globals, locked};
use crate::pools::ebbpool_pool;
use crate::settings::Settings;
use crate::status::ebbpool_status;

/// For a `device`: the one that `EBBPOOL_DEVICE` names, or else the calling thread's current one. The
/// variable is not read again once it has led to a default pool.
pub const EBBPOOL_CURRENT_DEVICE: i32 = -1;

/// Gives a count of the pool that the whole process shares on `device`, Python included. Until one is set, it is made
/// on first use, from the EBBPOOL_* variables.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ebbpool_default_pool(
    device: i32,
    out: Option<&mut MaybeUninit<*mut ebbpool_pool>>,
) -> ebbpool_status {
    entry!(ebbpool_default_pool(device, out) {
        let (out, settings) = (given(out, "out")?, Settings::new(&[])?);
        let current = || globals().choice.get().map_or_else(|| settings.choice(), |&choice| Ok(choice));
        let choice = if device == EBBPOOL_CURRENT_DEVICE { current()? } else { Choice::Fixed(ordinal(device)?) };
        let ordinal = choice.ordinal();
        let mut pools = locked(&globals().default_pools);
        let count = pools.len();
        let pool = match pools.iter().find(|pool| pool.info.device == u64::from(ordinal)) {
            Some(pool) => pool.clone(),
            None => {
                // The host stands in for every GPU.
                let device = settings.device(Some(ordinal))?;
                let same = pools.iter().find(|pool| *pool.pool.device() == device.0).cloned();
                let needs_chunks = device.0.backend() == Backend::Cuda && !settings.choose_backing() && globals().peers.need_chunks(ordinal);
                let settings = if needs_chunks { Settings::new(&["legacy_ipc=1".into()])? } else { settings };
                same.map_or_else(|| ebbpool_pool::new(&settings, device).inspect(|new| pools.push(new.clone())), Ok)?
            }
        };
        pool.is_default.store(true, Relaxed);
        if device == EBBPOOL_CURRENT_DEVICE {
            globals().choice.get_or_init(|| choice);
        }
        if pools.len() > count {
            drop(pools);
            globals().peers.grant()?;
        }
        out.write(Arc::into_raw(pool).cast_mut());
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
        let (pool, out) = (given(pool, "pool")?, given(out, "out")?);
        let is_current = |choice: &Choice| u64::from(choice.ordinal()) == pool.info.device;
        out.write(pool.is_default.load(Relaxed) && !pool.is_inherited() && globals().choice.get().is_some_and(is_current));
        Ok(())
    })
}

/// Makes `pool` the default one of its device. What came from the one before must still be freed there.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ebbpool_set_default_pool(pool: Option<&ebbpool_pool>) -> ebbpool_status {
    entry!(ebbpool_set_default_pool(pool) {
        let (pool, mut pools) = (ebbpool_pool::usable(pool)?, locked(&globals().default_pools));
        let before = pools.extract_if(.., |other| other.info.device == pool.info.device).next();
        before.iter().for_each(|before| before.is_default.store(false, Relaxed));
        pool.is_default.store(true, Relaxed);
        pools.push(pool.share());
        // Closing it runs foreign code.
        drop(pools);
        drop(before);
        globals().peers.grant()
    })
}
