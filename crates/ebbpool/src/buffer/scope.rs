//! A guard that frees whatever was allocated from it and is still live.
//!
//! It keeps the upstream's blocks and hands out stand-ins, whose tickets index its table.

use std::fmt;
use std::marker::PhantomData;
use std::sync::PoisonError;

use bytemuck::Pod;

use super::Buffer;
use super::uses::Uses;
use crate::base::{Error, Mutex, Result, locked};
use crate::driver::Device;
use crate::pool::Pool;
use crate::resource::{After, Block, FreeError, Resource, ResourceId, Trimmed, Wait};
use crate::stream::Stream;

/// Frees at its end all that was allocated from it and not [kept](Self::keep): on a return, an error or a panic, and
/// even what was leaked with `mem::forget`. Its buffers borrow it, so none can outlive it.
///
/// ```
/// # use ebbpool::{Buffer, Device, Pool, Stream};
/// fn first_four(pool: &Pool, stream: &Stream) -> ebbpool::Result<Buffer<u32>> {
///     let scope = pool.scope()?;
///     let workspace = scope.zeroed::<u32>(1 << 20, stream)?;
///     let mut result = scope.buffer::<u32>(4, stream)?;
///     result.copy_from(workspace.slice(..4)?, stream)?;
///     scope.keep(result)
/// }
/// # let device = Device::auto(0)?;
/// # let (pool, stream) = (Pool::new(&device)?, Stream::new(&device)?);
/// let result = first_four(&pool, &stream)?;
/// assert_eq!(pool.stats().live_bytes, 16);
/// # Ok::<(), ebbpool::Error>(())
/// ```
pub struct Scope<R: Resource = Pool> {
    upstream: R,
    resource_id: ResourceId,
    table: Mutex<Table>,
}

#[derive(Default)]
struct Table {
    blocks: Vec<Option<Block>>,
    spare: Vec<u32>,
}

impl<R: Resource> Scope<R> {
    /// A scope over any resource.
    pub fn new(upstream: R) -> Result<Self> {
        Ok(Self { upstream, resource_id: ResourceId::new()?, table: Mutex::default() })
    }

    /// A scope inside this one. What it keeps belongs to this one.
    pub fn scope(&self) -> Result<Scope<&Self>> {
        Scope::new(self)
    }

    /// A buffer with whatever contents the memory had.
    pub fn buffer<T: Pod>(&self, len: usize, stream: &Stream) -> Result<Buffer<T, &Self>> {
        Buffer::new(self, len, stream)
    }

    /// A buffer of zeros.
    pub fn zeroed<T: Pod>(&self, len: usize, stream: &Stream) -> Result<Buffer<T, &Self>> {
        Buffer::zeroed(self, len, stream)
    }

    /// A buffer with a copy of `elements`.
    pub fn from_host<T: Pod>(&self, elements: &[T], stream: &Stream) -> Result<Buffer<T, &Self>> {
        Buffer::from_host(self, elements, stream)
    }

    /// Lets `buffer` outlive the scope that it came from, as one of that scope's upstream.
    pub fn keep<T: Pod>(&self, mut buffer: Buffer<T, &Self>) -> Result<Buffer<T, R>>
    where
        R: Clone,
    {
        let (scope, unused) = (buffer.resource, Mutex::new(Uses::new(&Stream::legacy(self.device()))?));
        let block = scope.take(&buffer.block)?;
        buffer.block = Block::empty();
        let uses = std::mem::replace(&mut buffer.uses, unused);
        Ok(Buffer { resource: scope.upstream.clone(), block, len: buffer.len, uses, elements: PhantomData })
    }

    fn lend(&self, real: Block) -> Block {
        if real.size() == 0 {
            return real;
        }
        let Table { blocks, spare } = &mut *locked(&self.table);
        let index = spare.pop().unwrap_or(blocks.len() as u32);
        blocks.resize_with(blocks.len().max(index as usize + 1), || None);
        let stand_in = self.resource_id.issue(real.address(), real.size(), index);
        blocks[index as usize] = Some(real);
        stand_in
    }

    /// The real block behind a stand-in, which must not be used again.
    fn take(&self, stand_in: &Block) -> Result<Block> {
        if stand_in.size() == 0 {
            return Ok(Block::empty());
        }
        self.device().process().check()?;
        self.resource_id.check(stand_in)?;
        let mut table = locked(&self.table);
        table.spare.push(stand_in.index);
        table.blocks[stand_in.index as usize].take().ok_or_else(|| Error::InvalidArgument("it was freed before".into()))
    }

    fn free_with(&self, block: Block, free: impl FnOnce(Block) -> Result<(), FreeError>) -> Result<(), FreeError> {
        if self.device().is_inherited() {
            return Ok(());
        }
        let real = self.take(&block).map_err(|error| FreeError::new(error, block))?;
        free(real).map_err(FreeError::into_parts).map_err(|(error, real)| FreeError::new(error, self.lend(real)))
    }
}

// SAFETY: the memory and its order are the upstream's, and each real block is freed once.
unsafe impl<R: Resource> Resource for Scope<R> {
    fn device(&self) -> &Device {
        self.upstream.device()
    }

    fn allocate_aligned(&self, size: u64, align: u64, stream: &Stream) -> Result<Block> {
        self.device().process().check()?;
        self.upstream.allocate_aligned(size, align, stream).map(|real| self.lend(real))
    }

    fn free(&self, block: Block, stream: &Stream) -> Result<(), FreeError> {
        self.free_with(block, |real| self.upstream.free(real, stream))
    }

    fn free_after(&self, block: Block, stream: &Stream, others: After<'_>) -> Result<(), FreeError> {
        self.free_with(block, |real| self.upstream.free_after(real, stream, others))
    }

    fn trim_with(&self, keep: u64, wait: Wait) -> Result<Trimmed> {
        self.upstream.trim_with(keep, wait)
    }
}

impl<R: Resource> Drop for Scope<R> {
    fn drop(&mut self) {
        if self.device().is_inherited() {
            return;
        }
        let blocks = std::mem::take(&mut self.table.get_mut().unwrap_or_else(PoisonError::into_inner).blocks);
        for block in blocks.into_iter().flatten() {
            // Nobody is left who knows which streams used it. Memory that cannot be freed stays live, which is safe.
            let _ = self.upstream.free_after(block, &Stream::legacy(self.device()), After::Device);
        }
    }
}

impl<R: Resource> fmt::Debug for Scope<R> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Scope").field("device", self.device()).finish_non_exhaustive()
    }
}
