//! A reset of a primary context. Its pool ends with it, and the next allocation makes another.

use crate::accounts::Source;
use crate::driver::{Ordinal, SUCCESS, Status};
use crate::pool::Pool;
use crate::{plain, serving, state};

/// Afterwards a pool can only give back everything at once, when its last block is gone. So what can go earlier goes first,
/// which also leaves its thread nothing to ask the driver during the reset.
pub fn reset(device: Ordinal, call: impl Fn() -> Status) -> Status {
    let addresses = state::lock().blocks.addresses_from(Source::Plain(device));
    // SAFETY: the reset would free them.
    addresses.into_iter().for_each(|address| _ = unsafe { plain::free(address, || SUCCESS) });
    if let Some(pool) = Pool::find(device) {
        pool.trim(0, true);
    }
    let status = call();
    // Asking makes the C library forget the pool.
    drop(Pool::find(device));
    serving::notice_resets();
    status
}
