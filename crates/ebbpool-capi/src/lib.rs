//! The C interface. The doc comments here become `ebbpool.h`, and the Python and Julia packages use nothing else.
//!
//! **This crate has no stable Rust interface.** Use `ebbpool`, or the C library that `ebbpool-c` builds.
//!
//! Every function's safety contract is the same: a pointer is null or valid for what the header says of it, and a
//! stream is a live stream of the pool's device. No panic leaves one.

#![allow(non_camel_case_types, clippy::missing_safety_doc)]

#[macro_use]
mod entry;

mod block_map;
mod choice;
mod first_copy;
mod globals;
mod log;
mod pointers;
mod references;
mod settings;
mod user_data;

// The header has these in this order.
mod status;

mod pools;
mod reports;

mod default_pools;
mod giving_back;

mod controls;
mod page;

mod streams;

mod memory;

mod graphs;
mod hooks;

mod captures;
mod clients;
mod peers;

mod blocking;

mod buffers;
mod contents;

pub use blocking::*;
pub use buffers::*;
pub use captures::*;
pub use clients::*;
pub use contents::*;
pub use controls::*;
pub use default_pools::*;
pub use giving_back::*;
pub use graphs::*;
pub use hooks::*;
pub use memory::*;
pub use page::*;
pub use peers::*;
pub use pools::*;
pub use reports::*;
pub use status::*;
pub use streams::*;

// For the Python package: the state that it keeps beside ours, and its workers, which end without `exit`.
pub use {ebbpool::internal::ProcessLocal, globals::locked, log::finish_logs};
