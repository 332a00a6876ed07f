//! Giving a stream an arena, and taking it away.

use super::state::{PoolInner, State, StateGuard};
use crate::arena::ArenaGuard;
use crate::base::Result;
use crate::central::transfer;
use crate::policy::Class;
use crate::stream::{Identity, Running, StreamDropListener};

/// The stream's arena, which it gets now if need be.
pub(super) fn bind<'a>(guard: &mut StateGuard<'a>, on: Running<'_>) -> Result<ArenaGuard<'a>> {
    let (pool, state) = (guard.pool(), guard.parts());
    if let Some(arena) = pool.arenas().find(on) {
        return Ok(arena);
    }
    let slot = match on.identity {
        Identity::Registered(_) => on.stream.slot(),
        Identity::Raw(id) => pool.arenas().slot_for_raw(id, |idle| unbind(pool, state, idle))?,
    };
    on.stream.registration().inspect(|registration| registration.add_listener(pool.weak()));
    let (mut arena, State { streams, accounts, gc, backing, config, demand, .. }) =
        (pool.arenas().lock_or_make(slot), state);
    streams.bind(&mut arena, slot, on);
    arena.heap().set_limits(backing.class_limits(config, demand.bytes()));
    arena.gate().set_quota(accounts.first_quota(on.stream.caller().client));
    arena.gate().set_threshold(if gc.is_enabled() { i64::MIN } else { i64::MAX });
    Ok(arena)
}

/// The arena's free memory leaves behind a last fence, and its live blocks stay.
pub(super) fn unbind(pool: &PoolInner, State { streams, free_list, retired, backing, .. }: &mut State, slot: usize) {
    // A raw stream may be in use meanwhile. Once it has no delayed free, keep it locked out to the end.
    let mut arena = loop {
        transfer::drain_delayed_frees(streams, free_list, slot);
        let mut arena = pool.arenas().lock(slot);
        if arena.delayed().is_empty() {
            break arena;
        }
    };
    transfer::flush(&mut arena, free_list, &Class::ALL, 0, |_| true);
    streams.unbind(&mut arena);
    retired.take_from(&mut arena, 0, backing);
}

impl StreamDropListener for PoolInner {
    fn stream_dropped(&self, slot: usize) {
        let mut guard = self.lock();
        if guard.parts().streams.slots().contains(&slot) {
            unbind(self, guard.parts(), slot);
        }
    }
}
