//! What the conformance suite needs of the thing that it tests.

use ebbpool::{Block, Device, Pool, Result, Stream};

/// Anything that allocates in stream order.
pub trait Subject: Sync {
    /// A new one that holds at most `limit` bytes. A tight limit is how a case forces memory to be reused.
    fn open(device: &Device, limit: Option<u64>) -> Self;
    fn allocate(&self, size: u64, stream: &Stream) -> Result<Block>;
    fn allocate_aligned(&self, size: u64, align: u64, stream: &Stream) -> Result<Block>;
    fn free(&self, block: Block, stream: &Stream) -> Result<()>;
}

impl Subject for Pool {
    fn open(device: &Device, limit: Option<u64>) -> Self {
        limit.into_iter().fold(Pool::builder(device), |builder, limit| builder.limit(limit)).build().unwrap()
    }

    fn allocate(&self, size: u64, stream: &Stream) -> Result<Block> {
        Pool::allocate(self, size, stream)
    }

    fn allocate_aligned(&self, size: u64, align: u64, stream: &Stream) -> Result<Block> {
        Pool::allocate_aligned(self, size, align, stream)
    }

    fn free(&self, block: Block, stream: &Stream) -> Result<()> {
        Ok(Pool::free(self, block, stream)?)
    }
}
