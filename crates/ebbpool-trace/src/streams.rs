//! Numbers an input's streams in the order of their first operation, and keeps their names.

use std::collections::hash_map::Entry;
use std::hash::Hash;

use foldhash::HashMap;

use crate::limits::STREAMS;

/// `K` is what tells one stream from another in the input.
pub(crate) struct Streams<K> {
    numbers: HashMap<K, u16>,
    names: Vec<String>,
}

impl<K> Default for Streams<K> {
    fn default() -> Self {
        Self { numbers: HashMap::default(), names: Vec::new() }
    }
}

impl<K: Hash + Eq> Streams<K> {
    #[inline]
    pub fn number(&mut self, key: K, name: impl FnOnce(&K) -> String) -> Result<u16, String> {
        const _: () = assert!(STREAMS <= u16::MAX as usize);
        let next = self.names.len();
        match self.numbers.entry(key) {
            Entry::Occupied(known) => Ok(*known.get()),
            Entry::Vacant(new) if next < STREAMS => {
                self.names.push(name(new.key()));
                Ok(*new.insert(next as u16))
            }
            Entry::Vacant(_) => Err(format!("more than the limit of {STREAMS} streams")),
        }
    }

    /// `None` if no operation has used the stream.
    pub fn find(&self, key: &K) -> Option<u16> {
        self.numbers.get(key).copied()
    }

    pub fn names(&self) -> &[String] {
        &self.names
    }
}
