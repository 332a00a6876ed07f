//! The exported functions, one file for each section of the header.

mod entry;
mod primary_instance;
/// cbindgen:ignore
mod run;
mod user_data;

// The header has the sections in this order.
mod status;

mod pools;

mod default_pools;

mod trim;

mod suspend;

mod controls;

mod report;

mod streams;

mod memory;

mod graphs;

mod hooks;

mod captures;

mod clients;

mod client_memory;

mod sites;

mod peers;

mod blocking;

mod buffers;

mod contents;

mod ipc;

pub use blocking::*;
pub use buffers::*;
pub use captures::*;
pub use client_memory::*;
pub use clients::*;
pub use contents::*;
pub use controls::*;
pub use default_pools::*;
pub use graphs::*;
pub use hooks::*;
pub use ipc::*;
pub use memory::*;
pub use peers::*;
pub use pools::*;
pub use report::*;
pub use run::*;
pub use sites::*;
pub use status::*;
pub use streams::*;
pub use suspend::*;
pub use trim::*;

pub use crate::runtime::pool::ebbpool_pool;
pub use crate::runtime::records::*;
pub use crate::runtime::run::PlainCalls;
pub use crate::runtime::status::{
    EBBPOOL_DAMAGED, EBBPOOL_DRIVER_ERROR, EBBPOOL_INTERNAL_ERROR, EBBPOOL_INVALID_ARGUMENT, EBBPOOL_OK,
    EBBPOOL_OUT_OF_MEMORY, EBBPOOL_UNAVAILABLE, EBBPOOL_USE_AFTER_FREE, ebbpool_status,
};
pub use crate::runtime::streams::ebbpool_stream;
pub use user_data::ebbpool_destructor;
