//! Collectors and out-of-memory callbacks.

use std::ffi::c_void;
use std::mem::MaybeUninit;

use ebbpool::Collection;

use crate::abi::entry::{entry, non_null, usable, write_optional};
use crate::abi::user_data::{UserData, ebbpool_destructor};
use crate::runtime::pool::ebbpool_pool;
use crate::runtime::records::ebbpool_out_of_memory;
use crate::runtime::status::ebbpool_status;

/// What a pool asks of a collector: one of `EBBPOOL_COLLECT_*`. Later releases may add kinds, which it may ignore.
#[repr(transparent)]
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct ebbpool_collection(pub i32);

/// Pressure is high, but no request has failed. Do the cheapest collection that there is.
pub const EBBPOOL_COLLECT_EARLY: ebbpool_collection = ebbpool_collection(0);
/// A request is about to fail. Collect what is young.
pub const EBBPOOL_COLLECT_QUICK: ebbpool_collection = ebbpool_collection(1);
/// That was not enough. Collect everything.
pub const EBBPOOL_COLLECT_FULL: ebbpool_collection = ebbpool_collection(2);

/// Names a hook of one pool.
pub type ebbpool_hook = u64;

/// A garbage collector. It should have freed what it can when it returns.
pub type ebbpool_collector = Option<unsafe extern "C" fn(collection: ebbpool_collection, user: *mut c_void)>;

/// A last resort, such as emptying a cache.
pub type ebbpool_callback = Option<unsafe extern "C" fn(lack: *const ebbpool_out_of_memory, user: *mut c_void)>;

/// Registers a garbage collector that may free the pool's memory.
///
/// The pool asks for an early collection when pressure is high, within 5% of the time, and less often while they yield
/// little. Before a request fails, it takes in pending frees, moves pages, asks for a quick collection, then for a full
/// one, and last runs the callbacks.
///
/// A hook runs on the allocating thread with no lock held. It may free and allocate, but must not throw or longjmp out.
/// `done` gets `user` when the hook can no longer run, or when this call fails. `done` and `out` may be NULL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ebbpool_on_collect(
    pool: Option<&ebbpool_pool>,
    collector: ebbpool_collector,
    done: ebbpool_destructor,
    user: *mut c_void,
    out: Option<&mut MaybeUninit<ebbpool_hook>>,
) -> ebbpool_status {
    entry!(ebbpool_on_collect(pool, collector, done, user, out) {
        let user = UserData::new(user, done);
        let (pool, collector) = (usable(pool)?, non_null(collector, "collector")?);
        let id = pool.core().on_collect(move |collection| {
            let collection = match collection {
                Collection::Early => EBBPOOL_COLLECT_EARLY,
                Collection::Quick => EBBPOOL_COLLECT_QUICK,
                _ => EBBPOOL_COLLECT_FULL,
            };
            // SAFETY: the caller's contract.
            unsafe { collector(collection, user.get()) };
        })?;
        write_optional(out, pool.hooks().insert(id));
        Ok(())
    })
}

/// Registers a callback, under the rules of `ebbpool_on_collect`. Callbacks run in the order in which they were added,
/// and the request is tried again after each.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ebbpool_on_out_of_memory(
    pool: Option<&ebbpool_pool>,
    callback: ebbpool_callback,
    done: ebbpool_destructor,
    user: *mut c_void,
    out: Option<&mut MaybeUninit<ebbpool_hook>>,
) -> ebbpool_status {
    entry!(ebbpool_on_out_of_memory(pool, callback, done, user, out) {
        let user = UserData::new(user, done);
        let (pool, callback) = (usable(pool)?, non_null(callback, "callback")?);
        // SAFETY: the caller's contract.
        let id = pool.core().on_out_of_memory(move |oom| unsafe { callback(&oom.into(), user.get()) })?;
        write_optional(out, pool.hooks().insert(id));
        Ok(())
    })
}

/// Removes a hook. A run that another thread has begun may still finish.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ebbpool_remove_hook(pool: Option<&ebbpool_pool>, hook: ebbpool_hook) -> ebbpool_status {
    entry!(ebbpool_remove_hook(pool, hook) {
        let pool = usable(pool)?;
        pool.core().remove_hook(pool.hooks().remove(hook)?);
        Ok(())
    })
}
