//! Making buffers and scopes straight from a pool.

use bytemuck::Pod;

use super::{Buffer, Scope, SliceMut};
use crate::base::Result;
use crate::pool::Pool;
use crate::stream::Stream;

impl Pool {
    /// A [`Buffer`] with whatever contents the memory had.
    pub fn buffer<T: Pod>(&self, len: usize, stream: &Stream) -> Result<Buffer<T>> {
        Buffer::new(self.clone(), len, stream)
    }

    /// A [`Buffer`] of zeros.
    pub fn zeroed<T: Pod>(&self, len: usize, stream: &Stream) -> Result<Buffer<T>> {
        Buffer::zeroed(self.clone(), len, stream)
    }

    /// A [`Buffer`] with a copy of `elements`.
    pub fn from_host<T: Pod>(&self, elements: &[T], stream: &Stream) -> Result<Buffer<T>> {
        Buffer::from_host(self.clone(), elements, stream)
    }

    /// A guard that frees what is allocated from it.
    pub fn scope(&self) -> Result<Scope> {
        Scope::new(self.clone())
    }

    /// Lends `work` a workspace of `len` elements, and frees it afterwards.
    pub fn with_workspace<T: Pod, U>(
        &self,
        len: usize,
        stream: &Stream,
        work: impl FnOnce(SliceMut<'_, T>) -> U,
    ) -> Result<U> {
        let mut workspace = Buffer::new(self, len, stream)?;
        let result = work(workspace.slice_mut(..)?);
        workspace.free().map(|()| result)
    }
}
