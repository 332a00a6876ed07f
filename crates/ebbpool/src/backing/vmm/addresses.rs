//! Reserved address space, and which parts of it are vacant.

use crate::base::{Range, RangeSet, Result};
use crate::driver::CountedDriver;

/// Addresses for one purpose, reserved a region at a time as they are needed.
pub(super) struct Addresses {
    region_len: u64,
    regions: Vec<Range>,
    vacant: RangeSet,
}

impl Addresses {
    pub fn new(region_len: u64) -> Self {
        Self { region_len, regions: Vec::new(), vacant: RangeSet::default() }
    }

    /// A vacant range of `len` bytes at a multiple of `align`. It is at the start of the longest vacancy,
    /// so that it can be extended.
    pub fn find(&mut self, driver: &CountedDriver, len: u64, align: u64) -> Result<Range> {
        loop {
            if let Some(range) = self.vacant.at_least(len).next_back().and_then(|room| room.place(len, align)) {
                return Ok(range);
            }
            self.reserve(driver, len + align.next_multiple_of(driver.device().page_size()))?;
        }
    }

    /// Reserves a region with room for `least` bytes. Where addresses are scarce, it settles for a short one.
    fn reserve(&mut self, driver: &CountedDriver, least: u64) -> Result<()> {
        let page = driver.device().page_size();
        let mut len = self.region_len.max(least);
        loop {
            // The extra page stays unused, so that no range ever spans two regions.
            match driver.memory_call().reserve(len.next_multiple_of(page) + page) {
                Ok(region) => {
                    self.regions.push(region);
                    self.vacant.insert(Range { end: region.end - page, ..region });
                    return Ok(());
                }
                Err(_) if len > least => len = least.max(len / 4),
                Err(error) => return Err(error),
            }
        }
    }

    /// The length of the vacancy that starts at `address`.
    pub fn room_at(&self, address: u64) -> u64 {
        self.vacant.starting_at(address).map_or(0, Range::len)
    }

    pub fn occupy(&mut self, range: Range) {
        debug_assert_eq!(self.vacant.bytes_in(range), range.len());
        self.vacant.remove(range, drop);
    }

    pub fn vacate(&mut self, range: Range) {
        self.vacant.insert(range);
    }

    pub fn contains(&self, address: u64) -> bool {
        self.regions.iter().any(|region| (region.at..region.end).contains(&address))
    }

    /// Gives back the regions with nothing mapped in them.
    pub fn unreserve(&mut self, driver: &CountedDriver) {
        let page = driver.device().page_size();
        self.regions.retain(|&region| {
            let usable = Range { end: region.end - page, ..region };
            // SAFETY: it is a whole reservation, and wholly vacant.
            let gone = self.vacant.starting_at(region.at) == Some(usable)
                && unsafe { driver.memory_call().unreserve(region) }.is_ok();
            if gone {
                self.vacant.remove(usable, drop);
            }
            !gone
        });
    }
}
