//! The pool: its public face and its warm path.
//!
//! A warm operation locks the stream's own arena, and touches nothing else. All the rest is a miss.

mod afresh;
mod arena;
mod at_once;
mod audit;
mod backing;
mod builder;
mod central;
mod client;
mod compact;
mod directory;
mod ebb;
mod graph_memory;
mod graphs;
mod heap;
mod hooks;
mod late_free;
mod layout;
mod lenders;
mod limits;
mod miss;
mod policy;
mod quota;
mod ration;
mod reclaim;
mod relocate;
mod request;
mod search;
mod stats;
mod table;
mod tenancy;
mod trim;
mod turn;
mod unowned;
mod upstream;
mod views;
mod waits;

use std::fmt;
use std::sync::{Arc, OnceLock};

pub use builder::PoolBuilder;
use central::Central;
pub use client::{Client, ClientStats};
pub use compact::Compacted;
pub use graphs::GraphPool;
pub use hooks::{Collection, HookId};
use late_free::Used;
pub use layout::{Layout, Span, SpanState};
pub use relocate::Relocated;
use request::Request;
pub use stats::Stats;
use tenancy::State;

use crate::block::{Block, FreeError, Issuer, check_align};
use crate::clock::Alarm;
use crate::device::Device;
use crate::error::{Error, Result};
use crate::fit::GRAIN;
use crate::fork::Process;
use crate::lock::locked;
use crate::lock::sync::{Condvar, Mutex};
use crate::meter::Meter;
use crate::order::Tenant;
use crate::resource::{After, Resource, Trimmed, Wait};
use crate::stream::Stream;

/// A stream-ordered memory pool on one device. Clones share the pool, and any thread may use it.
///
/// Dropping the last clone waits for the work that may still use its memory, and gives all of it back, live
/// blocks and that of graphs too. During an [announced](Device::announce_capture) capture, that is put off to its end.
///
/// ```
/// use ebbpool::{Device, Pool, Stream};
///
/// let device = Device::auto(0)?;
/// let (pool, stream) = (Pool::new(&device)?, Stream::new(&device)?);
/// let first = pool.allocate(1 << 20, &stream)?;
/// let address = first.address();
/// pool.free(first, &stream)?;
///
/// let second = pool.allocate(1 << 20, &stream)?; // with no call to the driver
/// assert_eq!(second.address(), address);
/// # Ok::<(), ebbpool::Error>(())
/// ```
#[derive(Clone)]
pub struct Pool {
    shared: Arc<Shared>,
    _owner: Arc<tenancy::Owner>,
}

struct Shared {
    process: Process,
    issuer: Issuer,
    arenas: table::Arenas,
    meter: Arc<Meter>,
    central: Mutex<Central>,
    /// Signalled when a transfer ends.
    transferred: Condvar,
    raw: directory::Directory,
    upstream: Option<upstream::Upstream>,
    alarm: OnceLock<Alarm>,
    hooks: hooks::Hooks,
    /// For the chunks of graph pools.
    side_stream: OnceLock<Stream>,
    /// For the copies of a compaction, which a failed one may leave to be waited for later.
    copy_stream: OnceLock<Stream>,
}

impl Pool {
    /// A pool with the default settings.
    pub fn new(device: &Device) -> Result<Self> {
        Self::builder(device).build()
    }

    /// The settings for a pool on `device`.
    pub fn builder(device: &Device) -> PoolBuilder {
        PoolBuilder::new(device)
    }

    /// Allocates `size` bytes, aligned to 256, for work on `stream`. Size 0 succeeds and takes nothing.
    ///
    /// The memory's last owner may still have work queued ahead on `stream`. So before another stream first
    /// uses the block, it must [wait for](Stream::wait_for) this one.
    ///
    /// While `stream` captures a graph, the memory comes from a [`GraphPool`] of that graph's own.
    #[inline(always)]
    pub fn allocate(&self, size: u64, stream: &Stream) -> Result<Block> {
        // One `Ok` for both, so that the block does not meet an error in memory.
        let block = match self.allocate_warm(size, stream) {
            Some(block) => block,
            None => self.allocate_aligned(size, GRAIN, stream)?.by_fields(),
        };
        Ok(block)
    }

    /// The warm path alone, whose block can stay in registers. For the C interface, and not part of this crate's.
    #[doc(hidden)]
    #[inline(always)]
    pub fn allocate_warm(&self, size: u64, stream: &Stream) -> Option<Block> {
        let request = Request::new(size, GRAIN).filter(|_| self.shared.process.is_current())?;
        self.shared.arenas.get(stream.slot)?.lock().take_warm(stream.key, request)
    }

    /// Frees `block` after the work now queued on `stream`. Does not wait.
    ///
    /// `stream` need not be the one that allocated it. Any work on the block on other streams, the allocating
    /// one included, must already be ordered before this point on `stream`.
    #[inline(always)]
    pub fn free(&self, block: Block, stream: &Stream) -> Result<(), FreeError> {
        if self.shared.process.is_current()
            && let Some(arena) = self.shared.arenas.get(stream.slot)
        {
            let mut arena = arena.lock();
            if arena.frees_warm(stream.key, &block) {
                arena.put_back(block);
                return Ok(());
            }
        }
        self.free_in_general(block.by_fields(), stream)
    }

    /// As [`allocate`](Self::allocate), at a multiple of `align`: a power of two, up to 1 GiB.
    #[inline(never)]
    pub fn allocate_aligned(&self, size: u64, align: u64, stream: &Stream) -> Result<Block> {
        let shared = &self.shared;
        shared.process.check()?;
        let Some(request) = Request::new(size, check_align(align)?) else {
            return if size == 0 { Ok(Block::empty()) } else { Err(shared.refuse(size)) };
        };
        let identity = match shared.inspect(stream)? {
            State::Running(identity) => identity,
            State::Capturing(capture) => return shared.allocate_in_graph(None, Some(capture), request, stream),
        };
        let mut found = shared.find(stream, identity);
        drop(found.take_if(|arena| arena.is_pressed(request)));
        if found.is_none() {
            shared.relieve(size, stream, identity);
            found = shared.find(stream, identity);
        }
        if let Some(mut arena) = found.filter(|arena| !arena.exceeds_quota(request.size))
            && let Some(placed) = arena.heap.take(request).or_else(|| arena.heap.take_in_view(request))
        {
            shared.hooks.note_allocation();
            return Ok(arena.issue(placed, request));
        }
        shared.miss_or_reclaim(request, stream, identity).inspect(|_| shared.hooks.note_allocation())
    }

    #[inline(never)]
    fn free_in_general(&self, block: Block, stream: &Stream) -> Result<(), FreeError> {
        let shared = &self.shared;
        if block.size == 0 || !shared.process.is_current() {
            return Ok(());
        }
        let identity = match shared.issuer.check(&block).and_then(|()| shared.inspect(stream)) {
            Ok(State::Running(identity)) if block.tenant != Tenant::GRAPH && !block.tenant.hands_over() => identity,
            Ok(_) => return shared.free_behind(block, Used::On(stream, After::Streams(&[]))),
            Err(error) => return Err(FreeError::new(error, block)),
        };
        let marked_arena = || {
            let admit = || shared.admit(&mut locked(&shared.central), stream, identity);
            let mut arena = shared.find(stream, identity).map_or_else(admit, Ok)?;
            arena.mark(stream.driver_stream()).map(|()| arena)
        };
        match marked_arena() {
            Ok(mut arena) => {
                let shed = arena.sheds && arena.may_empty(&block, self.device().page_size());
                arena.accept(block);
                drop(arena);
                if shed {
                    shared.turn().watch();
                }
                Ok(())
            }
            Err(error) => Err(FreeError::new(error, block)),
        }
    }

    /// The device that it is on.
    pub fn device(&self) -> &Device {
        &self.shared.meter.device
    }

    pub(crate) fn issuer(&self) -> Issuer {
        self.shared.issuer
    }

    /// Lets `peer` use the pool's memory, present and future, at the same addresses. Streams of `peer` cannot
    /// allocate or free here: order their work with events of your own.
    pub fn share_with(&self, peer: &Device) -> Result<()> {
        self.shared.process.check()?;
        let id = self.device().peer_id(peer)?;
        if peer == self.device() {
            return Ok(());
        }
        self.shared.turn().events.add_peer(peer);
        match &self.shared.upstream {
            Some(upstream) if upstream.is_ours => self.shared.meter.memory_call().enable_peer(id),
            Some(_) => Err(Error::InvalidArgument("this pool's memory is its upstream's: share that instead".into())),
            None => {
                let mut turn = self.shared.turn();
                turn.await_transfers();
                turn.pages.repair()?;
                turn.pages.share_with(id)
            }
        }
    }

    /// Its figures now. Makes no driver call, but briefly holds up every stream's allocations. An
    /// [inherited](Device::is_inherited) pool has none.
    pub fn stats(&self) -> Stats {
        if self.device().is_inherited() { Stats::default() } else { self.shared.turn().stats(&self.shared.arenas) }
    }

    /// The bytes of the pages that live blocks touch: the least that could be held without moving a block.
    /// It looks at every free range.
    pub fn touched_bytes(&self) -> u64 {
        if self.device().is_inherited() { 0 } else { self.shared.turn().touched(&self.shared.arenas) }
    }

    /// Panics unless the pool's invariants hold. For this crate's tests, and not part of its interface.
    #[doc(hidden)]
    pub fn check(&self) {
        locked(&self.shared.central).check(&self.shared.arenas);
    }
}

// SAFETY: blocks come from disjoint mapped ranges, fences order every reuse, and the issuer is checked.
unsafe impl Resource for Pool {
    fn device(&self) -> &Device {
        self.device()
    }

    #[inline(always)]
    fn allocate(&self, size: u64, stream: &Stream) -> Result<Block> {
        self.allocate(size, stream)
    }

    fn allocate_aligned(&self, size: u64, align: u64, stream: &Stream) -> Result<Block> {
        self.allocate_aligned(size, align, stream)
    }

    #[inline(always)]
    fn free(&self, block: Block, stream: &Stream) -> Result<(), FreeError> {
        self.free(block, stream)
    }

    fn free_after(&self, block: Block, stream: &Stream, others: After<'_>) -> Result<(), FreeError> {
        self.free_after(block, stream, others)
    }

    fn trim_with(&self, keep: u64, wait: Wait) -> Result<Trimmed> {
        self.shared.trim(keep, wait)
    }
}

impl fmt::Debug for Pool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Pool").field("device", self.device()).finish_non_exhaustive()
    }
}
