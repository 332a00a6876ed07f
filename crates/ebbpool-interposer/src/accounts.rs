//! The figures and settings of each of the driver's memory pools, and of `cuMemAlloc`, though one pool serves them all.

use ebbpool_capi::{ebbpool_stats, ebbpool_trimmed};
use rustc_hash::FxHashMap;

use crate::driver::{Opaque, Ordinal};

/// Where the program believes that a block is from.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Source {
    MemoryPool(Opaque),
    /// `cuMemAlloc` on this GPU.
    Plain(Ordinal),
}

#[derive(Default)]
pub struct Account {
    /// The GPU on which it is served, if it is known to be.
    device: Option<Ordinal>,
    max_size: Option<u64>,
    /// Only if the program has set one.
    threshold: Option<u64>,
    forbids_waits: bool,
    /// The GPUs that were given access.
    peers: Vec<Ordinal>,
    /// Blocks up to this serial number are of an earlier memory pool with the same handle.
    since: u64,
    allocations: u64,
    used: u64,
    used_high: u64,
    reserved_high: u64,
    /// The most that has been used since the last trim, which the driver would still hold.
    needed: u64,
}

impl Account {
    #[inline(always)]
    pub fn device(&self) -> Option<Ordinal> {
        self.device
    }

    pub fn serve_on(&mut self, device: Ordinal, max_size: Option<u64>) {
        (self.device, self.max_size) = (Some(device), max_size);
    }

    /// The pool makes one stream wait for another rather than fail. So where that is forbidden, the driver serves.
    #[inline(always)]
    pub fn is_served_on(&self, device: Ordinal) -> bool {
        self.device == Some(device) && !self.forbids_waits
    }

    pub fn allow_waits(&mut self, allowed: bool) {
        self.forbids_waits = !allowed;
    }

    pub fn peers(&self) -> &[Ordinal] {
        &self.peers
    }

    pub fn add_peer(&mut self, peer: Ordinal) {
        if !self.peers.contains(&peer) {
            self.peers.push(peer);
        }
    }

    #[inline(always)]
    pub fn has_room_for(&self, size: u64) -> bool {
        self.max_size.is_none_or(|most| size <= most.saturating_sub(self.used))
    }

    pub fn used(&self) -> u64 {
        self.used
    }

    pub fn used_high(&self) -> u64 {
        self.used_high
    }

    pub fn reset_used_high(&mut self) {
        self.used_high = self.used;
    }

    /// All that the pool holds, if nobody else has used it. Otherwise what is used, and as much of the pool's free memory
    /// as this account has put there.
    pub fn reserved(&mut self, pool: &ebbpool_stats) -> u64 {
        let free = pool.held_bytes.saturating_sub(pool.live_bytes);
        let shared = self.needed.min(self.used + free);
        let reserved = if pool.allocations == self.allocations { pool.held_bytes } else { shared };
        let reserved = reserved.min(self.max_size.unwrap_or(u64::MAX)).max(self.used);
        self.reserved_high = self.reserved_high.max(reserved);
        reserved
    }

    pub fn reserved_high(&mut self, pool: &ebbpool_stats) -> u64 {
        self.reserved(pool);
        self.reserved_high
    }

    pub fn reset_reserved_high(&mut self, pool: &ebbpool_stats) {
        self.reserved_high = self.reserved(pool);
    }

    pub fn set_threshold(&mut self, threshold: u64) {
        self.threshold = Some(threshold);
    }

    /// The threshold that the program has set, if more than that has been freed and kept.
    pub fn exceeded_threshold(&self) -> Option<u64> {
        self.threshold.filter(|&threshold| self.needed > threshold.max(self.used))
    }

    /// The free memory that the driver would have released by the next synchronization.
    pub fn over_threshold(&mut self, pool: &ebbpool_stats) -> u64 {
        self.excess_over(self.threshold.unwrap_or(0), pool)
    }

    /// How much the pool should release, for at most `keep` bytes to stay reserved.
    pub fn excess_over(&mut self, keep: u64, pool: &ebbpool_stats) -> u64 {
        self.reserved(pool).saturating_sub(keep.max(self.used))
    }

    /// What queued work has kept the trim from releasing stays reserved, so that a later one tries again.
    pub fn note_trim(&mut self, keep: u64, trimmed: &ebbpool_trimmed) {
        self.needed = self.needed.min(keep.max(self.used + trimmed.pending_bytes));
    }
}

#[derive(Default)]
pub struct Accounts {
    by_source: FxHashMap<Source, Account>,
    serial: u64,
}

impl Accounts {
    #[inline(always)]
    pub fn get(&mut self, source: Source) -> Option<&mut Account> {
        self.by_source.get_mut(&source)
    }

    pub fn get_or_open(&mut self, source: Source) -> &mut Account {
        self.by_source.entry(source).or_insert_with(|| Account { since: self.serial, ..Account::default() })
    }

    pub fn close(&mut self, source: Source) -> Option<Account> {
        self.by_source.remove(&source)
    }

    pub fn all(&mut self) -> impl Iterator<Item = (Source, &mut Account)> {
        self.by_source.iter_mut().map(|(&source, account)| (source, account))
    }

    /// Counts a new block and gives its serial number, if there is room for it.
    #[inline(always)]
    pub fn charge(&mut self, source: Source, size: u64) -> Option<u64> {
        let account = self.by_source.get_mut(&source).filter(|account| account.has_room_for(size))?;
        account.allocations += 1;
        account.used += size;
        for high in [&mut account.used_high, &mut account.reserved_high, &mut account.needed] {
            *high = account.used.max(*high);
        }
        self.serial += 1;
        Some(self.serial)
    }

    #[inline(always)]
    pub fn credit(&mut self, source: Source, size: u64, serial: u64) {
        self.get(source).filter(|account| serial > account.since).into_iter().for_each(|account| account.used -= size);
    }

    /// Undoes a `credit`.
    pub fn debit(&mut self, source: Source, size: u64, serial: u64) {
        self.get(source).filter(|account| serial > account.since).into_iter().for_each(|account| account.used += size);
    }

    /// `device` has a new pool.
    pub fn restart(&mut self, device: Ordinal) {
        let on_it = self.by_source.values_mut().filter(|account| account.device == Some(device));
        on_it.for_each(|account| (account.allocations, account.needed) = (0, account.used));
    }
}
