//! What is said of failures: of all at once in the headline, and of each in a few sentences.

use ebbpool::internal::Bytes;

use super::text::{self, count, list};
use crate::diagnosis::{Cause, Diagnosis, first_and_last};
use crate::verdict::Verdict;

/// How many failures get sentences of their own.
const SHOWN: usize = 5;

/// More than an allocator adds to a request when it asks the device.
const ROUNDING_BYTES: u64 = 64 << 20;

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
    let needed = Bytes(last.needed_bytes);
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
    let rescue = match verdict.saved {
        None => "",
        // What came after the end of the log is unknown.
        Some(true) if verdict.input.incomplete => " ebbpool would have served that request.",
        Some(true) => " ebbpool would have saved it.",
        Some(false) if last.cause != Cause::Exhaustion && last.served_limit_bytes.is_none() => "",
        Some(false) if knows_what_it_had(verdict, last) => " ebbpool would not have saved it.",
        Some(false) => " ebbpool would not have saved it, unless it had more memory than the log shows.",
    };
    start + rescue
}

/// A snapshot says what the device had free, and a running pool has its limit. Other files show only what was in use, so
/// there the program may have had much more.
pub fn knows_what_it_had(verdict: &Verdict, failure: &Diagnosis) -> bool {
    failure.device_free_bytes.is_some() || verdict.context.running.is_some()
}

/// What the device had free, if that was enough for the request.
pub fn spare_bytes(failure: &Diagnosis) -> Option<u64> {
    failure.device_free_bytes.filter(|free| free.saturating_sub(failure.requested_bytes) > ROUNDING_BYTES)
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
    let cap = spare_bytes(failure).map_or(String::new(), |free| {
        format!(" The device had {} free, so look for a cap, such as a memory fraction.", Bytes(free))
    });
    let trial = match failure.served_limit_bytes.filter(|_| !is_running).map(text::limit) {
        Some(_) if failure.is_saved() => " ebbpool serves it in that much.".into(),
        Some(limit) => format!(" ebbpool needs a limit of {limit} to serve it."),
        None => String::new(),
    };
    format!("{place}, a request for {asked} failed with {live} live. {why}.{site}{cap}{trial}")
}
