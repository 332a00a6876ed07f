//! Why each recorded allocation failed.
//!
//! A log does not give the size of the device, so a failure is judged by what the program is known to have had. If the
//! device was full, that is what the allocator held and what was left. Otherwise it is the most that it ever had before.

use ebbpool_trace::{Details, Failure, Trace};
use serde::Serialize;

use crate::census::Origin;
use crate::running::Running;
use crate::sim_replay::{MOST_BYTES, PAGE, Script, SimReplay};
use crate::walk::Walk;
use crate::{Result, names};

/// Other failures are only counted.
const MOST: usize = 1000;

/// More than an allocator adds to a request when it asks the device.
const ROUNDING_BYTES: u64 = 64 << 20;

/// Why an allocation failed.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Cause {
    /// The program had enough memory for the request and all that was live, but not in one piece.
    Fragmentation,
    /// It had enough, but only with the free memory of private pools, which serves nothing else.
    PrivatePools,
    /// The request and what was live came to more than the program is known to have had.
    Exhaustion,
}

/// One recorded failure, and its cause.
#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Diagnosis {
    /// How many allocations and frees came before it.
    pub position: usize,
    /// Its line, in a text file.
    pub line: Option<u64>,
    /// The call site that asked, if the input says.
    pub site: Option<String>,
    /// The size asked for.
    pub requested_bytes: u64,
    /// What was live then.
    pub live_bytes: u64,
    /// The two together.
    pub needed_bytes: u64,
    /// The most memory that the program is known to have had then.
    pub available_bytes: u64,
    /// What the device had free then, if the input says.
    pub device_free_bytes: Option<u64>,
    /// Whether the request and what was live fit in what the program had.
    pub cause: Cause,
    /// Whether ebbpool serves the request under [`Verdict::trial_limit_bytes`](crate::Verdict::trial_limit_bytes).
    pub served: bool,
    /// The limit under which ebbpool did serve it. That is not looked for after exhaustion.
    pub served_limit_bytes: Option<u64>,
    #[serde(skip)]
    pub(crate) private_free_bytes: u64,
    /// The most that had been live or held until then.
    #[serde(skip)]
    pub(crate) most_bytes: u64,
}

impl Diagnosis {
    /// `walk` is at the failure.
    pub(crate) fn new(failure: &Failure, walk: &Walk, details: &Details, running: Option<&Running>) -> Self {
        let (live, most) = (walk.census.live_bytes, walk.most_bytes().max(failure.held_bytes.unwrap_or(0)));
        // Room for the whole request was not the program's, or the request would not have failed.
        let scant = |room: Option<u64>| room.filter(|&room| room < failure.size).unwrap_or(0);
        let available_bytes = match (running.map(Running::held_and_room), failure.device_free_bytes) {
            (Some((held, room)), _) => most.max(held.saturating_add(scant(room))),
            // What it had before may have gone to another process since.
            (None, room @ Some(free)) if !has_room(free, failure.size) => {
                failure.held_bytes.unwrap_or(0).max(live).saturating_add(scant(room))
            }
            (None, _) => most,
        };
        let (_, private_free_bytes) = walk.private_bytes();
        let cause = match live.checked_add(failure.size).and_then(|needed| available_bytes.checked_sub(needed)) {
            None => Cause::Exhaustion,
            Some(spare) if spare < private_free_bytes => Cause::PrivatePools,
            Some(_) => Cause::Fragmentation,
        };
        Self {
            position: failure.at,
            line: failure.line,
            site: failure.site.map(|site| names::name(details, Origin::Site(site))),
            requested_bytes: failure.size,
            live_bytes: live,
            needed_bytes: live.saturating_add(failure.size),
            available_bytes,
            device_free_bytes: failure.device_free_bytes,
            cause,
            served: false,
            served_limit_bytes: None,
            private_free_bytes,
            most_bytes: most,
        }
    }

    /// Whether the device had room for it, so that something else was in the way.
    pub(crate) fn is_capped(&self) -> bool {
        self.device_free_bytes.is_some_and(|free| has_room(free, self.requested_bytes))
    }

    /// Whether the program is known to have had all that the device could give it.
    pub(crate) fn is_device_full(&self) -> bool {
        self.device_free_bytes.is_some() && !self.is_capped()
    }

    /// What it needed, with the free memory of private pools, which no allocator can use for it.
    pub(crate) fn least_bytes(&self) -> u64 {
        self.needed_bytes.saturating_add(self.private_free_bytes)
    }

    /// What an allocator with no waste would have had left after the request.
    pub(crate) fn spare_bytes(&self) -> u64 {
        self.available_bytes.saturating_sub(self.least_bytes())
    }

    /// Whether ebbpool serves it in no more pages than the program had.
    pub(crate) fn is_saved(&self) -> bool {
        let fits = |limit: u64| limit / PAGE <= self.available_bytes.div_ceil(PAGE);
        self.served_limit_bytes.is_some_and(fits)
    }
}

fn has_room(free_bytes: u64, requested_bytes: u64) -> bool {
    free_bytes.saturating_sub(requested_bytes) > ROUNDING_BYTES
}

/// The first failures, and the last, which is the one that ended the program if any did.
pub fn judged(trace: &Trace) -> impl Iterator<Item = &Failure> {
    first_and_last(&trace.details().failures, MOST)
}

/// At most `most` items.
pub fn first_and_last<T>(items: &[T], most: usize) -> impl Iterator<Item = &T> {
    let (first, rest) = items.split_at(items.len().min(most - 1));
    first.iter().chain(rest.last())
}

/// Replays under the least that the program had at a failure that more care could have avoided, or under its peak if that
/// is more, and makes each failed request again at its moment. Gives that limit.
pub fn retry(script: &Script, diagnoses: &mut [Diagnosis]) -> Result<u64> {
    let avoidable = diagnoses.iter().filter(|failure| failure.cause != Cause::Exhaustion);
    let had = avoidable.map(|failure| failure.available_bytes).min().unwrap_or(0).min(MOST_BYTES);
    let limit = had.next_multiple_of(PAGE).max(script.least_limit());
    let mut sim_replay = SimReplay::new(script, Some(limit))?;
    for (diagnosis, failure) in diagnoses.iter_mut().zip(judged(script.trace)) {
        if diagnosis.needed_bytes > MOST_BYTES || diagnosis.cause == Cause::Exhaustion && diagnosis.needed_bytes > limit
        {
            continue;
        }
        if !sim_replay.go_to(failure.at)? {
            break;
        }
        let (size, stream) = (failure.size, failure.stream.unwrap_or(0));
        diagnosis.served = sim_replay.limit() == limit && sim_replay.serves(size, stream)?;
        if diagnosis.cause != Cause::Exhaustion {
            // A higher peak at another time says nothing of what this request needs.
            let had = diagnosis.available_bytes.min(MOST_BYTES).next_multiple_of(PAGE);
            let lowest = if had < limit { had } else { sim_replay.limit() };
            diagnosis.served_limit_bytes = sim_replay.limit_for(size, stream, lowest)?;
        }
    }
    Ok(limit)
}
