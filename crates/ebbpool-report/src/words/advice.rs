//! What would help, whether or not that is ebbpool.

use ebbpool::internal::Bytes;
use ebbpool_trace::Format;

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
const RECORD_EARLY: &str =
    "call torch.cuda.memory._record_memory_history() before the program first allocates, with enough max_entries";

pub fn advice(verdict: &Verdict) -> Vec<String> {
    let advice = match (verdict.failures.last(), verdict.at_peak.filter(|_| verdict.is_pytorch())) {
        (Some(last), _) => after_failure(verdict, last),
        (None, Some(peak)) => with_no_failure(verdict, &peak),
        (None, None) => Vec::new(),
    };
    advice.into_iter().chain([to_record(verdict)]).flatten().collect()
}

fn is_worth(bytes: u64, whole: u64) -> bool {
    bytes >= (whole / WORTH_DIVISOR).max(WORTH_BYTES)
}

fn after_failure(verdict: &Verdict, last: &Diagnosis) -> Vec<Option<String>> {
    let cap =
        last.is_capped().then(|| "Raise or remove the cap, such as torch.cuda.set_per_process_memory_fraction.".into());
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
    let is_tight = last.is_device_full() && !is_worth(last.spare_bytes(), last.available_bytes);
    let shrink = is_tight.then(|| {
        let start = to_shrink(verdict, &verdict.context.failure_sites);
        format!("Keep less live too: the device was nearly full, and the job may not have reached its peak.{start}")
    });
    let taken = taken_by_others(last);
    match last.cause {
        Cause::Fragmentation => vec![taken, ebbpool, expandable_segments(verdict), split, shrink, cap],
        Cause::PrivatePools => vec![taken, Some(SHARE_POOLS.into()), ebbpool, shrink, cap],
        Cause::Exhaustion if last.is_capped() => [vec![cap], against_waste(verdict, last)].concat(),
        Cause::Exhaustion => [vec![taken], after_exhaustion(verdict, last)].concat(),
    }
}

fn had_more_earlier(last: &Diagnosis) -> bool {
    is_worth(last.most_bytes.saturating_sub(last.available_bytes), last.most_bytes)
}

fn taken_by_others(last: &Diagnosis) -> Option<String> {
    had_more_earlier(last).then(|| {
        let (most, had) = (Bytes(last.most_bytes), Bytes(last.available_bytes));
        format!(
            "See with nvidia-smi who else uses the GPU. The program had {most} earlier and only {had} at the failure, so \
             another process or library took memory in between."
        )
    })
}

fn after_exhaustion(verdict: &Verdict, last: &Diagnosis) -> Vec<Option<String>> {
    let [asked, needed, had, short] =
        [last.requested_bytes, last.needed_bytes, last.available_bytes, last.least_bytes() - last.available_bytes]
            .map(Bytes);
    let size_of_gpu = match (last.is_device_full(), verdict.context.running) {
        (true, _) if !had_more_earlier(last) => {
            Some(format!("If the GPU has much more than {had}, see with nvidia-smi who has the rest."))
        }
        (false, None) => Some(format!(
            "Compare {needed} with the size of your GPU or pool, which the log does not give. If that is larger, the cause \
             is fragmentation, where ebbpool can help, or another process."
        )),
        _ => None,
    };
    if last.requested_bytes > last.available_bytes.max(last.most_bytes) && last.available_bytes > 0 {
        let site = last.site.as_ref().map_or(String::new(), |site| format!(" at {site}"));
        let check =
            format!("Check the size that is asked for{site}: {asked} alone is more than it is known to have had.");
        return vec![Some(check), size_of_gpu];
    }
    let limit = verdict.context.running.and_then(|pool| pool.limit);
    let others = verdict.other_devices.iter().filter(|other| other.recorded_failures == 0);
    let emptiest = others.min_by_key(|other| other.peak_live_bytes);
    let room = emptiest.filter(|other| last.available_bytes.saturating_sub(other.peak_live_bytes) >= short.0);
    let more_room = vec![
        limit.map(|limit| format!("Raise the pool's limit from {} to more than {needed}.", Bytes(limit))),
        (short.0 <= last.live_bytes).then(|| {
            let start = to_shrink(verdict, &verdict.context.failure_sites);
            format!("Keep at least {short} less live, or find more memory.{start}")
        }),
        room.map(|other| {
            format!("Move work to device {}, which had at most {} live.", other.device, Bytes(other.peak_live_bytes))
        }),
    ];
    [more_room, against_waste(verdict, last), vec![size_of_gpu]].concat()
}

/// For memory that was held in vain at a failure, although it was not the cause.
fn against_waste(verdict: &Verdict, last: &Diagnosis) -> Vec<Option<String>> {
    let is_worth = |bytes: &u64| is_worth(*bytes, last.available_bytes);
    let fragmented = verdict.at_failure.filter(|_| verdict.is_pytorch()).and_then(|holding| holding.fragmented_bytes);
    let fragmented = fragmented.filter(is_worth);
    vec![
        is_worth(&last.private_free_bytes).then(|| SHARE_POOLS.into()),
        fragmented.map(|bytes| {
            format!("Fragmentation took another {}, which ebbpool may win back: ebbpool run SCRIPT", Bytes(bytes))
        }),
        fragmented.and_then(|_| expandable_segments(verdict)),
    ]
}

fn with_no_failure(verdict: &Verdict, peak: &Holding) -> Vec<Option<String>> {
    let is_worth = |bytes: u64| is_worth(bytes, peak.held_bytes);
    let most = verdict.at_most_held.filter(|most| most.position > verdict.context.earlier).unwrap_or(*peak);
    let cache = peak.cache_bytes.max(most.cache_bytes).filter(|&bytes| is_worth(bytes)).map(|bytes| {
        format!(
            "If other processes need memory, torch.cuda.empty_cache() gives back up to {}. PyTorch itself reuses it.",
            Bytes(bytes)
        )
    });
    let saving = verdict.smallest_limit_bytes.filter(|&limit| is_worth(peak.held_bytes.saturating_sub(limit)));
    let ebbpool = saving.filter(|_| !verdict.input.incomplete && !verdict.is_still()).map(|limit| {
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

/// How to learn more, if the peak is unknown or most of it has no stack.
fn to_record(verdict: &Verdict) -> Option<String> {
    if verdict.is_still() && verdict.context.format == Format::Snapshot {
        return Some(format!("To see the peak and the lines that allocated it, {RECORD_EARLY}."));
    }
    let unknown =
        verdict.top_sites.iter().find(|one| one.site == NO_STACK && one.sum.bytes > verdict.peak_live_bytes / 2)?;
    let how = match (verdict.context.format, unknown.stacks[0].0) {
        (Format::Snapshot, Origin::Earlier) => RECORD_EARLY,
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
