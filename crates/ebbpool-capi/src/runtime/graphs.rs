//! A pool's open announcements of graph captures, and the numbers by which C names its graph pools.

use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use ebbpool::{Announcement, Device, GraphPool};
use rustc_hash::FxHashMap;

use crate::runtime::captures::Notice;
use crate::runtime::lock::locked;
use crate::runtime::status::{Failure, Result};

#[derive(Default)]
pub struct GraphTable {
    announcements: Mutex<Vec<(Announcement, Notice)>>,
    pools: Mutex<FxHashMap<u64, GraphPool>>,
    last_number: AtomicU64,
}

impl GraphTable {
    pub fn announce(&self, device: &Device) -> Result<()> {
        let (notice, announcement) = (Notice::begin(), device.announce_capture()?);
        locked(&self.announcements).push((announcement, notice));
        Ok(())
    }

    pub fn end_announcement(&self) -> Result<()> {
        let announcement = locked(&self.announcements).pop();
        announcement.map(drop).ok_or_else(|| Failure::invalid("no capture has been announced with this pool".into()))
    }

    pub fn insert(&self, pool: GraphPool) -> u64 {
        let number = self.last_number.fetch_add(1, Relaxed) + 1;
        locked(&self.pools).insert(number, pool);
        number
    }

    pub fn get(&self, number: u64) -> Result<GraphPool> {
        locked(&self.pools).get(&number).cloned().ok_or_else(|| unknown(number))
    }

    /// The number of the graph pool that has this id in the core, or 0 if it has none.
    pub fn number_of(&self, id: u32) -> u64 {
        locked(&self.pools).iter().find(|(_, pool)| pool.id() == id).map_or(0, |(&number, _)| number)
    }

    pub fn remove(&self, number: u64) -> Result<()> {
        let pool = locked(&self.pools).remove(&number);
        pool.map(drop).ok_or_else(|| unknown(number))
    }
}

fn unknown(number: u64) -> Failure {
    Failure::invalid(format!("this pool has no graph pool {number}, or has released it"))
}
