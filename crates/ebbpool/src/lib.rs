//! A stream-ordered GPU memory pool that gives memory back.
//!
//! ```
//! use ebbpool::{Device, Pool, Size, Stream};
//!
//! let device = Device::auto(0)?; // GPU 0, or host memory on a machine with no GPU
//! let pool = Pool::builder(&device).limit(Size::Share(0.8)).build()?;
//! let stream = Stream::new(&device)?;
//!
//! let block = pool.allocate(64 << 20, &stream)?;
//! // Launch kernels on `stream.as_raw()` that use `block.address()`.
//! pool.free(block, &stream)?; // at once: there is no need to wait for them
//!
//! assert_eq!(pool.stats().peak_live_bytes, 64 << 20);
//! # Ok::<(), ebbpool::Error>(())
//! ```
//!
//! Start at [`Pool`], or at [`Buffer`] for memory that safe code can use. [`Stream`] says how to use streams that you
//! already have.

#[cfg(not(all(target_os = "linux", target_pointer_width = "64")))]
compile_error!("ebbpool supports 64-bit Linux only");

mod arena;
mod backing;
mod base;
mod buffer;
mod central;
mod compose;
#[cfg(feature = "cudarc")]
pub mod cudarc;
mod driver;
mod gc;
mod graph;
mod ipc;
mod policy;
mod pool;
mod resource;
pub mod sim;
mod size;
mod stream;
mod tlsf;
mod tuning;

pub use base::{DriverError, Error, OutOfMemory, Result};
pub use buffer::{Buffer, Scope, SharedBuffer, Slice, SliceMut};
pub use compose::{Binning, FixedSize, current_resource, reset_current_resource, set_current_resource};
pub use driver::{Announcement, Backend, Device, Memory};
pub use gc::{Collection, HookId};
pub use ipc::{Import, IpcHandle, ipc_cancel, ipc_collect};
pub use policy::Release;
pub use pool::{
    Compacted, GraphPool, Layout, Pool, PoolBuilder, Relocated, Resumed, Selection, Span, SpanState, Stats, Suspended,
    TagScope,
};
pub use resource::{After, Block, FreeError, Resource, Trimmed, Wait, adaptor, source};
pub use size::Size;
pub use stream::{Fencing, Stream};

/// For the project's other crates, which depend on exactly this version. Any release may change what is here, as it may every other
/// item that the documentation hides.
#[doc(hidden)]
pub mod internal {
    pub use crate::base::BiasedLock;
    pub use crate::base::Bytes;
    pub use crate::base::ProcessLocal;
    pub use crate::driver::{capture_begins, capture_ended, watch_gpus};
    pub use crate::ipc::control::{Action, Answer, PoolStatus, list_pools, send_to_process};
    pub use crate::pool::{Client, ClientRange, ClientStats, RangeState};
    pub use crate::resource::{LOG_HEADER, LogRow};
    pub use crate::stream::Reuse;
}

/// The manual's programs are doctests.
#[cfg(doctest)]
mod manual {
    macro_rules! pages {
        ($($name:ident $path:literal)*) => {$(
            #[doc = include_str!(concat!("../../../", $path))]
            mod $name {}
        )*};
    }
    pages! {
        readme "README.md"
        adaptors "docs/adaptors.md"
        buffers "docs/buffers.md"
        giving_back "docs/giving-back.md"
        graphs "docs/graphs.md"
        library "docs/library.md"
        resources "docs/resources.md"
        sharing "docs/sharing.md"
        sources "docs/sources.md"
    }
}
