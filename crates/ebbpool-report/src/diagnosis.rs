//! Why each recorded allocation failed.
//!
//! A log does not give the size of the device, so a failure is judged by what the program is known to have had. If the
//! device was full, that is what the allocator held and what was left. Otherwise it is the most that it ever had before.

use ebbpool_trace::{Failure, Trace};
use serde::Serialize;

use crate::Result;
use crate::census::live_bytes;
use crate::recorded::held_bytes;
use crate::running::Running;
use crate::sim_replay::SimReplay;

/// Other failures are only counted.
const MOST: usize = 1000;

/// Why an allocation failed.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Cause {
    /// The program had enough memory for the request and all that was live, but not in one piece.
    Fragmentation,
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
    /// The size asked for.
    pub requested_bytes: u64,
    /// What was live then.
    pub live_bytes: u64,
    /// The most memory that the program is known to have had then.
    pub available_bytes: u64,
    /// What the device had free then, if the input says.
    pub device_free_bytes: Option<u64>,
    /// Whether the request and what was live fit in what the program had.
    pub cause: Cause,
    /// Whether ebbpool serves the request under [`Verdict::trial_limit_bytes`](crate::Verdict::trial_limit_bytes).
    pub served: bool,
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

pub fn diagnose(trace: &Trace, running: Option<&Running>) -> Vec<Diagnosis> {
    let (mut figures, mut next, mut live, mut most) = (live_bytes(trace).zip(held_bytes(trace)), 0, 0, 0);
    let judge = |failure: &Failure| {
        for (now, held) in figures.by_ref().take(failure.at + 1 - next) {
            (live, most) = (now, most.max(now).max(held));
        }
        next = failure.at + 1;
        // If there was room for the whole request, something else was in the way, and the room was not the program's.
        let scant = |room: Option<u64>| room.filter(|&room| room < failure.size);
        let available_bytes = match (running.map(Running::held_and_room), scant(failure.device_free_bytes)) {
            (Some((held, room)), _) => most.max(held.saturating_add(scant(room).unwrap_or(0))),
            // What it had before may have gone to another process since.
            (None, Some(room)) => failure.held_bytes.unwrap_or(0).max(live).saturating_add(room),
            (None, None) => most,
        };
        let fits = live.checked_add(failure.size).is_some_and(|needed| needed <= available_bytes);
        Diagnosis {
            position: failure.at,
            line: failure.line,
            requested_bytes: failure.size,
            live_bytes: live,
            available_bytes,
            device_free_bytes: failure.device_free_bytes,
            cause: if fits { Cause::Fragmentation } else { Cause::Exhaustion },
            served: false,
        }
    };
    judged(trace).map(judge).collect()
}

/// Replays under `limit`, and makes each failed request again at its moment.
pub fn retry(trace: &Trace, diagnoses: &mut [Diagnosis], limit: u64) -> Result<()> {
    let (mut sim_replay, mut at) = (SimReplay::new(trace, Some(limit))?, 0);
    for (diagnosis, failure) in diagnoses.iter_mut().zip(judged(trace)) {
        if !sim_replay.complete(&trace.ops()[std::mem::replace(&mut at, failure.at)..failure.at])? {
            break;
        }
        diagnosis.served = sim_replay.serves(failure.size, failure.stream.unwrap_or(0))?;
    }
    Ok(())
}
