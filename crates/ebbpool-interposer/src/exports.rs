//! The blocks that have a legacy IPC handle, and those of other processes that are open here.

use std::collections::BTreeMap;
use std::ffi::c_void;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use ebbpool_capi::*;

use crate::driver::{INVALID_VALUE, Opaque, Status};
use crate::gpu::Gpu;
use crate::pool;

/// One reference to a counted buffer. Dropping it may wait.
pub struct Buffer(ebbpool_buffer);

impl Drop for Buffer {
    fn drop(&mut self) {
        // SAFETY: the reference is ours.
        let _ = unsafe { ebbpool_buffer_free(self.0, None) };
    }
}

/// It lasts until its export is gone, and every importer has closed it.
struct Memory {
    gpu: Arc<Gpu>,
    range: Range<u64>,
    was_freed: AtomicBool,
}

impl Drop for Memory {
    fn drop(&mut self) {
        if self.was_freed.load(SeqCst) {
            // SAFETY: the program has freed it, so its work on it is queued already.
            let _ = unsafe { ebbpool_free_after_device(self.gpu.pool().get(), self.range.start as _) };
        }
    }
}

/// Its handles can be opened for as long as this lasts.
pub struct Export {
    memory: Arc<Memory>,
    buffer: Buffer,
}

impl Export {
    pub fn new(gpu: Arc<Gpu>, range: Range<u64>) -> Result<Self, Status> {
        unsafe extern "C" fn done(memory: *mut c_void) {
            // SAFETY: it is called once, with the count below.
            drop(unsafe { Arc::from_raw(memory.cast::<Memory>()) });
        }
        let (stream, start, size) = (gpu.idle_stream()?, range.start, (range.end - range.start) as usize);
        let memory = Arc::new(Memory { gpu, range, was_freed: AtomicBool::new(false) });
        let (pool, user) = (memory.gpu.pool().get(), Arc::into_raw(memory.clone()));
        // SAFETY: the stream is ours, and nothing here reads or writes the buffer.
        let buffer = pool::result(|out| unsafe {
            ebbpool_buffer_wrap(pool, start as _, size, stream as _, Some(done), user as _, out)
        });
        Ok(Self { buffer: Buffer(buffer.map_err(|_| INVALID_VALUE)?), memory })
    }

    pub fn range(&self) -> &Range<u64> {
        &self.memory.range
    }

    pub fn gpu(&self) -> &Arc<Gpu> {
        &self.memory.gpu
    }

    /// Unlike our own, a legacy handle does not keep its memory until it is opened.
    pub fn handle(&self) -> Result<ebbpool_ipc_handle, Status> {
        let stream = self.gpu().idle_stream()?;
        // SAFETY: the buffer and the stream are ours.
        unsafe {
            let handle =
                pool::result(|out| ebbpool_ipc_export(self.buffer.0, stream as _, out)).map_err(|_| INVALID_VALUE)?;
            let _ = ebbpool_ipc_cancel(Some(&handle), None);
            Ok(handle)
        }
    }

    /// Has the pool take the block back once this is gone, and no importer has it.
    pub fn free_block(&self) {
        self.memory.was_freed.store(true, SeqCst);
    }
}

/// Opens another process's memory.
pub fn import(gpu: &Gpu, handle: &ebbpool_ipc_handle, stream: Opaque) -> pool::Outcome<(Range<u64>, Buffer)> {
    let mut info = ebbpool_buffer_info::default();
    // SAFETY: the stream is one of `gpu`'s own, and the size is the structure's.
    unsafe {
        let buffer = Buffer(pool::result(|out| ebbpool_ipc_import(gpu.pool().get(), Some(handle), stream as _, out))?);
        pool::outcome(ebbpool_buffer_describe(buffer.0, &raw mut info, size_of_val(&info)))?;
        Ok((info.address..info.address + info.size, buffer))
    }
}

/// By address, with its end and a buffer for each time that it is open.
pub type Imports = BTreeMap<u64, Vec<(u64, Buffer)>>;
