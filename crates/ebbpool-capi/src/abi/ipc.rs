//! Sharing buffers with other processes.

use std::mem::MaybeUninit;

use ebbpool::IpcHandle;

use crate::abi::buffers::ebbpool_buffer;
use crate::abi::entry::{entry, non_null, usable, write_optional};
use crate::runtime::buffers::buffers;
use crate::runtime::pool::ebbpool_pool;
use crate::runtime::status::{Result, ebbpool_status};
use crate::runtime::streams::ebbpool_stream;

/// Names memory to another process of the same user. Send it there by any means.
#[repr(C)]
pub struct ebbpool_ipc_handle {
    /// The library's.
    pub bytes: [u8; 64],
}

fn parse(handle: Option<&ebbpool_ipc_handle>) -> Result<IpcHandle> {
    Ok(IpcHandle::from_bytes(&non_null(handle, "handle")?.bytes)?)
}

/// Names `buffer`, whose memory is in its pool's pages, to another process. It does not wait: the import does, for the
/// buffer's uses so far and the work now queued on `stream`.
///
/// The export is a reference to the memory, which passes to its first import. So the memory returns only once every
/// importer has freed it or ended, and a thread of the library's may be the one to free it. To export a pointer, wrap it
/// in a buffer whose `done` frees it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ebbpool_ipc_export(
    buffer: ebbpool_buffer,
    stream: ebbpool_stream,
    out: Option<&mut MaybeUninit<ebbpool_ipc_handle>>,
) -> ebbpool_status {
    entry!(ebbpool_ipc_export(buffer, stream, out) {
        let out = non_null(out, "out")?;
        buffers().with(buffer, |reference, pool| {
            // SAFETY: the caller's contract.
            let stream = unsafe { pool.streams().get(stream) };
            out.write(ebbpool_ipc_handle { bytes: pool.core().export_ipc(reference, &stream)?.to_bytes() });
            Ok(())
        })
    })
}

/// Makes a reference to the memory that `handle` names, with no copy, for work on `stream`. It waits for the exporter's
/// work before the export. The memory stays valid even if the exporter ends, and the pool does not count it.
///
/// As with `ebbpool_buffer_wrap`, fills and copies wait for their stream. The free of the last reference waits for the
/// whole device.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ebbpool_ipc_import(
    pool: Option<&ebbpool_pool>,
    handle: Option<&ebbpool_ipc_handle>,
    stream: ebbpool_stream,
    out: Option<&mut MaybeUninit<ebbpool_buffer>>,
) -> ebbpool_status {
    entry!(ebbpool_ipc_import(pool, handle, stream, out) {
        let (pool, handle, out) = (usable(pool)?, parse(handle)?, non_null(out, "out")?);
        // SAFETY: the caller's contract.
        let stream = unsafe { pool.streams().get(stream) };
        let import = pool.core().import_ipc::<u8>(handle, &stream)?;
        out.write(buffers().wrap(pool, import.address(), import.len(), &stream, Box::new(import))?);
        Ok(())
    })
}

/// Gives up the reference of an export of this process that will never be imported. `cancelled`, unless it is NULL, says
/// whether the export still had it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ebbpool_ipc_cancel(
    handle: Option<&ebbpool_ipc_handle>,
    cancelled: Option<&mut MaybeUninit<bool>>,
) -> ebbpool_status {
    entry!(ebbpool_ipc_cancel(handle, cancelled) {
        parse(handle).map(|handle| write_optional(cancelled, ebbpool::ipc_cancel(handle)))
    })
}

/// Waits, for up to a second, until this process has let go of what its importers have freed so far, and of what those
/// had that have ended. That happens by itself within moments. A trim does this, and so does a request that would fail.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ebbpool_ipc_collect() -> ebbpool_status {
    entry!(ebbpool_ipc_collect() {
        ebbpool::ipc_collect();
        Ok(())
    })
}
