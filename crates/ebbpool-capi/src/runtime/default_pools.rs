//! The pool that the whole process shares on each device, and which other GPUs may use its memory.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Mutex, OnceLock};

use ebbpool::internal::ProcessLocal;
use ebbpool::{Backend, Device, Error};
use ebbpool_settings::{DeviceChoice, Settings};

use crate::runtime::lock::locked;
use crate::runtime::pool::ebbpool_pool;
use crate::runtime::status::{EBBPOOL_UNAVAILABLE, Failure, Result};

/// Whether plain copies between any two GPUs must work. A forked child keeps its libraries' hooks, and so this too.
static PEER_COPIES: AtomicBool = AtomicBool::new(false);

static ON_RESET: OnceLock<fn(&ebbpool_pool)> = OnceLock::new();

/// Has `listener` called, with no lock held, for each default pool that is given up after a reset. Only the first call
/// has an effect.
pub fn on_reset(listener: fn(&ebbpool_pool)) {
    ON_RESET.get_or_init(|| listener);
}

#[derive(Default)]
pub struct DefaultPools {
    pools: Mutex<Vec<Arc<ebbpool_pool>>>,
    /// What "the current device" means. It is read from the variables until that has led to a default pool.
    current: OnceLock<DeviceChoice>,
    /// Pairs of the GPU that owns the memory, and one that may use it.
    peers: Mutex<Vec<(u32, u32)>>,
}

#[inline]
pub fn default_pools() -> &'static DefaultPools {
    static POOLS: ProcessLocal<DefaultPools> = ProcessLocal::new();
    POOLS.get()
}

impl DefaultPools {
    /// The pool of the GPU `device`, or else of the current one. It is made on first use.
    pub fn get(&self, device: Option<u32>) -> Result<Arc<ebbpool_pool>> {
        let settings = Settings::with_variables(&[])?;
        let known = device.map(DeviceChoice::Fixed).or(self.current.get().copied());
        let choice = known.map_or_else(|| settings.device_choice(), Ok)?;
        let ordinal = choice.ordinal();
        self.forget_reset();
        let mut pools = locked(&self.pools);
        let count = pools.len();
        let pool = match pools.iter().find(|pool| pool.ordinal() == ordinal) {
            Some(pool) => pool.clone(),
            None => find_or_create(&mut pools, settings, ordinal)?,
        };
        pool.set_is_default(true);
        if device.is_none() {
            self.current.get_or_init(|| choice);
        }
        if pools.len() > count {
            drop(pools);
            self.grant_peer_access()?;
        }
        Ok(pool)
    }

    pub fn all(&self) -> Vec<Arc<ebbpool_pool>> {
        locked(&self.pools).clone()
    }

    /// The pool of the GPU `ordinal`, if it has one.
    pub fn find(&self, ordinal: u32) -> Option<Arc<ebbpool_pool>> {
        self.forget_reset();
        locked(&self.pools).iter().find(|pool| pool.ordinal() == ordinal).cloned()
    }

    /// A pool ends with its context. Closing it runs foreign code, so that comes after the lock.
    fn forget_reset(&self) {
        let ended: Vec<_> = locked(&self.pools).extract_if(.., |pool| pool.core().device().was_reset()).collect();
        for pool in &ended {
            pool.set_is_default(false);
            ON_RESET.get().inspect(|listener| listener(pool));
        }
    }

    /// Whether `get(None)` is known to give `pool`. It takes no lock.
    #[inline]
    pub fn is_current(&self, pool: &ebbpool_pool) -> bool {
        pool.is_default()
            && !pool.is_inherited()
            && self.current.get().is_some_and(|choice| choice.ordinal() == pool.ordinal())
    }

    pub fn set(&self, pool: &ebbpool_pool) -> Result<()> {
        let mut pools = locked(&self.pools);
        let before = pools.extract_if(.., |other| other.ordinal() == pool.ordinal()).next();
        before.iter().for_each(|before| before.set_is_default(false));
        pool.set_is_default(true);
        pools.push(pool.share());
        // Closing the earlier pool runs foreign code, so the lock goes first.
        drop(pools);
        drop(before);
        self.grant_peer_access()
    }

    pub fn add_peer(&self, owner: u32, peer: u32) -> Result<()> {
        let mut peers = locked(&self.peers);
        if !peers.contains(&(owner, peer)) {
            peers.push((owner, peer));
        }
        drop(peers);
        self.grant_peer_access()
    }

    pub fn expect_peer_copies(&self) -> Result<()> {
        let pools = locked(&self.pools);
        let paged = pools
            .iter()
            .filter(|pool| !pool.backing_is_chosen() && pool.gpu().is_some() && !pool.core().stats().chunked);
        if let Some(gpu) = paged.map(|pool| pool.ordinal()).find(|&gpu| Device::has_isolated_peer(gpu)) {
            let why = format!(
                "the pool of GPU {gpu} has pages already, which a GPU that cannot be its peer cannot copy: import this \
                 library before the first allocation, or set EBBPOOL_LEGACY_IPC=1"
            );
            return Err(Failure::new(EBBPOOL_UNAVAILABLE, why));
        }
        PEER_COPIES.store(true, SeqCst);
        drop(pools);
        self.grant_peer_access()
    }

    /// Shares each pool with every GPU that needs it. It holds no lock meanwhile, as the driver's call may be interposed
    /// and lead back here.
    fn grant_peer_access(&self) -> Result<()> {
        let (peers, mut pools) = (locked(&self.peers).clone(), locked(&self.pools).clone());
        pools.retain(|pool| pool.gpu().is_some());
        for pool in &pools {
            let enabled = peers.iter().filter(|(owner, _)| *owner == pool.ordinal());
            // Chunks need no grant for a copy, and one would make the program's own call to enable access fail.
            let copying = pools.iter().filter(|_| PEER_COPIES.load(SeqCst) && !pool.core().stats().chunked);
            for peer in enabled.map(|&(_, peer)| peer).chain(copying.map(|other| other.ordinal())) {
                match pool.core().share_with(&Device::cuda(peer)?) {
                    // The two cannot be peers, or the memory is an upstream's.
                    Err(Error::Unavailable(_) | Error::InvalidArgument(_)) => {}
                    shared => shared?,
                }
            }
        }
        Ok(())
    }
}

fn find_or_create(
    pools: &mut Vec<Arc<ebbpool_pool>>,
    mut settings: Settings,
    ordinal: u32,
) -> Result<Arc<ebbpool_pool>> {
    let (device, ordinal) = settings.open_device(Some(ordinal))?;
    // On the host backend, every ordinal is the same device.
    if let Some(same) = pools.iter().find(|pool| *pool.core().device() == device) {
        return Ok(same.clone());
    }
    // A GPU that cannot be a peer can copy chunks, but not pages.
    if device.backend() == Backend::Cuda
        && !settings.names_backing()
        && PEER_COPIES.load(SeqCst)
        && Device::has_isolated_peer(ordinal)
    {
        settings = settings.with("legacy_ipc", 1);
    }
    ebbpool_pool::new(&settings, (device, ordinal)).inspect(|new| pools.push(new.clone()))
}
