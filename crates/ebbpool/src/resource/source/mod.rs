//! Resources that take memory straight from the driver, the system or your own code.
//!
//! Only [`Async`] keeps free memory. The others go to their supplier for every block, which is slow: they are
//! for a pool to draw on. Dropping a source waits for the device and frees what is still live.
//!
//! ```
//! use ebbpool::{Device, Resource, Stream, source::Pinned};
//!
//! let device = Device::auto(0)?;
//! let (pinned, stream) = (Pinned::new(&device)?, Stream::new(&device)?);
//! let block = pinned.allocate(4096, &stream)?;
//! // SAFETY: the block is live, and only this stream uses it.
//! unsafe { stream.fill(block.address(), block.size(), 7) }?;
//! pinned.free(block, &stream)?;
//! # Ok::<(), ebbpool::Error>(())
//! ```

mod asynchronous;
mod callbacks;
mod cuda;
mod frees;
mod live_blocks;
mod managed;
mod pinned;
mod plain;
mod system;

pub use asynchronous::Async;
pub use callbacks::Callbacks;
pub use cuda::Cuda;
pub use managed::Managed;
pub use pinned::Pinned;
pub use system::System;
