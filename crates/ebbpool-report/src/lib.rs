//! Says where a program's GPU memory went: what filled it, whether that was fragmentation, and what ebbpool needs.
//!
//! It needs no GPU. Every figure for ebbpool comes from replaying the trace on the simulated device.
//!
//! ```
//! use ebbpool_report::Report;
//! use ebbpool_trace::ReadOptions;
//!
//! let log = "Action,Pointer,Size\nallocate,0x200000,3000000\nfree,0x200000,3000000\n";
//! let mut options = ReadOptions::default();
//! options.details = true;
//! let report = Report::of_trace("run.csv", ebbpool_trace::read(log.as_bytes(), &options)?)?;
//! assert_eq!(report.verdict().smallest_limit_bytes, Some(4 << 20));
//! assert!(report.page()?.contains("run.csv"));
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

#![forbid(unsafe_code)]

mod breakdown;
mod census;
mod diagnosis;
mod limit;
mod map;
mod page;
mod picture;
mod pinning;
mod recorded;
mod rehearsal;
mod running;
mod sites;
mod survey;
mod timeline;
mod verdict;
mod words;

use std::io::Read;

use ebbpool::{Layout, Pool};
use ebbpool_trace::Trace;

pub use diagnosis::{Cause, Diagnosis};
pub use verdict::Verdict;

/// Why there is no report.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The replay failed for another reason than lack of memory.
    #[error(transparent)]
    Pool(#[from] ebbpool::Error),
    /// A running pool's log or heap could not be read.
    #[error(transparent)]
    Trace(#[from] ebbpool_trace::Error),
}

type Result<T> = std::result::Result<T, Error>;

/// A trace, and the verdict on it.
#[derive(Debug)]
pub struct Report {
    trace: Trace,
    verdict: Verdict,
    /// Of a running pool with no log.
    layout: Option<Layout>,
}

impl Report {
    /// Judges `trace`, which `name` stands for in the page. Without its
    /// [details](ebbpool_trace::ReadOptions::details) there are no call sites, times or failures.
    pub fn of_trace(name: &str, trace: Trace) -> Result<Self> {
        Ok(Self { verdict: Verdict::new(name, &trace, None)?, trace, layout: None })
    }

    /// Judges a running pool: its whole history if `log` has that, and else its memory as it stands.
    pub fn of_pool(name: &str, pool: &Pool, log: Option<&mut dyn Read>) -> Result<Self> {
        let (trace, running, layout) = running::look_at(pool, log)?;
        Ok(Self { verdict: Verdict::new(name, &trace, Some(running))?, trace, layout })
    }

    /// The figures, which print as a few sentences.
    pub fn verdict(&self) -> &Verdict {
        &self.verdict
    }

    /// One HTML document that needs no network. It is under 10 MB, however long the trace.
    pub fn page(&self) -> Result<String> {
        Ok(page::render(&self.verdict, &survey::Survey::new(&self.trace, &self.verdict, self.layout.as_ref())?))
    }
}
