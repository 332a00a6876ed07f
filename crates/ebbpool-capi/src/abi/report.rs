//! The page that says where a pool's memory went.

use std::ffi::{OsStr, c_char};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use crate::abi::entry::{entry, string, usable};
use crate::runtime::pool::ebbpool_pool;
#[cfg(feature = "report")]
use crate::runtime::report::write;
use crate::runtime::status::ebbpool_status;
#[cfg(not(feature = "report"))]
use crate::runtime::status::{EBBPOOL_UNAVAILABLE, Failure, Result};

/// Writes a self-contained HTML page on where the pool's memory went. With the `history` or `log` setting it covers the
/// pool's whole life, which takes a replay on this thread. Otherwise it shows the memory as it stands.
///
/// A library that was built without its feature `report` gives `EBBPOOL_UNAVAILABLE`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ebbpool_write_report(pool: Option<&ebbpool_pool>, path: *const c_char) -> ebbpool_status {
    entry!(ebbpool_write_report(pool, path) {
        let pool = usable(pool)?;
        // SAFETY: the caller's contract.
        write(pool, Path::new(OsStr::from_bytes(unsafe { string(path, "path") }?.to_bytes())))
    })
}

#[cfg(not(feature = "report"))]
fn write(_: &ebbpool_pool, _: &Path) -> Result<()> {
    let why = "this library was built without its feature `report`: set `log`, and run `ebbpool report` on that";
    Err(Failure::new(EBBPOOL_UNAVAILABLE, why.into()))
}

#[cfg(all(test, not(feature = "report")))]
mod tests {
    use ebbpool_settings::Settings;

    use super::*;

    #[test]
    fn without_the_feature_it_is_unavailable() {
        let settings = Settings::default().with("backend", "host");
        let pool = ebbpool_pool::new(&settings, settings.open_device(None).unwrap()).ok();
        // SAFETY: the path is a string.
        assert_eq!(unsafe { ebbpool_write_report(pool.as_deref(), c"/dev/null".as_ptr()) }, EBBPOOL_UNAVAILABLE);
    }
}
