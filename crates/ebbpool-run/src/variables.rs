//! The environment variables through which `ebbpool run` instructs each process of the program.

use std::ffi::OsString;

/// The id of the process that the command became.
pub const FIRST_PROCESS: &str = "EBBPOOL_RUN_PID";
/// The absolute path of the real driver, if the library is preloaded in front of it.
pub const DRIVER: &str = "EBBPOOL_RUN_DRIVER";
/// Set by `--stats`.
pub const STATS: &str = "EBBPOOL_RUN_STATS";
/// The absolute path of the first process's page.
pub const REPORT: &str = "EBBPOOL_RUN_REPORT";
/// The temporary directory of a run that has `--report`.
pub const DIRECTORY: &str = "EBBPOOL_RUN_DIRECTORY";
/// The version of the Python package that each Python must have.
pub const VERSION: &str = "EBBPOOL_RUN_VERSION";
/// The Python modules that are to be hooked, with commas between them.
pub const MODULES: &str = "EBBPOOL_RUN_MODULES";
/// Set by `--cuda-malloc`.
pub const CUDA_MALLOC: &str = "EBBPOOL_CUDA_MALLOC";
/// The first process's log.
pub const LOG: &str = "EBBPOOL_LOG";
/// Set by `--limit`.
pub const LIMIT: &str = "EBBPOOL_LIMIT";
/// What is left off the pool, with commas between the names.
pub const SKIP: &str = "EBBPOOL_SKIP";

/// Its value, unless that is empty.
pub fn get(name: &str) -> Option<OsString> {
    std::env::var_os(name).filter(|value| !value.is_empty())
}

/// Whether a switch has a value other than 0.
pub fn is_on(name: &str) -> bool {
    get(name).is_some_and(|value| value != "0")
}

/// The value of [`FIRST_PROCESS`], if this process is under `ebbpool run`.
pub fn first_process() -> Option<u32> {
    get(FIRST_PROCESS)?.to_str()?.parse().ok()
}
