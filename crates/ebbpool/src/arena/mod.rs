//! Each stream's own memory and counters, and the fast path, which touches nothing else.

mod aliases;
#[allow(clippy::module_inception, reason = "the folder is named for its main type")]
mod arena;
mod counters;
mod gate;
mod heap;
mod labels;
mod raw_streams;
mod registry;
mod table;

pub(crate) use aliases::{Alias, AliasSlice};
pub(crate) use arena::Arena;
pub(crate) use heap::class_of;
pub(crate) use labels::{Contents, Label};
pub(crate) use registry::StreamRegistry;
pub(crate) use table::{ArenaGuard, ArenaTable};
