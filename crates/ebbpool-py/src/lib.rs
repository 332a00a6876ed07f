//! `ebbpool._native`: arrays, and the calls that the rest of the Python package is written over.
//!
//! It uses pools only through the C interface, which it also exports. So Python shares them with every other copy of
//! the C library in the process. The GIL is released around whatever may wait for one of a pool's locks.

mod array;
mod capture_gate;
mod client;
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
mod termination;

use std::ffi::{CStr, OsString};

use pyo3::prelude::*;

#[global_allocator]
static ALLOCATOR: ebbpool_cli::HostAllocator = ebbpool_cli::HostAllocator;

/// Runs the `ebbpool` command, and returns its exit status.
#[pyfunction]
fn run_command(py: Python<'_>, arguments: Vec<OsString>) -> u8 {
    py.detach(|| ebbpool_cli::run(arguments))
}

/// The version of the C library that serves this process.
#[pyfunction]
fn version() -> String {
    // SAFETY: it gives a string that lasts.
    unsafe { CStr::from_ptr(ebbpool_capi::ebbpool_version()) }.to_string_lossy().into_owned()
}

/// Leaves every log as plain CSV, unless another copy of the C library serves this process.
#[pyfunction]
fn finish_logs(py: Python<'_>) {
    py.detach(ebbpool_capi::finish_logs);
}

#[pymodule(gil_used = true)]
mod _native {
    #[pymodule_export]
    use crate::{
        array::Array,
        client::{Block, Client, observe_clients},
        contents::{address, copy, fill, read, write},
        cupy::CupyAllocator,
        default::{empty, known_default},
        driver::{capture_begins, capture_ended, expect_peer_copies, interpose},
        finish_logs,
        gc_thread::close_helpers,
        ipc::{import_ipc, ipc_cancel, ipc_collect},
        package::connect,
        pool::{Pool, default_address},
        register_gc::{default_devices, register_gc},
        run_command,
        scope::Scope,
        sites::name_sites,
        stream::Stream,
        suspend::{begin_tag, end_tag, mark_registered, prepare_suspend, resume, suspend, unmark_registered},
        termination::{before_termination, end_if_terminated},
        version,
    };
}
