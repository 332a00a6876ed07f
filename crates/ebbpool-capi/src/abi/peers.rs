//! Making the default pools' memory as reachable from other GPUs as `cudaMalloc`'s is.

use crate::abi::entry::{entry, ordinal};
use crate::runtime::default_pools::default_pools;
use crate::runtime::status::ebbpool_status;

/// Says that the GPU `peer_device` has been given access to the memory of `device`, as by `cudaDeviceEnablePeerAccess`.
/// That does not cover a pool's pages. So this shares the default pool of `device` with it, now or once there is one.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ebbpool_peer_access_enabled(device: i32, peer_device: i32) -> ebbpool_status {
    entry!(ebbpool_peer_access_enabled(device, peer_device) {
        default_pools().add_peer(ordinal(device)?, ordinal(peer_device)?)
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
        default_pools().expect_peer_copies()
    })
}
