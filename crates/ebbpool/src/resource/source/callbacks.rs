//! Memory from the user's own functions. No lock is held while they run.

use std::fmt;

use super::live_blocks::{LiveBlocks, Request, Taken};
use crate::base::{Error, Result};
use crate::driver::Device;
use crate::resource::{ADDRESS_BITS, ADDRESS_MASK, Block, FreeError, Resource, Trimmed, Wait};
use crate::stream::Stream;

type Callback<T> = Box<dyn Fn(u64, u64, &Stream) -> Result<T> + Send + Sync>;

/// Memory from a pair of functions, such as another library's allocator.
///
/// ```
/// use std::alloc::{Layout, alloc, dealloc};
/// use ebbpool::{Device, Resource, Stream, source::Callbacks};
///
/// let device = Device::host()?;
/// let layout = |size| Layout::from_size_align(size as usize, 4096).unwrap();
/// // SAFETY: no size is 0, each address is freed once, and the host's streams have no work queued.
/// let heap = unsafe {
///     Callbacks::new(
///         &device,
///         move |size, _, _| Ok(alloc(layout(size)) as u64),
///         move |address, size, _| Ok(dealloc(address as *mut u8, layout(size))),
///     )
/// }?;
/// let stream = Stream::new(&device)?;
/// heap.free(heap.allocate(1000, &stream)?, &stream)?;
/// # Ok::<(), ebbpool::Error>(())
/// ```
pub struct Callbacks {
    /// A receipt is an address and a size.
    live_blocks: LiveBlocks<(u64, u64)>,
    allocate: Callback<u64>,
    free: Callback<()>,
}

impl Callbacks {
    /// A source that calls `allocate(size, align, stream)` for an address, and `free(address, size, stream)` to
    /// give it back. `size` is never 0, `align` is a power of two from 256 up, and `stream` is one of `device`'s.
    ///
    /// `allocate` reports a lack of memory as [`Error::OutOfMemory`] or as address 0, and either function reports
    /// anything else as [`Error::Other`]. An address that is not a multiple of `align` is an error, and goes
    /// straight to `free`. Dropping the source frees what is still live on the default stream.
    ///
    /// # Safety
    /// The `size` bytes at an address from `allocate` must be valid for work queued on `stream` from then until
    /// `free` succeeds for them, and must be given to nobody else meanwhile. After `free`, no new use of them may
    /// run before the work queued so far on its `stream`, nor before their earlier users.
    pub unsafe fn new(
        device: &Device,
        allocate: impl Fn(u64, u64, &Stream) -> Result<u64> + Send + Sync + 'static,
        free: impl Fn(u64, u64, &Stream) -> Result<()> + Send + Sync + 'static,
    ) -> Result<Self> {
        Ok(Self { live_blocks: LiveBlocks::new(device, true)?, allocate: Box::new(allocate), free: Box::new(free) })
    }

    fn take(&self, Request { size, align }: Request, stream: &Stream) -> Result<Taken<(u64, u64)>> {
        let address = match (self.allocate)(size, align, stream) {
            Ok(0) => return Err(self.live_blocks.refusal(size)),
            Ok(address) => address,
            Err(Error::OutOfMemory(mut lack)) => {
                // The function may know of more memory than this source has had from it, or of none.
                let totals = self.live_blocks.totals();
                lack.live_bytes = lack.live_bytes.max(totals.live);
                lack.held_bytes = lack.held_bytes.max(totals.held);
                lack.requested_bytes = size;
                return Err(Error::OutOfMemory(lack));
            }
            Err(error) => return Err(error),
        };
        if address.is_multiple_of(align) && address <= ADDRESS_MASK - size {
            return Ok(Taken { address, held: size, receipt: (address, size) });
        }
        if (self.free)(address, size, stream).is_err() {
            self.live_blocks.keep_stray((address, size));
        }
        Err(Error::InvalidArgument(format!(
            "the allocate callback gave {address:#x} for {size} bytes: \
             make it give a multiple of {align}, below 2^{ADDRESS_BITS}"
        )))
    }
}

// SAFETY: the promise made to `new` covers validity and order, `take` checks the alignment, and the table of live blocks turns
// other resources' blocks away.
unsafe impl Resource for Callbacks {
    fn device(&self) -> &Device {
        self.live_blocks.device()
    }

    fn allocate_aligned(&self, size: u64, align: u64, stream: &Stream) -> Result<Block> {
        self.live_blocks.allocate(size, align, stream, |request| self.take(request, stream))
    }

    fn free(&self, block: Block, stream: &Stream) -> Result<(), FreeError> {
        self.live_blocks.free(block, stream, |&(address, size)| (self.free)(address, size, stream))
    }

    fn trim_with(&self, _: u64, _: Wait) -> Result<Trimmed> {
        self.device().process().check().map(|()| Trimmed::default())
    }
}

impl Drop for Callbacks {
    fn drop(&mut self) {
        let stream = Stream::legacy(self.live_blocks.device());
        for (address, size) in self.live_blocks.close().unwrap_or_default() {
            // There is nobody left to tell of a failure.
            let _ = (self.free)(address, size, &stream);
        }
    }
}

impl fmt::Debug for Callbacks {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.live_blocks.describe("Callbacks", f)
    }
}
