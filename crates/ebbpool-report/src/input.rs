//! What `ebbpool replay` and `ebbpool report` both say of their input. The fields are JSON keys that scripts rely on.

use ebbpool_trace::Figures;
use serde::Serialize;

/// A trace's name and counts.
#[derive(Debug, Clone, Serialize)]
pub struct Input {
    /// The name of the trace.
    #[serde(rename = "input")]
    pub name: String,
    /// The streams that it uses.
    pub streams: usize,
    /// Those that succeeded, without those of size 0.
    pub allocations: u64,
    /// Frees of those.
    pub frees: u64,
    /// Allocations that failed in the recorded program.
    pub recorded_failures: u64,
    /// Frees of pointers that were not live, which are skipped.
    pub unmatched_frees: u64,
    /// Allocations at a pointer that was still live, which are taken to end the earlier block.
    pub missing_frees: u64,
    /// The number of a last line that was cut off, and so skipped.
    pub cut_off_line: Option<u64>,
    /// Whether the file is known to stop before its program did.
    pub incomplete: bool,
    /// The opposite of that.
    pub log_complete: bool,
}

impl Input {
    /// For the trace that has these `figures`.
    pub fn new(name: &str, figures: &Figures) -> Self {
        Self {
            name: name.into(),
            streams: figures.streams,
            allocations: figures.allocations,
            frees: figures.frees,
            recorded_failures: figures.recorded_failures,
            unmatched_frees: figures.unmatched_frees,
            missing_frees: figures.missing_frees,
            cut_off_line: figures.cut_off_line,
            incomplete: figures.incomplete,
            log_complete: !figures.incomplete,
        }
    }
}
