//! The pool's public interface. The other files here are its operations, over the parts in [`state`].
//!
//! An operation on the *fast path* locks one stream's arena, and touches nothing else. All others take the state lock.

mod accounts;
mod allocate;
mod background;
mod binding;
mod client;
mod client_free;
mod client_ranges;
mod compact;
mod control;
mod decay;
mod drain;
mod exporting;
mod free;
mod graph_pool;
mod graphs;
mod grow;
mod inspect;
mod limit;
mod offloaded;
mod placer;
mod pool_ref;
mod pressure;
mod quota;
mod release;
mod relocate;
mod replace;
mod reports;
mod search;
mod selection;
mod settings;
mod shared;
mod spill;
mod state;
mod steps;
mod suspend;
mod tagging;
mod tags;

use std::fmt;
use std::sync::Arc;

pub use client::Client;
pub use graph_pool::GraphPool;
pub use reports::{
    ClientRange, ClientStats, Compacted, Layout, RangeState, Relocated, Resumed, Span, SpanState, Stats, Suspended,
};
pub use selection::Selection;
pub use tagging::TagScope;

use crate::arena::ArenaTable;
use crate::base::{OutOfMemory, Range, Result};
use crate::driver::Device;
use crate::gc::{Collection, HookId};
use crate::ipc::{self, Import, IpcHandle, Owner, Pages};
use crate::policy::Release;
use crate::resource::{After, Block, FreeError, Resource, Trimmed, Wait};
use crate::size::Size;
use crate::stream::{Reuse, Stream};
use crate::tlsf::MIN_ALIGN;
use pool_ref::PoolRef;
use settings::Settings;
use state::State;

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
pub struct Pool(PoolRef);

impl Pool {
    /// A pool with the default settings.
    pub fn new(device: &Device) -> Result<Self> {
        Self::builder(device).build()
    }

    /// The settings for a pool on `device`.
    pub fn builder(device: &Device) -> PoolBuilder {
        PoolBuilder(settings::defaults(device))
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
        let block = match self.try_allocate(size, stream) {
            Some(block) => block,
            None => self.allocate_aligned(size, MIN_ALIGN, stream)?.by_fields(),
        };
        Ok(block)
    }

    /// The fast path alone, whose block can stay in registers. For the C interface, and not part of this crate's.
    #[doc(hidden)]
    #[inline(always)]
    pub fn try_allocate(&self, size: u64, stream: &Stream) -> Option<Block> {
        self.arenas().try_allocate::<true>(size, stream)
    }

    /// As [`allocate`](Self::allocate), at a multiple of `align`: a power of two, up to 1 GiB.
    #[inline(never)]
    pub fn allocate_aligned(&self, size: u64, align: u64, stream: &Stream) -> Result<Block> {
        allocate::allocate(self.0.inner(), size, align, stream)
    }

    /// Frees `block` after the work now queued on `stream`. Does not wait.
    ///
    /// `stream` need not be the one that allocated it. Any work on the block on other streams, the allocating
    /// one included, must already be ordered before this point on `stream`.
    #[inline(always)]
    pub fn free(&self, block: Block, stream: &Stream) -> Result<(), FreeError> {
        let is_freed = self.arenas().try_free::<true>(&block, Some(stream));
        if is_freed { Ok(()) } else { free::on_stream(self.0.inner(), block.by_fields(), stream) }
    }

    /// Frees `block` after the work now queued on the stream that allocated it. If that was a raw stream, or is gone,
    /// it is after all the work now queued on the device.
    #[inline(always)]
    pub fn free_where_allocated(&self, block: Block) -> Result<(), FreeError> {
        let is_freed = self.arenas().try_free::<true>(&block, None);
        if is_freed { Ok(()) } else { free::after(self.0.inner(), block.by_fields(), None) }
    }

    /// Frees `block` after the work now queued on `stream` and on `others`. No stream is made to wait: the memory is
    /// set aside until all of them have passed this point, or until another request has to have it.
    pub fn free_after(&self, block: Block, stream: &Stream, others: After<'_>) -> Result<(), FreeError> {
        free::after(self.0.inner(), block, Some((stream, others)))
    }

    /// Returns wholly free memory until at most `keep` bytes are held, and then has its upstream do the same. It takes
    /// from all streams, and from between live blocks. No byte moves.
    ///
    /// It waits for the streams that freed that memory, and for no other. With lazy fences, that is for all their work
    /// so far. For what a hooked library freed, it waits for the whole device. Other threads may allocate and free meanwhile.
    ///
    /// ```
    /// # use ebbpool::{Device, Pool, Stream};
    /// # let device = Device::auto(0)?;
    /// # let (pool, stream) = (Pool::new(&device)?, Stream::new(&device)?);
    /// pool.free(pool.allocate(64 << 20, &stream)?, &stream)?;
    /// let trimmed = pool.trim(0)?;
    /// assert_eq!((trimmed.released_bytes, trimmed.held_bytes), (64 << 20, 0));
    /// # Ok::<(), ebbpool::Error>(())
    /// ```
    pub fn trim(&self, keep: u64) -> Result<Trimmed> {
        self.trim_with(keep, Wait::Yes)
    }

    /// As [`trim`](Self::trim), but it never waits for a stream. What queued work may still use is left, and reported
    /// as pending.
    pub fn try_trim(&self, keep: u64) -> Result<Trimmed> {
        self.trim_with(keep, Wait::No)
    }

    /// Trims, and then splits each partly used handle, so that exactly the pages that live blocks touch are held. No
    /// address changes. It first waits for all work on the device.
    ///
    /// A split copies the handle's live pages, and needs room for them under the limit and on the device. Where there
    /// is none, the handle is skipped, as is one with memory that is [exported](Self::export_ipc) or
    /// [marked as registered](Self::mark_registered). Chunks cannot be split, so over an upstream this only trims.
    ///
    /// An error leaves every block as it was, unless it is [`Error::Damaged`](crate::Error::Damaged).
    ///
    /// # Safety
    /// Until it returns, nothing may start to use the pool's memory: no new work on any stream or device, and no
    /// thread of the host. Work on a peer must be over. No live block may be registered with NCCL or for RDMA, or be
    /// exported by other means, as those would keep using the old pages.
    ///
    /// ```
    /// # use ebbpool::{Device, Pool, Stream};
    /// # let device = Device::auto(0)?;
    /// # let (pool, stream) = (Pool::new(&device)?, Stream::new(&device)?);
    /// let (large, small) = (pool.allocate(63 << 20, &stream)?, pool.allocate(1 << 20, &stream)?);
    /// pool.free(large, &stream)?;
    /// // SAFETY: nothing else uses the pool.
    /// let compacted = unsafe { pool.compact() }?;
    /// assert_eq!(compacted.held_bytes, pool.touched_bytes());
    /// # Ok::<(), ebbpool::Error>(())
    /// ```
    pub unsafe fn compact(&self) -> Result<Compacted> {
        // SAFETY: the caller's contract.
        unsafe { compact::compact(self.0.inner(), None) }
    }

    /// As [`compact`](Self::compact), but it skips each handle that has live bytes outside `blocks`: the address and the
    /// size of each block that may be copied. For the C interface, and not part of this crate's.
    ///
    /// # Safety
    /// As for `compact`, for those blocks alone, which must stay live meanwhile.
    #[doc(hidden)]
    pub unsafe fn compact_only(&self, blocks: &[(u64, u64)]) -> Result<Compacted> {
        // SAFETY: the caller's contract.
        unsafe { compact::compact(self.0.inner(), Some(blocks)) }
    }

    /// Packs `blocks` together with their contents, and trims. **Their addresses may change**, and from then on they
    /// are as if allocated on `stream`. It waits for `stream`, and for the streams that allocated or freed the memory.
    ///
    /// One call copies at most `budget` bytes, and holds up to that much more meanwhile. Call it until it copies
    /// nothing. As for a free, work on the blocks on other streams must be ordered before this point on `stream`.
    /// After an error, every block has its contents, at the address that it now gives.
    ///
    /// ```
    /// # use ebbpool::{Device, Pool, Stream};
    /// # let device = Device::auto(0)?;
    /// # let (pool, stream) = (Pool::new(&device)?, Stream::new(&device)?);
    /// # let mut blocks = vec![pool.allocate(4096, &stream)?];
    /// while pool.relocate(&mut blocks, 256 << 20, &stream)?.copied_bytes > 0 {}
    /// # Ok::<(), ebbpool::Error>(())
    /// ```
    pub fn relocate<'b>(
        &self,
        blocks: impl IntoIterator<Item = &'b mut Block>,
        budget: u64,
        stream: &Stream,
    ) -> Result<Relocated> {
        relocate::relocate(self.0.inner(), blocks.into_iter().collect(), budget, stream)
    }

    /// Moves all live memory to the host, and gives the device's back. No address changes, and work on the memory is still
    /// right, only slower. It first waits for all work on the device, and trims.
    ///
    /// Frees and new allocations work as ever, and new blocks are on the device. Handles with memory that is
    /// [exported](Self::export_ipc) or [registered](Self::mark_registered) stay. It is refused during an announced capture, and
    /// for chunks.
    ///
    /// An error, such as too little host memory, leaves every block as it was, unless it is
    /// [`Error::Damaged`](crate::Error::Damaged).
    ///
    /// # Safety
    /// As for [`compact`](Self::compact), but blocks that are marked as registered may be so.
    ///
    /// ```
    /// # use ebbpool::{Device, Pool, Stream};
    /// # let device = Device::auto(0)?;
    /// # let (pool, stream) = (Pool::new(&device)?, Stream::new(&device)?);
    /// let weights = pool.allocate(8 << 20, &stream)?;
    /// // SAFETY: nothing else uses the pool.
    /// assert_eq!(unsafe { pool.suspend() }?.held_bytes, 0);
    /// assert_eq!(unsafe { pool.resume() }?.held_bytes, 8 << 20);
    /// # Ok::<(), ebbpool::Error>(())
    /// ```
    pub unsafe fn suspend(&self) -> Result<Suspended> {
        // SAFETY: the caller's contract.
        unsafe { self.suspend_with(&Selection::all()) }
    }

    /// As [`suspend`](Self::suspend), for `selection`. A page that it shares with other live memory stays.
    ///
    /// What it discards is zeros after its resume. Until then a read gives arbitrary bytes, and a write is lost. Neither
    /// faults, or harms memory that was kept. The memory of graph pools is always kept.
    ///
    /// # Safety
    /// As for `suspend`. Whatever owns a discarded block must be able to lose its contents.
    pub unsafe fn suspend_with(&self, selection: &Selection) -> Result<Suspended> {
        // SAFETY: the caller's contract.
        unsafe { suspend::suspend(self.0.inner(), selection) }
    }

    /// Brings all that is suspended back to the device. If that has no room, it brings nothing, and fails with
    /// [`Error::OutOfMemory`](crate::Error::OutOfMemory): call it again later. It also brings as much of what is
    /// [spilled](PoolBuilder::spill) as fits.
    ///
    /// # Safety
    /// As for [`suspend`](Self::suspend).
    pub unsafe fn resume(&self) -> Result<Resumed> {
        // SAFETY: the caller's contract.
        unsafe { self.resume_with(&Selection::all()) }
    }

    /// As [`resume`](Self::resume), for `selection`.
    ///
    /// # Safety
    /// As for [`suspend`](Self::suspend).
    pub unsafe fn resume_with(&self, selection: &Selection) -> Result<Resumed> {
        // SAFETY: the caller's contract.
        unsafe { self.resume_excluding(selection, || ()) }
    }

    /// As `resume_with`. It holds what `exclude` gives whenever pages may move, and never while a collector runs. For the C
    /// interface, and not part of this crate's.
    ///
    /// # Safety
    /// As for [`suspend`](Self::suspend).
    #[doc(hidden)]
    pub unsafe fn resume_excluding<T>(&self, selection: &Selection, exclude: impl Fn() -> T) -> Result<Resumed> {
        // SAFETY: the caller's contract.
        unsafe { suspend::resume(self.0.inner(), selection, exclude) }
    }

    /// Takes the host memory that a suspend of `selection` would need now, which is most of a first suspend's time. Other
    /// threads may go on working meanwhile.
    pub fn prepare_suspend(&self, selection: &Selection) -> Result<()> {
        suspend::prepare(self.0.inner(), selection)
    }

    /// Tags the blocks that this thread allocates until the result is dropped, for a [`Selection`] to name. The innermost tag
    /// counts. Meanwhile every thread's allocations take the slow path.
    pub fn tag(&self, name: &str) -> Result<TagScope> {
        TagScope::open(self.0.inner(), name)
    }

    /// Says that `size` bytes at `address` are registered with NCCL or for RDMA. Suspending and compacting then leave their
    /// handles in place, until [`unmark_registered`](Self::unmark_registered). They must be on the device.
    pub fn mark_registered(&self, address: u64, size: u64) -> Result<()> {
        shared::mark_registered(self.0.lock()?.parts(), address, size)
    }

    /// Undoes one [`mark_registered`](Self::mark_registered) at `address`.
    pub fn unmark_registered(&self, address: u64) -> Result<()> {
        shared::unmark_registered(self.0.lock()?.parts(), address)
    }

    /// The most that it may hold, if it has a limit. An [inherited](Device::is_inherited) pool has none.
    pub fn limit_bytes(&self) -> Option<u64> {
        self.0.read(|state| state.config.limit)
    }

    /// Changes the limit, or removes it. If more is held, the pool [trims](Self::trim) down to the limit as far as live
    /// blocks allow, and does not grow until it is under it. Free memory beside those blocks may still be handed out.
    ///
    /// If the trim fails, the new limit holds all the same.
    pub fn set_limit(&self, limit: Option<Size>) -> Result<()> {
        let lowered = limit::set(&mut self.0.lock()?, limit)?;
        lowered.map_or(Ok(()), |keep| self.trim(keep).map(drop))
    }

    /// Registers a garbage collector that may free the pool's blocks.
    ///
    /// The pool asks for an [early](Collection::Early) collection when [pressure](crate::PoolBuilder::pressure) is
    /// high, within 5% of the time, and less often while they yield little. Before a request fails, it takes in pending
    /// frees, moves pages, asks for a quick collection, then for a full one, and last runs the
    /// [callbacks](Self::on_out_of_memory).
    ///
    /// A hook runs on the allocating thread, with no lock held, and before it returns it should have freed what it
    /// can. It may free, allocate or panic. Its own allocations run no hook. A clone of the pool inside it keeps the
    /// pool alive until the hook is removed.
    ///
    /// ```
    /// use std::sync::Mutex;
    /// use ebbpool::{Buffer, Device, Pool, Stream};
    ///
    /// static GARBAGE: Mutex<Vec<Buffer<u8>>> = Mutex::new(Vec::new());
    ///
    /// let device = Device::auto(0)?;
    /// let (pool, stream) = (Pool::builder(&device).limit(16 << 20).build()?, Stream::new(&device)?);
    /// pool.on_collect(|_| GARBAGE.lock().unwrap().clear())?;
    /// for _ in 0..100 {
    ///     let temporary = pool.buffer(1 << 20, &stream)?;
    ///     GARBAGE.lock().unwrap().push(temporary);
    /// }
    /// assert!(pool.stats().collections > 0);
    /// # Ok::<(), ebbpool::Error>(())
    /// ```
    pub fn on_collect(&self, collector: impl Fn(Collection) + Send + Sync + 'static) -> Result<HookId> {
        self.device().process().check()?;
        let id = self.0.inner().hooks().add_collector(Arc::new(collector));
        self.0.read(|State { gc, streams, config, .. }| (config.pressure < 1.0).then(|| gc.enable(streams)));
        Ok(id)
    }

    /// Registers a last resort, such as emptying a cache. Callbacks run in the order in which they were added, as
    /// [collectors](Self::on_collect) do, and the request is tried again after each.
    ///
    /// ```
    /// use std::sync::Mutex;
    /// use ebbpool::{Device, Pool, Stream};
    ///
    /// let device = Device::auto(0)?;
    /// let (pool, stream) = (Pool::builder(&device).limit(64 << 20).build()?, Stream::new(&device)?);
    /// let cache = Mutex::new(Some(pool.buffer::<u8>(40 << 20, &stream)?));
    /// let hook = pool.on_out_of_memory(move |_| drop(cache.lock().unwrap().take()))?;
    ///
    /// let large = pool.buffer::<u8>(40 << 20, &stream)?; // it fits once the cache has gone
    /// assert!(pool.remove_hook(hook));
    /// # Ok::<(), ebbpool::Error>(())
    /// ```
    pub fn on_out_of_memory(&self, callback: impl Fn(&OutOfMemory) + Send + Sync + 'static) -> Result<HookId> {
        self.device().process().check().map(|()| self.0.inner().hooks().add_callback(Arc::new(callback)))
    }

    /// Says whether the hook was there. A run that another thread has begun may still finish.
    pub fn remove_hook(&self, id: HookId) -> bool {
        !self.device().is_inherited() && self.0.inner().hooks().remove(id)
    }

    /// A new [`GraphPool`], with no memory yet.
    pub fn graph_pool(&self) -> Result<GraphPool> {
        GraphPool::new(&self.0)
    }

    /// A new client, whose statistics last as long as the pool. For the C interface, and not part of this crate's.
    #[doc(hidden)]
    pub fn client(&self, reuse: Reuse) -> Result<Client> {
        Client::new(&self.0, reuse)
    }

    /// Lets `peer` use the pool's memory, present and future, at the same addresses. Streams of `peer` cannot
    /// allocate or free here: order their work with events of your own.
    pub fn share_with(&self, peer: &Device) -> Result<()> {
        let id = self.device().peer_id(peer)?;
        if peer == self.device() {
            return Ok(());
        }
        self.0.inner().importer().share_with(peer);
        let mut guard = self.0.lock()?;
        guard.parts().streams.events().add_peer(peer);
        // A library in front of the driver may hear of the peer access, and share this pool in turn.
        if let Some(upstream) = guard.parts().backing.upstream().cloned() {
            return guard.unlocked(|| upstream.share_with(id));
        }
        guard.await_in_flight();
        guard.parts().backing.vmm().map_or(Ok(()), |vmm| vmm.share_with(id))
    }

    /// Its statistics now. Makes no driver call, but briefly holds up every stream's allocations. An
    /// [inherited](Device::is_inherited) pool has none.
    pub fn stats(&self) -> Stats {
        self.0.read(inspect::stats)
    }

    /// Lowers the peaks in [`stats`](Self::stats) to what is live and held now.
    pub fn reset_peaks(&self) {
        self.0.read(|State { demand, streams, backing, .. }| {
            let live = demand.census(streams, backing);
            demand.reset_peak(live);
            backing.reset_peak();
        })
    }

    /// The bytes of the pages that live blocks touch: the least that could be held without moving a block.
    /// It looks at every free range.
    pub fn touched_bytes(&self) -> u64 {
        self.0.read(inspect::touched_bytes)
    }

    /// Where everything is now. Makes no driver call, but holds up every stream's allocations while it looks at each
    /// block. What a graph pool has counts as live. An [inherited](crate::Device::is_inherited) pool has nothing.
    pub fn layout(&self) -> Layout {
        let mut layout = self.0.read(inspect::layout);
        layout.units.sort_unstable_by_key(|unit| unit.start);
        layout.spans.sort_unstable_by_key(|span| span.address);
        layout
    }

    /// The addresses of the live block in pages that has the byte at `address`. It looks at each block. For the C interface,
    /// and not part of this crate's.
    #[doc(hidden)]
    pub fn find_block(&self, address: u64) -> Option<std::ops::Range<u64>> {
        self.0.read(|state| inspect::find_block(state, address)).map(|block| block.at..block.end)
    }

    /// Panics unless the pool's invariants hold. For this crate's tests, and not part of its interface.
    #[doc(hidden)]
    pub fn check(&self) {
        self.0.read(inspect::check);
    }

    /// The device that it is on.
    pub fn device(&self) -> &Device {
        self.0.inner().device()
    }

    /// Exports `range`, which `owner` keeps live. An import waits for the work now queued on `stream`.
    pub(crate) fn export_range(&self, owner: &Owner, range: Range, stream: &Stream) -> Result<IpcHandle> {
        stream.check_device(self.device())?;
        let pages: Arc<dyn Pages> = self.0.shared_inner();
        ipc::export(owner, &pages, range, stream).inspect(|_| self.0.inner().note_export())
    }

    pub(crate) fn import_range(
        &self,
        handle: IpcHandle,
        check: impl FnOnce(Range) -> Result<()>,
    ) -> Result<(Import, Range)> {
        self.0.inner().importer().import(handle, check)
    }

    #[inline(always)]
    pub(crate) fn arenas(&self) -> &ArenaTable {
        self.0.arenas()
    }
}

// SAFETY: blocks come from disjoint mapped ranges, fences order every reuse, and a block of another resource is refused.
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
        release::trim(self.0.inner(), keep, wait)
    }
}

impl fmt::Debug for Pool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Pool").field("device", self.device()).finish_non_exhaustive()
    }
}

/// The settings of a new [`Pool`]. All are optional.
///
/// ```
/// use ebbpool::{Device, Pool, Size};
///
/// let pool = Pool::builder(&Device::auto(0)?).limit("1GiB".parse::<Size>()?).initial_size(64 << 20).build()?;
/// assert_eq!(pool.stats().held_bytes, 64 << 20);
/// # Ok::<(), ebbpool::Error>(())
/// ```
#[derive(Clone)]
#[must_use]
pub struct PoolBuilder(Settings);

impl PoolBuilder {
    /// The most that the pool may hold, which it rounds down to a page. The default is the whole device.
    /// At the limit, it moves free pages rather than fail.
    pub fn limit(self, limit: impl Into<Size>) -> Self {
        Self(Settings { limit: Some(limit.into()), ..self.0 })
    }

    /// Makes the pool move free pages rather than hold more than this share above its peak live bytes:
    /// 0.03 is 3%. It still grows past that when moving is not enough.
    ///
    /// With no slack, it stays within a few percent for as long as that takes few moves. So a large slack saves those.
    pub fn slack(self, slack: f64) -> Self {
        Self(Settings { slack: Some(slack), ..self.0 })
    }

    /// Memory to take at once, which it rounds up to a page, and releases only on request. The default is none.
    pub fn initial_size(self, size: impl Into<Size>) -> Self {
        Self(Settings { initial_size: size.into(), ..self.0 })
    }

    /// When memory is returned without being asked for. [`Release::Never`] turns that off.
    pub fn release(self, release: Release) -> Self {
        Self(Settings { release, ..self.0 })
    }

    /// While the pool holds more than this, it returns memory as soon as it is free. Frees are slower there.
    pub fn soft_limit(self, limit: impl Into<Size>) -> Self {
        Self(Settings { soft_limit: Some(limit.into()), ..self.0 })
    }

    /// Memory to leave free on the device for others, such as NCCL and cuBLAS. The default is 1% of it. The pool moves
    /// pages rather than take it, and takes it rather than fail.
    pub fn headroom(self, headroom: impl Into<Size>) -> Self {
        Self(Settings { headroom: headroom.into(), ..self.0 })
    }

    /// The share of the limit, or of the device, that must be live for [collectors](Pool::on_collect) to be asked
    /// early. The default is 0.75. At 1 they are asked only when a request is about to fail.
    pub fn pressure(self, pressure: f64) -> Self {
        Self(Settings { pressure, ..self.0 })
    }

    /// Whether pages get the flags that exports, NCCL and GPUDirect RDMA need, where the device has them. They do by default.
    pub fn shareable(self, shareable: bool) -> Self {
        Self(Settings { shareable, ..self.0 })
    }

    /// Whether the same user's `ebbpool top`, `trim` and `limit` reach the pool, and whether it asks that user's other pools
    /// on the GPU for their free memory before a request fails, and answers them in turn. It does by default.
    pub fn control(self, control: bool) -> Self {
        Self(Settings { control, ..self.0 })
    }

    /// Takes chunks from `cuMemAlloc`, as `cudaIpcGetMemHandle` refuses pages. Chunks cannot move, so more is held.
    pub fn legacy_ipc(self, legacy_ipc: bool) -> Self {
        Self(Settings { legacy_ipc, ..self.0 })
    }

    /// Takes chunks from `upstream` in place of pages from the device, and returns each once it is whole again.
    ///
    /// ```
    /// use ebbpool::{Device, Pool, source::Pinned};
    ///
    /// let device = Device::auto(0)?;
    /// let pool = Pool::builder(&device).upstream(Pinned::new(&device)?).build()?;
    /// assert!(pool.stats().chunked);
    /// # Ok::<(), ebbpool::Error>(())
    /// ```
    pub fn upstream(self, upstream: impl Resource + 'static) -> Self {
        Self(Settings { upstream: Some(Arc::new(upstream)), ..self.0 })
    }

    /// Lets a request that would fail have host pages for what the device lacks, up to this much in all. Kernels are many times
    /// slower on those. They are released as soon as they are free. The default is none.
    pub fn spill(self, size: impl Into<Size>) -> Self {
        Self(Settings { spill: size.into(), ..self.0 })
    }

    /// Whether a [resume](Pool::resume) keeps the host memory, which makes the next suspend much faster. By default it does not.
    pub fn keep_host_memory(self, keep_host_memory: bool) -> Self {
        Self(Settings { keep_host_memory, ..self.0 })
    }

    /// Makes every chunk this long, unless there is no room for that.
    pub(crate) fn fixed_chunk(self, len: u64) -> Self {
        Self(Settings { fixed_chunk: Some(len), ..self.0 })
    }

    /// Makes the pool.
    pub fn build(self) -> Result<Pool> {
        PoolRef::open(self.0).map(Pool)
    }
}

impl fmt::Debug for PoolBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("PoolBuilder")
            .field("device", &self.0.device)
            .field("config", &settings::resolve(&self.0))
            .finish()
    }
}
