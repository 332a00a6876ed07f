//! Resources that wrap another, to limit, watch or check it.
//!
//! Each passes a trim down, takes nothing for size 0, and is as it was after a failed free. None runs your code,
//! or its upstream's, under a lock. Free a block through the same adaptors that allocated it.
//!
//! In the child of a fork, an [inherited](crate::Device::is_inherited) one takes none of its locks. It ignores frees,
//! refuses the rest, writes nothing and reports no blocks.
//!
//! ```
//! use ebbpool::adaptor::{Limit, Statistics};
//! use ebbpool::{Device, Pool, Resource, Stream};
//!
//! let device = Device::auto(0)?;
//! let stack = Statistics::new(Limit::new(Pool::new(&device)?, 1 << 20)?);
//! let stream = Stream::new(&device)?;
//!
//! let block = stack.allocate(1000, &stream)?;
//! assert!(stack.allocate(1 << 20, &stream).is_err());
//! stack.free(block, &stream)?;
//! assert_eq!(stack.tally().peak_live_bytes, 1000);
//! # Ok::<(), ebbpool::Error>(())
//! ```

/// Gives an adaptor `upstream()`, and a `Debug` that shows `fields` and asks nothing of the upstream's type.
macro_rules! wraps_upstream {
    ($adaptor:ident $(, $field:ident)*) => {
        impl<R: Resource> $adaptor<R> {
            /// The resource that it wraps.
            pub fn upstream(&self) -> &R {
                &self.upstream
            }
        }

        impl<R: Resource> std::fmt::Debug for $adaptor<R> {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                f.debug_struct(stringify!($adaptor))
                    .field("device", self.upstream.device())
                    $(.field(stringify!($field), &self.$field))*
                    .finish_non_exhaustive()
            }
        }
    };
}

mod aligned;
mod failure_callback;
mod guarded;
mod limit;
pub(super) mod logging;
mod prefetch;
mod statistics;
mod tracking;

pub use aligned::Aligned;
pub use failure_callback::{Failure, FailureCallback, Recovery};
pub use guarded::Guarded;
pub use limit::Limit;
pub use logging::Logging;
pub use prefetch::Prefetch;
pub use statistics::{Statistics, StatisticsScope, Tally};
pub use tracking::{LiveBlock, Tracking};

/// Runs its closure when dropped, so also when foreign code unwinds past it.
struct Finally<F: FnMut()>(F);

impl<F: FnMut()> Drop for Finally<F> {
    fn drop(&mut self) {
        (self.0)();
    }
}
