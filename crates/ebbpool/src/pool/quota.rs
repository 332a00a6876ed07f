//! What is live and held for each client, and its own limit.
//!
//! Streams share no counter. So each of a limited client's arenas has a *quota*, and those never add up to more than the
//! limit. A request that would pass its arena's quota shares them out again.

use crate::error::OutOfMemory;
use crate::order::{ClientId, Tenant};
use crate::range::Range;
use crate::stream::Stream;

use super::central::Central;
use super::client::ClientStats;
use super::policy::Policy;
use super::stats::Tally;
use super::table::Arenas;

pub(super) struct Account {
    /// For the chunks of its graph pools. It stands for no stream, so its memory is never reused without a fence.
    pub chunks: Stream,
    limit: Option<u64>,
    /// The tally of its streams that are gone.
    pub departed: Tally,
    pub peak_held: u64,
    pub frees_at_trim: u64,
}

impl Account {
    pub fn new(chunks: Stream) -> Self {
        Self { chunks, limit: None, departed: Tally::default(), peak_held: 0, frees_at_trim: 0 }
    }
}

impl Central {
    pub fn account(&mut self, client: ClientId) -> &mut Account {
        self.find_account(client).expect("a client has an account")
    }

    pub fn find_account(&mut self, client: ClientId) -> Option<&mut Account> {
        self.accounts.get_mut(client.index()?)
    }

    fn limit_of(&self, client: ClientId) -> Option<u64> {
        self.accounts.get(client.index()?)?.limit
    }

    /// The quota of an arena that has not had its share yet.
    pub fn first_quota(&self, client: ClientId) -> i64 {
        self.limit_of(client).map_or(i64::MAX, |_| i64::MIN)
    }

    pub fn set_client_limit(&mut self, arenas: &Arenas, client: ClientId, limit: Option<u64>) {
        self.account(client).limit = limit;
        let all = self.occupied.iter().map(|&slot| arenas.lock(slot));
        all.filter(|arena| arena.tenant.client() == client)
            .for_each(|mut arena| arena.set_quota(self.first_quota(client)));
    }

    /// Makes room for `size` more bytes in `tenant`'s quota, and says whether its client's limit has that much.
    pub fn charge(&mut self, arenas: &Arenas, tenant: Tenant, size: u64) -> bool {
        let Some(limit) = self.limit_of(tenant.client()) else { return true };
        let all = self.occupied.iter().map(|&slot| arenas.lock(slot));
        let mut own: Vec<_> = all.filter(|arena| arena.tenant.client() == tenant.client()).collect();
        let live = self.account(tenant.client()).departed.live + own.iter().map(|arena| arena.tally.live).sum::<i64>();
        let Some(room) = limit.checked_sub(live as u64 + size) else { return false };
        let share = room / own.len().max(1) as u64;
        for arena in &mut own {
            let more = share.saturating_add(if arena.tenant == tenant { size } else { 0 });
            let quota = arena.tally.live.saturating_add_unsigned(more);
            arena.set_quota(quota);
        }
        true
    }

    pub fn tally_of(&mut self, arenas: &Arenas, client: ClientId) -> Tally {
        let mut sum = self.account(client).departed;
        let all = self.occupied.iter().map(|&slot| arenas.lock(slot));
        all.filter(|arena| arena.tenant.client() == client).for_each(|arena| sum.add(&arena.tally));
        sum
    }

    /// The policy for a request of `client`, which may take the pool `extra` bytes past that client's limit.
    pub fn policy_for(&mut self, arenas: &Arenas, client: ClientId, extra: u64) -> Policy {
        let (Some(limit), policy) = (self.limit_of(client), self.policy) else { return self.policy };
        let most = limit.saturating_add(self.held_for_others(arenas, client) + extra) / policy.page * policy.page;
        Policy { limit: Some(limit.min(policy.limit.unwrap_or(limit))), most: most.min(policy.most), ..policy }
    }

    /// By how much a request that fits its client's limit may take the pool past it rather than fail, if it has one.
    /// The limit need not be whole pages, each class needs its own, and what others pin is no fault of this client's.
    pub fn leeway_for(&mut self, arenas: &Arenas, client: ClientId) -> Option<u64> {
        self.limit_of(client)?;
        let is_alone = self.census(arenas) == self.tally_of(arenas, client).live as u64;
        Some(2 * self.policy.page + if is_alone { 0 } else { self.remains(arenas, 0).pinned_bytes })
    }

    /// Puts the figures of `client` in place of the pool's, if its own limit is the lower.
    pub fn blame_limit(&mut self, arenas: &Arenas, client: ClientId, lack: &mut OutOfMemory) {
        if self.limit_of(client).is_some() && self.policy_for(arenas, client, 0).most < self.policy.most {
            let stats = self.client_stats(arenas, client);
            (lack.live_bytes, lack.held_bytes, lack.limit_bytes) =
                (stats.live_bytes, stats.held_bytes, stats.limit_bytes);
        }
    }

    /// Follows a miss, which may have raised what is held for `client`.
    pub fn note_peak(&mut self, arenas: &Arenas, client: ClientId) {
        let held = self.held();
        if self.find_account(client).is_some_and(|account| account.peak_held < held) {
            self.client_stats(arenas, client);
        }
    }

    pub fn client_stats(&mut self, arenas: &Arenas, client: ClientId) -> ClientStats {
        let (live_bytes, limit_bytes) = (self.tally_of(arenas, client).live as u64, self.limit_of(client));
        // Free memory past its limit is of no use to it.
        let usable =
            self.held().saturating_sub(self.held_for_others(arenas, client)).min(limit_bytes.unwrap_or(u64::MAX));
        let (held_bytes, account) = (usable.max(live_bytes), self.account(client));
        account.peak_held = account.peak_held.max(held_bytes);
        ClientStats { live_bytes, held_bytes, peak_held_bytes: account.peak_held, limit_bytes }
    }

    /// The bytes that others have live, in their arenas, or behind their fences.
    fn held_for_others(&mut self, arenas: &Arenas, client: ClientId) -> u64 {
        let mut bytes = self.departed.live.wrapping_sub(self.account(client).departed.live);
        for mut arena in self.occupied.iter().map(|&slot| arenas.lock(slot)) {
            if arena.tenant.client() != client {
                let deferred: u64 = arena.deferred.iter().map(|freed| freed.block.size).sum();
                let free: u64 = arena.heap.free_ranges(0).map(Range::len).sum();
                bytes = bytes.wrapping_add(arena.tally.live).wrapping_add_unsigned(deferred + free);
            }
        }
        let pending = self.unowned.batches().skip(1);
        let theirs = pending.filter(|batch| batch.fences.iter().all(|fence| fence.tenant().client() != client));
        bytes.max(0) as u64 + theirs.flat_map(|batch| batch.ranges(0)).map(Range::len).sum::<u64>()
    }
}
