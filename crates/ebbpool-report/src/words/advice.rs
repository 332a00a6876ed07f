//! What would help, whether or not that is ebbpool.

use ebbpool::internal::Bytes;
use ebbpool_trace::Format;

use super::failures::{knows_what_it_had, spare_bytes};
use super::text;
use crate::census::Origin;
use crate::diagnosis::{Cause, Diagnosis};
use crate::holding::Holding;
use crate::names::NO_STACK;
use crate::ranking::SiteSum;
use crate::verdict::Verdict;

/// Memory is worth advice if it is this part of the whole, and this much.
const WORTH_DIVISOR: u64 = 10;
const WORTH_BYTES: u64 = 64 << 20;

const SHARE_POOLS: &str =
    "Capture fewer graphs, or let them share one pool: give torch.cuda.graph the same pool argument.";

pub fn advice(verdict: &Verdict) -> Vec<String> {
    let advice = match (verdict.failures.last(), verdict.at_peak.filter(|_| verdict.is_pytorch())) {
        (Some(last), _) => after_failure(verdict, last),
        (None, Some(peak)) => with_no_failure(verdict, &peak),
        (None, None) => Vec::new(),
    };
    advice.into_iter().chain([for_stacks(verdict)]).flatten().collect()
}

fn after_failure(verdict: &Verdict, last: &Diagnosis) -> Vec<Option<String>> {
    let cap = spare_bytes(last)
        .map(|_| "Raise or remove the cap, such as torch.cuda.set_per_process_memory_fraction.".into());
    let ebbpool = (verdict.saved == Some(true)).then(|| match verdict.is_pytorch() {
        true => "Run it on ebbpool, which joins free pieces by moving their pages: ebbpool run SCRIPT".into(),
        false => {
            "Allocate from ebbpool, which joins free pieces by moving their pages. For a whole program: ebbpool run COMMAND"
                .into()
        }
    });
    let split = verdict.context.worst_split.as_ref().map(|(site, size, free)| {
        let from = if site == NO_STACK { String::new() } else { format!(" from {site}") };
        let (size, free) = (Bytes(*size), Bytes(*free));
        format!("Free small blocks sooner, or allocate them first: one of {size}{from} sat amid {free} of free memory.")
    });
    match last.cause {
        Cause::Fragmentation => vec![ebbpool, expandable_segments(verdict), split, cap],
        Cause::PrivatePools => vec![Some(SHARE_POOLS.into()), ebbpool, cap],
        Cause::Exhaustion if cap.is_some() => vec![cap],
        Cause::Exhaustion => after_exhaustion(verdict, last),
    }
}

fn after_exhaustion(verdict: &Verdict, last: &Diagnosis) -> Vec<Option<String>> {
    let [asked, needed, short] =
        [last.requested_bytes, last.needed_bytes, last.needed_bytes - last.available_bytes].map(Bytes);
    let unknown = (!knows_what_it_had(verdict, last)).then(|| {
        format!(
            "Compare {needed} with the size of your GPU or pool, which the log does not give. If that is larger, the cause \
             is fragmentation, where ebbpool can help, or another process."
        )
    });
    if last.requested_bytes > last.available_bytes && last.available_bytes > 0 {
        let site = last.site.as_ref().map_or(String::new(), |site| format!(" at {site}"));
        let check =
            format!("Check the size that is asked for{site}: {asked} alone is more than it is known to have had.");
        return vec![Some(check), unknown];
    }
    let limit = verdict.context.running.and_then(|pool| pool.limit);
    let emptiest = verdict.other_devices.iter().min_by_key(|other| other.peak_live_bytes);
    let room = emptiest.filter(|other| last.available_bytes.saturating_sub(other.peak_live_bytes) >= short.0);
    vec![
        limit.map(|limit| format!("Raise the pool's limit from {} to more than {needed}.", Bytes(limit))),
        Some(format!(
            "Keep at least {short} less live, or find more memory.{}",
            to_shrink(verdict, &verdict.context.failure_sites)
        )),
        room.map(|other| {
            format!("Move work to device {}, which had at most {} live.", other.device, Bytes(other.peak_live_bytes))
        }),
        last.device_free_bytes.map(|_| {
            format!(
                "If the GPU has much more than {}, see with nvidia-smi who has the rest.",
                Bytes(last.available_bytes)
            )
        }),
        unknown,
    ]
}

fn with_no_failure(verdict: &Verdict, peak: &Holding) -> Vec<Option<String>> {
    let is_worth = |bytes: u64| bytes >= (peak.held_bytes / WORTH_DIVISOR).max(WORTH_BYTES);
    let most = verdict.at_most_held.filter(|most| most.position > verdict.context.earlier).unwrap_or(*peak);
    let cache = peak.cache_bytes.max(most.cache_bytes).filter(|&bytes| is_worth(bytes)).map(|bytes| {
        format!(
            "If other processes need memory, torch.cuda.empty_cache() gives back up to {}. PyTorch itself reuses it.",
            Bytes(bytes)
        )
    });
    let saving = verdict.smallest_limit_bytes.filter(|&limit| is_worth(peak.held_bytes.saturating_sub(limit)));
    let ebbpool = saving.filter(|_| !verdict.input.incomplete).map(|limit| {
        let (limit, held) = (text::limit(limit), Bytes(peak.held_bytes));
        format!("On ebbpool this log fits in {limit}, where PyTorch held {held}. To try it: ebbpool run SCRIPT")
    });
    let is_tight = !is_worth(peak.held_bytes.saturating_sub(peak.live_bytes)) && peak.live_bytes > 0;
    vec![
        cache,
        peak.fragmented_bytes.filter(|&bytes| is_worth(bytes)).and_then(|_| expandable_segments(verdict)),
        is_worth(peak.private_free_bytes).then(|| SHARE_POOLS.into()),
        ebbpool,
        is_tight.then(|| {
            format!(
                "No allocator would save much: to need less, keep less live.{}",
                to_shrink(verdict, &verdict.top_sites)
            )
        }),
    ]
}

fn to_shrink(verdict: &Verdict, sites: &[SiteSum]) -> String {
    let start =
        sites.iter().find(|one| one.site != NO_STACK).filter(|one| one.sum.bytes >= sites[0].sum.bytes / WORTH_DIVISOR);
    let start =
        start.map_or(String::new(), |one| format!(" Start with {}, which had {}.", one.site, Bytes(one.sum.bytes)));
    let ways = " A smaller batch or checkpointing shrinks activations, and sharding or fewer bits shrinks weights.";
    start + if verdict.is_pytorch() { ways } else { "" }
}

fn expandable_segments(verdict: &Verdict) -> Option<String> {
    (verdict.is_pytorch() && verdict.recorded_page_bytes.is_none())
        .then(|| "On PyTorch's own allocator, try PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True.".into())
}

/// How to learn more, if most of the peak has no stack.
fn for_stacks(verdict: &Verdict) -> Option<String> {
    let unknown =
        verdict.top_sites.iter().find(|one| one.site == NO_STACK && one.sum.bytes > verdict.peak_live_bytes / 2)?;
    let how = match (verdict.context.format, unknown.stacks[0].0) {
        (Format::Snapshot, Origin::Earlier) => {
            "call torch.cuda.memory._record_memory_history() before the program first allocates, with enough max_entries"
        }
        (Format::Snapshot, _) => "call torch.cuda.memory._record_memory_history() with its default context and stacks",
        (Format::Profile, _) => {
            "start the profiler before the program first allocates, with CPU activities and with_stack=True"
        }
        (Format::Log, _) if verdict.context.running.is_none() => {
            "record PyTorch or CuPy with the option --report of ebbpool run"
        }
        _ => return None,
    };
    Some(format!("To see which lines allocated the blocks with no call stack, {how}."))
}
