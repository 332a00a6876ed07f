//! Libraries that use the pool in place of their own allocator, and keep what that one promises.
//!
//! A case that ends in `::cuda` is skipped where there is no GPU. With `EBBPOOL_TEST_GPU=required` it fails instead.

#[macro_use]
#[path = "../pool/rig/mod.rs"]
#[allow(dead_code, unused_imports, reason = "the pool's tests use the rest")]
mod rig;

mod captures;
mod contract;
mod external;
mod global_fences;
mod limits;
mod private_pools;
mod ranges;
mod waits;

use ebbpool::internal::{Client, Reuse};
use ebbpool::{After, Block, Pool, Stream};
use rig::{Filled, Rig};

const KIB: u64 = 1 << 10;
const MIB: u64 = 1 << 20;
const GIB: u64 = 1 << 30;

/// Promises that every capture is announced, as it is for a program under `ebbpool run`.
fn watch(rig: &Rig) {
    rig.simulator().map_or_else(|| ebbpool::internal::watch_gpus(true), |sim| sim.watch_captures());
}

/// A client on one stream.
struct Lane {
    client: Client,
    /// The stream as the client has it.
    own: Stream,
    /// The same, to queue work on.
    stream: Stream,
}

impl Lane {
    fn new(client: &Client, stream: &Stream) -> Self {
        // SAFETY: the stream is kept beside it, and dropped after it.
        Self { client: client.clone(), own: unsafe { client.attach(stream.as_raw()) }.unwrap(), stream: stream.clone() }
    }

    /// For a stream that the client does not know to last.
    fn raw(client: &Client, stream: &Stream) -> Self {
        // SAFETY: as in `new`.
        Self { client: client.clone(), own: unsafe { client.raw(stream.as_raw()) }.unwrap(), stream: stream.clone() }
    }

    fn allocate(&self, size: u64) -> ebbpool::Result<Block> {
        let warm = self.client.try_allocate(size, 1, &self.own);
        warm.map_or_else(|| self.client.allocate(size, 1, &self.own, None), Ok)
    }

    #[track_caller]
    fn filled(&self, rig: &Rig, size: u64) -> Filled {
        rig.fill(self.allocate(size).unwrap(), &self.stream)
    }

    fn free(&self, block: Block) {
        self.client.free(block, After::Streams(&[])).unwrap();
    }

    /// Frees a block that `reader` has yet to read, and tells the pool nothing of that stream.
    fn free_unread(&self, rig: &Rig, size: u64, reader: &Stream) -> std::ops::Range<u64> {
        let filled = self.filled(rig, size);
        let span = rig::span(&filled.block);
        reader.wait_for(&self.stream).unwrap();
        rig.delay(reader);
        rig.consume(&filled, reader);
        self.free(filled.block);
        span
    }
}

/// A library that caches by stream, as PyTorch and CuPy do, on `N` new streams.
fn library<const N: usize>(rig: &Rig, pool: &Pool) -> [Lane; N] {
    let client = pool.client(Reuse::OnStream).unwrap();
    [(); N].map(|()| Lane::new(&client, &rig.stream()))
}
