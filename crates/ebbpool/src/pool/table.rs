//! The arenas by slot. An entry never moves or goes, so finding one takes no lock.

use std::sync::OnceLock;

use crate::lock::{BiasedGuard, BiasedLock};

use super::arena::Arena;

/// Aligned so that no two streams write to the same pair of cache lines.
#[repr(align(128))]
struct Entry(BiasedLock<Arena>);

type Cell = OnceLock<Box<Entry>>;

const NEAR: usize = 128;

pub(super) struct Arenas {
    near: [Cell; NEAR],
    /// Shelf `n` has the slots from `NEAR << n` up to twice that.
    far: [OnceLock<Box<[Cell]>>; 16],
}

impl Arenas {
    pub fn new() -> Self {
        Self { near: [const { OnceLock::new() }; NEAR], far: [const { OnceLock::new() }; 16] }
    }

    #[inline(always)]
    pub fn get(&self, slot: usize) -> Option<&BiasedLock<Arena>> {
        let cell = if slot < NEAR { &self.near[slot] } else { self.far_cell(slot)? };
        cell.get().map(|entry| &entry.0)
    }

    #[inline(never)]
    fn far_cell(&self, slot: usize) -> Option<&Cell> {
        let shelf = (slot / NEAR).ilog2() as usize;
        Some(&self.far.get(shelf)?.get()?[slot - (NEAR << shelf)])
    }

    /// Locks an arena that exists.
    pub fn lock(&self, slot: usize) -> BiasedGuard<'_, Arena> {
        self.get(slot).expect("a slot in use has an arena").lock()
    }

    pub fn get_or_make(&self, slot: usize, make: impl FnOnce() -> Arena) -> &BiasedLock<Arena> {
        let cell = self.near.get(slot).unwrap_or_else(|| {
            let shelf = (slot / NEAR).ilog2() as usize;
            let cells = self.far[shelf].get_or_init(|| (0..NEAR << shelf).map(|_| OnceLock::new()).collect());
            &cells[slot - (NEAR << shelf)]
        });
        &cell.get_or_init(|| Box::new(Entry(BiasedLock::new(make())))).0
    }

    /// Every arena, with a stream or without.
    pub fn all(&self) -> impl Iterator<Item = &BiasedLock<Arena>> {
        let far = self.far.iter().filter_map(OnceLock::get).flatten();
        self.near.iter().chain(far).filter_map(OnceLock::get).map(|entry| &entry.0)
    }
}
