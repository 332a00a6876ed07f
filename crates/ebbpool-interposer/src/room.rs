//! Letting the rest of the process have the pool's free memory: it counts as free, and goes when a call needs it.

use ebbpool_capi::EBBPOOL_NONE;

use crate::driver::{OUT_OF_MEMORY, SUCCESS, Status};
use crate::pool::Pool;
use crate::{contexts, mode, serving, state};

/// For a call that has done nothing if it ran out of memory.
#[inline(always)]
pub fn retry(call: impl Fn() -> Status) -> Status {
    match call() {
        OUT_OF_MEMORY => retry_after_trims(&call),
        status => status,
    }
}

#[cold]
fn retry_after_trims(call: &dyn Fn() -> Status) -> Status {
    serving::notice_resets();
    let pools: Vec<_> = contexts::devices().filter_map(Pool::find).collect();
    let works_after_trim =
        |wait| pools.iter().map(|pool| pool.trim(0, wait).released_bytes).sum::<u64>() > 0 && call() == SUCCESS;
    if [false, true].into_iter().any(works_after_trim) { SUCCESS } else { OUT_OF_MEMORY }
}

/// Programs size themselves by this. So what the driver would have released is free, and what is past the limit is not.
pub unsafe fn report(free: *mut u64, call: impl Fn() -> Status) -> Status {
    serving::notice_resets();
    let status = call();
    if status == SUCCESS && mode::serves() && !free.is_null() {
        // SAFETY: the driver has written it.
        unsafe { *free = as_served(*free).unwrap_or(*free) };
    }
    status
}

fn as_served(free: u64) -> Option<u64> {
    let gpu = match mode::serves_plain() {
        // SAFETY: it is current.
        true => unsafe { serving::of_context(contexts::current()) },
        false => {
            let context = contexts::current_id();
            state::lock().routes.of_context(context).cloned()
        }
    }?;
    let (stats, limit) = (gpu.pool().stats(), gpu.pool().info().limit_bytes);
    let accounts = &mut state::lock().accounts;
    let on_it = accounts.all().filter(|(_, account)| account.device() == Some(gpu.device()));
    let released: u64 = on_it.map(|(_, account)| account.over_threshold(&stats)).sum();
    let allowed =
        if limit == EBBPOOL_NONE { free } else { limit.saturating_sub(stats.held_bytes + stats.external_bytes) };
    Some(free.min(allowed) + released.min(stats.held_bytes.saturating_sub(stats.live_bytes)))
}
