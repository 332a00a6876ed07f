//! The numbers that trade speed for memory. Pure functions of sizes.

use std::time::Duration;

use crate::fit::GRAIN;
use crate::release::Release;

use super::request::{Class, Request, SMALL};

const MIB: u64 = 1 << 20;

/// A driver call costs about the same for any handle, so large ones grow fast, and large copies run at full
/// speed on them. Larger than this gains little, and a live block pins the whole of each that it touches.
const LARGEST_HANDLE: u64 = 32 * MIB;

/// Growth below this is never worth a wait.
const ALLOWANCE: u64 = 64 * MIB;

/// How long one request waits on the host rather than grow the pool. It lets the device finish a few layers of
/// a model, and is hardly noticed where the fence is behind a message.
pub(super) const BRIEF_WAIT: Duration = Duration::from_millis(5);

/// The same in a pool that has already grown far past demand, as it does under a host that is far ahead of the device.
/// A client never waits so long: that would end the overlap that its own allocator gives it.
const LONGEST_WAIT: Duration = Duration::from_millis(100);

/// Less than this is not worth disturbing another stream for, unless the pool is short.
pub(super) const WORTH_TAKING: u64 = 8 * MIB;

/// Less than this is not worth a view, unless the pool is short.
const WORTH_A_VIEW: u64 = 16 * MIB;

/// Views cost less while the device has work queued, as it does not wait for the mapping.
pub(super) const RATIONS_WHILE_BUSY: u64 = 4;

/// What a snug pool allows for each stream after the first, as their free ranges do not merge.
const APART: u64 = 128 * MIB;

/// How many views with no block in them an arena keeps.
pub(super) const IDLE_VIEWS: usize = 128;

/// The addresses that those views may take, as a multiple of held memory.
pub(super) const IDLE_VIEW_SPAN: u64 = 16;

/// With this many of a stream's views waiting to be unmapped, a miss on it waits for the stream to catch up.
pub(super) const RETIRED_VIEWS: usize = 256;

#[derive(Debug, Clone, Copy, Default)]
pub(super) struct Policy {
    pub page: u64,
    /// The user's limit.
    pub limit: Option<u64>,
    /// The limit or the device, whichever is less, in whole pages.
    pub most: u64,
    /// What was held when the limit last changed, which live blocks may keep above it.
    pub held_before: u64,
    pub slack: Option<f64>,
    /// What is held from the start, and released only on request.
    pub initial: u64,
    pub release: Release,
    /// Above this, memory is released as soon as it is free.
    pub soft_limit: u64,
    /// The free memory that growth leaves on the device, unless a request would fail otherwise.
    pub headroom: u64,
    /// The share of the capacity at which collectors are first asked.
    pub pressure: f64,
    /// Whether memory comes from an upstream.
    pub chunked: bool,
    /// The length of every chunk, where all blocks have one size.
    pub fixed_chunk: Option<u64>,
}

impl Policy {
    /// The longest handle to create, when peak demand is `demand`.
    ///
    /// Each hole between live blocks pins up to two partly used handles. So where memory is tight, handles
    /// are small enough that many holes fit in what there is to spare.
    pub fn handle_len(&self, class: Class, demand: u64) -> u64 {
        let by_slack = self.slack.map_or(u64::MAX, |slack| (demand as f64 * slack / 8.0) as u64);
        // Someone who sets a limit may have left only a few percent to spare.
        let by_limit = self.limit.map_or(u64::MAX, |limit| limit / 4096).min(self.most / 1024);
        match class {
            Class::Small => self.page,
            Class::Large => self.pages_in(LARGEST_HANDLE.min(by_limit).min(by_slack)),
        }
    }

    /// The least that the pool grows by, if there is room: one handle, for a few blocks like this one.
    pub fn step(&self, request: Request, held: u64, demand: u64) -> u64 {
        self.handle_len(request.class, demand).min(self.pages_in((held / 32).min(4 * request.len)))
    }

    /// The least chunk that serves `request`, and the best.
    ///
    /// Chunks never merge, so one that holds a single block is of little use to the next size. But a live block pins
    /// the whole of its chunk, so they grow only with the pool.
    pub fn chunk_lens(&self, request: Request, held: u64) -> (u64, u64) {
        let need = request.len.next_multiple_of(self.page);
        match (self.fixed_chunk, request.class) {
            (Some(len), _) => (request.len, len),
            (None, Class::Small) => (need, need),
            (None, Class::Large) => (need, need.max((held / 8).min(16 * request.len) / self.page * self.page)),
        }
    }

    /// How much an arena takes beyond the block that it needs, if the free range goes on: room for a few more. Where
    /// all blocks have one size it is a whole number of them, as a remainder would be of no use.
    pub fn surplus(&self, request: Request) -> u64 {
        match request.class {
            Class::Small if self.fixed_chunk.is_some() => 2 * MIB / request.len * request.len,
            Class::Small => 2 * MIB,
            Class::Large => 4 * request.len,
        }
    }

    /// Up to here, the pool grows for `request` rather than map a view. `None` if it should map one only when it must: a
    /// slack or a soft limit says how much to hold, and a low limit makes handles small, and so views dear.
    pub fn snug(&self, request: Request, demand: u64, streams: usize) -> Option<u64> {
        let views_are_cheap = self.limit.is_none() || self.handle_len(Class::Large, demand) >= LARGEST_HANDLE / 4;
        let is_ours_to_say = self.slack.is_none() && self.soft_limit == u64::MAX;
        let applies = request.len >= WORTH_A_VIEW && !self.chunked && is_ours_to_say && views_are_cheap;
        let apart = (APART * streams.saturating_sub(1) as u64).min(demand / 8);
        applies.then(|| self.reasonable(demand, streams).min(demand + demand / 50 + ALLOWANCE + apart))
    }

    /// Up to here, the pool grows rather than wait, or let streams take from each other often.
    pub fn reasonable(&self, demand: u64, streams: usize) -> u64 {
        self.ceiling(demand).min(demand + demand / 10 * 3 + ALLOWANCE + streams as u64 * WORTH_TAKING)
    }

    /// How long to wait rather than grow. It rises while held memory goes from 1.3 to 1.6 times demand.
    pub fn patience(&self, held: u64, demand: u64) -> Duration {
        let excess = held.saturating_sub(demand + demand / 10 * 3 + ALLOWANCE) as f64 / (0.3 * demand.max(1) as f64);
        BRIEF_WAIT + (LONGEST_WAIT - BRIEF_WAIT).mul_f64(excess.min(1.0))
    }

    /// Up to here, the pool grows once it has nothing cheaper to try. Past it, pages move at any cost.
    pub fn ceiling(&self, demand: u64) -> u64 {
        self.slack.map_or(self.most, |slack| self.most.min((demand as f64 * (1.0 + slack)) as u64))
    }

    /// Whether a request should take the other class's `idle` memory before the pool grows. Mixing the two
    /// costs fragmentation later, so it has to save much.
    pub fn should_mix(&self, request: Request, idle: u64, held: u64, class_bytes: u64) -> bool {
        let modest = request.class == Class::Small && class_bytes < ALLOWANCE.max(held / 64);
        held <= self.initial || (!modest && idle >= request.len.max(held / 4))
    }

    /// The largest power of two that is at most `bytes`, and at least a page.
    fn pages_in(&self, bytes: u64) -> u64 {
        self.page << (bytes / self.page).max(1).ilog2()
    }
}

/// Shorter free ranges are not worth moving between streams, unless the pool is short. Any fragment may be
/// what keeps two large ranges apart, but those between small blocks are many.
pub(super) fn least_useful(class: Class) -> u64 {
    if class == Class::Small { SMALL } else { GRAIN }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn handles_shrink_with_the_limit_and_the_slack() {
        let policy = |most, slack| Policy { page: 2 * MIB, most, slack, ..Policy::default() };
        let handle = |policy: Policy| policy.handle_len(Class::Large, 10 << 30) / MIB;
        assert_eq!([80 << 30, 10 << 30, 1 << 30].map(|most| handle(policy(most, None))), [32, 8, 2]);
        assert_eq!(handle(Policy { limit: Some(40 << 30), ..policy(40 << 30, None) }), 8);
        assert_eq!([0.1, 0.01, 0.0].map(|slack| handle(policy(80 << 30, Some(slack)))), [32, 8, 2]);
    }

    #[test]
    fn the_pool_is_snug_only_for_long_blocks_and_where_no_setting_says_how_much_to_hold() {
        let roomy = Policy { page: 2 * MIB, most: 80 << 30, soft_limit: u64::MAX, ..Policy::default() };
        let snug = |policy: Policy, len, streams| {
            policy.snug(Request::new(len, GRAIN).unwrap(), 4000 * MIB, streams).map(|bytes| bytes / MIB)
        };
        assert_eq!([1, 2, 99].map(|streams| snug(roomy, 16 * MIB, streams)), [4144, 4272, 4644].map(Some));
        assert_eq!(snug(roomy, 16 * MIB - GRAIN, 1), None);
        assert_eq!(snug(Policy { most: 4100 * MIB, ..roomy }, 16 * MIB, 1), Some(4100));
        let within = |limit| Policy { limit: Some(limit), most: limit, ..roomy };
        assert_eq!([31 << 30, 32 << 30].map(|limit| snug(within(limit), 16 * MIB, 1)), [None, Some(4144)]);
        for other in [Policy { chunked: true, ..roomy }, Policy { slack: Some(0.5), ..roomy }] {
            assert_eq!(snug(other, 16 * MIB, 1), None);
        }
    }
}
