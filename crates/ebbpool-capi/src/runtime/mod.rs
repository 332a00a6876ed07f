//! The state behind the C interface. Nothing here is exported, and nothing here imports `abi`.
//!
//! What the whole process shares is in a `ProcessLocal`. So the child of a fork starts with none of it, as its parent's
//! threads may have held any lock.

pub mod buffers;
pub mod captures;
pub mod clients;
pub mod default_pools;
pub mod graphs;
pub mod hooks;
pub mod lock;
pub mod log;
pub mod pool;
pub mod records;
#[cfg(feature = "report")]
pub mod report;
pub mod run;
pub mod status;
pub mod streams;
pub mod tags;

mod block_map;
mod pointers;
