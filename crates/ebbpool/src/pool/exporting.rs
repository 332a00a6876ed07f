//! What another process needs to know of the pool's pages: which handles are behind some memory.

use super::state::PoolInner;
use crate::base::{Error, Range, Result};
use crate::driver::ExportedHandle;
use crate::ipc::Pages;

impl Pages for PoolInner {
    fn extent(&self, range: Range) -> Result<Range> {
        if range.len() == 0 {
            return Ok(range);
        }
        self.lock().parts().backing.vmm().ok_or_else(has_chunks)?.exportable_extent(range)
    }

    fn epoch(&self) -> u64 {
        let totals = self.lock().parts().backing.totals();
        totals.released + totals.pages_moved
    }

    fn export(&self, address: u64) -> Result<ExportedHandle> {
        self.lock().parts().backing.vmm().ok_or_else(has_chunks)?.export(address)
    }
}

fn has_chunks() -> Error {
    let why =
        "this pool has chunks, and only pages can be exported: use a pool with no upstream and without legacy_ipc";
    Error::Unavailable(why.into())
}
