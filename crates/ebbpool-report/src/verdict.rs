//! The statistics that answer a user's questions. The field names are JSON keys that scripts rely on.

use ebbpool_trace::{Figures, Format, Trace};
use serde::Serialize;

use crate::diagnosis::{self, Cause, Diagnosis};
use crate::input::Input;
use crate::recorded::held_bytes;
use crate::running::Running;
use crate::sim_replay::MOST_BYTES;
use crate::{Result, limit};

/// What a trace needed, and why it failed if it did. It prints as a few sentences.
#[derive(Debug, Clone, Serialize)]
#[non_exhaustive]
pub struct Verdict {
    /// What was read.
    #[serde(flatten)]
    pub input: Input,
    /// The most bytes live at once, as requested.
    pub peak_live_bytes: u64,
    /// The bytes that were never freed.
    pub end_live_bytes: u64,
    /// The most that the recorded allocator held, if the input says.
    pub recorded_peak_held_bytes: Option<u64>,
    /// The smallest limit under which ebbpool completes. `None` with more than 4 TiB live, which is not replayed.
    pub smallest_limit_bytes: Option<u64>,
    /// The most that ebbpool holds with no limit.
    pub peak_held_bytes: Option<u64>,
    /// The limit under which ebbpool was given the failed requests: the smallest one, or more if the program is known to
    /// have had more.
    pub trial_limit_bytes: Option<u64>,
    /// The recorded failures. Of more than 1,000, the first 999 and the last.
    pub failures: Vec<Diagnosis>,
    #[serde(skip)]
    pub(crate) format: Format,
    #[serde(skip)]
    pub(crate) figures: Figures,
    /// The operations that stand for blocks from before the recording.
    #[serde(skip)]
    pub(crate) earlier: u64,
    #[serde(skip)]
    pub(crate) running: Option<Running>,
}

impl Verdict {
    pub(crate) fn new(name: &str, trace: &Trace, running: Option<Running>) -> Result<Self> {
        let (figures, details) = (trace.figures().clone(), trace.details());
        let smallest = limit::smallest(trace)?;
        let mut failures = diagnosis::diagnose(trace, running.as_ref());
        let avoidable = failures.iter().filter(|failure| failure.cause == Cause::Fragmentation);
        let had = avoidable.map(|failure| failure.available_bytes).min().unwrap_or(0).min(MOST_BYTES);
        let trial_limit = smallest.filter(|_| !failures.is_empty()).map(|smallest| smallest.max(had));
        if let Some(limit) = trial_limit {
            diagnosis::retry(trace, &mut failures, limit)?;
        }
        let recorded_peak = || held_bytes(trace).take(trace.ops().len() + 1).max().filter(|_| !details.heap.is_empty());
        Ok(Self {
            input: Input::new(name, &figures),
            peak_live_bytes: figures.peak_live_bytes,
            end_live_bytes: figures.end_live_bytes,
            recorded_peak_held_bytes: running.map(|pool| pool.stats.peak_held_bytes).or_else(recorded_peak),
            smallest_limit_bytes: smallest,
            peak_held_bytes: smallest.map(|_| limit::peak_held(trace)).transpose()?.flatten(),
            trial_limit_bytes: trial_limit,
            failures,
            format: trace.format(),
            figures,
            earlier: details.earlier as u64,
            running,
        })
    }

    /// Whether the input is only a heap as it stood, with no history. PyTorch may keep one event when told to keep none.
    pub(crate) fn is_still(&self) -> bool {
        self.format == Format::Heap || self.earlier > 0 && self.input.allocations + self.input.frees <= self.earlier + 1
    }
}
