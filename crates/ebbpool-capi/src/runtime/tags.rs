//! A pool's open tags, by the numbers that C has for them.

use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use ebbpool::TagScope;
use rustc_hash::FxHashMap;

use crate::runtime::lock::locked;
use crate::runtime::status::{Failure, Result};

#[derive(Default)]
pub struct TagTable {
    scopes: Mutex<FxHashMap<u64, TagScope>>,
    last_number: AtomicU64,
}

impl TagTable {
    pub fn insert(&self, scope: TagScope) -> u64 {
        let number = self.last_number.fetch_add(1, Relaxed) + 1;
        locked(&self.scopes).insert(number, scope);
        number
    }

    pub fn remove(&self, number: u64) -> Result<()> {
        let scope = locked(&self.scopes).remove(&number);
        scope.map(drop).ok_or_else(|| Failure::invalid(format!("this pool has no open tag {number}")))
    }
}
