//! A pool's settings, and the sizes and limits that follow from them.
//!
//! Held memory has four limits, each at or above the last: the *target footprint*, the *no-wait limit*, the *growth limit*
//! and the *hard limit*. The slow path tries costlier ways to avoid growth as it reaches each.

use std::time::Duration;

use super::decay::Release;
use super::request::{Class, ClassLimits, Request};
use crate::tuning::*;

#[derive(Debug, Clone, Copy, Default)]
pub(crate) struct Config {
    pub page: u64,
    /// The most that the device, or a given upstream, could supply.
    pub supply: u64,
    /// The user's limit.
    pub limit: Option<u64>,
    /// The most that may be held: the limit or the supply, in whole pages.
    pub hard_limit: u64,
    /// What was held when the limit last changed, which live blocks may keep above it.
    pub held_at_limit_change: u64,
    pub slack: Option<f64>,
    pub release: Release,
    /// Above this, memory is released as soon as it is free.
    pub soft_limit: u64,
    /// The free memory that growth leaves on the device, unless a request would fail otherwise.
    pub headroom: u64,
    /// The share of the capacity at which collectors are first asked.
    pub pressure: f64,
    /// The length of every chunk, where all blocks have one size.
    pub fixed_chunk: Option<u64>,
    /// The most host memory that requests may have when the device has none.
    pub spill: u64,
}

impl Config {
    /// Up to here, the pool grows for `request` rather than remap. `None` if it should remap only when it must: a slack or
    /// a soft limit already says how much to hold, and a low limit makes handles small, and so remapping slow.
    pub fn target_footprint(&self, request: Request, demand: u64, streams: usize) -> Option<u64> {
        let is_cheap = self.limit.is_none() || self.handle_len(Class::Large, demand) >= MIN_REMAP_HANDLE_BYTES;
        let applies = request.len >= MIN_REMAP_BYTES && self.slack.is_none() && self.soft_limit == u64::MAX && is_cheap;
        let for_streams = (PER_STREAM_BYTES * streams.saturating_sub(1) as u64).min(demand / PER_STREAM_DIVISOR);
        let target = demand + demand / TARGET_OVERHEAD_DIVISOR + BASE_OVERHEAD_BYTES + for_streams;
        applies.then(|| self.no_wait_limit(demand, streams).min(target))
    }

    /// Up to here, the pool grows rather than let one size class use the other's memory.
    pub fn separate_classes_limit(&self, demand: u64) -> u64 {
        self.growth_limit(demand).min(demand + demand / SEPARATE_CLASSES_DIVISOR + BASE_OVERHEAD_BYTES)
    }

    /// Up to here, the pool grows rather than wait, or let streams steal often.
    pub fn no_wait_limit(&self, demand: u64, streams: usize) -> u64 {
        self.growth_limit(demand).min(with_no_wait_overhead(demand) + streams as u64 * MIN_STEAL_BYTES)
    }

    /// Up to here, the pool grows once it has nothing cheaper to try. Past it, it remaps at any cost.
    pub fn growth_limit(&self, demand: u64) -> u64 {
        self.slack.map_or(u64::MAX, |slack| (demand as f64 * (1.0 + slack)) as u64).min(self.hard_limit)
    }

    pub fn with_limit(self, limit: Option<u64>, held_at_limit_change: u64) -> Self {
        Self {
            limit,
            hard_limit: self.whole_pages(limit.unwrap_or(u64::MAX).min(self.supply)),
            held_at_limit_change,
            ..self
        }
    }

    /// Rounds down.
    pub fn whole_pages(&self, bytes: u64) -> u64 {
        bytes / self.page * self.page
    }

    /// The longest handle to create. Where memory is tight, they are small enough for many holes to fit in what is spare.
    pub fn handle_len(&self, class: Class, demand: u64) -> u64 {
        let by_slack = self.slack.map_or(u64::MAX, |slack| (demand as f64 * slack / HANDLES_IN_SLACK) as u64);
        let by_limit = self.limit.map_or(u64::MAX, |limit| limit / HANDLES_IN_LIMIT);
        match class {
            Class::Small => self.page,
            Class::Large => {
                self.pages_in(MAX_HANDLE_BYTES.min(by_limit).min(by_slack).min(self.hard_limit / HANDLES_IN_DEVICE))
            }
        }
    }

    /// As `handle_len`, for a growth that serves `request` in a pool that can hold `capacity` bytes.
    pub fn handle_len_for(&self, request: Request, held: u64, capacity: u64, demand: u64) -> u64 {
        let usual = self.handle_len(request.class, demand);
        let is_roomy = usual == MAX_HANDLE_BYTES && held + request.len <= capacity / HUGE_HANDLE_DIVISOR;
        let huge = self.pages_in(HUGE_HANDLE_BYTES.min(request.len / HUGE_HANDLES_IN_BLOCK));
        if is_roomy { usual.max(huge) } else { usual }
    }

    /// The classes for a pool of pages that can hold `capacity` bytes.
    pub fn class_limits(&self, capacity: u64, demand: u64) -> ClassLimits {
        let handle = self.handle_len(Class::Large, demand);
        let (small, short) = (SMALL_BYTES, SMALL_BYTES.max(2 * handle));
        let limits = ClassLimits { small, short, short_blocks: capacity / PINNABLE_DIVISOR / handle };
        if handle > self.page { limits } else { ClassLimits::PLAIN }
    }

    /// The least that a pool of pages grows by, if there is room: at most one handle.
    pub fn growth_step(&self, request: Request, held: u64, demand: u64) -> u64 {
        self.handle_len(request.class, demand).min(self.pages_in((held / GROWTH_DIVISOR).min(request.len)))
    }

    /// The shortest chunk that serves `request`, and the best. A live block pins its chunk, so they grow only with the pool.
    pub fn chunk_lens(&self, request: Request, held: u64) -> (u64, u64) {
        let need = request.len.next_multiple_of(self.page);
        let roomy = self.whole_pages((held / CHUNK_DIVISOR).min(CHUNK_BLOCKS * request.len));
        match (self.fixed_chunk, request.class) {
            (Some(len), _) => (request.len, len),
            (None, Class::Small) => (need, need),
            (None, Class::Large) => (need, need.max(roomy)),
        }
    }

    /// How much an arena takes beyond the block that it needs, after so many `allocations`. Where all blocks have one size,
    /// a remainder is of no use. Each of many streams takes little, as a program may have a stream for each request.
    pub fn refill_extra(&self, request: Request, allocations: u64, streams: usize) -> u64 {
        match request.class {
            Class::Small if self.fixed_chunk.is_some() => SMALL_REFILL_BYTES / request.len * request.len,
            _ if streams > FEW_STREAMS && request.len >= FAST_BIN_BYTES => 0,
            _ if streams > FEW_STREAMS => SMALL_REFILL_BYTES.min(request.len.saturating_mul(allocations)),
            _ => SMALL_REFILL_BYTES.max(REFILL_BLOCKS * request.len),
        }
    }

    /// How long to wait for a fence rather than grow.
    pub fn wait_timeout(&self, held: u64, demand: u64) -> Duration {
        let excess = held.saturating_sub(with_no_wait_overhead(demand)) as f64;
        BRIEF_WAIT
            + (LONGEST_WAIT - BRIEF_WAIT).mul_f64((excess / (LONGEST_WAIT_OVERHEAD * demand.max(1) as f64)).min(1.0))
    }

    /// Whether `request` should take the other class's `idle` bytes before the pool grows.
    pub fn should_use_other_class(&self, request: Request, idle: u64, held: u64, small_bytes: u64) -> bool {
        let may_grow =
            request.class == Class::Small && small_bytes < BASE_OVERHEAD_BYTES.max(held / SMALL_CLASS_DIVISOR);
        !may_grow && idle >= request.len.max(held / OTHER_CLASS_DIVISOR)
    }

    /// The largest power of two that is at most `bytes`, and at least a page.
    fn pages_in(&self, bytes: u64) -> u64 {
        self.page << (bytes / self.page).max(1).ilog2()
    }
}

fn with_no_wait_overhead(demand: u64) -> u64 {
    demand + demand / 10 * NO_WAIT_OVERHEAD_TENTHS + BASE_OVERHEAD_BYTES
}

#[cfg(test)]
mod tests {
    use super::*;

    const MIB: u64 = 1 << 20;

    fn config(supply: u64, limit: Option<u64>, slack: Option<f64>) -> Config {
        Config { page: 2 * MIB, supply, slack, soft_limit: u64::MAX, ..Config::default() }.with_limit(limit, 0)
    }

    #[test]
    fn handles_shrink_with_the_device_the_limit_and_the_slack() {
        let handle = |config: Config| config.handle_len(Class::Large, 10 << 30) / MIB;
        assert_eq!([80 << 30, 10 << 30, 1 << 30].map(|supply| handle(config(supply, None, None))), [32, 8, 2]);
        assert_eq!(handle(config(80 << 30, Some(40 << 30), None)), 8);
        assert_eq!([0.1, 0.01, 0.0].map(|slack| handle(config(80 << 30, None, Some(slack)))), [32, 8, 2]);
    }

    #[test]
    fn there_is_a_target_footprint_only_for_long_blocks_and_where_no_setting_says_how_much_to_hold() {
        let target = |config: Config, len, streams| {
            config.target_footprint(Request::new(len, 1).unwrap(), 4000 * MIB, streams).map(|bytes| bytes / MIB)
        };
        let roomy = config(80 << 30, None, None);
        assert_eq!([1, 2, 99].map(|streams| target(roomy, 16 * MIB, streams)), [4144, 4272, 4644].map(Some));
        assert_eq!(target(roomy, 16 * MIB - 256, 1), None);
        assert_eq!(target(config(4100 * MIB, None, None), 16 * MIB, 1), Some(4100));
        let within = |limit| target(config(80 << 30, Some(limit), None), 16 * MIB, 1);
        assert_eq!([31 << 30, 32 << 30].map(within), [None, Some(4144)]);
        assert_eq!(target(config(80 << 30, None, Some(0.5)), 16 * MIB, 1), None);
    }
}
