//! The live blocks of one pool by address, each with the stream that allocated it if the pool has a log.
//!
//! A block is registered in the table of the thread that allocated it, and stays there until it is freed. So a thread that
//! frees its own blocks shares nothing, and takes its table's lock with no atomic instruction.

use std::cell::Cell;
use std::sync::atomic::{AtomicU8, AtomicUsize, Ordering::Relaxed};

use ebbpool::Block;
use ebbpool::internal::BiasedLock;

use crate::runtime::block_map::BlockMap;

/// Threads get tables in turn, and later ones share.
const TABLES: usize = 1 << u8::BITS;
const HINTS: usize = 1 << 16;
const PAGE_BITS: u32 = 21;

static THREADS: AtomicUsize = AtomicUsize::new(0);

thread_local!(static OWN_TABLE: Cell<Option<u8>> = const { Cell::new(None) });

#[repr(align(128))]
struct Table(BiasedLock<BlockMap>);

pub struct PointerTable {
    tables: Box<[Table; TABLES]>,
    /// By page, the table in which a search last found a block there. An allocation does not write it, as threads whose
    /// blocks share a page would then share a cache line.
    hints: Box<[AtomicU8; HINTS]>,
}

impl PointerTable {
    pub fn new() -> Self {
        Self { tables: boxed(|| Table(BiasedLock::new(BlockMap::default()))), hints: boxed(AtomicU8::default) }
    }

    #[inline(always)]
    pub fn insert(&self, block: Block, stream: Option<usize>) {
        self.tables[usize::from(own_table())].0.lock().insert(block, stream);
    }

    /// Looks only among the blocks that this thread allocated.
    #[inline(always)]
    pub fn remove_own(&self, address: u64) -> Option<(Block, Option<usize>)> {
        self.tables[usize::from(own_table())].0.lock().remove(address)
    }

    /// For a block that `remove_own` has not found.
    pub fn remove_from_others(&self, address: u64) -> Option<(Block, Option<usize>)> {
        let hint = &self.hints[(address >> PAGE_BITS) as usize % HINTS];
        let own = own_table();
        let remove = |table: u8| (table != own).then(|| self.tables[usize::from(table)].0.lock().remove(address))?;
        let search = |table: u8| remove(table).inspect(|_| hint.store(table, Relaxed));
        remove(hint.load(Relaxed)).or_else(|| (0..=u8::MAX).take(THREADS.load(Relaxed)).find_map(search))
    }
}

#[inline(always)]
fn own_table() -> u8 {
    #[cold]
    fn choose() -> u8 {
        let table = (THREADS.fetch_add(1, Relaxed) % TABLES) as u8;
        OWN_TABLE.set(Some(table));
        table
    }
    OWN_TABLE.get().unwrap_or_else(choose)
}

/// An array that is never on the stack, which may be a coroutine's.
fn boxed<T, const N: usize>(make: impl FnMut() -> T) -> Box<[T; N]> {
    let all: Vec<T> = std::iter::repeat_with(make).take(N).collect();
    all.try_into().ok().expect("there are N of them")
}
