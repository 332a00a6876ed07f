//! A process's part in `ebbpool run`, for the preloaded library and the Python package. It is not in the header.

use crate::abi::entry::entry;
use crate::runtime::run::{self, PlainCalls};
use crate::runtime::status::ebbpool_status;

/// Joins the run that the environment describes, if there is one. Calling it again is harmless. The code of
/// `plain_calls` must last.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ebbpool_run_start(plain_calls: Option<extern "C" fn() -> PlainCalls>) -> ebbpool_status {
    entry!(ebbpool_run_start(plain_calls) {
        run::start(plain_calls);
        Ok(())
    })
}

/// Does now what `exit` would: finishes the logs, writes the pages and prints the statistics, once in each process.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ebbpool_run_finish() -> ebbpool_status {
    entry!(ebbpool_run_finish() {
        run::finish();
        Ok(())
    })
}
