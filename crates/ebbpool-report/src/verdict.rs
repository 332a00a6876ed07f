//! The statistics that answer a user's questions. The field names are JSON keys that scripts rely on.

use ebbpool_trace::{Action, Contradiction, Figures, Format, Trace};
use serde::Serialize;

use crate::comparison::Comparison;
use crate::diagnosis::{self, Diagnosis};
use crate::holding::Holding;
use crate::input::Input;
use crate::ranking::SiteSum;
use crate::running::Running;
use crate::sim_replay::Script;
use crate::{Result, findings, limit, names};

const TOP_SITES: usize = 10;

/// What a trace needed, and why it failed if it did. It prints as a few sentences.
#[derive(Debug, Clone, Serialize)]
#[non_exhaustive]
pub struct Verdict {
    /// What was read.
    #[serde(flatten)]
    pub input: Input,
    /// The device that all the figures are of.
    pub device: u32,
    /// The input's other devices, unless one was asked for.
    pub other_devices: Vec<OtherDevice>,
    /// The most bytes live at once, as requested.
    pub peak_live_bytes: u64,
    /// The bytes that were never freed.
    pub end_live_bytes: u64,
    /// The ten call sites with the most live at the peak, largest first.
    pub top_sites: Vec<SiteSum>,
    /// The most that the recorded allocator held, if the input says.
    pub recorded_peak_held_bytes: Option<u64>,
    /// What it held when the most was live.
    pub at_peak: Option<Holding>,
    /// What it held when it held the most.
    pub at_most_held: Option<Holding>,
    /// What it held at the last failure.
    pub at_failure: Option<Holding>,
    /// The pages in which it could give back large blocks' memory, if it did not have to give back whole segments.
    pub recorded_page_bytes: Option<u64>,
    /// The smallest limit under which ebbpool can be relied on to complete, without the failed requests. `None` with more
    /// than 4 TiB live, which is not replayed.
    pub smallest_limit_bytes: Option<u64>,
    /// The most that ebbpool holds with no limit.
    pub peak_held_bytes: Option<u64>,
    /// The limit under which ebbpool was given the failed requests.
    pub trial_limit_bytes: Option<u64>,
    /// What the job needed for its peak and for its last failed request, if it has one.
    pub needed_bytes: Option<u64>,
    /// Whether ebbpool serves the last failed request in the memory that the program had.
    pub saved: Option<bool>,
    /// The recorded failures. Of more than 1,000, the first 999 and the last.
    pub failures: Vec<Diagnosis>,
    /// Where the input's figures contradict each other.
    pub warnings: Vec<String>,
    /// What would help.
    pub advice: Vec<String>,
    /// The comparison with another trace, if one was asked for.
    pub against: Option<Comparison>,
    #[serde(skip)]
    pub(crate) context: Context,
}

/// A device that the verdict is not about.
#[derive(Debug, Clone, Copy, Serialize)]
#[non_exhaustive]
pub struct OtherDevice {
    /// Its number.
    pub device: u32,
    /// The most bytes live on it at once.
    pub peak_live_bytes: u64,
    /// The allocations that failed on it.
    pub recorded_failures: u64,
}

/// What only the words need.
#[derive(Debug, Clone)]
pub(crate) struct Context {
    pub format: Format,
    pub figures: Figures,
    /// The operations that stand for blocks from before the recording.
    pub earlier: usize,
    pub running: Option<Running>,
    pub contradictions: Vec<Contradiction>,
    pub misplaced_bytes: u64,
    /// The sizes with the most live at the peak, if the input names no sites.
    pub top_sizes: Vec<SiteSum>,
    /// These are of the last failure.
    pub failure_sites: Vec<SiteSum>,
    /// The site and size of a block, and the free memory beside it.
    pub worst_split: Option<(String, u64, u64)>,
    pub allocations_after: usize,
}

impl Verdict {
    pub(crate) fn new(name: &str, trace: &Trace, running: Option<Running>) -> Result<Self> {
        let (figures, details, script) = (trace.figures(), trace.details(), Script::new(trace));
        let mut found = findings::find(trace, running.as_ref());
        for sums in [&mut found.peak_sites, &mut found.peak_sizes, &mut found.failure_sites] {
            sums.truncate(TOP_SITES);
        }
        let to_retry = script.as_ref().filter(|_| !found.failures.is_empty());
        let trial_limit_bytes = to_retry.map(|script| diagnosis::retry(script, &mut found.failures)).transpose()?;
        let needs = script.as_ref().map(limit::needs).transpose()?.unwrap_or_default();
        let last = found.failures.last();
        let after_last = &trace.ops()[last.map_or(trace.ops().len(), |failure| failure.position)..];
        let other = |(device, figures): &(u32, Figures)| OtherDevice {
            device: *device,
            peak_live_bytes: figures.peak_live_bytes,
            recorded_failures: figures.recorded_failures,
        };
        let pages = details.heap.iter().map(|event| u64::from(event.kind.page_bytes));
        let mut verdict = Self {
            input: Input::new(name, figures),
            device: trace.device(),
            other_devices: trace.other_devices().iter().map(other).collect(),
            peak_live_bytes: figures.peak_live_bytes,
            end_live_bytes: figures.end_live_bytes,
            top_sites: found.peak_sites,
            recorded_peak_held_bytes: (running.map(|pool| pool.stats.peak_held_bytes))
                .or(found.at_most_held.map(|holding| holding.held_bytes)),
            at_peak: found.at_peak,
            at_most_held: found.at_most_held,
            at_failure: found.at_failure,
            recorded_page_bytes: pages.max().filter(|&bytes| bytes > 0),
            smallest_limit_bytes: needs.limit,
            peak_held_bytes: needs.peak_held,
            trial_limit_bytes,
            needed_bytes: last.map(|failure| failure.needed_bytes.max(figures.peak_live_bytes)),
            saved: last.filter(|_| running.is_none()).map(Diagnosis::is_saved),
            context: Context {
                format: trace.format(),
                figures: figures.clone(),
                earlier: details.earlier,
                running,
                contradictions: details.contradictions.clone(),
                misplaced_bytes: found.misplaced_bytes,
                top_sizes: found.peak_sizes,
                failure_sites: found.failure_sites,
                worst_split: (found.worst_split)
                    .map(|split| (names::name(details, split.block.origin), split.block.size, split.free_bytes)),
                allocations_after: after_last.iter().filter(|op| op.action == Action::Allocate).count(),
            },
            failures: found.failures,
            warnings: Vec::new(),
            advice: Vec::new(),
            against: None,
        };
        (verdict.warnings, verdict.advice) = (crate::words::warnings(&verdict), crate::words::advice(&verdict));
        Ok(verdict)
    }

    /// Whether the input is only a heap as it stood, with no history. PyTorch may keep one event when told to keep none.
    pub(crate) fn is_still(&self) -> bool {
        let (earlier, ops) = (self.context.earlier as u64, self.input.allocations + self.input.frees);
        self.context.format == Format::Heap
            || self.context.format == Format::Snapshot && earlier > 0 && ops <= earlier + 1
    }

    /// What to call the allocator that the trace was recorded on, in the middle of a sentence.
    pub(crate) fn recorder(&self) -> &'static str {
        match () {
            () if self.context.running.is_some() => "the running pool",
            () if self.is_pytorch() => "PyTorch",
            () => "the recorded allocator",
        }
    }

    pub(crate) fn is_pytorch(&self) -> bool {
        matches!(self.context.format, Format::Snapshot | Format::Profile)
    }
}
