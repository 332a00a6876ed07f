//! Call sites in logs.

use std::ffi::{CStr, c_char};

use crate::abi::entry::{entry, non_null};
use crate::runtime::log::sites;
use crate::runtime::status::ebbpool_status;

/// Says where the calling thread's program asked the client of this name for memory: `FILE:LINE`, any other text, or NULL.
/// The text must last until this thread's next call. It runs with no lock held, and must not throw or longjmp out.
pub type ebbpool_site_namer = Option<unsafe extern "C" fn(client: *const c_char) -> *const c_char>;

/// Gives the logs that are opened from now on a last column, `Location`, which `namer` fills for each allocation and failure
/// of a client. Only the first call in a process has an effect, and the namer's code must last.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ebbpool_name_sites(namer: ebbpool_site_namer) -> ebbpool_status {
    entry!(ebbpool_name_sites(namer) {
        let namer = non_null(namer, "namer")?;
        // SAFETY: the caller's contract.
        sites::set_namer(move |client| unsafe {
            namer(client.as_ptr()).as_ref().map(|first| sites::field(CStr::from_ptr(first).to_bytes()))
        });
        Ok(())
    })
}
