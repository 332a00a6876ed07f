//! What was skipped or assumed, and where the input contradicts itself.

use ebbpool::internal::Bytes;
use ebbpool_trace::{Contradiction, Format};

use super::failures;
use super::text::{count, some};
use crate::sim_replay::MOST_BYTES;
use crate::verdict::Verdict;

pub fn warnings(verdict: &Verdict) -> Vec<String> {
    // A running pool does not hold the live blocks that it has spilled or suspended.
    if verdict.context.running.is_some() {
        return Vec::new();
    }
    let peak = Bytes(verdict.peak_live_bytes);
    let in_file = verdict.context.contradictions.iter().map(|contradiction| match *contradiction {
        Contradiction::PeakLive { stated_bytes } => format!(
            "PyTorch's own total has a peak of {}, but the events add up to {peak}. The trace lacks some, as it does those \
             of threads that were not profiled.",
            Bytes(stated_bytes)
        ),
        Contradiction::MissingAtEnd { bytes } => format!(
            "{} that no event frees is not in the final heap. The recording may have stopped before the snapshot was \
             taken, so the live bytes may be too high.",
            Bytes(bytes)
        ),
        Contradiction::SegmentSizes { segments } => {
            format!("In {} the blocks do not add up to the total size, so the file may be damaged.", some(segments, "segment"))
        }
    });
    let misplaced = match (
        verdict.at_peak.filter(|peak| peak.held_bytes < peak.live_bytes),
        verdict.context.misplaced_bytes,
    ) {
        (Some(holding), _) => Some(format!(
            "At the peak {peak} was live, but only {} is said to have been held. Events are missing, so one of those is wrong.",
            Bytes(holding.held_bytes)
        )),
        (None, 0) => None,
        (None, bytes) => Some(format!(
            "At the peak, {} of the live blocks lay on top of others{}. If frees are missing, the peak is too high.",
            Bytes(bytes),
            if verdict.context.format == Format::Snapshot { " or in no segment" } else { "" }
        )),
    };
    in_file.chain(misplaced).collect()
}

pub fn notes(verdict: &Verdict) -> Vec<String> {
    let (input, context) = (&verdict.input, &verdict.context);
    let earlier = if verdict.is_still() { 0 } else { context.earlier as u64 };
    let counted = [
        (input.recorded_failures - failures::shown(verdict).count() as u64, "more failure", "not listed here"),
        (input.recorded_failures - verdict.failures.len() as u64, "failure", "only counted, and not judged"),
        (input.unmatched_frees, "free", "of a pointer that was not live, skipped. The log may start mid-run"),
        (input.missing_frees, "allocation", "at a pointer that was still live, taken to end the earlier block"),
        (context.figures.never_live, "buffer", "with no lifetime, skipped"),
        (earlier, "block", "from before the recording, counted as live from its start"),
    ];
    let counted = counted.into_iter().filter(|&(number, ..)| number > 0);
    let cut = if context.figures.compression_cut { "The compressed data" } else { "The log" };
    let others = [
        (verdict.saved == Some(true) && context.allocations_after == 0)
            .then(|| "The log ends at the failure, so the job may need more later.".into()),
        (input.incomplete && input.cut_off_line.is_none())
            .then(|| "Its program was killed, crashed or is still running, or the disk was full.".into()),
        input.cut_off_line.map(|line| format!("{cut} is cut off in line {}, which was skipped.", count(line))),
        (context.figures.unended_line)
            .map(|line| format!("Line {} has no end, so its last number may be short.", count(line))),
        verdict.is_still().then(|| match context.running {
            Some(_) => "This is the present moment only. A pool with a log gives its whole history.".into(),
            None => "The file has no history, so this is one moment only.".into(),
        }),
        (context.format == Format::Profile).then(|| {
            "A profiler trace has no streams or segments. A snapshot would tell cache from fragmentation.".into()
        }),
        verdict.smallest_limit_bytes.is_none().then(|| format!("More than {} is not replayed.", Bytes(MOST_BYTES))),
    ];
    let counted = counted.map(|(number, noun, what)| format!("{} {what}.", some(number, noun)));
    counted.chain(others.into_iter().flatten()).collect()
}
