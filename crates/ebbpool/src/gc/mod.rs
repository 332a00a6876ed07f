//! Garbage collectors and out-of-memory callbacks: running them, and deciding when.

pub(crate) mod hooks;
mod trigger;

pub(crate) use hooks::{Collecting, Hooks};
pub use hooks::{Collection, HookId};
pub(crate) use trigger::GcTrigger;
