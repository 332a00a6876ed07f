//! What is live and held for each client, and its own limit.
//!
//! Streams share no counter. So each of a limited client's arenas has a *quota*, and those never add up to more than the
//! limit. A request that would pass its arena's quota shares them out again.

use super::accounts::Account;
use super::inspect;
use super::reports::ClientStats;
use super::state::State;
use crate::base::{Error, OutOfMemory, Range};
use crate::policy::Config;
use crate::stream::{ClientId, OwnerId};

/// More than any device has, and little enough for no sum to overflow.
const MOST_EXTERNAL: u64 = 1 << 60;

/// Makes room for `size` more bytes in `owner`'s quota, and says whether its client's limit has that much.
pub(super) fn reserve(State { accounts, streams, .. }: &mut State, owner: OwnerId, size: u64) -> bool {
    let Some(limit) = accounts.limit(owner.client()) else { return true };
    let mut arenas: Vec<_> = streams.each_of(owner.client()).collect();
    let live =
        arenas.iter_mut().map(|arena| arena.counters().live).sum::<i64>() + streams.unbound(Some(owner.client())).live;
    let Some(room) = limit.checked_sub(live as u64 + size) else { return false };
    let share = room / arenas.len().max(1) as u64;
    for arena in &mut arenas {
        let quota = arena.live_plus(share.saturating_add(if arena.owner() == owner { size } else { 0 }));
        arena.gate().set_quota(quota);
    }
    true
}

/// The settings for a request of `client`, which may take the pool `overshoot` bytes past that client's limit.
pub(super) fn config_for(state: &mut State, client: ClientId, overshoot: u64) -> Config {
    let config = pool_config(state);
    let Some(limit) = state.accounts.limit(client) else { return config };
    let hard_limit =
        config.hard_limit.min(config.whole_pages(limit.saturating_add(held_for_others(state, client) + overshoot)));
    Config { limit: Some(limit.min(config.limit.unwrap_or(limit))), hard_limit, ..config }
}

/// External memory lowers a limit that the user has set. Without one, the driver knows best what is left of the device.
fn pool_config(State { config, accounts, .. }: &State) -> Config {
    let left = config.limit.map_or(u64::MAX, |limit| config.whole_pages(limit.saturating_sub(accounts.external())));
    Config { hard_limit: config.hard_limit.min(left), ..*config }
}

/// Makes each of `client`'s arenas ask for a new quota, as its limit has changed.
pub(super) fn revoke(State { accounts, streams, .. }: &mut State, client: ClientId) {
    streams.each_of(client).for_each(|mut arena| arena.gate().set_quota(accounts.first_quota(client)));
}

/// Whether both limits have room for `bytes` more of `client`'s external memory, once what is free has been released.
pub(super) fn has_room_for_external(state: &mut State, client: ClientId, bytes: u64) -> bool {
    let State { config, accounts, demand, streams, backing, .. } = state;
    let fits =
        |live: u64, limit: Option<u64>| live.saturating_add(bytes) <= limit.unwrap_or(u64::MAX).min(MOST_EXTERNAL);
    fits(demand.census_on_device(streams, backing) + accounts.external(), config.limit)
        && fits(streams.counters_of(client).live as u64, accounts.limit(client))
}

/// By how much a request that fits its client's limit may take the pool past it rather than fail, if it has one. The
/// limit need not be whole pages, each class needs its own, and what others pin is no fault of this client's.
pub(super) fn overshoot(state: &mut State, client: ClientId) -> Option<u64> {
    let State { accounts, demand, streams, backing, .. } = state;
    accounts.limit(client)?;
    let is_alone = demand.census(streams, backing) == streams.counters_of(client).live as u64;
    Some(2 * state.config.page + if is_alone { 0 } else { inspect::trimmed(state, 0).pinned_bytes })
}

/// The error has the statistics of `client` in place of the pool's, if its own limit is the lower.
pub(super) fn out_of_memory(state: &mut State, client: ClientId, size: u64) -> Error {
    let mut error = inspect::out_of_memory(state, size);
    error.live_bytes += state.accounts.external();
    error.held_bytes += state.accounts.external();
    if config_for(state, client, 0).hard_limit < pool_config(state).hard_limit {
        let ClientStats { live_bytes, held_bytes, limit_bytes, .. } = stats(state, client);
        error = OutOfMemory { live_bytes, held_bytes, limit_bytes, ..error };
    }
    error.into()
}

/// Follows a search, which may have raised what is held for `client`.
pub(super) fn update_peak(state: &mut State, client: ClientId) {
    if state.accounts.find(client).is_some_and(|account| account.peak_held < state.backing.held() + account.external) {
        stats(state, client);
    }
}

pub(super) fn stats(state: &mut State, client: ClientId) -> ClientStats {
    let (live_bytes, others) = (state.streams.counters_of(client).live as u64, held_for_others(state, client));
    let Account { limit, external, retries, peak_held, .. } = state.accounts.get(client);
    let (live_bytes, held_bytes) = (live_bytes + *external, state.backing.held().saturating_sub(others) + *external);
    // Free memory past its limit is of no use to it.
    let held_bytes = held_bytes.min(limit.unwrap_or(u64::MAX)).max(live_bytes);
    *peak_held = held_bytes.max(*peak_held);
    ClientStats { live_bytes, held_bytes, peak_held_bytes: *peak_held, limit_bytes: *limit, retries: *retries }
}

/// The bytes that others have live, in their arenas, or behind their fences.
fn held_for_others(State { streams, free_list, .. }: &State, client: ClientId) -> u64 {
    let mut bytes = streams.unbound(None).live.wrapping_sub(streams.unbound(Some(client)).live);
    for mut arena in streams.each().filter(|arena| arena.owner().client() != client) {
        let delayed: u64 = arena.delayed().iter().map(|freed| freed.block.size).sum();
        let free: u64 = arena.heap().free_ranges(0).map(Range::len).sum();
        bytes = bytes.wrapping_add(arena.counters().live).wrapping_add_unsigned(delayed + free);
    }
    let pending = free_list.batches().skip(1);
    let theirs = pending.filter(|batch| batch.fences().iter().all(|fence| fence.owner().client() != client));
    bytes.max(0) as u64 + theirs.flat_map(|batch| batch.ranges(0)).map(Range::len).sum::<u64>()
}
