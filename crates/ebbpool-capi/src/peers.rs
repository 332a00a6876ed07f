//! Making the default pools' memory as reachable from other GPUs as `cudaMalloc`'s is.

use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use ebbpool::{Device, Error};

use crate::entry::ordinal;
use crate::globals::{globals, locked};
use crate::status::{EBBPOOL_UNAVAILABLE, Failure, Result, ebbpool_status};

/// Whether plain copies between any two GPUs must work. A forked child keeps its libraries' hooks, and so this too.
static COPIES: AtomicBool = AtomicBool::new(false);

/// Pairs of the GPU that owns the memory, and one that may use it.
#[derive(Default)]
pub(crate) struct Peers(Mutex<Vec<(u32, u32)>>);

impl Peers {
    /// Whether a new default pool on this GPU must take chunks.
    pub fn need_chunks(&self, ordinal: u32) -> bool {
        COPIES.load(SeqCst) && Device::has_isolated_peer(ordinal)
    }

    /// Grants what is wanted of the default pools. It holds no lock meanwhile, as a grant may lead back here.
    pub fn grant(&self) -> Result<()> {
        let (wanted, mut pools) = (locked(&self.0).clone(), locked(&globals().default_pools).clone());
        pools.retain(|pool| pool.info.on_gpu == 1);
        for pool in &pools {
            let enabled = wanted.iter().filter(|(owner, _)| u64::from(*owner) == pool.info.device);
            // Chunks need no grant for a copy, and one would make the program's own call to enable access fail.
            let copying = pools.iter().filter(|_| COPIES.load(SeqCst) && !pool.pool.stats().chunked);
            for peer in enabled.map(|&(_, peer)| peer).chain(copying.map(|other| other.info.device as u32)) {
                match pool.pool.share_with(&Device::cuda(peer)?) {
                    // The two cannot be peers, or the memory is an upstream's.
                    Err(Error::Unavailable(_) | Error::InvalidArgument(_)) => {}
                    shared => shared?,
                }
            }
        }
        Ok(())
    }
}

/// Says that the GPU `peer_device` has been given access to the memory of `device`, as by `cudaDeviceEnablePeerAccess`.
/// That does not cover a pool's pages. So this shares the default pool of `device` with it, now or once there is one.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ebbpool_peer_access_enabled(device: i32, peer_device: i32) -> ebbpool_status {
    entry!(ebbpool_peer_access_enabled(device, peer_device) {
        let (peers, pair) = (&globals().peers, (ordinal(device)?, ordinal(peer_device)?));
        let mut wanted = locked(&peers.0);
        if !wanted.contains(&pair) {
            wanted.push(pair);
        }
        drop(wanted);
        peers.grant()
    })
}

/// Says that the program may copy between GPUs with a plain `cudaMemcpy`, as CuPy and RMM do, which on a pool's pages
/// needs peer access. So the default pools are shared with each other's GPUs. Where some GPU cannot be a peer, a new one
/// takes chunks, unless its settings name an upstream or `legacy_ipc`. It starts no CUDA.
///
/// It fails, and changes nothing, if such a default pool has pages already.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ebbpool_expect_peer_copies() -> ebbpool_status {
    entry!(ebbpool_expect_peer_copies() {
        let pools = locked(&globals().default_pools);
        let mut paged = pools.iter().filter(|pool| pool.info.on_gpu == 1 && !pool.backing_is_chosen && !pool.pool.stats().chunked);
        if let Some(pool) = paged.find(|pool| Device::has_isolated_peer(pool.info.device as u32)) {
            return Err(Failure::new(EBBPOOL_UNAVAILABLE, format!(
                "the pool of GPU {} has pages already, which a GPU that cannot be its peer cannot copy: import this \
                 library before the first allocation, or set EBBPOOL_LEGACY_IPC=1",
                pool.info.device
            )));
        }
        COPIES.store(true, SeqCst);
        drop(pools);
        globals().peers.grant()
    })
}
