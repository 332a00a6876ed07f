//! Allocation traces: read from logs, or generated.
//!
//! **This crate has no stable Rust interface.** It serves the `ebbpool` command, and any release may change it.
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
mod devices;
mod error;
mod foreign;
mod lifetimes;
pub mod limits;
mod minstd;
mod notes;
mod pickle;
mod profile;
mod rmm;
mod running;
mod snapshot;
mod source;
mod streams;
mod table;
mod text;
mod trace;
mod viewer;
mod workload;

use std::io::Read;

pub use details::{Contradiction, Details, Failure, Format, Frame, HeapChange, HeapEvent, SegmentKind};
pub use devices::DeviceChoice;
pub use error::Error;
pub use running::HeapBlock;
use source::Content;
pub use trace::{Action, Figures, Op, Trace};
pub use workload::{Workload, churn};

/// What to take from a log.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct ReadOptions {
    /// The device whose rows to read.
    pub device: DeviceChoice,
    /// Whether to keep the [`Details`].
    pub details: bool,
}

/// Reads an RMM allocation log of any version, a PyTorch memory snapshot, the page of its viewer, a trace of its
/// profiler, or a table of buffer lifetimes: plain, gzip or xz, recognised by its content. Nothing in the input is run.
///
/// # Errors
/// If the input cannot be read, is none of those, holds a value whose meaning is in doubt, or
/// passes one of the [`limits`].
pub fn read(input: impl Read, options: &ReadOptions) -> Result<Trace, Error> {
    match source::open(Box::new(input))? {
        Content::Text(text, cut) => text::read(text, cut, options),
        Content::Json(json, cut) => profile::read(json, &cut, options),
        Content::Page(page, cut) => viewer::read(page, &cut, options),
        Content::Pickle(pickle) => snapshot::read(pickle, options),
    }
}
