//! Adjusting a pool that is in use: its limit, its peaks, its peers and its log.

use ebbpool::Device;

use crate::abi::entry::{entry, ordinal, usable};
use crate::runtime::pool::ebbpool_pool;
use crate::runtime::records::EBBPOOL_NONE;
use crate::runtime::status::ebbpool_status;

/// Changes the most that the pool may hold. `EBBPOOL_NONE` removes the limit. If more is held, it trims what it can,
/// waiting as `ebbpool_trim` does, and does not grow until it is under the limit.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ebbpool_set_limit(pool: Option<&ebbpool_pool>, bytes: u64) -> ebbpool_status {
    entry!(ebbpool_set_limit(pool, bytes) {
        Ok(usable(pool)?.core().set_limit((bytes != EBBPOOL_NONE).then(|| bytes.into()))?)
    })
}

/// Lowers `peak_live_bytes` and `peak_held_bytes` to what is live and held now.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ebbpool_reset_peaks(pool: Option<&ebbpool_pool>) -> ebbpool_status {
    entry!(ebbpool_reset_peaks(pool) {
        usable(pool).map(|pool| pool.core().reset_peaks())
    })
}

/// Lets the GPU `peer_device` use the pool's memory, present and future, at the same addresses. Its streams cannot
/// allocate or free here. For the pool's own device, and on the host backend, it does nothing.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ebbpool_share_with(pool: Option<&ebbpool_pool>, peer_device: i32) -> ebbpool_status {
    entry!(ebbpool_share_with(pool, peer_device) {
        let pool = usable(pool)?;
        let ordinal = ordinal(peer_device)?;
        if pool.gpu().is_some() { Ok(pool.core().share_with(&Device::cuda(ordinal)?)?) } else { Ok(()) }
    })
}

/// Makes the file that the `log` setting names, if any, plain CSV until its next row: it takes off the NULs that follow
/// the rows. The pool's end and the process's exit do so too.
/// If writing has ever failed, the log stops there, and this says why.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ebbpool_flush_log(pool: Option<&ebbpool_pool>) -> ebbpool_status {
    entry!(ebbpool_flush_log(pool) {
        usable(pool)?.log().map_or(Ok(()), |log| log.flush())
    })
}
