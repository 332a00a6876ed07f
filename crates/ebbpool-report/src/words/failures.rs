//! What is said of failures: of all at once in the headline, and of each in a few sentences.

use ebbpool::internal::Bytes;

use super::text::{self, count, list, some};
use crate::diagnosis::{Cause, Diagnosis, first_and_last};
use crate::verdict::Verdict;

/// How many failures get sentences of their own.
const SHOWN: usize = 5;

pub fn shown(verdict: &Verdict) -> impl Iterator<Item = &Diagnosis> {
    first_and_last(&verdict.failures, SHOWN)
}

/// `last` is the last failure, which is the one that ended the program if any did.
pub fn finding(verdict: &Verdict, last: &Diagnosis) -> String {
    let causes = [
        (Cause::Fragmentation, "fragmentation"),
        (Cause::PrivatePools, "private pools"),
        (Cause::Exhaustion, "exhaustion"),
    ];
    let shares = causes.map(|(cause, name)| (name, verdict.failures.iter().filter(|one| one.cause == cause).count()));
    let shares = Vec::from_iter(shares.into_iter().filter(|&(_, number)| number > 0));
    let [needed, peak] = [last.needed_bytes, verdict.peak_live_bytes].map(|bytes| Bytes(bytes).to_string());
    let is_peak_higher = verdict.peak_live_bytes > last.needed_bytes && peak != needed;
    let needed = if is_peak_higher { format!("{needed}, and at its peak {peak}") } else { needed };
    let start = match (&shares[..], last.cause) {
        ([_], Cause::PrivatePools) => {
            format!("It ran out of memory as private pools kept what was free: it needed {needed}.")
        }
        ([(name, _)], _) => format!("It ran out of memory by {name}: with the failed request it needed {needed}."),
        _ => {
            let judged = if verdict.failures.len() as u64 == verdict.input.recorded_failures { "" } else { " judged" };
            let shares = Vec::from_iter(shares.iter().map(|(name, number)| format!("{name} caused {}", count(number))));
            format!(
                "Of {} failures{judged}, {}. With the last it needed {needed}.",
                count(verdict.failures.len()),
                list(&shares)
            )
        }
    };
    let went_on = match verdict.context.allocations_after as u64 {
        0 => String::new(),
        after => {
            format!(" The program made {} after that, so it may have handled the failure.", some(after, "allocation"))
        }
    };
    start + &rescue(verdict, last) + &went_on
}

fn rescue(verdict: &Verdict, last: &Diagnosis) -> String {
    match verdict.saved {
        None => String::new(),
        // What came after the end of the log is unknown.
        Some(true) if verdict.input.incomplete => " ebbpool would have served that request.".into(),
        Some(true) if last.is_device_full() => {
            format!(
                " ebbpool would have saved it, with at most {} to spare for the rest of the job.",
                Bytes(last.spare_bytes())
            )
        }
        Some(true) => " ebbpool would have saved it.".into(),
        Some(false) if last.cause != Cause::Exhaustion && last.served_limit_bytes.is_none() => String::new(),
        Some(false) if last.is_device_full() => " ebbpool would not have saved it.".into(),
        Some(false) => " ebbpool would not have saved it, unless it had more memory than the log shows.".into(),
    }
}

pub fn explain(verdict: &Verdict, failure: &Diagnosis) -> String {
    let is_running = verdict.context.running.is_some();
    // A running pool's log may be a file that nobody can open.
    let place = failure.line.filter(|_| !is_running).map_or_else(
        || format!("After operation {}", count(failure.position)),
        |line| format!("At line {}", count(line)),
    );
    let [asked, live, needed, had] =
        [failure.requested_bytes, failure.live_bytes, failure.needed_bytes, failure.available_bytes].map(Bytes);
    let why = match failure.cause {
        Cause::Fragmentation => format!("That is fragmentation: it needed {needed}, and it had {had}"),
        Cause::PrivatePools => format!(
            "It needed {needed} and had {had}, but {} of that was free in private pools, for their own graphs only",
            Bytes(failure.private_free_bytes)
        ),
        Cause::Exhaustion if had.0 == 0 => "That is exhaustion, as far as is known: nothing came before it".into(),
        Cause::Exhaustion if needed.to_string() == had.to_string() => {
            format!("That is exhaustion: it needed a little more than the {had} that it is known to have had")
        }
        Cause::Exhaustion => format!("That is exhaustion: it needed {needed}, and is known to have had only {had}"),
    };
    let site = failure.site.as_ref().map_or(String::new(), |site| format!(" The request came from {site}."));
    let cap = failure.device_free_bytes.filter(|_| failure.is_capped()).map_or(String::new(), |free| {
        format!(" The device had {} free, so look for a cap, such as a memory fraction.", Bytes(free))
    });
    let trial = match failure.served_limit_bytes.filter(|_| !is_running).map(text::limit) {
        Some(_) if failure.is_saved() => " ebbpool serves it in that much.".into(),
        Some(limit) => format!(" ebbpool needs a limit of {limit} to serve it."),
        None => String::new(),
    };
    format!("{place}, a request for {asked} failed with {live} live. {why}.{site}{cap}{trial}")
}
