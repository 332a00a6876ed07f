//! Knows every live block.
//!
//! It keeps the upstream's blocks and hands out stand-ins, so each real block is freed at most once, whatever it is
//! given. An entry leaves the table before its memory goes upstream, where another thread may get the address.

mod table;

use std::backtrace::Backtrace;
use std::fmt::Write;
use std::mem;
use std::sync::Arc;

use crate::base::{Bytes, Mutex, Result, locked};
use crate::driver::Device;
use crate::resource::{Block, FreeError, Resource, ResourceId, Trimmed, Wait, passes_frees_on};
use crate::stream::Stream;
pub use table::LiveBlock;
use table::{Entry, Table};

/// Lists live blocks and leaks, and refuses a double, foreign or wrong-size free with its cause.
///
/// It also frees by address and size: give it a [`Block::from_raw`].
///
/// ```
/// use ebbpool::{Block, Device, Pool, Resource, Stream, adaptor::Tracking};
///
/// let device = Device::auto(0)?;
/// let (tracked, stream) = (Tracking::new(Pool::new(&device)?)?, Stream::new(&device)?);
/// let block = tracked.allocate(1000, &stream)?;
/// tracked.label(&block, "weights")?;
/// assert!(tracked.leak_report().unwrap().contains("weights"));
///
/// // SAFETY: `block` is not used again.
/// tracked.free(unsafe { Block::from_raw(block.address(), 1000) }, &stream)?;
/// assert_eq!(tracked.leak_report(), None);
/// # Ok::<(), ebbpool::Error>(())
/// ```
pub struct Tracking<R> {
    upstream: R,
    table: Mutex<Table>,
    backtraces: bool,
}

wraps_upstream!(Tracking, backtraces);

impl<R: Resource> Tracking<R> {
    /// Tracks without backtraces.
    pub fn new(upstream: R) -> Result<Self> {
        Ok(Self { upstream, table: Mutex::new(Table::new(ResourceId::new()?)), backtraces: false })
    }

    /// Whether to keep a backtrace of each allocation, which is slow. `RUST_BACKTRACE` has no say in it.
    #[must_use]
    pub fn with_backtraces(self, backtraces: bool) -> Self {
        Self { backtraces, ..self }
    }

    /// Names a live block in lists, reports and errors, in place of any earlier label.
    pub fn label(&self, block: &Block, label: impl Into<Arc<str>>) -> Result<()> {
        self.device().process().check()?;
        let label = label.into();
        if let Some(entry) = locked(&self.table).find(block)? {
            entry.label = Some(label);
        }
        Ok(())
    }

    /// The live blocks, oldest first. Empty ones are not tracked.
    pub fn live_blocks(&self) -> Vec<LiveBlock> {
        if self.device().is_inherited() {
            return Vec::new();
        }
        let mut live: Vec<_> =
            locked(&self.table).entries().map(|entry| (entry.serial, table::describe(entry))).collect();
        live.sort_unstable_by_key(|&(serial, _)| serial);
        live.into_iter().map(|(_, block)| block).collect()
    }

    /// The live blocks as text for people, or `None` if there are none. Ask when all should have been freed.
    pub fn leak_report(&self) -> Option<String> {
        let live = Some(self.live_blocks()).filter(|live| !live.is_empty())?;
        let (bytes, plural) = (live.iter().map(|block| block.size).sum(), if live.len() == 1 { "" } else { "s" });
        let mut report = format!("{} in {} block{plural} not freed:\n", Bytes(bytes), live.len());
        for block in live {
            let _ = writeln!(report, "  {block}");
            let backtrace = block.backtrace.map(|backtrace| backtrace.to_string()).unwrap_or_default();
            report.extend(backtrace.lines().flat_map(|line| ["    ", line, "\n"]));
        }
        Some(report)
    }

    /// Lends `relocate` the upstream's blocks behind `blocks`, in the same order, for a pool to relocate. Afterwards
    /// `blocks` and the table have the new addresses, also if it failed part-way or panicked.
    ///
    /// While it runs, those blocks are not listed as live. If any of them is not live here, it is not called.
    pub fn relocating<'a, T>(
        &self,
        blocks: impl IntoIterator<Item = &'a mut Block>,
        relocate: impl FnOnce(&mut [Block]) -> Result<T>,
    ) -> Result<T> {
        self.device().process().check()?;
        let mut loan = PooledEvent { table: &self.table, lenders: Vec::new(), real: Vec::new() };
        for block in blocks {
            let mut entry = locked(&self.table).take(block)?;
            loan.real.push(mem::replace(entry.as_mut().map_or(block, |entry| &mut entry.real), Block::empty()));
            loan.lenders.push((block, entry));
        }
        relocate(&mut loan.real)
    }
}

/// Real blocks that are out of the table. At its end each stand-in is made anew from whatever block is in its
/// place, so that none outlasts its memory even if the borrower swapped them.
struct PooledEvent<'t, 'b> {
    table: &'t Mutex<Table>,
    lenders: Vec<(&'b mut Block, Option<Entry>)>,
    real: Vec<Block>,
}

impl Drop for PooledEvent<'_, '_> {
    fn drop(&mut self) {
        let mut table = locked(self.table);
        for ((block, entry), real) in self.lenders.drain(..).zip(self.real.drain(..)) {
            *block = match entry {
                Some(entry) => table.insert(Entry { real, ..entry }),
                None => real,
            };
        }
    }
}

// SAFETY: a stand-in has the address and size of a real block, which goes upstream only when the stand-in is
// freed, or a raw block whose maker promised not to use it again.
unsafe impl<R: Resource> Resource for Tracking<R> {
    fn device(&self) -> &Device {
        self.upstream.device()
    }

    fn allocate_aligned(&self, size: u64, align: u64, stream: &Stream) -> Result<Block> {
        self.device().process().check()?;
        let real = self.upstream.allocate_aligned(size, align, stream)?;
        let backtrace = self.backtraces.then(|| Arc::new(Backtrace::force_capture()));
        let mut table = locked(&self.table);
        let serial = table.next_serial();
        Ok(table.insert(Entry { real, serial, stream: stream.as_raw(), label: None, backtrace }))
    }

    passes_frees_on!(|self, block, how| {
        if self.device().is_inherited() {
            return Ok(());
        }
        let taken = locked(&self.table).take(&block);
        let entry = match taken {
            Ok(Some(entry)) => entry,
            Ok(None) => return how.on(&self.upstream, block),
            Err(error) => return Err(FreeError::new(error, block)),
        };
        let Err(failed) = how.on(&self.upstream, entry.real) else { return Ok(()) };
        let (error, real) = failed.into_parts();
        Err(FreeError::new(error, locked(&self.table).insert(Entry { real, ..entry })))
    });

    fn trim_with(&self, keep: u64, wait: Wait) -> Result<Trimmed> {
        self.upstream.trim_with(keep, wait)
    }
}
