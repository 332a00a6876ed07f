//! Allocation traces: read from logs, or generated.
//!
//! A [`Trace`] is a flat list of allocations and frees, ready to drive any allocator. This crate
//! knows nothing of the pool.
//!
//! ```
//! use ebbpool_trace::{ReadOptions, Workload};
//!
//! let log = "Action,Pointer,Size,Stream\nallocate,0x100,64,0x0\nfree,0x100,64,0x0\n";
//! let trace = ebbpool_trace::read(log.as_bytes(), &ReadOptions::default())?;
//! assert_eq!(trace.figures().peak_live_bytes, 64);
//!
//! let trace = "random:1000:1".parse::<Workload>()?.generate();
//! assert_eq!(trace.figures().allocations, 1000);
//! # Ok::<(), ebbpool_trace::Error>(())
//! ```

#![forbid(unsafe_code)]

mod builder;
mod details;
mod error;
pub mod limits;
mod minstd;
mod rmm;
mod source;
mod table;
mod trace;
mod workload;

use std::io::Read;

pub use details::{Details, Failure, Format, Frame, HeapChange, HeapEvent};
pub use error::Error;
pub use trace::{Action, Figures, Op, Trace};
pub use workload::{Workload, churn};

/// What to take from a log.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct ReadOptions {
    /// The device whose rows to read. A log of several devices is refused without it.
    pub device: Option<u32>,
    /// Whether to keep the [`Details`].
    pub details: bool,
}

/// Reads an RMM allocation log of any version: plain, gzip or xz, recognised by its content.
///
/// # Errors
/// If the input cannot be read, is no such log, holds a value whose meaning is in doubt, or
/// passes one of the [`limits`].
pub fn read(input: impl Read, options: &ReadOptions) -> Result<Trace, Error> {
    rmm::read(source::text(Box::new(input))?, options)
}
