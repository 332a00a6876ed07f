//! `ebbpool._native`: arrays, and the calls that the rest of the Python package is written over.
//!
//! It uses pools only through the C interface, which it also exports. So Python shares them with every other copy of
//! the C library in the process. The GIL is released around whatever may wait for one of a pool's locks.

mod array;
mod capture_gate;
mod client;
mod command;
mod contents;
mod cupy;
mod default;
mod dlpack;
mod driver;
mod dtype;
mod gc_thread;
mod hooks;
mod indexing;
mod ipc;
mod layout;
mod package;
mod pool;
mod reference;
mod register_gc;
mod scope;
mod signals;
mod sites;
mod status;
mod stream;
mod suspend;

use pyo3::prelude::*;

#[global_allocator]
static ALLOCATOR: ebbpool_cli::HostAllocator = ebbpool_cli::HostAllocator;

/// The version of this package. Another copy of the C library may serve the process.
#[pyfunction]
fn version() -> &'static str {
    env!("CARGO_PKG_VERSION")
}

#[pymodule(gil_used = true)]
mod _native {
    #[pymodule_export]
    use crate::{
        array::Array,
        client::{Block, Client, observe_clients},
        command::{finish_run, run_command, start_run},
        contents::{address, copy, fill, read, write},
        cupy::CupyAllocator,
        default::{empty, known_default},
        driver::{capture_begins, capture_ended, expect_peer_copies, interpose},
        gc_thread::close_helpers,
        ipc::{import_ipc, ipc_cancel, ipc_collect},
        package::connect,
        pool::{Pool, default_address},
        register_gc::{default_devices, register_gc},
        scope::Scope,
        sites::name_sites,
        stream::Stream,
        suspend::{begin_tag, end_tag, mark_registered, prepare_suspend, resume, suspend, unmark_registered},
        version,
    };
}
