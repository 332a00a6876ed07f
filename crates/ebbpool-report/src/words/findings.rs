//! The headline, and the sentences on what was live and held.

use ebbpool::internal::Bytes;

use super::failures;
use super::text::{self, count, list, some};
use crate::holding::Holding;
use crate::verdict::Verdict;

/// Less than this part of what is held is not worth a word.
const NOTABLE_DIVISOR: u64 = 100;

pub fn headline(verdict: &Verdict) -> String {
    let (peak, is_empty) = (Bytes(verdict.peak_live_bytes), verdict.input.allocations == 0);
    let finding = match (verdict.failures.last(), verdict.context.running, verdict.smallest_limit_bytes) {
        (Some(last), ..) => failures::finding(verdict, last),
        _ if verdict.input.incomplete && is_empty => "It has no allocation.".into(),
        _ if verdict.input.incomplete => format!("{peak} was live at its peak, and the program may have needed more."),
        (_, Some(pool), _) if verdict.is_still() => {
            format!("{} is live, and the pool holds {}.", Bytes(pool.stats.live_bytes), Bytes(pool.stats.held_bytes))
        }
        (_, Some(_), _) if is_empty => "Nothing was allocated.".into(),
        _ if is_empty => "The file has no allocation.".into(),
        _ if verdict.is_still() => {
            format!("{peak} was live when the snapshot was taken, and the peak may have been higher.")
        }
        (.., Some(limit)) => format!("{peak} was live at the peak, and ebbpool fits it in {}.", text::limit(limit)),
        (.., None) => format!("{peak} was live at the peak."),
    };
    if verdict.input.incomplete { format!("The log did not end normally. {finding}") } else { finding }
}

pub fn sentences(verdict: &Verdict) -> Vec<String> {
    let stats = verdict.context.running.map(|pool| pool.stats);
    let spill = stats.filter(|stats| stats.peak_spilled_bytes > 0).map(|stats| {
        let (peak, now) = (Bytes(stats.peak_spilled_bytes), Bytes(stats.spilled_bytes));
        format!("The pool has spilled up to {peak} to host memory, where kernels are slow, and has {now} there now.")
    });
    figures(verdict).into_iter().chain(spill).collect()
}

fn figures(verdict: &Verdict) -> Vec<String> {
    if let Some(pool) = verdict.context.running.filter(|_| verdict.is_still()) {
        let (live, held) = (Bytes(pool.stats.peak_live_bytes), Bytes(pool.stats.peak_held_bytes));
        let limit = pool.limit.map_or("no limit".into(), |limit| format!("a limit of {}", Bytes(limit)));
        let failed = some(pool.stats.failed_allocations, "allocation");
        return vec![format!("Its peaks so far are {live} live and {held} held, with {limit}. {failed} failed.")];
    }
    let (input, peak) = (&verdict.input, Bytes(verdict.peak_live_bytes));
    if input.allocations == 0 {
        return Vec::new();
    }
    let streams = some(input.streams as u64, "stream");
    let live = match verdict.is_still() {
        true => format!("{peak} was live, in {} on {streams}.", some(input.allocations, "block")),
        false => format!("Peak live was {peak}, over {} on {streams}.", some(input.allocations, "allocation")),
    };
    [live].into_iter().chain(held(verdict)).chain(limit(verdict)).collect()
}

/// Held memory is only ever compared with what was live at the same moment.
fn held(verdict: &Verdict) -> Vec<String> {
    if let Some(pool) = verdict.context.running {
        return vec![format!("The running pool held at most {}.", Bytes(pool.stats.peak_held_bytes))];
    }
    let Some(peak) = verdict.at_peak else { return Vec::new() };
    let (held, times) = (Bytes(peak.held_bytes), peak.held_bytes as f64 / peak.live_bytes as f64);
    let when = if verdict.is_still() { "" } else { "At the peak " };
    let mut sentences = vec![format!("{when}PyTorch held {held}, {times:.2} times that.{}", rest(&peak))];
    let is_more = |most: &Holding| most.held_bytes.saturating_sub(peak.held_bytes) > peak.held_bytes / NOTABLE_DIVISOR;
    if let Some(most) = verdict.at_most_held.filter(|most| is_more(most) && Some(*most) != verdict.at_failure) {
        let when = match most.position <= verdict.context.earlier {
            true => "left from before the recording".into(),
            false => format!("after operation {}", count(most.position)),
        };
        let (held, live) = (Bytes(most.held_bytes), Bytes(most.live_bytes));
        sentences.push(format!("The most that it held was {held}, {when}, with {live} live.{}", rest(&most)));
    }
    if let Some(failure) = verdict.at_failure.filter(|failure| *failure != peak) {
        let (held, live) = (Bytes(failure.held_bytes), Bytes(failure.live_bytes));
        let which = if verdict.failures.len() > 1 { "last " } else { "" };
        sentences.push(format!("At the {which}failure it held {held}, with {live} live.{}", rest(&failure)));
    }
    sentences
}

/// What was held and not live.
fn rest(holding: &Holding) -> String {
    let notable = |bytes: u64| (bytes > holding.held_bytes / NOTABLE_DIVISOR).then_some(Bytes(bytes));
    let kinds = [
        (holding.cache_bytes.unwrap_or(0), "of cache that empty_cache() would release"),
        (holding.fragmented_bytes.unwrap_or(0), "of fragmentation beside live blocks"),
        (holding.private_free_bytes, "free in private pools"),
    ];
    let kinds =
        Vec::from_iter(kinds.into_iter().filter_map(|(bytes, what)| Some(format!("{} {what}", notable(bytes)?))));
    let rest = if kinds.is_empty() { String::new() } else { format!(" The rest was {}.", list(&kinds)) };
    let private = notable(holding.private_pool_bytes);
    rest + &private.map_or(String::new(), |bytes| format!(" Graphs' private pools held {bytes} in all."))
}

fn limit(verdict: &Verdict) -> Option<String> {
    let limit = verdict.smallest_limit_bytes?;
    let (bytes, times) = (text::limit(limit), limit as f64 / verdict.peak_live_bytes as f64);
    let free =
        verdict.peak_held_bytes.map_or(String::new(), |held| format!(" With no limit it holds {}.", Bytes(held)));
    Some(match (verdict.input.recorded_failures, verdict.input.incomplete) {
        _ if verdict.is_still() => format!("These blocks alone fit on ebbpool under a limit of {bytes}."),
        (0, false) => format!("ebbpool completes under a limit of {bytes}, {times:.3} times peak live.{free}"),
        (0, true) => {
            format!("ebbpool gets as far as the log does under a limit of {bytes}, {times:.3} times peak live.{free}")
        }
        _ => format!("Leaving out what failed, ebbpool gets as far as the log does under a limit of {bytes}."),
    })
}

pub fn devices(verdict: &Verdict) -> Vec<String> {
    let others = &verdict.other_devices;
    let why = match verdict.input.recorded_failures {
        0 => "the fullest",
        _ if others.iter().any(|other| other.recorded_failures > 0) => "the fullest of those that failed",
        _ => "the one that failed",
    };
    let first = format!("This is device {}, {why}. --log-device N chooses another.", verdict.device);
    let lines = others.iter().map(|other| {
        let failed =
            if other.recorded_failures == 0 { "no failure".into() } else { some(other.recorded_failures, "failure") };
        format!("Device {} had {} live at its peak, and {failed}.", other.device, Bytes(other.peak_live_bytes))
    });
    (!others.is_empty()).then_some(first).into_iter().chain(lines).collect()
}
