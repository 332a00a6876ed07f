//! Reserved address space, and which parts of it are vacant.

use crate::error::Result;
use crate::meter::Meter;
use crate::range::{Range, RangeSet};

/// Addresses for one purpose, reserved a region at a time as they are needed.
pub(super) struct Addresses {
    region_len: u64,
    regions: Vec<Range>,
    pub vacant: RangeSet,
}

impl Addresses {
    pub fn new(region_len: u64) -> Self {
        Self { region_len, regions: Vec::new(), vacant: RangeSet::default() }
    }

    /// A vacant range of `len` bytes at a multiple of `align`. It is at the start of the longest vacancy,
    /// so that it can be extended.
    pub fn find(&mut self, meter: &Meter, len: u64, align: u64) -> Result<Range> {
        loop {
            if let Some(range) = self.vacant.at_least(len).next_back().and_then(|room| room.place(len, align)) {
                return Ok(range);
            }
            self.reserve(meter, len + align.next_multiple_of(meter.device.page_size()))?;
        }
    }

    /// Reserves a region with room for `least` bytes. Where addresses are scarce, it settles for a short one.
    fn reserve(&mut self, meter: &Meter, least: u64) -> Result<()> {
        let page = meter.device.page_size();
        let mut len = self.region_len.max(least);
        loop {
            // The extra page stays unused, so that no range ever spans two regions.
            match meter.memory_call().reserve(len.next_multiple_of(page) + page) {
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

    pub fn contains(&self, address: u64) -> bool {
        self.regions.iter().any(|region| (region.at..region.end).contains(&address))
    }

    /// Gives back the regions with nothing mapped in them.
    pub fn unreserve(&mut self, meter: &Meter) {
        let page = meter.device.page_size();
        self.regions.retain(|&region| {
            let usable = Range { end: region.end - page, ..region };
            // SAFETY: it is a whole reservation, and wholly vacant.
            let gone = self.vacant.starting_at(region.at) == Some(usable)
                && unsafe { meter.memory_call().unreserve(region) }.is_ok();
            if gone {
                self.vacant.remove(usable, drop);
            }
            !gone
        });
    }
}
