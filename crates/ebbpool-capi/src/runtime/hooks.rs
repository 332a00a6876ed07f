//! The numbers by which C names a pool's hooks.

use std::collections::BTreeMap;
use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use ebbpool::HookId;

use crate::runtime::lock::locked;
use crate::runtime::status::{Failure, Result};

#[derive(Default)]
pub struct HookTable {
    last_number: AtomicU64,
    ids: Mutex<BTreeMap<u64, HookId>>,
}

impl HookTable {
    pub fn insert(&self, id: HookId) -> u64 {
        let number = self.last_number.fetch_add(1, Relaxed) + 1;
        locked(&self.ids).insert(number, id);
        number
    }

    pub fn remove(&self, hook: u64) -> Result<HookId> {
        locked(&self.ids).remove(&hook).ok_or_else(|| Failure::invalid(format!("this pool has no hook {hook}")))
    }

    pub fn take_all(&self) -> impl Iterator<Item = HookId> {
        std::mem::take(&mut *locked(&self.ids)).into_values()
    }
}
