//! Sending buffers to other processes, and receiving them.

use std::marker::PhantomData;

use bytemuck::Pod;

use super::uses::Uses;
use super::{Buffer, SharedBuffer};
use crate::base::{Error, Mutex, Range, Result};
use crate::ipc::{Import, IpcHandle, Owner};
use crate::pool::Pool;
use crate::resource::{Resource, ResourceId};
use crate::stream::Stream;

impl Pool {
    /// Names the elements of `buffer`, which are in this pool's pages, to another process. It does not wait: the import
    /// does, for the buffer's uses so far and the work now queued on `stream`.
    ///
    /// The export is a reference to the memory, which passes to its first import. So the memory is freed only once every
    /// importer has dropped it or ended. If the handle will never be imported, [cancel](crate::ipc_cancel) it.
    ///
    /// ```
    /// use ebbpool::{Device, IpcHandle, Pool, Stream};
    ///
    /// let device = Device::auto(0)?;
    /// let (pool, stream) = (Pool::new(&device)?, Stream::new(&device)?);
    /// let weights = pool.from_host(&[1.5f32, 2.5], &stream)?.into_shared();
    /// let bytes = pool.export_ipc(&weights, &stream)?.to_bytes();
    /// drop(weights);
    ///
    /// // In the process that gets the bytes:
    /// let weights = pool.import_ipc::<f32>(IpcHandle::from_bytes(&bytes)?, &stream)?;
    /// assert_eq!(weights.to_vec(&stream)?, [1.5, 2.5]);
    /// # Ok::<(), ebbpool::Error>(())
    /// ```
    pub fn export_ipc<T: Pod, R: Resource + 'static>(
        &self,
        buffer: &SharedBuffer<T, R>,
        stream: &Stream,
    ) -> Result<IpcHandle> {
        let range = Range::new(buffer.address_mut_on(stream)?, (buffer.len() * size_of::<T>()) as u64);
        self.export_range(&(buffer.buffer.clone() as Owner), range, stream)
    }

    /// The memory that another process has [exported](Self::export_ipc), with no copy, for work on `stream`. It waits for
    /// the exporter's work before the export. Later work of the two processes is theirs to order.
    ///
    /// The memory stays valid even if the exporter ends. It is not counted in this pool's statistics or limit.
    pub fn import_ipc<T: Pod>(&self, handle: IpcHandle, stream: &Stream) -> Result<SharedBuffer<T, Import>> {
        stream.check_device(self.device())?;
        let uses = Mutex::new(Uses::new(stream)?);
        let (size, align) = (size_of::<T>() as u64, align_of::<T>() as u64);
        let (resource, range) = self.import_range(handle, |range| {
            let (bytes, at) = (range.len(), range.at);
            if bytes.is_multiple_of(size) && at.is_multiple_of(align) {
                return Ok(());
            }
            let why = format!("the {bytes} bytes at {at:#x} are not elements of size {size} and alignment {align}");
            Err(Error::InvalidArgument(why))
        })?;
        let (block, len) = (ResourceId::ANYONE.issue(range.at, range.len(), 0), (range.len() / size.max(1)) as usize);
        Ok(Buffer { resource, block, len, uses, elements: PhantomData }.into_shared())
    }
}
