//! The live blocks of one pool, by address.
//!
//! A block is listed in the table of the thread that allocated it, and stays there until it is freed. So a thread that
//! frees its own blocks shares nothing, and takes its table's lock with no atomic instruction.

use std::cell::Cell;
use std::sync::atomic::{AtomicU8, AtomicUsize, Ordering::Relaxed};

use ebbpool::Block;
use ebbpool::internal::BiasedLock;

use crate::block_map::BlockMap;

/// Threads get tables in turn, and later ones share.
const TABLES: usize = 1 << u8::BITS;
const HINTS: usize = 1 << 16;
const PAGE_BITS: u32 = 21;

static THREADS: AtomicUsize = AtomicUsize::new(0);

thread_local!(static MINE: Cell<Option<u8>> = const { Cell::new(None) });

#[repr(align(128))]
struct Table(BiasedLock<BlockMap>);

pub struct Pointers {
    tables: Box<[Table; TABLES]>,
    /// By page, the table that last listed a block there. It only spares other threads a search.
    hints: Box<[AtomicU8; HINTS]>,
}

impl Pointers {
    pub fn new() -> Self {
        Self { tables: boxed(|| Table(BiasedLock::new(BlockMap::default()))), hints: boxed(AtomicU8::default) }
    }

    #[inline(always)]
    pub fn insert(&self, block: Block) {
        let (mine, hint) = (my_table(), self.hint(block.address()));
        if hint.load(Relaxed) != mine {
            hint.store(mine, Relaxed);
        }
        self.tables[usize::from(mine)].0.lock().insert(block);
    }

    /// Looks only among the blocks that this thread allocated.
    #[inline(always)]
    pub fn remove_mine(&self, address: u64) -> Option<Block> {
        self.tables[usize::from(my_table())].0.lock().remove(address)
    }

    pub fn remove(&self, address: u64) -> Option<Block> {
        let remove = |table: &Table| table.0.lock().remove(address);
        remove(&self.tables[usize::from(self.hint(address).load(Relaxed))])
            .or_else(|| self.tables.iter().take(THREADS.load(Relaxed)).find_map(remove))
    }

    #[inline(always)]
    fn hint(&self, address: u64) -> &AtomicU8 {
        &self.hints[(address >> PAGE_BITS) as usize % HINTS]
    }
}

#[inline(always)]
fn my_table() -> u8 {
    #[cold]
    fn choose() -> u8 {
        let table = (THREADS.fetch_add(1, Relaxed) % TABLES) as u8;
        MINE.set(Some(table));
        table
    }
    MINE.get().unwrap_or_else(choose)
}

/// An array that is never on the stack, which may be a coroutine's.
fn boxed<T, const N: usize>(make: impl FnMut() -> T) -> Box<[T; N]> {
    let all: Vec<T> = std::iter::repeat_with(make).take(N).collect();
    all.try_into().ok().expect("there are N of them")
}
