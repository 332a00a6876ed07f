//! What the public types share: a reference to a pool, the last of which closes it.

use std::sync::Arc;

use super::settings::Settings;
use super::state::{PoolInner, State, StateGuard};
use super::{binding, control, drain, grow, inspect, release, settings};
use crate::arena::ArenaTable;
use crate::backing::{Backing, GrowthPlan, Upstream};
use crate::base::{Range, Result, Worker, enable_bias};
use crate::driver::CountedDriver;
use crate::ipc::control::Registration;
use crate::policy::{Class, Release};
use crate::resource::ResourceId;
use crate::tlsf::MIN_ALIGN;

#[derive(Clone)]
pub(super) struct PoolRef {
    /// The fast path's own way to the arenas, which saves it a load.
    arenas: Arc<ArenaTable>,
    open: Arc<CloseOnDrop>,
}

/// Closes the pool while streams can still reach it, so that one that ends meanwhile waits for the lock.
struct CloseOnDrop(Arc<PoolInner>);

impl PoolRef {
    pub fn open(settings: Settings) -> Result<Self> {
        let ((config, floor), device) = (settings::resolve(&settings)?, settings.device);
        device.process().check()?;
        let takes_chunks = settings.upstream.is_some() || settings.legacy_ipc || !device.has_pages();
        let arenas = Arc::new(ArenaTable::new(device.process(), ResourceId::new()?));
        let driver = Arc::new(CountedDriver::new(device));
        let upstream = takes_chunks.then(|| Upstream::new(driver.clone(), settings.upstream)).transpose()?;
        enable_bias();
        let mut backing = Backing::new(driver.clone(), upstream, config.hard_limit, settings.shareable, floor);
        if let Some(vmm) = backing.vmm() {
            vmm.keep_host_memory(settings.keep_host_memory);
        }
        let open = Arc::new(CloseOnDrop(PoolInner::new(arenas.clone(), driver, config, backing)));
        let this = Self { arenas, open };
        let pool = this.inner();
        pool.device().captures().listen(pool.weak());
        let (class, handle_len) = (Class::Large, config.handle_len(Class::Large, floor));
        let initial = GrowthPlan { class, len: floor, min_len: floor, align: MIN_ALIGN, at: None, handle_len };
        if let Some(registration) = settings.control.then(|| Registration::new(pool.weak(), pool.device())).flatten() {
            pool.registration().get_or_init(|| registration);
        }
        let take_initial = || {
            if floor > config.hard_limit || floor > 0 && grow::grow(&mut pool.lock(), initial, None)?.is_none() {
                return Err(inspect::out_of_memory(pool.lock().parts(), floor).into());
            }
            Ok(())
        };
        control::ask_others(pool, take_initial(), take_initial)?;
        if config.release != Release::Never {
            let worker = pool.device().clock().start(pool.weak())?;
            pool.worker().get_or_init(|| worker);
        }
        Ok(this)
    }

    #[inline(always)]
    pub fn arenas(&self) -> &ArenaTable {
        &self.arenas
    }

    #[inline(always)]
    pub fn inner(&self) -> &PoolInner {
        &self.open.0
    }

    /// It does not keep the pool open.
    pub fn shared_inner(&self) -> Arc<PoolInner> {
        self.open.0.clone()
    }

    /// It fails in the child of a fork, where a thread that no longer exists may hold the lock.
    pub fn lock(&self) -> Result<StateGuard<'_>> {
        self.inner().device().process().check().map(|()| self.inner().lock())
    }

    /// Reads the state. An inherited pool has none, and gives the default.
    pub fn read<T: Default>(&self, read: impl FnOnce(&mut State) -> T) -> T {
        self.lock().map(|mut guard| read(guard.parts())).unwrap_or_default()
    }
}

impl Drop for CloseOnDrop {
    fn drop(&mut self) {
        let pool = self.0.clone();
        match pool.device().is_inherited() {
            true => std::mem::forget(pool),
            false => self.0.device().captures().when_over(Box::new(move || close(&pool))),
        }
    }
}

/// Waits for the work that may still use the pool's memory, and says whether it could then give it all back.
fn close(pool: &PoolInner) -> bool {
    pool.worker().get().map(Worker::stop);
    pool.registration().get().map(Registration::withdraw);
    let mut guard = pool.lock();
    let state = guard.parts();
    state.streams.slots().clone().into_iter().for_each(|slot| binding::unbind(pool, state, slot));
    // A live block may be in use on any stream.
    let is_idle = state.streams.unbound(None).live == 0 && {
        pool.arenas().each().for_each(|mut arena| state.retired.take_from(&mut arena, 0, &state.backing));
        let fences = drain::fences(state);
        guard.wait_for(&fences).unwrap_or(false)
    };
    // No later call can try again. If both tries fail, memory that may be in use is left to the end of the process.
    let has_ended = || (0..2).any(|_| pool.driver().synchronize_device().is_ok()) || pool.device().was_reset();
    if !is_idle && !guard.unlocked(has_ended) {
        return false;
    }
    let backing = &mut guard.parts().backing;
    // SAFETY: the work is over, and no block may be used once its pool is gone.
    unsafe {
        backing.vmm().map(|vmm| vmm.clear()).is_some() || {
            let chunks = Vec::from_iter(backing.segments_over(Range::ALL));
            let _ = release::release_segments(&mut guard, &chunks, None);
            guard.parts().backing.held() == 0
        }
    }
}
