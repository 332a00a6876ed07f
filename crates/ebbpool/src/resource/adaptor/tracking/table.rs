//! The live blocks by address, and why a block is not among them.

use std::backtrace::Backtrace;
use std::collections::hash_map;
use std::fmt;
use std::sync::Arc;

use rustc_hash::FxHashMap;

use crate::base::{Error, Result};
use crate::resource::{Block, ResourceId};

/// How many frees are remembered, to tell a double free by address from a foreign one.
const REMEMBERED: usize = 4096;

/// What [`Tracking`](super::Tracking) knows of a live block.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct LiveBlock {
    /// Where it is.
    pub address: u64,
    /// The size that was asked for.
    pub size: u64,
    /// The raw value of the stream that allocated it, which may be gone.
    pub stream: usize,
    /// Its label, if it was given one.
    pub label: Option<Arc<str>>,
    /// Where it was allocated, if backtraces are on.
    pub backtrace: Option<Arc<Backtrace>>,
}

/// One line, without the backtrace.
impl fmt::Display for LiveBlock {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} bytes at {:#x}, from stream {:#x}", self.size, self.address, self.stream)?;
        self.label.iter().try_for_each(|label| write!(f, ", labelled {label:?}"))
    }
}

pub(super) struct Entry {
    /// The upstream's block.
    pub real: Block,
    /// Tells this block from earlier ones at its address.
    pub serial: u64,
    pub stream: usize,
    pub label: Option<Arc<str>>,
    pub backtrace: Option<Arc<Backtrace>>,
}

pub(super) fn describe(entry: &Entry) -> LiveBlock {
    let (address, size, stream) = (entry.real.address(), entry.real.size(), entry.stream);
    LiveBlock { address, size, stream, label: entry.label.clone(), backtrace: entry.backtrace.clone() }
}

/// Whether `block`, which has the entry's address, stands for it.
fn stands_for(entry: &Entry, block: &Block, resource_id: ResourceId) -> bool {
    let is_its_own = block.resource_id == resource_id && block.index == entry.serial as u32;
    block.size() == entry.real.size() && (is_its_own || block.resource_id == ResourceId::ANYONE)
}

pub(super) struct Table {
    resource_id: ResourceId,
    live: FxHashMap<u64, Entry>,
    serials: u64,
    /// A ring of the addresses last taken out.
    gone: Box<[u64]>,
    next_gone: usize,
}

impl Table {
    pub fn new(resource_id: ResourceId) -> Self {
        Self { resource_id, live: FxHashMap::default(), serials: 0, gone: vec![0; REMEMBERED].into(), next_gone: 0 }
    }

    pub fn next_serial(&mut self) -> u64 {
        self.serials += 1;
        self.serials
    }

    /// Keeps `entry`, and returns the block that stands for it.
    pub fn insert(&mut self, entry: Entry) -> Block {
        if entry.real.size() == 0 {
            return entry.real;
        }
        let block = self.resource_id.issue(entry.real.address(), entry.real.size(), entry.serial as u32);
        self.live.insert(block.address(), entry);
        block
    }

    /// Takes out the entry that `block` stands for. An empty block has none.
    pub fn take(&mut self, block: &Block) -> Result<Option<Entry>> {
        match self.live.entry(block.address()) {
            hash_map::Entry::Occupied(found) if stands_for(found.get(), block, self.resource_id) => {
                self.gone[self.next_gone] = block.address();
                self.next_gone = (self.next_gone + 1) % REMEMBERED;
                Ok(Some(found.remove()))
            }
            hash_map::Entry::Vacant(_) if block.size() == 0 => Ok(None),
            _ => Err(self.fault(block)),
        }
    }

    /// The entry that `block` stands for. An empty block has none.
    pub fn find(&mut self, block: &Block) -> Result<Option<&mut Entry>> {
        match self.live.get(&block.address()) {
            Some(entry) if stands_for(entry, block, self.resource_id) => Ok(self.live.get_mut(&block.address())),
            None if block.size() == 0 => Ok(None),
            _ => Err(self.fault(block)),
        }
    }

    pub fn entries(&self) -> impl Iterator<Item = &Entry> {
        self.live.values()
    }

    #[cold]
    fn fault(&self, block: &Block) -> Error {
        let (address, is_raw) = (block.address(), block.resource_id == ResourceId::ANYONE);
        let holds = |entry: &&Entry| address.wrapping_sub(entry.real.address()) < entry.real.size();
        let was_freed = !is_raw || (address != 0 && self.gone.contains(&address));
        let why = match self.entries().find(holds).map(describe) {
            _ if !is_raw && block.resource_id != self.resource_id => {
                "came from another pool or resource: free it there".into()
            }
            Some(live) if is_raw && live.address == address => {
                format!("has the wrong size: the live block is {live}. Give the size that was allocated")
            }
            _ if was_freed => "was already freed: look for a double free".into(),
            Some(live) => format!("points inside the live block of {live}: give the address that was allocated"),
            None => "was not allocated here, or was freed long ago: free it once, where it came from".into(),
        };
        Error::InvalidArgument(format!("{block:?} {why}"))
    }
}
