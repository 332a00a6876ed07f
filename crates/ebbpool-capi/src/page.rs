//! The page that says where a pool's memory went.

use std::ffi::{CStr, OsStr, c_char};
use std::io::Read;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use ebbpool_report::Report;

use crate::entry::given;
use crate::log::PoolLog;
use crate::pools::ebbpool_pool;
use crate::status::{EBBPOOL_DRIVER_ERROR, Failure, ebbpool_status};

/// Writes a self-contained HTML page on where the pool's memory went. With the `history` or `log` setting it covers the
/// pool's whole life, which takes a replay on this thread. Otherwise it shows the memory as it stands.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ebbpool_write_report(pool: Option<&ebbpool_pool>, path: *const c_char) -> ebbpool_status {
    entry!(ebbpool_write_report(pool, path) {
        let pool = ebbpool_pool::usable(pool)?;
        // SAFETY: the caller's promise.
        let path = given((!path.is_null()).then(|| unsafe { CStr::from_ptr(path) }), "path")?;
        let path = Path::new(OsStr::from_bytes(path.to_bytes()));
        let refuse = |why: String| Failure::invalid(format!("cannot write the page to {}: {why}", path.display()));
        if PoolLog::any_is_at(path) {
            return Err(refuse("it is a pool's log".into()));
        }

        let place = if pool.info.on_gpu == 1 { format!("GPU {}", pool.info.device) } else { "the host".into() };
        let name = format!("The pool on {place}, in process {}", std::process::id());
        let mut history = pool.log.as_ref().map(|log| log.so_far()).transpose()?.flatten();
        let page = Report::of_pool(&name, &pool.pool, history.as_mut().map(|log| log as &mut dyn Read))
            .and_then(|report| report.page())
            .map_err(|error| Failure::new(EBBPOOL_DRIVER_ERROR, format!("no report: {error}")))?;
        std::fs::write(path, page).map_err(|error| refuse(error.to_string()))
    })
}
