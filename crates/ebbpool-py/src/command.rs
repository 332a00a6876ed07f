//! The `ebbpool` command, and a Python's part in `ebbpool run`.

use std::ffi::OsString;
use std::path::PathBuf;

use ebbpool_capi::{ebbpool_run_finish, ebbpool_run_start};
use ebbpool_cli::PythonPackage;
use pyo3::prelude::*;

/// Runs the command, and returns its exit status. The other arguments are the fields of a [`PythonPackage`].
#[pyfunction]
pub fn run_command(
    py: Python<'_>,
    arguments: Vec<OsString>,
    interpreter: PathBuf,
    commands: PathBuf,
    startup: PathBuf,
    libraries: Vec<(String, String)>,
) -> u8 {
    py.detach(|| ebbpool_cli::run(arguments, Some(&PythonPackage { interpreter, commands, startup, libraries })))
}

/// Joins the run, unless the preloaded library has done so already.
#[pyfunction]
pub fn start_run(py: Python<'_>) {
    // SAFETY: it gets no function.
    py.detach(|| _ = unsafe { ebbpool_run_start(None) });
}

/// Finishes the logs, writes the pages and prints the statistics, once in each process.
#[pyfunction]
pub fn finish_run(py: Python<'_>) {
    // SAFETY: it takes nothing.
    py.detach(|| _ = unsafe { ebbpool_run_finish() });
}
