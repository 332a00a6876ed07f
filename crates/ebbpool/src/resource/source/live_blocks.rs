//! What all sources do alike: checking requests, and listing what they have taken.
//!
//! Whatever a source has taken and not given back is listed here, except during a call about it. The lock is
//! never held while a supplier runs.

use std::fmt;

use rustc_hash::FxHashMap;

use crate::base::{Error, Mutex, OutOfMemory, Range, Result, locked};
use crate::driver::Device;
use crate::policy::MAX_SIZE;
use crate::resource::{Block, FreeError, ResourceId, check_align};
use crate::stream::Stream;
use crate::tlsf::MIN_ALIGN;

/// `T` is what the source needs to give a block's memory back.
pub(super) struct LiveBlocks<T> {
    device: Device,
    resource_id: ResourceId,
    /// Whether the device's free memory has a bearing on a refusal.
    on_device: bool,
    book: Mutex<Book<T>>,
}

struct Book<T> {
    /// By the address of the block.
    live: FxHashMap<u64, Taken<T>>,
    /// What never became a block, and could not be given back.
    strays: Vec<T>,
    totals: Totals,
}

/// Memory from a supplier.
pub(super) struct Taken<T> {
    /// Where the block starts.
    pub address: u64,
    /// With the padding for alignment.
    pub held: u64,
    pub receipt: T,
}

#[derive(Debug, Clone, Copy, Default)]
pub(super) struct Totals {
    pub live: u64,
    pub held: u64,
}

/// A size from 1 to `MAX_SIZE`, and a valid alignment of at least 256.
#[derive(Clone, Copy)]
pub(super) struct Request {
    pub size: u64,
    pub align: u64,
}

impl Request {
    /// What to ask of a supplier that aligns only to 256.
    pub fn padded(self) -> u64 {
        self.size + (self.align - MIN_ALIGN)
    }

    /// Places the block in `range`, of the padded length.
    pub fn within<T>(self, range: Range, receipt: T) -> Taken<T> {
        let block = range.place(self.size, self.align).expect("a driver aligns to 256");
        Taken { address: block.at, held: range.len(), receipt }
    }
}

impl<T> LiveBlocks<T> {
    pub fn new(device: &Device, on_device: bool) -> Result<Self> {
        device.process().check()?;
        let book = Mutex::new(Book { live: FxHashMap::default(), strays: Vec::new(), totals: Totals::default() });
        Ok(Self { device: device.clone(), resource_id: ResourceId::new()?, on_device, book })
    }

    pub fn totals(&self) -> Totals {
        if self.device.is_inherited() { Totals::default() } else { locked(&self.book).totals }
    }

    /// Checks a request, and if it needs memory, makes a block of what `take` gets.
    pub fn allocate(
        &self,
        size: u64,
        align: u64,
        stream: &Stream,
        take: impl FnOnce(Request) -> Result<Taken<T>>,
    ) -> Result<Block> {
        let align = check_align(align)?;
        stream.check_device(&self.device)?;
        let taken = match size {
            0 => return Ok(Block::empty()),
            1..=MAX_SIZE => take(Request { size, align }),
            _ => Err(self.refusal(size)),
        };
        let taken = taken.map_err(|error| if error.is_device_full() { self.refusal(size) } else { error })?;
        let block = self.resource_id.issue(taken.address, size, 0);
        self.list(size, taken);
        Ok(block)
    }

    /// Checks a free, and passes the block's receipt to `give_back`. If that fails, the block stays live.
    pub fn free(
        &self,
        block: Block,
        stream: &Stream,
        give_back: impl FnOnce(&T) -> Result<()>,
    ) -> Result<(), FreeError> {
        if block.size() == 0 || self.device.is_inherited() {
            return Ok(());
        }
        // Unlisted first, as another thread may get this address the moment that it is given back.
        let freed = stream
            .check_device(&self.device)
            .and_then(|()| self.unlist(&block))
            .and_then(|taken| give_back(&taken.receipt).inspect_err(|_| self.list(block.size(), taken)));
        freed.map_err(|error| FreeError::new(error, block))
    }

    /// Keeps memory that could not be given back, for a later try.
    pub fn keep_stray(&self, receipt: T) {
        locked(&self.book).strays.push(receipt);
    }

    /// Tries `give_back` on each stray, after a wait for the device. What still cannot go is kept.
    pub fn retry_strays(&self, give_back: impl Fn(&T) -> Result<()>) {
        let mut strays = std::mem::take(&mut locked(&self.book).strays);
        if !strays.is_empty() && self.device.synchronize().is_ok() {
            strays.retain(|receipt| give_back(receipt).is_err());
        }
        locked(&self.book).strays.extend(strays);
    }

    pub fn device(&self) -> &Device {
        &self.device
    }

    /// The error for a lack of `size` bytes.
    pub fn refusal(&self, size: u64) -> Error {
        let Totals { live, held } = self.totals();
        let memory = self.on_device.then(|| self.device.memory().ok()).flatten();
        let device_free_bytes = memory.map(|memory| memory.free_bytes);
        OutOfMemory { live_bytes: live, held_bytes: held, device_free_bytes, ..OutOfMemory::new(size) }.into()
    }

    /// All that is still taken, once no work can be using it. If the wait for the device fails, none of it is safe
    /// to give back.
    pub fn close(&mut self) -> Result<Vec<T>> {
        let left = self.drain()?;
        if !left.is_empty() {
            self.device.synchronize()?;
        }
        Ok(left)
    }

    /// As `close`, for a caller who will wait for the device.
    pub fn drain(&mut self) -> Result<Vec<T>> {
        self.device.process().check()?;
        let mut book = locked(&self.book);
        let mut left = std::mem::take(&mut book.strays);
        left.extend(book.live.drain().map(|(_, taken)| taken.receipt));
        Ok(left)
    }

    fn list(&self, size: u64, taken: Taken<T>) {
        let mut book = locked(&self.book);
        book.totals.live += size;
        book.totals.held += taken.held;
        book.live.insert(taken.address, taken);
    }

    fn unlist(&self, block: &Block) -> Result<Taken<T>> {
        self.resource_id.check(block)?;
        let mut book = locked(&self.book);
        let not_live = || Error::InvalidArgument(format!("{block:?} is not live here: it has been freed already"));
        let taken = book.live.remove(&block.address()).ok_or_else(not_live)?;
        book.totals.live -= block.size();
        book.totals.held -= taken.held;
        Ok(taken)
    }

    /// Writes the `Debug` form of the source called `name`.
    pub fn describe(&self, name: &str, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct(name).field("device", &self.device).field("live_bytes", &self.totals().live).finish()
    }
}
