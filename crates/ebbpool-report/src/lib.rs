//! Says where a program's GPU memory went: what filled it, whether that was fragmentation, and what ebbpool needs.
//!
//! It needs no GPU. Every figure for ebbpool comes from replaying the trace on the simulated device.
//!
//! ```
//! use ebbpool::{Device, Pool, Stream};
//! use ebbpool_report::Report;
//!
//! let device = Device::auto(0)?;
//! let pool = Pool::new(&device)?;
//! let _weights = pool.zeroed::<f32>(1 << 20, &Stream::new(&device)?)?;
//! let html = Report::of_pool("my program", &pool, None)?.page()?;
//! assert!(html.contains("my program"));
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! Only what is documented here is stable. The hidden items are for the `ebbpool` command, and any release may change them.

#![forbid(unsafe_code)]

mod breakdown;
mod census;
mod comparison;
mod diagnosis;
mod findings;
mod graph_pools;
mod holding;
mod input;
mod lifetimes;
mod limit;
mod map;
mod matching;
mod names;
mod page;
mod picture;
mod pinning;
mod ranking;
mod running;
mod sim_replay;
mod sites;
mod splits;
mod streams;
mod survey;
mod timeline;
mod verdict;
mod walk;
mod words;

use std::io::Read;

use ebbpool::{Layout, Pool};
use ebbpool_trace::Trace;

#[doc(hidden)]
pub use {
    comparison::{Change, Comparison},
    diagnosis::{Cause, Diagnosis},
    holding::Holding,
    input::Input,
    ranking::{SiteSum, Sum},
    verdict::{OtherDevice, Verdict},
};

/// Why there is no report.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The replay failed for another reason than lack of memory.
    #[error(transparent)]
    Pool(#[from] ebbpool::Error),
    /// A running pool's log or heap could not be read.
    #[error(transparent)]
    #[doc(hidden)]
    Trace(#[from] ebbpool_trace::Error),
}

type Result<T> = std::result::Result<T, Error>;

/// Where the memory went.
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
    #[doc(hidden)]
    pub fn of_trace(name: &str, trace: Trace) -> Result<Self> {
        Ok(Self { verdict: Verdict::new(name, &trace, None)?, trace, layout: None })
    }

    /// Judges a running pool, which `name` stands for in the page: its whole history if `log` has that, as from the
    /// [logging adaptor](ebbpool::adaptor::Logging), and else its memory as it stands.
    pub fn of_pool(name: &str, pool: &Pool, log: Option<&mut dyn Read>) -> Result<Self> {
        let (trace, running, layout) = running::look_at(pool, log)?;
        Ok(Self { verdict: Verdict::new(name, &trace, Some(running))?, trace, layout })
    }

    /// Adds a comparison with `other`, which `name` stands for.
    #[doc(hidden)]
    pub fn compare(&mut self, name: &str, other: &Trace) {
        self.verdict.against = Some(Comparison::new(&self.trace, name, other));
    }

    /// The statistics, which print as a few sentences.
    #[doc(hidden)]
    pub fn verdict(&self) -> &Verdict {
        &self.verdict
    }

    /// One HTML document that needs no network. It is under 10 MB, however long the trace.
    pub fn page(&self) -> Result<String> {
        Ok(page::render(&self.verdict, &survey::Survey::new(&self.trace, &self.verdict, self.layout.as_ref())?))
    }
}
