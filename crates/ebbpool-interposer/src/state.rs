//! All that the interposer remembers, behind one lock. A forked child starts with nothing.
//!
//! The lock is never held during a call to the driver or a pool, whose collectors may free. So what refers to a pool is
//! dropped only after it.

use std::ops::DerefMut;
use std::sync::Arc;

use ebbpool::internal::{BiasedLock, ProcessLocal};
use rustc_hash::FxHashMap;

use crate::accounts::Accounts;
use crate::blocks::Blocks;
use crate::driver::Opaque;
use crate::exports::{Export, Imports};
use crate::gpu::Gpu;
use crate::routes::Routes;

#[derive(Default)]
pub struct State {
    pub routes: Routes,
    pub accounts: Accounts,
    pub blocks: Blocks,
    /// By address.
    pub exports: FxHashMap<u64, Arc<Export>>,
    /// At this many exports, those of freed blocks are removed.
    pub sweep_at: usize,
    pub imports: Imports,
    /// Streams that the program has destroyed, but that live buffers still need.
    pub lingering: Vec<(Opaque, Arc<Gpu>)>,
}

struct Shared(BiasedLock<State>);

impl Default for Shared {
    fn default() -> Self {
        Self(BiasedLock::new(State::default()))
    }
}

#[inline(always)]
pub fn lock() -> impl DerefMut<Target = State> {
    static STATE: ProcessLocal<Shared> = ProcessLocal::new();
    STATE.get().0.lock()
}
