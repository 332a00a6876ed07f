//! Finds writes past a block's ends, and makes reads of freed memory stand out.
//!
//! ```text
//! | padding, for alignment | guard | block | guard, up to a multiple of 256 |
//! ```
//!
//! It keeps the upstream's larger block, and hands out the middle. An event follows each of our writes, which
//! the caller does not know of, and so need not order before a free on another stream.

use rustc_hash::FxHashMap;

use crate::base::{Error, Mutex, OutOfMemory, Range, Result, locked};
use crate::driver::{Device, Event};
use crate::policy::MAX_SIZE;
use crate::resource::{Block, FreeError, Resource, ResourceId, Trimmed, Wait, check_align};
use crate::stream::Stream;
use crate::tlsf::MIN_ALIGN;

/// The least length of a guard. No alignment is less, so the padding before a block holds one.
const GUARD: u64 = MIN_ALIGN;
const GUARD_BYTE: u8 = 0xA5;
/// A NaN in every common floating-point type, and -1 in every signed integer.
const POISON_BYTE: u8 = 0xFF;

/// For debugging: puts at least 256 guard bytes on each side of a block, and fills a freed block with `0xFF`.
///
/// A free **waits for its stream**, to read the guards. If one has changed it fails with [`Error::Damaged`], mends
/// the guards and hands the block back untouched, so that the next free succeeds. After a failure of the
/// upstream or the driver, it may come back already poisoned.
///
/// A block takes its alignment and up to 511 bytes more from the upstream, and cannot be relocated.
///
/// ```
/// # use ebbpool::{Device, Pool, Stream};
/// # let device = Device::auto(0)?;
/// # let (pool, stream) = (Pool::new(&device)?, Stream::new(&device)?);
/// use ebbpool::{Error, Resource, adaptor::Guarded};
///
/// let guarded = Guarded::new(pool)?;
/// let block = guarded.allocate(100, &stream)?;
/// // SAFETY: the one byte too many lands in the guard.
/// unsafe { stream.fill(block.address(), 101, 0) }?;
/// assert!(matches!(guarded.free(block, &stream).unwrap_err().error(), Error::Damaged(_)));
/// # Ok::<(), ebbpool::Error>(())
/// ```
pub struct Guarded<R: Resource> {
    upstream: R,
    resource_id: ResourceId,
    /// By the address that was handed out.
    live: Mutex<FxHashMap<u64, Entry>>,
}

wraps_upstream!(Guarded);

struct Entry {
    real: Block,
    last_write: Event,
}

impl<R: Resource> Guarded<R> {
    /// Guards every block that it takes from `upstream`.
    pub fn new(upstream: R) -> Result<Self> {
        Ok(Self { upstream, resource_id: ResourceId::new()?, live: Mutex::default() })
    }

    /// # Safety
    /// The real block around `block` must be live on `stream`.
    unsafe fn write_guards(&self, block: &Block, written: &Event, stream: &Stream) -> Result<()> {
        // SAFETY: the guards are in the real block, and nobody else may use them.
        guards(block).iter().try_for_each(|guard| unsafe { stream.fill(guard.at, guard.len(), GUARD_BYTE) })?;
        self.device().driver().record(written, stream.driver_stream())
    }

    /// The block to hand out, and the real one around it.
    fn place(&self, size: u64, align: u64, written: &Event, stream: &Stream) -> Result<(Block, Block)> {
        let real = match self.upstream.allocate_aligned(align + size.next_multiple_of(MIN_ALIGN) + GUARD, align, stream)
        {
            Err(Error::OutOfMemory(error)) => Err(OutOfMemory { requested_bytes: size, ..*error }.into()),
            result => result,
        }?;
        let block = self.resource_id.issue(real.address() + align, size, 0);
        // SAFETY: the real block was just allocated on this stream.
        if let Err(error) = unsafe { self.write_guards(&block, written, stream) } {
            let _ = self.upstream.free(real, stream);
            return Err(error);
        }
        Ok((block, real))
    }

    /// Checks the guards, and poisons the block if they are whole. `entry` is the proof that it is live.
    fn retire(&self, block: &Block, entry: &Entry, stream: &Stream) -> Result<()> {
        let driver = self.device().driver();
        driver.wait(stream.driver_stream(), &entry.last_write)?;
        let mut offsets = Vec::new();
        for guard in guards(block) {
            let mut bytes = vec![0; guard.len() as usize];
            // SAFETY: the guard is in the real block, and the stream has waited for its writing.
            unsafe { stream.read(guard.at, &mut bytes) }?;
            let first = guard.at.wrapping_sub(block.address()) as i64;
            offsets.extend((first..).zip(bytes).filter(|&(_, byte)| byte != GUARD_BYTE).map(|(offset, _)| offset));
        }
        let (Some(first), Some(last)) = (offsets.first(), offsets.last()) else {
            // SAFETY: the block is live, and whoever frees it has ordered all its work before this stream's.
            unsafe { stream.fill(block.address(), block.size(), POISON_BYTE) }?;
            return driver.record(&entry.last_write, stream.driver_stream());
        };
        // SAFETY: as for the read.
        unsafe { self.write_guards(block, &entry.last_write, stream) }?;
        Err(Error::Damaged(format!(
            "{block:?} was written out of bounds, from offset {first} to offset {last} (guard bytes changed: {}). \
             Check the indexing of the work that used it. It is still live: free it again",
            offsets.len()
        )))
    }
}

/// The guards before and after `block`.
fn guards(block: &Block) -> [Range; 2] {
    let (start, end) = (block.address(), block.address() + block.size());
    [Range::new(start - GUARD, GUARD), Range { at: end, end: end.next_multiple_of(MIN_ALIGN) + GUARD }]
}

// SAFETY: a block lies inside a real one, at an offset equal to the alignment of both. The real one goes upstream
// only when the block is freed, on the same stream, and no other resource's block is accepted.
unsafe impl<R: Resource> Resource for Guarded<R> {
    fn device(&self) -> &Device {
        self.upstream.device()
    }

    fn allocate_aligned(&self, size: u64, align: u64, stream: &Stream) -> Result<Block> {
        let align = check_align(align)?;
        match size {
            0 => return Ok(Block::empty()),
            1..=MAX_SIZE => stream.check_device(self.device())?,
            _ => return Err(OutOfMemory::new(size).into()),
        }
        let driver = self.device().driver();
        let last_write = driver.create_event()?;
        match self.place(size, align, &last_write, stream) {
            Ok((block, real)) => {
                locked(&self.live).insert(block.address(), Entry { real, last_write });
                Ok(block)
            }
            Err(error) => {
                let _ = driver.destroy_event(last_write);
                Err(error)
            }
        }
    }

    fn free(&self, block: Block, stream: &Stream) -> Result<(), FreeError> {
        if block.size() == 0 || self.device().is_inherited() {
            return Ok(());
        }
        if let Err(error) = self.resource_id.check(&block).and_then(|()| stream.check_device(self.device())) {
            return Err(FreeError::new(error, block));
        }
        let entry = locked(&self.live).remove(&block.address()).expect("a block that we issued has an entry");
        let (retired, Entry { real, last_write }) = (self.retire(&block, &entry, stream), entry);
        let freed = match retired {
            Ok(()) => self.upstream.free(real, stream).map_err(FreeError::into_parts),
            Err(error) => Err((error, real)),
        };
        let Err((error, real)) = freed else {
            let _ = self.device().driver().destroy_event(last_write);
            return Ok(());
        };
        locked(&self.live).insert(block.address(), Entry { real, last_write });
        Err(FreeError::new(error, block))
    }

    fn trim_with(&self, keep: u64, wait: Wait) -> Result<Trimmed> {
        self.upstream.trim_with(keep, wait)
    }
}

impl<R: Resource> Drop for Guarded<R> {
    fn drop(&mut self) {
        if self.device().is_inherited() {
            return;
        }
        for (_, entry) in locked(&self.live).drain() {
            let _ = self.upstream.device().driver().destroy_event(entry.last_write);
        }
    }
}
